"""A disk cache of preprocessed images, so that each file is decoded once.

An entry is one image with a checksum, keyed by the path, size and timestamps of its file. An entry
that is missing, corrupt, evicted or unwritable is a cache miss, and the file is decoded again.
"""

import hashlib
import io
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import PIL

from convolt.data.dataset import Array
from convolt.data.images.preprocessing import read_images
from convolt.data.io.files import DataFile
from convolt.errors import ConvoltError
from convolt.utils.cache_paths import get_cache_directory

DEFAULT_CACHE_GB = 20
_FORMAT = 1
_BLOCK_BYTES = 4096
_ENTRY_NAME_DTYPE = np.dtype("S24")


class FileReader(Protocol):
    """Reads a file as uint8 of a fixed shape. Its `repr` has every setting, and keys the cache."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read_file(self, file: DataFile) -> Array: ...


class ImageCache:
    """The entries of one set of files for one `reader`."""

    def __init__(self, files: Sequence[DataFile], reader: FileReader) -> None:
        self.reader = reader
        first = files[0]
        root = first.archive.filename if first.archive else first.directory
        identity = _compute_digest(_FORMAT, PIL.__version__, reader, root)
        # The directory name includes the entry size, so its total size needs no `stat` calls.
        entry_bytes = math.ceil((math.prod(reader.shape) + 4) / _BLOCK_BYTES) * _BLOCK_BYTES
        self.directory = get_cache_directory() / "images" / f"{identity}-{entry_bytes}"
        # The sorted names of the entries within the size limit. A set would be 7 times larger.
        self._storable = np.empty(0, _ENTRY_NAME_DTYPE)
        with suppress(OSError):
            self._evict_entries(files, entry_bytes)

    def read_files(self, files: Sequence[DataFile]) -> tuple[Array, dict[int, str]]:
        """The images, and the failure reason for each unreadable row."""
        shape = self.reader.shape
        images, misses = np.empty((len(files), *shape), np.uint8), []
        # An entry is read so quickly that threads would mostly wait for the GIL.
        for row, file in enumerate(files):
            try:
                images[row] = self._read_entry(file)
            except OSError, ValueError:
                misses.append(row)
        if not misses:
            return images, {}
        images[misses], failures = read_images(
            [files[row] for row in misses], self._decode_and_store, shape
        )
        return images, {misses[index]: reason for index, reason in failures.items()}

    def _read_entry(self, file: DataFile) -> Array:
        with self._open_entry(self._get_entry_name(file), "rb") as entry:
            content = memoryview(entry.read())
        if content[:4] != _compute_checksum(content[4:]):
            raise ValueError("the entry is damaged")
        return np.frombuffer(content[4:], np.uint8).reshape(self.reader.shape)

    def _decode_and_store(self, file: DataFile) -> Array:
        # Keyed before reading, so that a concurrent change cannot store stale pixels as current.
        name = self._get_entry_name(file)
        pixels = self.reader.read_file(file)
        if self._is_storable(name):
            # A half-written entry fails its checksum, so the write needs no rename.
            content = pixels.tobytes()
            with suppress(OSError), self._open_entry(name, "wb") as entry:
                entry.write(_compute_checksum(content) + content)
        return pixels

    def _open_entry(self, name: str, mode: str) -> io.FileIO:
        # No `Path`, for the reason that `DataFile.location` gives.
        return io.FileIO(f"{self.directory}/{name}", mode)

    def _is_storable(self, name: str) -> bool:
        encoded_name = os.fsencode(name)
        index = self._storable.searchsorted(encoded_name)
        return bool(index < len(self._storable) and self._storable[index] == encoded_name)

    def _get_entry_name(self, file: DataFile) -> str:
        try:
            return _compute_digest(file.location, file.get_signature())
        except OSError:
            return "missing"

    def _evict_entries(self, files: Sequence[DataFile], entry_bytes: int) -> None:
        """Evicts the entries that `files` do not use, then the least recently used directories."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(self.directory)
        directories = sorted(
            self.directory.parent.glob("*-*[0-9]"), key=lambda path: path.stat().st_mtime
        )
        sizes = {
            path: _count_entries(path) * int(path.name.rpartition("-")[2]) for path in directories
        }
        available = shutil.disk_usage(self.directory).free + sum(sizes.values())
        limit = min(_get_size_limit(), available // 2)
        names = map(self._get_entry_name, files[: limit // entry_bytes])
        self._storable = np.unique(np.fromiter(names, _ENTRY_NAME_DTYPE))
        with os.scandir(self.directory) as entries:
            unused = [entry.name for entry in entries if not self._is_storable(entry.name)]
        sizes[self.directory] = (len(self._storable) + len(unused)) * entry_bytes
        if sum(sizes.values()) > limit:
            for name in unused:
                (self.directory / name).unlink(missing_ok=True)
            sizes[self.directory] -= len(unused) * entry_bytes
        for other in directories:
            if other != self.directory and sum(sizes.values()) > limit:
                shutil.rmtree(other, ignore_errors=True)
                del sizes[other]


class CachedImages:
    """Images that do not fit in memory, indexed like an array."""

    def __init__(self, files: Iterable[DataFile], cache: ImageCache) -> None:
        self._files, self._cache = np.fromiter(files, object), cache
        self.shape: tuple[int, ...] = (len(self), *cache.reader.shape)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, rows: slice | Array) -> Array:
        selected = self._files[rows, ...]
        files = selected.ravel().tolist()
        images, failures = self._cache.read_files(files)
        for row, reason in failures.items():
            raise ConvoltError(f"{files[row].name} changed while it was in use: {reason}.")
        return images.reshape(*selected.shape, *self.shape[1:])


def _get_size_limit() -> int:
    setting = os.environ.get("CONVOLT_IMAGE_CACHE_GB") or DEFAULT_CACHE_GB
    try:
        return max(0, int(float(setting) * 2**30))
    except ValueError, OverflowError:
        raise ConvoltError(f"CONVOLT_IMAGE_CACHE_GB must be a number, not {setting!r}.") from None


def _count_entries(directory: Path) -> int:
    with os.scandir(directory) as entries:
        return sum(1 for _ in entries)


def _compute_digest(*values: object) -> str:
    return hashlib.blake2b(
        ascii(values).encode(), digest_size=_ENTRY_NAME_DTYPE.itemsize // 2
    ).hexdigest()


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4)
