"""Recompute batch normalization statistics for the current weights.

Keras keeps moving averages. After few steps they are still dominated by their initial values or by
earlier weights, and a model that fits its training batches then predicts at chance level.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from convolt import engine
from convolt.models.adapters import list_all_layers

# A moving average is up to date once its earlier value has less weight than this.
_MAX_STALE_WEIGHT = 1e-4
# An initial value so large that a batch's contribution is lost in rounding.
_PROBE_VALUE = 2.0**100


def build_batch_norm_recalibrator(
    model: keras.Model, step_count: int
) -> Callable[[Sequence[Any]], None] | None:
    """A function that recomputes the statistics from batches; None if `step_count` is enough."""
    batch_norms = [
        layer
        for layer in list_all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    if all(layer.momentum**step_count < _MAX_STALE_WEIGHT for layer in batch_norms):
        return None
    statistic_ids = {
        id(variable)
        for layer in batch_norms
        for variable in (layer.moving_mean, layer.moving_variance)
    }

    @jax.jit
    @engine.accelerate
    def update_state(trainable: list[Any], non_trainable: list[Any], batch: Any) -> Any:
        return model.stateless_call(trainable, non_trainable, batch, training=True)[1]

    def recalibrate_statistics(batches: Sequence[Any]) -> None:
        variables = model.non_trainable_variables
        trainable = [variable.value for variable in model.trainable_variables]

        def update_statistics(initial_value: float, batch: Any) -> Any:
            non_trainable = [
                np.full(variable.shape, initial_value, variable.dtype)
                if id(variable) in statistic_ids
                else variable.value
                for variable in variables
            ]
            return update_state(trainable, non_trainable, batch)

        # From zero, a forward pass gives (1 - decay) times the batch's statistic. The decay is
        # measured, because a layer may run twice in a pass, or only in inference mode.
        updates = zip(*(update_statistics(0, batch) for batch in batches), strict=True)
        probes = update_statistics(_PROBE_VALUE, batches[0])
        for variable, values, probe in zip(variables, updates, probes, strict=True):
            is_statistic = id(variable) in statistic_ids
            if is_statistic and (decay := np.asarray(probe).max() / _PROBE_VALUE) < 1:
                variable.assign(np.mean(values, axis=0) / (1 - decay))

    return recalibrate_statistics
