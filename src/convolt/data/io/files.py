"""Lists directories and zip archives as one flat sequence of files."""

import os
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import IO

from convolt.errors import ConvoltError
from convolt.utils.text import get_natural_sort_key

MAX_ARCHIVE_BYTES = 200 * 2**30
MAX_ARCHIVE_MEMBERS = 2_000_000
# Data compresses well (a pixel CSV about tenfold); only a zip bomb reaches this ratio and size.
MAX_ARCHIVE_RATIO, MIN_RATIO_CHECK_BYTES = 200, 2**30

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".heic", ".heif", ".ppm", ".pgm", ".pbm"}
)
_IGNORED_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclass(frozen=True, slots=True)
class DataFile:
    """A file on disk or in an archive. `name` is for display, and has forward slashes.

    `path` is relative to `directory` or to `archive`. To save memory, the files of a listing share
    one `directory` string, and `path` is usually the same object as `name`.
    """

    name: str
    path: str
    directory: str = ""
    archive: zipfile.ZipFile | None = None

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> DataFile:
        return cls(Path(path).as_posix(), str(Path(path).absolute()))

    @property
    def location(self) -> str:
        """A string, because constructing a `Path` is slower than the `stat` call."""
        return self.directory + self.path

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The extension in lower case, not counting a final `.gz`."""
        stem, dot, suffix = self.base_name.lower().removesuffix(".gz").rpartition(".")
        return dot + suffix if stem else ""

    def open(self) -> IO[bytes]:
        if self.archive:
            return self.archive.open(self.path)
        return open(self.location, "rb")  # noqa: PTH123

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def get_signature(self) -> tuple[int, ...]:
        """The size, followed by the timestamps or the CRC, which change with the content."""
        if self.archive:
            member = self.archive.getinfo(self.path)
            return member.file_size, member.CRC
        status = os.stat(self.location)  # noqa: PTH116
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def list_files(
    path: Path,
    directory_filter: Callable[[str], object] = bool,
    directories: set[str] | None = None,
) -> Iterator[DataFile]:
    """The visible files under a directory or in a zip, named relative to it, in natural order.

    `directory_filter` selects, by name, the immediate subdirectories of `path` to descend into.
    `directories` receives the names of all visible directories, including empty ones.
    """
    directories = set() if directories is None else directories
    if path.is_dir():
        return _walk_directory(
            f"{path.absolute()}{os.sep}", "", frozenset(), directory_filter, directories
        )
    return iter(
        sorted(
            _list_archive_members(path, directories),
            key=lambda file: get_natural_sort_key(file.name),
        )
    )


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _walk_directory(
    root: str,
    relative_path: str,
    ancestors: frozenset[Path],
    directory_filter: Callable[[str], object],
    directories: set[str],
) -> Iterator[DataFile]:
    """Yields the files lazily. Symbolic links are followed unless they form a cycle."""
    directory = Path(root, relative_path)
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    directories.add(_normalize_unicode(relative_path.removesuffix("/")))
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name))
    except OSError as error:
        raise ConvoltError(f"Cannot list the directory {directory}: {error.strerror}.") from error
    for entry in entries:
        if is_ignored_file(entry.name):
            continue
        path = relative_path + entry.name
        if entry.is_dir():
            if relative_path or directory_filter(entry.name):
                yield from _walk_directory(
                    root, path + "/", ancestors | {resolved}, directory_filter, directories
                )
        elif entry.is_file() or entry.is_symlink():
            yield DataFile(_normalize_unicode(path), path, root)


def _list_archive_members(path: Path, directories: set[str]) -> Iterator[DataFile]:
    try:
        archive = zipfile.ZipFile(path.absolute())
    except (OSError, zipfile.BadZipFile) as error:
        with DataFile.from_path(path).open() as stream:
            raise build_format_error(path.name, "a zip archive", stream.read(512)) from error
    members = archive.infolist()
    uncompressed_bytes = sum(member.file_size for member in members)
    ratio_limit = max(MIN_RATIO_CHECK_BYTES, MAX_ARCHIVE_RATIO * path.stat().st_size)
    if (
        uncompressed_bytes > min(MAX_ARCHIVE_BYTES, ratio_limit)
        or len(members) > MAX_ARCHIVE_MEMBERS
    ):
        raise ConvoltError(
            f"{path.name} unpacks to {len(members):,} files of {uncompressed_bytes / 2**30:.1f} GB."
            f" The limit is {MAX_ARCHIVE_MEMBERS:,} files, {MAX_ARCHIVE_BYTES // 2**30} GB and "
            f"{MAX_ARCHIVE_RATIO} times the archive's size. If you trust it, unpack it first."
        )
    for member in members:
        # Windows path rules cover both kinds of slash, and drive letters.
        member_path = PureWindowsPath(_decode_member_name(member))
        if member_path.anchor or ".." in member_path.parts:
            raise ConvoltError(
                f"{path.name} contains the path {member.filename!r}, which escapes the archive. "
                "Recreate the zip from inside the data directory."
            )
        if member.flag_bits & 1:
            raise ConvoltError(f"{path.name} is protected by a password. Unpack it first.")
        is_directory = member.filename.endswith(("/", "\\"))
        visible = list(takewhile(lambda part: not is_ignored_file(part), member_path.parts))
        is_listed = not is_directory and len(visible) == len(member_path.parts)
        # Directory entries are optional, so a directory may occur only in a hidden file's path.
        directories.add(_normalize_unicode("/".join(visible[:-1] if is_listed else visible)))
        if is_listed:
            yield DataFile(
                _normalize_unicode(member_path.as_posix()), member.filename, archive=archive
            )


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so, and Python reads them as CP437."""
    try:
        return member.filename.encode("cp437").decode("utf-8")
    except UnicodeError:
        return member.filename


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _normalize_unicode(name: str) -> str:
    """macOS stores `é` as two characters; a class must have one name on every system."""
    return unicodedata.normalize("NFC", name)


def is_web_page(header: bytes) -> bool:
    return header.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<head", b"<?xml"))


def build_format_error(name: str, expected: str, header: bytes) -> ConvoltError:
    """The error for a file that is not in the `expected` format. `header` is its first bytes."""
    if is_web_page(header):
        cause = "it is an HTML page, probably from a failed download"
    else:
        cause = "it is damaged, truncated or of another format" if header else "it is empty"
    return ConvoltError(f"{name} is not {expected}: {cause}. Download or save it again.")


def resolve_existing_path(path: str | os.PathLike[str]) -> Path:
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on a name like `~x.png`)
    if not os.fspath(path) or not expanded.exists():
        raise ConvoltError(f"There is no file or directory {os.fspath(path)!r}.")
    return expanded
