"""Keras 2 and TensorFlow imports. Some tests need TensorFlow, and others its absence."""

import importlib.util
import sys

import jax
import keras
import numpy as np
import pytest

from convolt.errors import ConvoltError
from convolt.keras_integration.compat.backend_detection import find_tensorflow_requirement

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
without_tensorflow = pytest.mark.skipif(HAS_TENSORFLOW, reason="TensorFlow is installed")
with_tensorflow = pytest.mark.skipif(not HAS_TENSORFLOW, reason="TensorFlow is not installed")
RUN = ("-m", "convolt", "run")


def execute(source, **namespace):
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    ("source", "today"),
    [
        ("from keras.layers.convolutional import Conv2D as it", keras.layers.Conv2D),
        ("from keras.layers.core import Dense as it", keras.layers.Dense),
        ("import keras.layers.pooling as p; it = p.MaxPooling2D", keras.layers.MaxPooling2D),
        (
            "from keras.utils import np_utils as u; it = u.to_categorical",
            keras.utils.to_categorical,
        ),
        ("from keras.engine.topology import Layer as it", keras.Layer),
        ("from keras.optimizers.experimental import AdamW as it", keras.optimizers.AdamW),
        ("from keras.utils.vis_utils import plot_model as it", keras.utils.plot_model),
        ("from keras.preprocessing.image import load_img as it", keras.utils.load_img),
        (
            "import keras; it = keras.layers.experimental.preprocessing.Rescaling",
            keras.layers.Rescaling,
        ),
    ],
)
def test_keras2_moved_imports_resolve(source, today):
    assert execute(source)["it"] is today


def test_keras2_aliases_do_not_shadow_user_names():
    assert execute("from keras.layers import *", preprocessing="mine")["preprocessing"] == "mine"


@pytest.mark.parametrize(
    ("source", "kind", "today"),
    [
        ("model.fit_generator(None)", AttributeError, r"model\.fit\("),
        ("model.predict_classes(None)", AttributeError, "argmax"),
        ("model.reset_states()", AttributeError, r"layer\.reset_state\("),
        ("model.fit(None, workers=2)", TypeError, r"PyDataset\(workers=2\)"),
        ("keras.optimizers.SGD().lr", AttributeError, "learning_rate"),
        ("model.fit(None, nb_epoch=3)", TypeError, "epochs=3"),
        ("keras.optimizers.SGD(lr=0.1)", ValueError, "learning_rate=0.1"),
    ],
)
def test_keras2_removed_api_error_names_replacement(source, kind, today):
    with pytest.raises(kind, match=today) as caught:
        execute(source, keras=keras, model=keras.Sequential())
    assert isinstance(caught.value, ConvoltError)


def test_optimizer_lr_assignment_warns_unless_user_defined(capsys):
    own = type("Own", (keras.optimizers.SGD,), {})()
    own.lr = 0.5
    assert own.lr == 0.5
    assert not capsys.readouterr().err
    keras.optimizers.SGD().lr = 0.5
    assert "learning_rate" in capsys.readouterr().err


TUTORIAL = """
import numpy as np
import tensorflow as tf
import tensorflow.keras.backend as K
from tensorflow import keras
from tensorflow.keras.layers import Conv2D, Flatten
from tensorflow.keras.layers.experimental import preprocessing
from tensorflow.keras.preprocessing.image import ImageDataGenerator
from keras.preprocessing.image import ImageDataGenerator as Same
from convolt import engine

print(tf.__version__)
assert Same is ImageDataGenerator
x, y = np.random.default_rng(0).random((8, 6, 6, 1)), np.arange(8) % 2
model = tf.keras.Sequential([
    preprocessing.Rescaling(2), Conv2D(4, 3, activation=tf.nn.relu), Flatten(),
    keras.layers.Dense(2, activation=tf.nn.softmax),
])
model.compile("sgd", "sparse_categorical_crossentropy")
with engine.record_kernels() as kernels:
    model.fit(ImageDataGenerator(horizontal_flip=True).flow(x, y, batch_size=4), verbose=0)
model.save(path)
copy = keras.models.load_model(path)
assert K.backend() == "jax" and kernels and copy.layers[1].activation is keras.activations.relu
assert tf.nn.softmax(model(x)).numpy().shape == (8, 2)
"""


@without_tensorflow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_shim_runs_tensorflow_tutorial(tmp_path):
    execute(TUTORIAL, path=tmp_path / "model.keras")
    assert "tensorflow" not in sys.modules


@without_tensorflow
def test_shim_supports_tutorial_preamble():
    tf = execute("import tensorflow as tf")["tf"]
    tf.get_logger().setLevel("ERROR")
    assert tf.__version__ == tf.version.VERSION
    assert tf.config.list_physical_devices("CPU") == jax.local_devices()
    assert tf.config.list_physical_devices("GPU") == []
    assert tf.optimizers.Adam is keras.optimizers.Adam
    assert np.ones(2)[:, tf.newaxis].astype(tf.float32).dtype == np.float32

    def weights():
        tf.random.set_seed(7)
        return np.array(keras.initializers.GlorotUniform()((3, 3)))

    np.random.seed(1)
    np.testing.assert_array_equal(weights(), weights())
    assert np.random.rand() == np.random.RandomState(1).rand()


X = np.linspace(-3, 8, 6, dtype="float32").reshape(2, 3)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("leaky_relu(x, alpha=0.1)", np.maximum(X, 0.1 * X)),
        ("leaky_relu(x, 0.3, 'named')", np.maximum(X, 0.3 * X)),
        ("leaky_relu(features=x)", np.maximum(X, 0.2 * X)),
        ("relu(x, 'named')", np.maximum(X, 0)),
        ("elu(x, name='named')", np.where(X > 0, X, np.expm1(X))),
        ("tanh(x=x)", np.tanh(X)),
        ("softmax(logits=x, axis=None)", np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("log_softmax(x, axis=0)", X - np.log(np.exp(X).sum(0))),
        ("swish(x, beta=2.0)", X / (1 + np.exp(-2 * X))),
        ("silu(x)", X / (1 + np.exp(-X))),
        ("gelu(x, True)", X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))),
    ],
)
def test_activations_accept_tensorflow_arguments(call, expected):
    function = execute(f"import tensorflow as tf\nf = lambda x: tf.nn.{call}")["f"]
    # With TensorFlow installed, the first is its own function and the second is Keras's.
    for result in (function(X), jax.jit(function)(X)):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_lambda_of_activation_is_saved_as_keras_function():
    layer = execute("import tensorflow as tf\nit = tf.keras.layers.Lambda(tf.nn.relu)")["it"]
    assert keras.layers.Lambda.from_config(layer.get_config()).function is keras.activations.relu


@without_tensorflow
@pytest.mark.parametrize(
    ("source", "way_out"),
    [
        ("import tensorflow as tf; tf.GradientTape()", "jax.grad"),
        ("import tensorflow as tf; tf.random.normal((2,))", "keras.random"),
        ("import tensorflow as tf; tf.nn.conv2d", "keras.ops"),
        ("import tensorflow as tf; tf.config.set_visible_devices([])", "Delete the line"),
        ("from tensorflow.keras import backend as K; K.mean(1.0)", "keras.ops"),
        ("from tensorflow.data import Dataset", "PyDataset"),
        ("from tensorflow import reshape", "keras.ops"),
        ("import keras; keras.utils.image_dataset_from_directory('.')", "convolt.images"),
    ],
)
def test_shim_unsupported_name_gives_migration_hint(source, way_out):
    with pytest.raises(ConvoltError, match=way_out):
        execute(source)


@without_tensorflow
def test_shim_is_hidden_from_libraries_and_guarded_imports(tmp_path):
    with pytest.raises(ModuleNotFoundError):
        library = tmp_path / "site-packages" / "library.py"
        execute("import tensorflow", __name__="library", __file__=str(library))
    guarded = "try:\n import tensorflow as tf\nexcept ImportError:\n tf = None\nif tf: tf.{}\n"
    for index, (use, is_found) in enumerate([("random.set_seed(0)", False), ("keras", True)]):
        script = tmp_path / f"{index}.py"
        script.write_text(guarded.format(use))
        assert bool(execute(compile(script.read_text(), script, "exec"))["tf"]) is is_found


@with_tensorflow
def test_tensorflow_tutorial_with_tf_data_runs_on_engine(python):
    pipeline = """
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(4)
data = data.map(lambda x, y: (tf.nn.relu(tf.cast(x, tf.float32)), y))
inputs = keras.Input((6, 6, 1))
model = keras.Model(inputs, keras.layers.Lambda(lambda x: tf.nn.sigmoid(x))(model(inputs)))
model.compile("sgd", "sparse_categorical_crossentropy")
assert len(model.fit(data, epochs=2, verbose=0).history["loss"]) == 2
for images, labels in data:
    model.train_on_batch(images, labels)
    assert model.predict_on_batch(images).shape == (4, 2)
"""
    result = python(f"path = 'model.keras'{TUTORIAL}{pipeline}", *RUN)
    assert result.returncode == 0, result.stderr


@with_tensorflow
def test_gradient_tape_script_stays_on_tensorflow(python):
    result = python(
        "import tensorflow as tf\n"
        "layer = tf.keras.layers.Dense(1, kernel_initializer='ones')\n"
        "with tf.GradientTape() as tape: y = layer(tf.constant([[3.0]]))\n"
        "print(tape.gradient(y, layer.kernel).numpy().item())",
        *RUN,
    )
    assert result.stdout == "3.0\n", result.stderr
    assert "tensorflow.GradientTape" in result.stderr


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("tf.keras.layers.Dense(3, activation=tf.nn.relu); tf.random.set_seed(1)", None),
        ("def load(x): return tf.image.resize(x, (8, 8))\ndata.map(load)", None),
        ("data.map(lambda x: tf.cast(x, tf.float32), tf.data.AUTOTUNE)", None),
        ("def main(): model.predict(tf.expand_dims(x, 0))\nmain()", None),
        ("tf.keras.backend.clear_session()  # no tf.GradientTape", None),
        ("tf.compat.v1.logging.set_verbosity(0)", None),
        ("from tensorflow import GradientTape as Tape\nTape()", "GradientTape"),
        ("@tf.function\ndef step(): pass", "function"),
        ("def loss(a, b): return tf.square(a - b)\nmodel.compile(loss=loss)", "square"),
        ("def f(x): return tf.abs(x)\nclass A(Layer):\n def call(s, x): return f(x)", "abs"),
        ("Lambda(tf.abs)", "abs"),
        ("Lambda(lambda x: tf.nn.leaky_relu(x, alpha=0.1))", None),
        ("import tensorflow.keras.backend as K\nLambda(lambda x: K.mean(x))", "mean"),
        ("from keras.layers import TextVectorization\nTextVectorization()", "TextVectorization"),
        ("class A(Model):\n def test_step(self, data): pass", "test_step"),
        ("flips = Sequential([])\ndata.map(lambda x: flips(x))", "flips"),
        ("flat = tf.keras.layers.Flatten()\ndata.map(lambda x: flat(x))", "flat"),
        ("flip = tf.keras.layers.RandomFlip()\ndata.map(lambda x: flip(x))", None),
        ("x = tf.keras.layers.add([a, b])\ndata.map(lambda x: x / 255)", None),
        ("class A(tf.keras.layers.Layer): pass\nown = A()\ndata.map(own)", "own"),
        ("base = tf.keras.applications.VGG16()\ndata.map(lambda x: base(x))", "base"),
        ("import keras\nweight = keras.Variable(0.0)", "Variable"),
        ("import keras\nLambda(lambda x: keras.random.normal(x.shape))", "no seed"),
        ("import keras\nLambda(lambda x: keras.random.normal(x.shape, seed=seeds))", None),
        ("import keras\nnoise = keras.random.normal((3,))", None),
        ("class A(Layer):\n def call(s, x): s.mean.update_state(x)", "metric"),
        ("class A(Layer):\n def call(s, x): return x.shape.as_list()", "as_list"),
        ("from package import helper", "Variable"),
    ],
)
def test_find_tensorflow_requirement_scripts_are_classified(tmp_path, source, reason):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "helper.py").write_text("import tensorflow\ntensorflow.Variable(0)")
    (tmp_path / "script.py").write_text(f"import tensorflow as tf\n{source}")
    found = find_tensorflow_requirement(tmp_path / "script.py")
    assert reason in found if reason else found is None
