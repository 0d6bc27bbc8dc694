"""Warnings about mistakes that Keras accepts. The checks change neither the data nor the model.

Arrays are read before the first step. Of a generator or dataset, only the first batch is read, as
it is passed to the model. An inconclusive check logs nothing.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight

from convolt.keras_integration.array_utils import has_nan, sample_rows, to_dense_arrays
from convolt.keras_integration.diagnostics.label_checks import check_labels
from convolt.keras_integration.diagnostics.pipeline_monitor import PipelineMonitor
from convolt.keras_integration.model_introspection import has_path_to_weights
from convolt.utils.logging import logger

_SCALE_PRESERVING_LAYERS = (
    *("InputLayer", "Flatten", "Reshape", "Permute", "Dropout", "SpatialDropout", "GaussianNoise"),
    *("ZeroPadding", "Cropping", "CenterCrop", "Resizing", "Random", "MaxPooling"),
    "AveragePooling",
)
_RESCALING_LAYERS = ("Rescaling", "Normalization", "BatchNormalization", "LayerNormalization")
_NAN_WARNING = (
    "the input holds NaN, which propagates to the weights. Drop those rows, or fill them in."
)

_logged_messages: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class DiagnosticsSession:
    """The checks of one call of `fit`."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._model = model
        self._arguments = arguments
        self._training_scales: list[tuple[float, float] | None] = []
        self._unchecked_modes = (
            {"train"} if arguments.get("validation_data") is None else {"train", "test"}
        )
        self._has_nan = False
        is_convolt_loader = type(arguments.get("x")).__module__.startswith("convolt.")
        is_monitored = self._is_stream() and not is_convolt_loader
        self._pipeline = PipelineMonitor(self.warn_once) if is_monitored else None

    def record_fetch(self, mode: str, request_time: float, is_idle: Callable[[], bool]) -> None:
        """Times a training batch that comes from user code, which could be made faster."""
        if mode == "train" and self._pipeline:
            self._pipeline.record_fetch(request_time, time.perf_counter(), is_idle())

    def check_training_arrays(self) -> None:
        """Check the training data now, if it was given as arrays."""
        given = self._arguments
        if not self._is_stream():
            self.check_batch("train", (given["x"], given.get("y"), given.get("sample_weight")))

    def check_batch(self, mode: str, data: Any) -> None:
        """Check the first training data and the first validation data of the call."""
        if mode not in self._unchecked_modes:
            return
        self._unchecked_modes.discard(mode)
        # Keras validates unusual data itself, so a failed check must not stop the script.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            x, y, weights = unpack_x_y_sample_weight(data)
            inputs = to_dense_arrays(keras.tree.flatten(x))
            if mode == "test":
                self._warn_all(self._check_validation_inputs(inputs))
                return
            self._warn_all(self._check_training_inputs(inputs))
            validation = self._arguments.get("validation_data")
            if isinstance(validation, tuple | list):
                self.check_batch("test", validation)
            is_split = validation is None and bool(self._arguments.get("validation_split"))
            self._warn_all(check_labels(self._model, x, y, weights is not None, is_split))

    def check_history(self, history: Any) -> None:
        """A user-defined model may handle NaN, and its loss shows whether it did."""
        if self._has_nan and math.isnan(history.history.get("loss", [0])[-1]):
            self.warn_once(_NAN_WARNING)

    def warn_once(self, message: str) -> None:
        if message not in (logged := _logged_messages.setdefault(self._model, set())):
            logged.add(message)
            logger.warning(message)

    def _warn_all(self, messages: Iterator[str]) -> None:
        for message in messages:
            self.warn_once(message)

    def _is_stream(self) -> bool:
        x = self._arguments.get("x")
        return not (hasattr(x, "shape") or isinstance(x, list | tuple | dict))

    def _check_training_inputs(self, inputs: list[np.ndarray]) -> Iterator[str]:
        self._training_scales = [_measure_scale(array) for array in inputs]
        for index, array in enumerate(inputs):
            if has_path_to_weights(
                self._model, index, _SCALE_PRESERVING_LAYERS
            ) and _is_unscaled_image(array):
                yield (
                    "the pixels run from 0 to 255 and the model does not scale them, so it will "
                    "learn badly. Divide them by 255, or begin with layers.Rescaling(1 / 255)."
                )
            if has_nan(array):
                self._has_nan = True
                if has_path_to_weights(
                    self._model, index, _SCALE_PRESERVING_LAYERS + _RESCALING_LAYERS
                ):
                    yield _NAN_WARNING

    def _check_validation_inputs(self, inputs: list[np.ndarray]) -> Iterator[str]:
        for training, validation in zip(
            self._training_scales, map(_measure_scale, inputs), strict=True
        ):
            if training and validation:
                ratios = np.divide(training, validation)
                if ratios.min() > 10 or ratios.max() < 0.1:
                    yield (
                        "training and validation data are on different scales (values reach "
                        f"{training[1]:.3g} and {validation[1]:.3g}). Scale both in the same way."
                    )


def _measure_scale(array: np.ndarray) -> tuple[float, float] | None:
    """The typical and the largest magnitude. An outlier moves only one of them."""
    magnitudes = np.abs(sample_rows(array).astype(float))
    magnitudes = magnitudes[magnitudes > 0]
    return (
        (float(np.median(magnitudes)), float(magnitudes.max())) if magnitudes.size >= 16 else None
    )


def _is_unscaled_image(array: np.ndarray) -> bool:
    values = sample_rows(array)
    if values.min() < 0 or not 128 <= values.max() <= 255:
        return False
    if array.ndim == 4:
        return array.shape[-1] in (1, 3, 4) and min(array.shape[1:3]) >= 8
    # Grey or flattened images must be distinguished from tables and signals.
    is_integral = bool(np.all(values == np.round(values)))
    return is_integral and math.prod(array.shape[1:]) >= 14 * 14 and bool(values.max() >= 250)
