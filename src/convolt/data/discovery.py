"""Detects the kind of data that a path or a Python object contains."""

import os
import re
from pathlib import Path
from typing import Any

from convolt.data import array_datasets
from convolt.data.builtin_datasets import FASHION_CLASSES, SAMPLE_NAME, SAMPLE_PATH
from convolt.data.dataset import SkippedInput
from convolt.data.images.decoding.decoder import is_image
from convolt.data.images.layouts.directories import find_imageless_directories
from convolt.data.images.layouts.label_sources import read_image_directory, read_listed_images
from convolt.data.images.layouts.listings import ImageIndex, ImageListing, has_image_names
from convolt.data.io.csv_reader import TABLE_SUFFIXES, read_table
from convolt.data.io.files import (
    IMAGE_SUFFIXES,
    DataFile,
    is_archive,
    list_files,
    resolve_existing_path,
)
from convolt.data.io.idx import is_idx
from convolt.data.io.table import Table
from convolt.data.raw_dataset import RawDataset, RawSplit, parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

_IMAGE_DIRECTORY = re.compile("train|val|test|im(a?g)|photo|pic|batch|part|site", re.IGNORECASE)
_NON_DATA_TABLE = re.compile("submission|readme|licen", re.IGNORECASE)
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
_OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz")


def discover_dataset(
    data: Any, target: str | None = None, label_from: str | None = None, labelled: bool = True
) -> RawDataset:
    """The splits of the data. Tables and arrays are not yet interpreted as images.

    Unless `labelled`, a table of file names needs no usable label column.
    """
    if not isinstance(data, str | os.PathLike):
        return array_datasets.parse_python_data(data)
    if data == SAMPLE_NAME:
        raw = array_datasets.read_array_files([DataFile.from_path(SAMPLE_PATH)])
        return raw.with_class_names(FASHION_CLASSES)
    path = resolve_existing_path(data)
    if path.is_dir() or is_archive(path):
        return _discover_in_directory(path, target, label_from, labelled)
    file = DataFile.from_path(path)
    if is_array_file(file):
        return array_datasets.read_array_files([file, *_find_idx_label_file(path)])
    if is_image(file):
        raise ConvoltError(
            f"{path} is one image. Give the directory that contains the class directories."
        )
    if file.suffix in _SPREADSHEETS:
        raise ConvoltError(f"{path} is not a text table. Save it as 'CSV UTF-8' and try again.")
    if file.suffix in _OTHER_ARCHIVES:
        raise ConvoltError(f"Of archives, only zip can be read. Unpack {path} first.")
    table = read_table(file)
    return _find_listed_images(table, path.parent, target, labelled) or build_table_dataset(
        {"train": table}
    )


def is_array_file(file: DataFile) -> bool:
    return file.suffix in (".npz", ".npy") or is_idx(file)


def _discover_in_directory(
    path: Path, target: str | None, label_from: str | None, labelled: bool
) -> RawDataset:
    directories: set[str] = set()
    files = list(list_files(path, directories=directories))
    array_files, tables, images, other_files = _group_files_by_kind(files)
    # A few images beside data files are illustrations.
    if len(images) < 4:
        if array_files:
            return array_datasets.read_array_files(array_files)
        if any(file.suffix != ".txt" or parse_split_name(file.base_name) for file in tables):
            by_split = _assign_tables_to_splits(tables, str(path))
            return build_table_dataset({name: read_table(file) for name, file in by_split.items()})
    if not images:
        names = format_name_list((file.name for file in files), 4)
        raise ConvoltError(
            f"No images in {path}: it holds {f'only {names}' if files else 'no files'}."
        )

    manifest = read_image_directory(images, tables, files, target, label_from, labelled)
    # A broken symbolic link may have been a class directory on a disk that is now unmounted.
    directories |= {
        file.name for file in other_files if not (file.archive or Path(file.location).exists())
    }
    if empty := find_imageless_directories(directories, images):
        names = format_name_list(empty, len(empty))
        manifest.notes.append(
            f"Ignored, because it has no images: {names} in {path.resolve().name}."
        )
    image_directories = {file.name.rpartition("/")[0] for file in images} - {""}
    manifest.skipped += [
        SkippedInput(file.name, "not an image")
        for file in other_files
        if file.name.rpartition("/")[0] in image_directories
    ]
    return manifest.to_raw_dataset()


def _group_files_by_kind(
    files: list[DataFile],
) -> tuple[list[DataFile], list[DataFile], list[DataFile], list[DataFile]]:
    """The array files, the tables that may be data, the images, and the other files."""
    array_files, tables, images, other_files = [], [], [], []
    for file in files:
        if is_array_file(file):
            array_files.append(file)
        elif file.suffix in TABLE_SUFFIXES:
            if not _NON_DATA_TABLE.search(file.base_name):
                tables.append(file)
        elif is_image(file):
            images.append(file)
        else:
            other_files.append(file)
    return array_files, tables, images, other_files


def _find_listed_images(
    table: Table, directory: Path, target: str | None, labelled: bool
) -> RawDataset | None:
    """The images that a table lists, in `directory` or below."""
    has_names = has_image_names(table)
    is_narrow = len(table.columns) - bool(table.find_column("split")) <= 2
    if has_names:
        files = list_files(directory)
    elif is_narrow and any(
        len(table.get_distinct_values(name)) == len(table) for name in table.columns
    ):
        # Ids without an extension: search only likely subdirectories, not a whole home directory.
        files = list_files(directory, directory_filter=_IMAGE_DIRECTORY.search)
    else:
        return None
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    if listing := ImageListing.detect(table, ImageIndex(images), target):
        return read_listed_images(listing, target, labelled).to_raw_dataset()
    if has_names and is_narrow:
        name = directory.resolve().name
        raise ConvoltError(f"{table.name} lists images, but they are not in {name}/ or below it.")
    return None


def _find_idx_label_file(path: Path) -> list[DataFile]:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return [DataFile.from_path(labels)] if labels != path and labels.exists() else []


def _assign_tables_to_splits(tables: list[DataFile], directory: str) -> dict[str, DataFile]:
    named = [(split_name, file) for file in tables if (split_name := parse_split_name(file.name))]
    selected = named or [("train", file) for file in tables if file.suffix != ".txt"]
    if len(dict(selected)) < len(selected):
        names = format_name_list(file.name for _, file in selected)
        raise ConvoltError(f"{directory} contains several tables: {names}. Give one of them.")
    return dict(selected)


def build_table_dataset(tables: dict[str, Table]) -> RawDataset:
    splits = {
        split_name: RawSplit(table, None, table.row_names) for split_name, table in tables.items()
    }
    return RawDataset(splits, notes=[note for table in tables.values() for note in table.notes])
