"""Load a model whose lambdas were compiled by another version of Python.

Keras stores a lambda as bytecode, and another version's bytecode crashes the interpreter.
"""

import base64
import json
import opcode
import struct
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from convolt.errors import ConvoltError

_CONFIG_FILE = "config.json"
# A marshalled code object since Python 3.11: a type byte and five integers, then the type byte and
# the length of its bytecode. Earlier versions have more integers.
_CODE_HEADER = struct.Struct("<21xBI")
_MARSHAL_REFERENCE_FLAG = 0x80
_OPCODE_NAMES = {number: name for name, number in opcode.opmap.items()}

type ModelRebuilder = Callable[[], keras.Model | None]
"""Rebuilds the model from its source file, or returns None if there is none."""


@contextmanager
def recompile_lambdas(path: Path, rebuild_model: ModelRebuilder) -> Iterator[Path]:
    """Yield the path of the saved model with each lambda's bytecode from `rebuild_model()`."""
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read(_CONFIG_FILE))
        stored_lambdas = list(_iterate_lambdas(config["config"]))
        if not stored_lambdas:
            yield path
            return
        # Keras emits a warning for each lambda that it serializes.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            rebuilt = keras.saving.serialize_keras_object(rebuild_model())
        rebuilt_lambdas = list(_iterate_lambdas(rebuilt and rebuilt["config"]))
        if len(rebuilt_lambdas) != len(stored_lambdas):
            raise ConvoltError(
                f"{path} has lambdas that another version of Python compiled. To recompile them, "
                "put a model.py beside it whose build(input_shape, classes) returns the "
                "model that was given to training."
            )
        # Keep the stored defaults and closures: they are the values that training used.
        for old, new in zip(stored_lambdas, rebuilt_lambdas, strict=True):
            if "code" in old:
                old["code"] = new["code"]
            else:
                old["value"][0] = new["value"][0]
        with tempfile.TemporaryDirectory() as directory:
            archive.extractall(directory)
            Path(directory, _CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
            yield Path(directory)


def check_lambda_bytecode(path: Path) -> None:
    """Raise if the saved model has a lambda that this version of Python did not compile."""
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read(_CONFIG_FILE))
    for function in _iterate_lambdas(config["config"]):
        encoded = function["code"] if "code" in function else function["value"][0]
        if not is_native_bytecode(base64.b64decode(encoded)):
            raise ConvoltError(
                f"{path} has a lambda that another version of Python compiled, and Python "
                f"{sys.version_info.major}.{sys.version_info.minor} cannot run its bytecode. "
                "Build the model from its source in this Python, call "
                f"model.load_weights({path.name!r}), and save it again."
            )


def is_native_bytecode(marshalled: bytes) -> bool:
    """Whether a marshalled code object decodes in this interpreter's instruction set.

    It has no version number, and `marshal.loads` itself can crash on it. Each release renumbers
    opcodes and resizes inline caches, which are stored as zeros after their instruction.
    """
    type_code, length = _CODE_HEADER.unpack_from(marshalled)
    if type_code & ~_MARSHAL_REFERENCE_FLAG != ord("s"):
        return False
    bytecode = marshalled[_CODE_HEADER.size :][:length]
    cache_sizes: dict[str, int] = vars(opcode)["_inline_cache_entries"]
    names, offset = set(), 0
    while offset < len(bytecode):
        name = _OPCODE_NAMES.get(bytecode[offset], "CACHE")
        end = offset + 2 * (1 + cache_sizes.get(name, 0))
        if name == "CACHE" or any(bytecode[offset + 2 : end]):
            return False
        names.add(name)
        offset = end
    return offset == length and {"RESUME", "RETURN_VALUE"} <= names


def _iterate_lambdas(config: Any) -> Iterator[dict[str, Any]]:
    match config:
        case {"class_name": "__lambda__", "config": function}:
            yield function
        case dict():
            yield from _iterate_lambdas(list(config.values()))
        case list() | tuple():
            for part in config:
                yield from _iterate_lambdas(part)
