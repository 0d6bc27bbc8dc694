import numpy as np
import pytest

from convolt.evaluation.metrics import compute_average_precision


def test_average_precision_with_tie_matches_known_value():
    scores, is_positive = np.array([0.9, 0.8, 0.8, 0.5, 0.1]), np.array([1, 1, 0, 1, 0], bool)
    assert compute_average_precision(scores, is_positive) == pytest.approx((1 + 2 / 3 + 3 / 4) / 3)
