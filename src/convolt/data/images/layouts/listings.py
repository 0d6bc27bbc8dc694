"""Matches the rows of a table to the image files that they name."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from convolt.data.dataset import SkippedInput
from convolt.data.images.layouts.directories import group_by_split
from convolt.data.images.layouts.label_columns import read_split_column
from convolt.data.images.layouts.manifest import ImageManifest, ManifestEntry
from convolt.data.io.files import IMAGE_SUFFIXES, DataFile
from convolt.data.io.table import Table
from convolt.data.raw_dataset import parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list, sort_unique_names


class ImageIndex:
    """Finds files by any path suffix, with or without the extension, ignoring letter case."""

    def __init__(self, images: Sequence[DataFile]) -> None:
        self._images = images

    def find_files(self, cell: str) -> list[DataFile]:
        path = _normalize_path(cell)
        if files := self._files_by_key.get(path):
            return files
        # The path may be from another machine. If its directory exists here, the file is missing.
        *parents, name = path.split("/")
        files = self._files_by_key.get(name, [])
        if not parents or parents[-1] not in self._directory_names:
            return files
        return [file for file in files if _get_directory_name(file) == parents[-1]]

    @functools.cached_property
    def _directory_names(self) -> set[str]:
        return set(map(_get_directory_name, self._images))

    @functools.cached_property
    def _files_by_key(self) -> dict[str, list[DataFile]]:
        index: dict[str, list[DataFile]] = {}
        for file in self._images:
            parts = _normalize_path(file.name).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {ending, ending.removesuffix(file.suffix)}:
                    index.setdefault(key, []).append(file)
        # Spreadsheets drop the leading zeros of numeric ids. An exact name takes precedence.
        unpadded: dict[str, list[DataFile]] = {}
        for key, files in index.items():
            if key.startswith("0") and key.isdecimal():
                unpadded.setdefault(key.lstrip("0") or "0", []).extend(files)
        return unpadded | index


@dataclass(frozen=True)
class ImageListing:
    """A table with a column of file names."""

    table: Table
    index: ImageIndex
    file_column: str
    split_column: str | None = None
    row_splits: Sequence[str] = ()
    """Each row's split name; empty for a row that `split_column` assigns to none."""

    @classmethod
    def detect(cls, table: Table, index: ImageIndex, target: str | None) -> ImageListing | None:
        """None unless at least half of the rows name distinct images."""
        if len(table.columns) > 1000:
            return None
        fractions = {name: _compute_match_fraction(table, name, index) for name in table.columns}
        file_column = max(fractions, key=fractions.__getitem__)
        if fractions[file_column] < 0.5:
            return None
        return cls(table, index, file_column, *read_split_column(table, target))

    @property
    def split_name(self) -> str | None:
        """The split that the table's file name gives, as in `train.csv`."""
        return parse_split_name(PurePosixPath(self.table.name).name)

    @property
    def candidate_columns(self) -> list[str]:
        """The columns that could contain labels."""
        used = (self.file_column, self.split_column)
        return [name for name in self.table.columns if name not in used]

    def build_manifest(self, labels: Sequence[str] | None = None) -> ImageManifest:
        """The listed files, in row order. Without a split column, directories give the split."""
        table, name = self.table, self.table.name
        labels = [""] * len(table) if labels is None else labels
        splits = self.row_splits or [self.split_name or "train"] * len(table)
        manifest = ImageManifest(notes=list(table.notes))
        entries, reason = manifest.entries, f"no label in {name}"
        for cell, label, split in zip(table.get_ids(self.file_column), labels, splits, strict=True):
            if not split:
                manifest.skipped.append(SkippedInput(cell, f"in no split in {name}"))
            elif not (file := self._find_file(cell, split)):
                manifest.skipped.append(SkippedInput(cell, f"listed in {name}, but not found"))
            elif entries.setdefault(file, ManifestEntry(split, label, reason)).label != label:
                raise ConvoltError(
                    f"{name} labels {cell!r} both {str(entries[file].label)!r} and {str(label)!r}. "
                    "An image has one class: multi-label classification and object detection are "
                    "not supported."
                )
            elif (first_split := entries[file].split_name) != split:
                raise ConvoltError(f"{name} assigns {cell!r} to both {first_split} and {split}.")
        if missing := sort_unique_names(set(labels) - {"", *manifest.get_labels()}):
            classes = format_name_list(missing, len(missing))
            manifest.notes.append(f"No image of {classes} in {name} was found.")
        if self.split_column:
            manifest.notes.append(f"The split is from column {self.split_column!r} of {name}.")
        else:
            by_split = group_by_split(list(entries), manifest, strict=False)
            table_split = self.split_name if len(by_split) == 1 else None
            manifest.entries = {
                file: entries[file]._replace(split_name=table_split or split)
                for split, files in by_split.items()
                for file, _ in files
            }
        return manifest

    def _find_file(self, cell: str, split_name: str) -> DataFile | None:
        files = self.index.find_files(cell)
        if len(files) > 1:
            exact = [file for file in files if file.name.endswith(cell)]
            in_split = [f for f in exact or files if parse_split_name(f.name) == split_name]
            if len(files := in_split or exact) != 1:
                raise ConvoltError(
                    f"{self.table.name} lists {cell!r}, which matches several files. "
                    "Include its directory."
                )
        return files[0] if files else None


def has_image_names(table: Table) -> bool:
    """Whether some column contains file names with an image extension."""
    columns = (name for name in table.columns[:20] if not table.is_numeric(name))
    cells = (table.get_distinct_values(name)[0] for name in columns)
    return any(PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES for cell in cells)


def _get_directory_name(file: DataFile) -> str:
    return PurePosixPath(file.name).parent.name.casefold()


def _normalize_path(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./").casefold()


def _compute_match_fraction(table: Table, column: str, index: ImageIndex) -> float:
    """The fraction of sampled rows that name a distinct file."""
    cells = table.get_ids(column)[:: 1 + len(table) // 200]
    paths = set(map(_normalize_path, cells))
    return sum(bool(index.find_files(path)) for path in paths) / len(cells)
