"""Which layers of a model run on Convolt's kernels, and why."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from convolt.errors import ConvoltError
from convolt.keras_integration.lifecycle import load_keras
from convolt.keras_integration.state import integration
from convolt.utils.tables import print_table

if TYPE_CHECKING:
    from convolt.engine import Decision

_BATCH_SIZE = 32  # Keras's default.
_NO_KERNEL = "it has no kernel of its own"


@dataclass(frozen=True)
class LayerDecision:
    """Where one layer runs. A layer inside another is named `outer/inner`."""

    layer: str
    kind: str
    accelerated: bool
    reason: str


class _Explanation(list[LayerDecision]):
    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """A notebook shows a cell's value, which would repeat the table printed above it."""
        accelerated_count = sum(row.accelerated for row in self)
        printer.text(f"{accelerated_count} of {len(self)} layers run on Convolt's kernels.")


def explain(model: Any, x: Any = None) -> list[LayerDecision]:
    """Print and return, per layer, whether it trains on Convolt's kernels or on XLA, and why.

    `x` is one batch of inputs. Only a model that does not know its input shape needs it.
    """
    keras = load_keras()
    if not isinstance(model, keras.Model):
        raise ConvoltError(f"explain() takes a Keras model, but got a {type(model).__name__}.")
    disabled_reason = _get_disabled_reason(model)
    decisions = [] if disabled_reason else _list_decisions(model, x)
    layers = dict(_iterate_named_layers(model))
    decisions_by_layer: dict[str, list[Decision]] = {path: [] for path in layers}
    for decision in decisions:
        decisions_by_layer.setdefault(
            _find_owner_layer(decision.scope, layers) or model.name, []
        ).append(decision)
    rows = [
        LayerDecision(
            layer=path,
            kind=type(layers.get(path, model)).__name__,
            accelerated=any(decision.accelerated for decision in layer_decisions),
            reason=disabled_reason or _join_reasons(layer_decisions),
        )
        for path, layer_decisions in decisions_by_layer.items()
        if layer_decisions or not _list_sublayers(layers[path])
    ]
    _print_table(rows)
    return _Explanation(rows)


def _get_disabled_reason(model: Any) -> str | None:
    if not integration.is_enabled_for_model(model):
        return "Convolt is off for this model: call convolt.enable(), then compile it"
    if model.compiled and (model.run_eagerly or not model.jit_compile):
        return "the model runs eagerly (run_eagerly=True or jit_compile=False)"
    return None


def _list_decisions(model: Any, x: Any) -> list[Decision]:
    import jax
    import keras

    from convolt import engine

    x = _build_example_input(model) if x is None else keras.tree.map_structure(jax.numpy.asarray, x)
    if not model.built:
        with keras.StatelessScope():
            model(x)
    options = {"training": True} if model._call_has_training_arg else {}

    def forward(trainable: Any, non_trainable: Any, x: Any) -> Any:
        return model.stateless_call(trainable, non_trainable, x, return_losses=True, **options)

    state = model._get_jax_state(trainable_variables=True, non_trainable_variables=True)
    decisions = engine.list_decisions(forward, *state, x)
    return [each for each in decisions if each.reason is not engine.DecisionReason.NO_MATCH]


def _build_example_input(model: Any) -> Any:
    """Zeros in the shape that the model declares, or that it was built on."""
    import keras

    from convolt.keras_integration.model_introspection import get_functional_graph

    def build_zeros(shape: tuple[int | None, ...], dtype: str | None = None) -> Any:
        if None in shape[1:]:
            raise ConvoltError(
                f"{model.name} takes inputs of any size {shape}, and the kernels depend on the "
                "size. Pass one batch: convolt.explain(model, x[:32])"
            )
        return keras.ops.zeros((shape[0] or _BATCH_SIZE, *shape[1:]), dtype)

    if graph := get_functional_graph(model):
        inputs = graph._inputs_struct
        return keras.tree.map_structure(
            lambda tensor: build_zeros(tensor.shape, tensor.dtype), inputs
        )
    if shapes := model._build_shapes_dict:
        return keras.tree.map_shape_structure(build_zeros, next(iter(shapes.values())))
    raise ConvoltError(
        f"{model.name} does not know its input shape yet. "
        "Pass one batch: convolt.explain(model, x[:32])"
    )


def _list_sublayers(layer: Any) -> list[Any]:
    """The layers inside this one that are listed: not inputs, nor an RNN's cell."""
    import keras

    if isinstance(layer, keras.layers.RNN):
        return []
    sublayers = getattr(layer, "layers", None) or layer._flatten_layers(False, recursive=False)
    return [inner for inner in sublayers if not isinstance(inner, keras.layers.InputLayer)]


def _iterate_named_layers(outer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in _list_sublayers(outer):
        yield prefix + layer.name, layer
        yield from _iterate_named_layers(layer, f"{prefix}{layer.name}/")


def _find_owner_layer(scope: str, layers: dict[str, Any]) -> str | None:
    """The innermost layer whose names appear, in order, in a JAX name stack."""

    def is_within(path: str) -> bool:
        names = iter(scope.split("/"))
        return all(name in names for name in path.split("/"))

    return max(filter(is_within, layers), key=lambda path: path.count("/"), default=None)


def _join_reasons(decisions: list[Decision]) -> str:
    return "; ".join(dict.fromkeys(each.message for each in decisions)) or _NO_KERNEL


def _print_table(rows: list[LayerDecision]) -> None:
    table = [("Layer", "Type", "Runs on", "Why")]
    table += [(r.layer, r.kind, "Convolt" if r.accelerated else "XLA", r.reason) for r in rows]
    print_table(table)
