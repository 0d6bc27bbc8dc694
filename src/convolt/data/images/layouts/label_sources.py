"""Decides whether the labels and the split come from directory names or from tables."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from convolt.data.images.layouts.directories import read_class_directories
from convolt.data.images.layouts.label_columns import could_be_classes, read_labels
from convolt.data.images.layouts.listings import ImageIndex, ImageListing
from convolt.data.images.layouts.manifest import ImageManifest, ManifestEntry
from convolt.data.images.layouts.unsupported_tasks import (
    detect_object_detection,
    detect_segmentation,
    has_box_columns,
)
from convolt.data.io.csv_reader import read_table
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import find_label_column, parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

_LABEL_TABLE = re.compile(r"(label(s|led|ed)?|ground.?truth)(?![a-z])[^/]*$", re.IGNORECASE)
_ANNOTATIONS = re.compile(r"(val|test)\w*_annotations\.txt", re.IGNORECASE)
# Directories such as `batch_01` or `2024-05-17` group images by origin as often as by class.
_NUMBERED_DIRECTORY = re.compile(r"(?!class|label|categ)\D*\d[\d_ -]*", re.IGNORECASE)
_MAX_TABLE_COUNT = 8


def read_image_directory(
    images: Sequence[DataFile],
    tables: Sequence[DataFile],
    files: Sequence[DataFile],
    target: str | None,
    label_from: str | None,
    labelled: bool,
) -> ImageManifest:
    """`images` and `tables` are subsets of `files`, which are all files of the directory."""
    manifest = read_class_directories(images, label_from)
    has_classes = len(manifest.get_labels("train") or manifest.get_labels()) > 1
    is_optional = bool(label_from) or (has_classes and not target)
    listings = list(_read_listings(tables, ImageIndex(images), target, manifest, is_optional))
    if label_from:
        return _apply_splits(manifest, listings)
    if not is_optional and listings:
        # A table such as `split.csv` has no labels, unless no other table has any.
        split_listings = [each for each in listings if _has_only_split(each, target)]
        label_listings = [each for each in listings if each not in split_listings] or listings
        return _apply_splits(_read_label_tables(label_listings, target), split_listings)
    if labelled:
        manifest = _apply_splits(_combine_with_tables(manifest, listings), listings)
    for file in tables:
        _apply_annotations(manifest, file)
    if not manifest.unsupported_task:
        detection = None if has_classes else detect_object_detection(images, files)
        manifest.unsupported_task = detect_segmentation(list(manifest.entries)) or detection
    return manifest


def read_listed_images(listing: ImageListing, target: str | None, labelled: bool) -> ImageManifest:
    """The images of a table that is given by itself. Without labels, all rows are one split."""
    if not labelled:
        return replace(listing, split_column=None, row_splits=()).build_manifest()
    manifest = _read_label_tables([listing], target)
    if listing.split_column and not listing.candidate_columns:
        directories = read_class_directories(list(manifest.entries), None)
        _apply_split(directories, listing)
        return directories
    return manifest


def _read_label_tables(listings: Sequence[ImageListing], target: str | None) -> ImageManifest:
    """The images that `labels.csv` lists, or `train.csv` and `test.csv` together."""
    merged = ImageManifest()
    for listing in listings:
        table = listing.table
        lacks_target = target and listing.split_name == "test" and not table.find_column(target)
        labels, task = read_labels(
            table, listing.candidate_columns, None if lacks_target else target
        )
        manifest = listing.build_manifest(labels)
        if manifest.get_split_names() & merged.get_split_names():
            names = format_name_list(listing.table.name for listing in listings)
            raise ConvoltError(f"Several tables could hold the labels: {names}. Give one as DATA.")
        merged.entries |= manifest.entries
        merged.skipped += manifest.skipped
        merged.notes += manifest.notes
        merged.notes += [f"The labels are from {table.name}."] * bool(manifest.get_labels())
        merged.notes += [f"The boxes in {table.name} are ignored."] * has_box_columns(table)
        merged.unsupported_task = merged.unsupported_task or task
    return merged


def _read_listings(
    tables: Sequence[DataFile],
    index: ImageIndex,
    target: str | None,
    manifest: ImageManifest,
    is_optional: bool,
) -> Iterator[ImageListing]:
    """The tables that list images. If `is_optional`, an unreadable table is only noted."""
    # YOLO has a text file for each image, so only those named as a label table are read.
    files = [file for file in tables if file.suffix != ".txt" or _LABEL_TABLE.search(file.name)]
    files.sort(key=lambda file: not (_LABEL_TABLE.search(file.name) or _is_split_table(file)))
    if unread := [file.name for file in files[_MAX_TABLE_COUNT:]]:
        manifest.notes.append(f"These tables are not read: {format_name_list(unread)}.")
    for file in files[:_MAX_TABLE_COUNT]:
        is_label_table = _LABEL_TABLE.search(file.name)
        try:
            table = read_table(file)
        except ConvoltError as error:
            if file.suffix != ".txt" and (is_label_table or not is_optional):
                raise
            manifest.notes.append(f"{file.name} is not used for labels: {error}")
            continue
        if not (listing := ImageListing.detect(table, index, target)):
            continue
        # Scoring against a model's own predictions would be data leakage.
        is_prediction = any(map(table.find_column, ("probability", "confidence", "prediction")))
        is_explicit = is_label_table or listing.split_column or (target and len(tables) == 1)
        if is_explicit or not is_prediction:
            yield listing
        else:
            manifest.notes.append(f"{file.name} is ignored, because it contains predictions.")


def _is_split_table(file: DataFile) -> bool:
    return "split" in file.base_name.lower() or bool(parse_split_name(file.base_name))


def _has_only_split(listing: ImageListing, target: str | None) -> bool:
    has_labels = listing.table.find_column(target) if target else listing.candidate_columns
    return bool(listing.split_column and not has_labels)


def _combine_with_tables(manifest: ImageManifest, listings: list[ImageListing]) -> ImageManifest:
    """Overrides the labels that class directories give with those that tables give."""
    label_listings = [listing for listing in listings if _has_labels(listing, manifest)]
    listed = _read_label_tables(label_listings, None)
    names = format_name_list(listing.table.name for listing in label_listings)
    entries, new_labels = manifest.entries, {}
    for file, entry in listed.entries.items():
        if entry.label and file in entries:
            new_labels[file] = entry.label
    if listed.unsupported_task:
        manifest.unsupported_task = listed.unsupported_task
    elif listed.get_labels() <= manifest.get_labels():
        changed = [file for file, label in new_labels.items() if label != entries[file].label]
        entries |= {file: entries[file]._replace(label=new_labels[file]) for file in changed}
        if changed:
            manifest.notes.append(f"{names} overrides the directory of {len(changed):,} images.")
    elif _is_one_to_one({(entries[file].label, label) for file, label in new_labels.items()}):
        pass  # The table has other names for the directories' classes, such as indices.
    elif 2 * len(listed.entries) < len(entries):
        manifest.notes.append(f"Ignored, because it lists under half of the images: {names}.")
    else:
        if unlisted_count := len(entries.keys() - listed.entries.keys()):
            listed.notes.append(f"Ignored, because {names} omits them: {unlisted_count:,} images.")
        manifest = listed
    return manifest


def _apply_splits(manifest: ImageManifest, listings: list[ImageListing]) -> ImageManifest:
    has_split_directories = len(manifest.get_split_names()) > 1
    for listing in listings:
        if listing.split_column or (listing.split_name and not has_split_directories):
            _apply_split(manifest, listing)
    return manifest


def _has_labels(listing: ImageListing, directories: ImageManifest) -> bool:
    """Whether a table beside class directories is a source of labels, and not only metadata."""
    table = listing.table
    columns = [name for name in listing.candidate_columns if could_be_classes(table, name)]
    is_named = _LABEL_TABLE.search(table.name) or (listing.split_name and len(columns) == 1)
    if has_box_columns(table) and not is_named:
        directories.notes.append(f"The boxes in {table.name} are ignored.")
        return False
    if find_label_column(table, None) or (is_named and listing.candidate_columns):
        return True
    matches = [listing.index.find_files(cell) for cell in table.get_ids(listing.file_column)]
    entries = [directories.entries.get(files[0]) if files else None for files in matches]
    for name in columns:
        rows = zip(entries, table.get_ids(name), strict=True)
        if _is_one_to_one({(entry.label, cell) for entry, cell in rows if entry}):
            return False
    classes = directories.get_labels()
    if columns and all(map(_NUMBERED_DIRECTORY.fullmatch, classes)):
        raise ConvoltError(
            f"The classes could be the directories {format_name_list(sorted(classes), 3)} or a "
            f"column of {table.name}: {format_name_list(columns)}. Give --target COLUMN for the "
            "column, or --label-from '([^/]+)/[^/]+$' for the directories."
        )
    if columns:
        directories.notes.append(
            f"{table.name} lists images. For its labels, give --target COLUMN."
        )
    return False


def _apply_split(manifest: ImageManifest, listing: ImageListing) -> None:
    listed = listing.build_manifest()
    for file, entry in listed.entries.items():
        if file in manifest.entries:
            manifest.entries[file] = manifest.entries[file]._replace(split_name=entry.split_name)
    cells = listing.table.get_ids(listing.file_column)
    for cell in compress(cells, [not split for split in listing.row_splits]):
        for file in listing.index.find_files(cell):
            manifest.entries.pop(file, None)
    manifest.skipped = list(dict.fromkeys([*manifest.skipped, *listed.skipped]))
    manifest.notes += [note for note in listed.notes if note not in manifest.notes]


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def _apply_annotations(manifest: ImageManifest, file: DataFile) -> None:
    """Labels a split that has no classes from Tiny ImageNet's `val_annotations.txt`."""
    split_name = parse_split_name(file.base_name)
    if not split_name or not _ANNOTATIONS.fullmatch(file.base_name):
        return
    table = read_table(file)
    if len(table.columns) < 2 or len(manifest.get_labels(split_name)) > 1:
        return
    name_column, class_column = table.columns[:2]
    rows = zip(table.get_ids(name_column), table.get_labels(class_column), strict=True)
    # The file has no header, so the reader may have taken its first row for one.
    labels = {name.casefold(): label for name, label in [(name_column, class_column), *rows]}
    reason = f"no label in {table.name}"
    updates = {
        image: ManifestEntry(split_name, labels.get(image.base_name.casefold(), ""), reason)
        for image, entry in manifest.entries.items()
        if entry.split_name == split_name
    }
    if any(entry.label for entry in updates.values()):
        manifest.entries |= updates
        manifest.notes.append(f"The {split_name} labels are from {table.name}.")
