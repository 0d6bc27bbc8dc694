"""Names for output files and directories that are valid and distinct on every file system."""

import itertools
import ntpath
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from convolt.utils.atomic_write import write_atomically

_FORBIDDEN = r'[\x00-\x1f<>:"/\\|?*]'
# File systems allow 255 bytes. The rest is for a prefix and a number.
_MAX_NAME_BYTES = 240
_MAX_SUFFIX_LENGTH = 10


def assign_directory_names(labels: Sequence[str]) -> list[str]:
    """A different directory name for each label, also where case is ignored.

    A label that is a valid name keeps it. Labels that would collide after their forbidden
    characters are replaced have those percent-encoded, so that the name still identifies the label.
    """
    counts = Counter(_fold_name(sanitize_name(label)) for label in labels)
    preferred = [
        sanitize_name(
            label if counts[_fold_name(sanitize_name(label))] == 1 else _percent_encode(label)
        )
        for label in labels
    ]
    reserved, used = set(map(_fold_name, preferred)), set[str]()
    names = list(preferred)
    for index in sorted(range(len(labels)), key=lambda index: preferred[index] != labels[index]):
        if _fold_name(names[index]) in used:
            candidates = _generate_names(preferred[index], "")
            names[index] = next(name for name in candidates if _fold_name(name) not in reserved)
        reserved.add(_fold_name(names[index]))
        used.add(_fold_name(names[index]))
    return names


def sanitize_name(name: str) -> str:
    """A single path component that Linux, macOS and Windows all accept."""
    name = re.sub(_FORBIDDEN, "_", name)
    if len(os.fsencode(name)) > _MAX_NAME_BYTES:
        suffix = PurePosixPath(name).suffix[:_MAX_SUFFIX_LENGTH]
        byte_count = _MAX_NAME_BYTES - len(os.fsencode(suffix))
        name = os.fsencode(name)[:byte_count].decode(errors="ignore") + suffix
    name = name.strip(" .") or "_"
    return f"_{name}" if ntpath.isreserved(name) else name


class DirectoryWriter:
    """Adds files to a directory, and replaces none."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._paths = {_fold_name(path.name): path for path in directory.iterdir()}

    def add_file(self, name: str, content: bytes) -> None:
        """Write `name`, or `name-2` and so on, unless one of those already has `content`."""
        preferred = PurePosixPath(sanitize_name(name))
        for candidate in _generate_names(preferred.stem, preferred.suffix):
            path = self._paths.setdefault(_fold_name(candidate), self._directory / candidate)
            try:
                # Exclusive creation reserves the name against other processes.
                path.touch(exist_ok=False)
            except FileExistsError:
                has_same_size = path.is_file() and path.stat().st_size == len(content)
                if has_same_size and path.read_bytes() == content:
                    return
                continue
            try:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
            except BaseException:
                path.unlink()
                raise
            return


def _generate_names(stem: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    for number in itertools.count(2):
        yield f"{stem}-{number}{suffix}"


def _fold_name(name: str) -> str:
    """Equal for names that a case- or normalization-insensitive file system treats as one."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def _percent_encode(label: str) -> str:
    return re.sub(rf"{_FORBIDDEN}|^[ .]|[ .]\Z", lambda match: f"%{ord(match[0]):02X}", label)
