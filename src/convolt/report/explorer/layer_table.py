"""The table of layers, which the page and the terminal both show."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from convolt.keras_integration import LayerDecision, explain
from convolt.report.explorer import layer_costs, layer_descriptions
from convolt.report.formatting import format_shape
from convolt.report.layer_tracing import LayerCall

# The engine's choices can depend on the batch size; this is the default of `fit`.
_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class LayerRow:
    """One call of one layer. A layer inside another is named `outer/inner`."""

    name: str
    kind: str
    shape: str
    parameters: str
    multiplications: int | None
    receptive_field: str
    accelerated: bool
    reason: str
    description: str
    settings: list[layer_descriptions.LayerSetting]
    sources: list[int]


def build_layer_rows(model: Any, batch: Any, calls: list[LayerCall]) -> list[LayerRow]:
    first, *others = jax.tree.leaves(batch)
    lengths = first.shape[2:] if layer_costs.has_channels_first(calls) else first.shape[1:-1]
    fields = layer_costs.compute_receptive_fields(calls, () if others else lengths)
    decisions = _get_engine_decisions(model, batch)
    rows, seen = [], set()
    for layer_call, field in zip(calls, fields, strict=True):
        name = "/".join(layer_call.path)
        layer_decisions = [
            decision for decision in decisions if f"{decision.layer}/".startswith(f"{name}/")
        ]
        is_shared = id(layer_call.layer) in seen and bool(
            getattr(layer_call.layer, "weights", None)
        )
        seen.add(id(layer_call.layer))
        rows.append(
            LayerRow(
                name=name,
                kind=type(layer_call.layer).__name__,
                shape=", ".join(format_shape(output.shape) for output in layer_call.outputs),
                parameters="shared"
                if is_shared
                else layer_costs.format_parameter_count(layer_call.layer),
                multiplications=layer_costs.count_multiplications(layer_call),
                receptive_field=field,
                accelerated=any(decision.accelerated for decision in layer_decisions),
                reason="; ".join(dict.fromkeys(decision.reason for decision in layer_decisions)),
                description=layer_descriptions.describe_layer(layer_call.layer),
                settings=layer_descriptions.describe_settings(layer_call.layer),
                sources=layer_call.sources,
            )
        )
    return rows


def _get_engine_decisions(model: Any, batch: Any) -> list[LayerDecision]:
    def repeat_sample(array: Any) -> Any:
        # A batch of more than one sample already has the model's fixed batch size.
        return (
            np.repeat(array, _DEFAULT_BATCH_SIZE, axis=0)
            if has_dynamic_batch and len(array) == 1
            else array
        )

    has_dynamic_batch = not any(tensor.shape[0] for tensor in getattr(model, "inputs", None) or ())
    with contextlib.redirect_stdout(io.StringIO()):
        return explain(model, jax.tree.map(repeat_sample, batch))
