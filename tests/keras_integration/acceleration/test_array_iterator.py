"""Several steps run per call, and no user code can observe it."""

import inspect
import itertools
import sys
import time

import jax
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers

from convolt import keras_integration
from convolt.keras_integration.acceleration import multi_step_loop

random = np.random.default_rng(0)
X = random.normal(size=(203, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)
STEPS = 51  # Of four rows, the last of three.
ONE_BY_ONE = list(range(STEPS))


class Progress(keras.callbacks.Callback):
    """Records the last step of each call."""

    needs_every_step = False

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append(batch)

    on_test_batch_end = on_predict_batch_end = on_train_batch_end


def build_regressor(*first, **options):
    model = keras.Sequential([keras.Input((3,)), *first, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse", **options)
    return model


@pytest.fixture(scope="module")
def model():
    keras_integration.enable()
    return build_regressor()


def record_steps(call, *data, callbacks=(), **options):
    progress = Progress()
    call(*data, **{"batch_size": 4, "verbose": 0} | options, callbacks=[progress, *callbacks])
    return progress.steps


def test_fit_arrays_runs_many_steps_per_call(model, tmp_path):
    quiet = [
        keras.callbacks.EarlyStopping("loss"),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
    ]
    for steps in (
        record_steps(model.fit, X, Y, callbacks=quiet, verbose=1),
        record_steps(model.evaluate, pd.DataFrame(X), pd.Series(Y[:, 0])),
        record_steps(model.predict, X.astype("float64")),
    ):
        assert len(steps) < STEPS / 2
        assert steps[0] == 0
        assert steps[-1] == STEPS - 1


def test_fit_grouped_steps_match_stock_history_and_config(both_ways):
    def scenario():
        model = build_regressor(layers.Dropout(0.2), metrics=["mae"])
        options = {"batch_size": 4, "epochs": 2, "verbose": 0}
        fits = [
            model.fit(x, Y, shuffle=shuffle, validation_data=(X[:8], Y[:8]), **options)
            for shuffle, x in ((True, X), ("batch", X.astype(float)), (False, np.asfortranarray(X)))
        ]
        assert model.get_compile_config()["steps_per_execution"] == 1
        assert model.optimizer.iterations.numpy() == 6 * STEPS
        return [(fit.history, fit.params["steps"]) for fit in fits], model.get_weights()

    both_ways(scenario, tolerance=1e-5)


def test_predict_grouped_steps_return_rows_in_order():
    x = keras.Input((3,))
    model = keras.Model(x, {"double": x * 2, "largest": keras.ops.argmax(x, axis=1)})
    for rows in (3, 8, 203):
        outputs = model.predict(X[:rows], batch_size=4, verbose=0)
        np.testing.assert_array_equal(outputs["double"], X[:rows] * 2, strict=True)
        np.testing.assert_array_equal(outputs["largest"], X[:rows].argmax(axis=1))


def test_fit_any_grouping_is_bit_identical_without_recompiling(model, monkeypatch):
    start, results = model.get_weights(), []
    for seconds in (0.05, 0):
        monkeypatch.setattr(
            "convolt.keras_integration.acceleration.array_iterator._TARGET_SECONDS_PER_CALL",
            seconds,
        )
        model.set_weights(start)
        steps = record_steps(model.fit, X, Y)
        results.append(model.get_weights())
    assert steps == ONE_BY_ONE
    np.testing.assert_equal(*results)
    (loop,) = model.train_function._loops.values()
    assert loop.run._cache_size() == 1


@pytest.mark.parametrize("name", ["on_batch_begin", "on_batch_end", "on_train_batch_end"])
def test_fit_batch_callback_sees_every_step(model, name):
    seen = []
    watcher = keras.callbacks.Callback()
    setattr(watcher, name, lambda batch, logs: seen.append(batch))
    model.fit(X, Y, batch_size=4, verbose=0, callbacks=[watcher])
    assert seen == ONE_BY_ONE


def test_fit_stop_training_stops_on_exact_step(model):
    def stop(batch, logs):
        model.stop_training = batch == 6

    before = model.optimizer.iterations.numpy()
    record_steps(
        model.fit, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    )
    assert model.optimizer.iterations.numpy() == before + 7


def test_model_checkpoint_by_step_saves_on_schedule(model, tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{batch}.keras", save_freq=20)
    record_steps(model.fit, X, Y, callbacks=[saver])
    assert {path.stem for path in tmp_path.iterdir()} == {"20", "40"}


def test_fit_steps_arguments_run_no_extra_step(model):
    assert record_steps(model.fit, X, Y, steps_per_epoch=7) == list(range(7))
    assert record_steps(model.evaluate, X, Y, steps=3) == [0, 1, 2]
    assert len(model.predict(X, batch_size=4, steps=3, verbose=0)) == 12


def test_train_on_batch_after_fit_runs_one_step(model):
    record_steps(model.fit, X, Y)
    before = model.optimizer.iterations.numpy()
    model.train_on_batch(X[:4], Y[:4])
    assert model.optimizer.iterations.numpy() == before + 1


def test_fit_generator_is_not_read_ahead(model):
    progress, lead = Progress(), []

    def batches():
        for step in range(10):
            lead.append(step - len(progress.steps))
            yield X[:4], Y[:4]

    model.fit(batches(), shuffle=False, verbose=0, callbacks=[progress])
    assert progress.steps == list(range(10))
    assert max(lead[2:]) == 0  # Keras itself peeks at the first two.


def test_fit_sparse_input_uses_stock_iterator(model):
    assert record_steps(model.predict, scipy.sparse.csr_matrix(X[:12])) == [0, 1, 2]


def test_fit_explicit_steps_per_execution_is_kept():
    assert record_steps(build_regressor(steps_per_execution=5).fit, X[:40], Y[:40]) == [4, 9]


def test_plan_loop_xla_convolution_or_changing_state_gives_none():
    def convolving(state, batch):
        return jax.jit(lambda x: jax.lax.conv(x, state, (1,), "SAME"))(batch), state

    batch = np.ones((1, 1, 4), "float32")
    assert multi_step_loop.plan_loop(convolving, batch, batch, False) is None
    assert (
        multi_step_loop.plan_loop(lambda state, batch: (0, state[0]), batch, batch, False) is None
    )
    assert multi_step_loop.plan_loop(lambda state, batch: (0, state), batch, batch, False)


def test_plan_loop_large_batches_or_outputs_give_none():
    small, large = (jax.ShapeDtypeStruct((size,), "float32") for size in (4, 1 << 20))
    assert multi_step_loop.plan_loop(lambda state, batch: (0, state), 0, large, False) is None
    blowing_up = lambda state, batch: (jax.numpy.zeros(large.shape), state)  # noqa: E731
    assert multi_step_loop.plan_loop(blowing_up, small, small, True) is None


def test_step_variable_outside_state_is_not_constant():
    model = build_regressor()
    model.compile("sgd", lambda y, predicted: (y - predicted) ** 2 * model.optimizer.iterations)
    before = model.get_weights()
    with pytest.raises(TypeError, match="NoneType"):  # As stock Keras does.
        model.fit(X, Y, batch_size=4, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def test_predict_outputs_share_no_memory_with_later_batches():
    rows = np.arange(8 << 18, dtype="float32").reshape(8, -1)
    model = keras.Sequential([layers.Identity()])
    np.testing.assert_array_equal(model.predict(rows, batch_size=2, verbose=0), rows)


def test_fit_slow_steps_run_one_per_call():
    def slow(x):
        jax.debug.callback(lambda _: time.sleep(0.06), x)
        return x

    model = build_regressor(layers.Lambda(slow, output_shape=(3,)))
    assert record_steps(model.evaluate, X[:20], Y[:20]) == list(range(5))


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict", "train_on_batch"])
def test_fit_interrupt_at_any_point_keeps_weights(model, name):
    data = (X[:8],) if name == "predict" else (X[:8], Y[:8])
    options = {} if name == "train_on_batch" else {"batch_size": 4, "verbose": 0}
    model.train_on_batch(X[:4], Y[:4])
    getattr(model, name)(*data, **options)

    for moment in itertools.count():
        calls = itertools.count()

        # Python raises KeyboardInterrupt as a function is entered, or as one in C returns.
        def interrupt(frame, event, _, calls=calls, moment=moment):
            is_ours = frame.f_code.co_filename.endswith(("trainer.py", "steps.py", "batching.py"))
            is_ours &= not frame.f_code.co_flags & inspect.CO_GENERATOR  # Closing one swallows it.
            if is_ours and event in ("call", "c_return") and next(calls) == moment:
                raise KeyboardInterrupt

        before = model.get_weights()
        try:
            sys.setprofile(interrupt)
            getattr(model, name)(*data, **options)
            break
        except KeyboardInterrupt:
            for old, new in zip(before, model.get_weights(), strict=True):
                np.testing.assert_allclose(
                    new, old, atol=0.3 if "fit" in name or "train" in name else 0
                )
            assert model.optimizer.iterations.numpy() > 0
        finally:
            sys.setprofile(None)
    assert moment > 20
