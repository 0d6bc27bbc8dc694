"""Labels and splits from directory names, or labels from file names."""

import functools
import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import PurePosixPath

from convolt.data.dataset import SkippedInput
from convolt.data.images.layouts.manifest import ImageManifest, ManifestEntry
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import parse_split_name
from convolt.data.splitting import compile_pattern, extract_match
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list, sort_unique_names

# A file, and the directories between the current directory and that file.
FileWithParents = tuple[DataFile, tuple[str, ...]]

_SPLIT_DIRECTORY = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)\d?", re.IGNORECASE)
_NO_CLASS_DIRECTORY = "not in a class directory"


def read_class_directories(images: Sequence[DataFile], label_from: str | None) -> ImageManifest:
    manifest = ImageManifest()
    # Cached, so that the files of a class share one entry.
    make_entry = functools.cache(ManifestEntry)
    for split_name, entries in group_by_split(images, manifest).items():
        if label_from:
            expression = compile_pattern(label_from, "--label-from")
            labels = [extract_match(expression, file.name) or "" for file, _ in entries]
            if split_name == "train" and not any(labels):
                raise ConvoltError(
                    f"--label-from {label_from} matches no name. The names are "
                    f"{format_name_list((file.name for file in images), 3)}."
                )
            reason = "--label-from finds no label in its name"
        else:
            labels = [parents[0] if parents else "" for _, parents in _strip_wrappers(entries)]
            reason = _NO_CLASS_DIRECTORY
        for (file, _), label in zip(entries, labels, strict=True):
            manifest.entries[file] = make_entry(split_name, label, reason)
    return manifest


def find_imageless_directories(
    directories: Iterable[str], images: Sequence[DataFile]
) -> tuple[str, ...]:
    """The directories at the level of a class or a split that contain no image at any depth."""
    image_directories = {file.name.rpartition("/")[0] for file in images}
    imageless = _add_ancestors(directories) - _add_ancestors(image_directories)
    if not imageless:
        return ()
    class_ancestors = {""}
    for entries in group_by_split(images, ImageManifest()).values():
        stripped = _strip_wrappers(entries)
        depths = {(file.name.rpartition("/")[0], len(parents)) for file, parents in stripped}
        for directory, depth in depths:
            prefixes = _list_path_prefixes(directory)
            class_ancestors.update(prefixes[: len(prefixes) - depth])
    return sort_unique_names(
        directory for directory in imageless if directory.rpartition("/")[0] in class_ancestors
    )


def group_by_split(
    images: Sequence[DataFile], manifest: ImageManifest, strict: bool = True
) -> dict[str, list[FileWithParents]]:
    """Groups files by the split that their top directory names. Without any, all are `train`.

    Files outside the split directories are reported in `manifest`. Unless `strict`, a top directory
    that names no split puts all files in `train` instead.
    """
    # Cached, so that the files of a directory share one tuple.
    split_path = functools.cache(lambda directory: PurePosixPath(directory).parts)
    entries = _strip_wrappers([(file, split_path(file.name.rpartition("/")[0])) for file in images])
    top_directories = sort_unique_names(parents[0] for _, parents in entries if parents)
    nested = {parents[0] for _, parents in entries if len(parents) > 1}
    split_names = _detect_split_directories(top_directories, nested)
    if not split_names or not (strict or len(split_names) == len(top_directories)):
        return {"train": entries}
    by_split: dict[str, list[FileWithParents]] = {}
    for file, parents in entries:
        if parents and parents[0] in split_names:
            by_split.setdefault(split_names[parents[0]], []).append((file, parents[1:]))
        elif not parents:
            manifest.skipped.append(SkippedInput(file.name, _NO_CLASS_DIRECTORY))
    if others := [top for top in top_directories if top not in split_names]:
        names = format_name_list(others)
        manifest.notes.append(f"Ignored, because they are not train, validation or test: {names}.")
    return by_split


def _detect_split_directories(top_directories: Sequence[str], nested: set[str]) -> dict[str, str]:
    """`train` beside `car` and `bus` is a class, and so is `test tube`."""
    loose = {
        top: name for top in top_directories if (name := parse_split_name(top.rstrip("0123456789")))
    }
    exact = {top: name for top, name in loose.items() if _SPLIT_DIRECTORY.fullmatch(top)}
    split_names = exact if "train" in exact.values() else loose
    trains = [top for top, name in split_names.items() if name == "train"]
    if len(trains) == 1 and trains[0] in nested and (len(split_names) > 1 or nested == set(trains)):
        return split_names
    return split_names if len(set(split_names.values())) == len(top_directories) > 1 else {}


def _strip_wrappers(entries: list[FileWithParents]) -> list[FileWithParents]:
    """Removes leading directories that contain everything. The last stays: it may be a class."""
    while True:
        top_directories = {parents[0] for _, parents in entries if parents}
        # A few images beside a wrapper directory do not make it a class.
        nested_count = sum(len(parents) > 1 for _, parents in entries)
        if len(top_directories) != 1 or 2 * nested_count <= len(entries):
            return entries
        entries = [(file, parents[1:]) for file, parents in entries]


def _add_ancestors(directories: Iterable[str]) -> set[str]:
    return {prefix for directory in directories for prefix in _list_path_prefixes(directory)}


def _list_path_prefixes(directory: str) -> list[str]:
    """`a`, `a/b` and `a/b/c` for `a/b/c`."""
    return list(accumulate(PurePosixPath(directory).parts, posixpath.join))
