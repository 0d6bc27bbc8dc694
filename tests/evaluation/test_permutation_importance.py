from types import SimpleNamespace

import numpy as np
import pytest

from convolt.evaluation.permutation_importance import compute_permutation_importance


def test_permutation_importance_of_linear_model_is_twice_each_terms_variance():
    inputs, weights = np.random.default_rng(0).normal(size=(3000, 3)), np.array([0, 1, 2])
    model = SimpleNamespace(predict_on_batch=lambda batch: batch @ weights)
    columns = {name: slice(index, index + 1) for index, name in enumerate("abc")}
    importance = compute_permutation_importance(
        model, inputs, inputs @ weights, columns, lambda a, b: -np.mean((a - b) ** 2)
    )
    assert list(importance) == ["c", "b", "a"]
    assert importance == pytest.approx({"c": 8, "b": 2, "a": 0}, rel=0.1)
