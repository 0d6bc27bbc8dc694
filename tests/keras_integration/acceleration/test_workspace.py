"""Large temporaries stay in one piece of memory from step to step."""

import gc

import keras
import numpy as np
import pytest
from keras import layers

from convolt.engine import workspace

IMAGES = np.random.default_rng(0).random((200, 32, 32, 3), np.float32)
LABELS = np.arange(200) % 4


def build_wide_cnn():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(IMAGES.shape[1:])])
    for _ in range(2):
        model.add(layers.Conv2D(32, 3, padding="same", activation="relu"))
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(4, activation="softmax"))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.fixture
def allocations(monkeypatch):
    gc.collect()
    workspace.clear_workspace()
    made, allocate = [], workspace._allocate_workspace
    monkeypatch.setattr(
        workspace, "_allocate_workspace", lambda *asked: made.append(asked) or allocate(*asked)
    )
    return made


def test_workspace_is_allocated_once_per_fit_with_same_results(allocations, monkeypatch):
    kept = build_wide_cnn()
    kept.fit(IMAGES, LABELS, 50, epochs=2, shuffle=False, verbose=0)
    assert len(allocations) == 1
    weights = kept.get_weights()
    del kept
    gc.collect()
    assert not workspace._cached_workspaces

    monkeypatch.setattr(workspace, "compute_buffer_sizes", lambda program: ())
    afresh = build_wide_cnn()
    afresh.fit(IMAGES, LABELS, 50, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_equal(weights, afresh.get_weights())


def test_workspace_is_kept_across_batch_calls(allocations):
    model = build_wide_cnn()
    first, second = (model.predict_on_batch(IMAGES[:50]) for _ in range(2))
    assert len(allocations) == 1
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, model(IMAGES[:50]), atol=1e-6)


def test_large_batches_in_reused_buffers_keep_their_rows():
    rows = np.random.default_rng(0).random((43, 1 << 17))
    model = keras.Sequential([keras.Input(rows.shape[1:]), layers.Identity()])
    np.testing.assert_array_equal(model.predict(rows, 8, verbose=0), rows.astype(np.float32))
