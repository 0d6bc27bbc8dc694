"""Reads the user's arrays without copying them, in bounded time."""

from typing import Any

import jax
import numpy as np
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils

_SAMPLE_VALUES = 100_000
_SCAN_BYTES = 200 << 20  # What one core reads in about 20 ms.


def to_dense_arrays(leaves: list[Any]) -> list[np.ndarray]:
    """Each leaf as the array that Keras would read. Empty unless all are dense and in memory."""
    arrays = [array for array in map(_to_dense_array, leaves) if array is not None]
    return arrays if len(arrays) == len(leaves) else []


def sample_rows(array: np.ndarray, values: int = _SAMPLE_VALUES) -> np.ndarray:
    """A strided view of the rows that contains about `values` elements."""
    return array[:: max(1, -(-array.size // values))]


def has_nan(array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return False
    # NumPy has no vector code for half precision, and a file may have to come from disk.
    is_slow = array.itemsize == 2 or isinstance(array.base, np.memmap)
    values = 10 * _SAMPLE_VALUES if is_slow else _SCAN_BYTES // array.itemsize
    return bool(np.isnan(sample_rows(array, values).min()))


def _to_dense_array(data: Any) -> np.ndarray | None:
    if data_adapter_utils.is_pandas_data_frame(data) or data_adapter_utils.is_pandas_series(data):
        table = array_slicing.convert_to_sliceable(data, target_backend="jax")
        data = table.convert_to_jax_compatible(table.array)
    is_dense = isinstance(data, np.ndarray | jax.Array) and data.dtype.kind in "biuf"
    return np.asarray(data) if is_dense else None
