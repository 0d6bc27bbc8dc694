"""Reads IDX, the file format of MNIST and similar data sets."""

import gzip
import math
import re
import struct
import zlib
from typing import IO, cast

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.files import DataFile, build_format_error
from convolt.errors import ConvoltError

MAX_ARRAY_BYTES = 4 * 2**30

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"idx\d(-\w+)?(\.gz)?$|\.idx(\.gz)?$|-ubyte(\.gz)?$", re.IGNORECASE)


def is_idx(file: DataFile) -> bool:
    return _NAME.search(file.name) is not None


def read_idx(file: DataFile) -> Array:
    """The array in an IDX file, gzipped or not: browsers decompress downloads and keep the name."""
    with file.open() as stream:
        header = stream.read(512)
        stream.seek(0)
        content = gzip.GzipFile(fileobj=stream) if header.startswith(b"\x1f\x8b") else stream
        try:
            return _parse_idx(cast(IO[bytes], content), file.name)
        except (OSError, EOFError, KeyError, ValueError, struct.error, zlib.error) as error:
            raise build_format_error(file.name, "an IDX file", header) from error


def _parse_idx(stream: IO[bytes], name: str) -> Array:
    zeros, type_code, rank = struct.unpack(">HBB", stream.read(4))
    if zeros or not rank:
        raise ValueError("wrong magic number")
    dtype = np.dtype(_TYPES[type_code])
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    size = math.prod(shape) * dtype.itemsize
    check_array_size(name, size)
    # Reading one extra byte reaches EOF, where gzip verifies its checksum.
    values = np.frombuffer(stream.read(size + 1), dtype).reshape(shape)
    return values.astype(dtype.newbyteorder("="), copy=False)


def check_array_size(name: str, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ConvoltError(
            f"{name} has {size / 2**30:,.1f} GB of values, and the limit for one file is "
            f"{MAX_ARRAY_BYTES // 2**30} GB. Image files in directories have no such limit."
        )
