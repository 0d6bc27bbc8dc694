"""Checks that the labels, the output activation and the loss are consistent."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
from keras.src.trainers.compile_utils import CompileLoss

from convolt.keras_integration.array_utils import has_nan, sample_rows, to_dense_arrays
from convolt.keras_integration.model_introspection import (
    get_functional_graph,
    get_output_activation,
)
from convolt.keras_integration.patch_registry import (
    Method,
    Patch,
    PatchFeature,
    Wrap,
    declare_patches,
)

_BINARY = ("binary_crossentropy", "binary_focal_crossentropy")
_ONE_HOT = ("categorical_crossentropy", "categorical_focal_crossentropy")
_SPARSE = ("sparse_categorical_crossentropy",)
_CROSS_ENTROPIES = _BINARY + _ONE_HOT + _SPARSE
_MAX_LABEL_COUNT = 1_000_000

symbolic_outputs_by_loss: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""The model's symbolic outputs, by the compiled loss that was built for them."""


@dataclass(frozen=True)
class SupervisedOutput:
    """One output of a model, with what it is trained against."""

    width: int
    activation: str | None
    loss: str
    options: dict[str, Any]
    labels: np.ndarray


@declare_patches(PatchFeature.DIAGNOSTICS)
def patches() -> Iterator[Patch]:
    yield Wrap(CompileLoss, "build", _wrap_loss_build)


def _wrap_loss_build(original: Method) -> Method:
    @functools.wraps(original)
    def build(loss: Any, y_true: Any, y_pred: Any) -> None:
        symbolic_outputs_by_loss[loss] = keras.tree.map_structure(
            lambda output: keras.KerasTensor(getattr(output, "shape", ())), y_pred
        )
        original(loss, y_true, y_pred)

    return build


def check_labels(model: Any, x: Any, y: Any, is_weighted: bool, is_split: bool) -> Iterator[str]:
    for output in _list_outputs(model, y):
        yield from _check_output_activation(output)
        if has_nan(output.labels):
            yield "the labels hold NaN, which propagates to the weights. Drop those rows."
        elif not is_weighted:  # A label with zero weight may have any value.
            yield from _check_label_range(output)
        if y is not x and output.loss in _BINARY and _is_one_hot(output):
            yield (
                f"each row has one class of {output.width}, but {output.loss} scores them as "
                "separate yes/no questions. Use softmax with categorical_crossentropy."
            )
        if is_split and output.loss in _CROSS_ENTROPIES and _is_sorted_by_class(output.labels):
            yield (
                "the rows are sorted by class, and validation_split takes the last rows without "
                "shuffling. Shuffle x and y together before fit."
            )


def _list_outputs(model: Any, y: Any) -> Iterator[SupervisedOutput]:
    step_modules = {type(model).train_step.__module__, type(model).compute_loss.__module__}
    if not all(module.startswith("keras.") for module in step_modules):
        return
    graph = get_functional_graph(model)
    outputs = graph._outputs_struct if graph else symbolic_outputs_by_loss[model._compile_loss]
    leaves = keras.tree.flatten(outputs)
    if isinstance(y, dict) and graph and not isinstance(outputs, dict):
        y = keras.tree.pack_sequence_as(outputs, [y[name] for name in graph.output_names])
    for path, loss, *_ in model._compile_loss._flat_losses:
        function = getattr(loss, "fn", None)
        if not getattr(function, "__module__", "").startswith("keras."):
            continue
        if len(leaves) == 1:
            index, labels = 0, keras.tree.flatten(y)[0]
        else:
            output, labels = (functools.reduce(operator.getitem, path, of) for of in (outputs, y))
            index = [leaf is output for leaf in leaves].index(True)
        if loss._fn_kwargs.get("axis", -1) == -1 and (arrays := to_dense_arrays([labels])):
            width, activation = leaves[index].shape[-1], get_output_activation(model, index)
            yield SupervisedOutput(width, activation, loss.fn.__name__, loss._fn_kwargs, arrays[0])


def _check_output_activation(output: SupervisedOutput) -> Iterator[str]:
    from_logits = output.options.get("from_logits")
    if output.width == 1 and output.activation == "softmax":
        yield "softmax over one unit is always 1, so the model cannot learn. Use sigmoid."
    elif output.width == 1 and output.loss in _ONE_HOT + _SPARSE:
        yield f"{output.loss} over one unit is always 0. Use binary_crossentropy."
    elif from_logits and output.activation in ("softmax", "sigmoid"):
        yield (
            f"the loss has from_logits=True, but the model ends in {output.activation}, so "
            "its outputs are not logits. Remove one of the two."
        )
    elif output.loss in _CROSS_ENTROPIES and not from_logits and output.activation == "linear":
        activation_name = "sigmoid" if output.loss in _BINARY else "softmax"
        yield (
            f"{output.loss} expects probabilities, but the last layer has no activation. "
            f"Give it {activation_name}, or give the loss from_logits=True."
        )


def _check_label_range(output: SupervisedOutput) -> Iterator[str]:
    labels = sample_rows(output.labels, _MAX_LABEL_COUNT)
    if output.loss in _SPARSE:
        labels = labels[labels != output.options.get("ignore_class")]
        # A sequence's padding may be labelled -1, and hidden by a mask.
        is_sequence = output.labels.size > len(output.labels)
        if output.width > 1 and (
            labels.max() >= output.width or (labels.min() < 0 and not is_sequence)
        ):
            yield (
                f"labels run from {labels.min():g} to {labels.max():g}, but the output's range is "
                f"0 to {output.width - 1}, and JAX scores the others as zero loss. Number the "
                "classes from 0, with one unit for each."
            )
    elif output.loss in _BINARY or output.activation in ("softmax", "sigmoid"):
        # Scaled targets may overshoot slightly, and hinge losses use -1.
        tolerance = 0.01 if output.loss in _BINARY else 0.5
        if "hinge" not in output.loss and (
            labels.min() < -tolerance or labels.max() > 1 + tolerance
        ):
            yield (
                f"labels run from {labels.min():g} to {labels.max():g}, outside the output's "
                f"range of 0 to 1, so {output.loss} does not fit. Rescale them; or, for class "
                "numbers, use softmax with sparse_categorical_crossentropy."
            )


def _is_one_hot(output: SupervisedOutput) -> bool:
    """Whether each row has one class. Over two softmax units, both losses are the same."""
    labels = sample_rows(output.labels, _MAX_LABEL_COUNT)
    if labels.ndim != 2 or len(labels) < 16 or output.width < 3:
        return False
    return bool(np.all((labels == 0) | (labels == 1)) and np.all(labels.sum(axis=1) == 1))


def _is_sorted_by_class(labels: np.ndarray) -> bool:
    labels = sample_rows(labels)
    labels = labels.reshape(len(labels), -1)
    classes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(axis=1)
    fractions = np.unique(classes, return_counts=True)[1] / len(classes)
    changes = np.count_nonzero(classes[1:] != classes[:-1])
    changes_by_chance = len(classes) * (1 - fractions @ fractions)
    return bool(0 < changes == len(fractions) - 1 < changes_by_chance / 5)
