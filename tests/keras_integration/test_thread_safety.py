"""Calls from several threads give the results of the same calls in one thread."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

pytestmark = pytest.mark.usefixtures("quick_compilation")

TIMEOUT_SECONDS = 120
INPUTS = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
TARGETS = INPUTS[:, :3]


def create_model(*model_layers, metric="mae"):
    model = keras.Sequential(model_layers or [layers.Dense(3)])
    model.compile("sgd", "mse", metrics=[metric])
    return model


def run_call(model, call_index):
    inputs = INPUTS + call_index
    match call_index % 5:
        case 0:
            return model.predict(inputs, 8, verbose=0)
        case 1:
            return model.evaluate(inputs, TARGETS, 8, verbose=0)
        case 2:
            return model(inputs)
        case 3:
            return model.test_on_batch(inputs, TARGETS)
    return model.predict_on_batch(inputs)


def compute_expected(model, call_index):
    kernel, bias = model.get_weights()
    outputs = (INPUTS + call_index) @ kernel + bias
    errors = outputs - TARGETS
    return [np.mean(errors**2), np.mean(abs(errors))] if call_index % 5 in (1, 3) else outputs


@pytest.mark.parametrize("shared", ["model", "layer", "metric", "nothing"])
def test_mixed_calls_on_unbuilt_models_give_single_thread_results(shared):
    layer, metric = layers.Dense(3), keras.metrics.MeanAbsoluteError()
    models = {
        "model": lambda: [create_model()] * 2,
        "layer": lambda: [create_model(layer) for _ in range(2)],
        "metric": lambda: [create_model(metric=metric) for _ in range(2)],
        "nothing": lambda: [create_model() for _ in range(2)],
    }[shared]()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda index: run_call(models[index % 2], index), range(80)))
    for index, result in enumerate(results):
        expected = compute_expected(models[index % 2], index)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def test_predict_during_fit_leaves_training_unchanged():
    model, reference = (create_model(keras.Input((4,)), layers.Dense(3)) for _ in range(2))
    reference.set_weights(model.get_weights())
    options = {"batch_size": 4, "epochs": 20, "shuffle": False, "verbose": 0}
    reference.fit(INPUTS, TARGETS, **options)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(model.fit, INPUTS, TARGETS, **options)
        while not training.done():
            assert np.isfinite(model.predict(INPUTS, verbose=0)).all()
        training.result()
    np.testing.assert_equal(model.get_weights(), reference.get_weights())


def run_in_thread(function, *arguments):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*arguments)), daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    (result,) = results
    return result


def test_epoch_callback_that_waits_for_predicting_thread_finishes():
    model, outputs = create_model(), []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: outputs.append(run_in_thread(model.predict_on_batch, INPUTS))
    )
    model.fit(INPUTS, TARGETS, callbacks=[callback], verbose=0)
    np.testing.assert_allclose(outputs, [compute_expected(model, 0)], atol=1e-5)


def test_loader_thread_that_calls_stateless_layer_and_other_model_finishes():
    rescaling = layers.Rescaling(1)
    model = create_model(keras.Input((4,)), rescaling, layers.Dense(3))
    other_model = create_model(layers.Identity())
    batches = ((run_in_thread(lambda: other_model(rescaling(INPUTS))),) for _ in range(4))
    outputs = model.predict(batches, verbose=0)
    np.testing.assert_allclose(outputs[-24:], compute_expected(model, 0), atol=1e-5)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("method", ["predict", "predict_on_batch", "__call__"])
def test_generator_that_calls_fitted_model_sees_current_weights(
    method, in_thread, steps_per_execution
):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=steps_per_execution)
    inputs, predictions = np.zeros((2, 4), np.float32), []

    def generate_batches():
        while True:
            predict = getattr(model, method)
            output = run_in_thread(predict, inputs) if in_thread else predict(inputs)
            predictions.append(float(output[0, 0]))
            yield inputs, np.ones((2, 3), np.float32)

    model.fit(generate_batches(), steps_per_epoch=8, shuffle=False, verbose=0)
    # Gradient descent on the bias alone: each step closes 0.1 * 2 / 3 of the distance to 1.
    bias_by_step = 1 - (1 - 0.2 / 3) ** np.arange(9)
    np.testing.assert_allclose(model.get_weights()[1], bias_by_step[8], rtol=1e-5)
    assert predictions[-1] == pytest.approx(bias_by_step[8 - steps_per_execution], rel=1e-5)


def test_dataset_workers_that_call_fitted_model_finish():
    model = create_model(keras.Input((4,)), layers.Dense(3))

    class SelfTargets(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return INPUTS, model.predict_on_batch(INPUTS)

    history = run_in_thread(
        lambda: (
            model.fit(
                SelfTargets(workers=2), validation_data=SelfTargets(workers=2), epochs=2, verbose=0
            ).history
        )
    )
    np.testing.assert_allclose([history["loss"], history["val_loss"]], 0, atol=1e-10)


def test_batch_callback_that_waits_for_predicting_thread_finishes():
    model, outputs = create_model(), []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, logs: outputs.append(
            run_in_thread(model.predict_on_batch, INPUTS)
        )
    )
    model.fit(INPUTS, TARGETS, batch_size=8, callbacks=[callback], verbose=0)
    np.testing.assert_allclose(outputs[-1], compute_expected(model, 0), atol=1e-5)


def test_copy_and_variable_read_during_predict_give_weights():
    model = create_model(keras.Input((4,)), layers.Dense(3))
    kernel, stop = model.get_weights()[0], threading.Event()

    def serve():
        while not stop.is_set():
            model.predict(INPUTS, batch_size=2, verbose=0)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            for _ in range(5):
                np.testing.assert_array_equal(copy.deepcopy(model).get_weights()[0], kernel)
                np.testing.assert_array_equal(model.weights[0].numpy(), kernel)
        finally:
            stop.set()
        serving.result()


@pytest.mark.parametrize(
    "hook", ["on_test_begin", "on_test_end", "on_predict_begin", "on_predict_end"]
)
def test_inference_callback_that_waits_for_predicting_thread_finishes(hook):
    model, outputs = create_model(keras.Input((4,)), layers.Dense(3)), []
    hooks = {hook: lambda *_: outputs.append(run_in_thread(model.predict_on_batch, INPUTS))}
    options = {"callbacks": [keras.callbacks.LambdaCallback(**hooks)], "verbose": 0}
    model.fit(INPUTS, TARGETS, validation_data=(INPUTS, TARGETS), **options)
    model.predict(INPUTS, **options)
    np.testing.assert_allclose(outputs, [compute_expected(model, 0)], atol=1e-5)


def test_optimizer_and_metric_reads_during_fit_give_values():
    model = create_model(keras.Input((4,)), layers.Dense(3))
    # Unbuilt metrics have no result.
    model.test_on_batch(INPUTS, TARGETS)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(model.fit, INPUTS, TARGETS, batch_size=2, epochs=30, verbose=0)
        while not training.done():
            assert float(model.optimizer.learning_rate) == pytest.approx(0.01)
            assert 0 <= model.optimizer.iterations.numpy() <= 360
            assert np.isfinite(list(model.get_metrics_result().values())).all()
        training.result()
