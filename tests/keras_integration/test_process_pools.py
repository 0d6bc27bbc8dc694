"""The workers of a process pool compute what their parent computes."""

import pytest

SCRIPT = """
import concurrent.futures, multiprocessing, sys
import joblib

def is_keras_imported():
    return "keras" in sys.modules

def predict_sums(tf=None):
    if tf is None:
        import tensorflow as tf
    import numpy as np
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    layer = tf.keras.layers.SimpleRNN(1, activation=None, stateful=True, **ones)
    model = tf.keras.Sequential([tf.keras.Input(batch_shape=(1, 2, 1)), layer])
    sums = model.predict(np.ones((3, 2, 1)), batch_size=1, verbose=0).ravel().tolist()
    return tf.keras.backend.backend(), sums

if __name__ == "__main__":
    %s
"""
WITH_ENABLE = """
    import convolt
    convolt.enable()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        assert not pool.submit(is_keras_imported).result(timeout=300)
        print(pool.submit(predict_sums).result(timeout=300))
    print(*joblib.Parallel(2, timeout=300)([joblib.delayed(predict_sums)()]))
"""
WITH_RUN = """
    import os
    # Without this line, `convolt run` leaves a script that passes `tf` around on TensorFlow.
    os.environ["KERAS_BACKEND"] = "jax"
    # The worker must override the backend that it inherits.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import tensorflow as tf
    print(*joblib.Parallel(2, timeout=300)([joblib.delayed(lambda: predict_sums(tf))()]))
"""


@pytest.mark.parametrize(
    ("main", "arguments"),
    [(WITH_ENABLE, ()), (WITH_RUN, ("-m", "convolt", "run"))],
    ids=["enable", "run"],
)
def test_worker_with_stateful_rnn_carries_state_across_batches(python, main, arguments):
    result = python(SCRIPT % main, *arguments)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {"('jax', [2.0, 4.0, 6.0])"}
