import numpy as np
import pytest

from convolt.tasks.classification import compute_class_weights


def test_class_weights_apply_only_to_imbalanced_classes():
    assert compute_class_weights(np.repeat([0, 1], [60, 40]), 2) is None
    labels = np.repeat([0, 1], [90, 10])
    weights = compute_class_weights(labels, 2)
    assert weights[1] / weights[0] == pytest.approx(3)
    assert weights[labels].mean() == pytest.approx(1)
