"""Detects image data for a task other than single-label classification."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from convolt.data.images.decoding.decoder import UnreadableImageError, open_image
from convolt.data.io.files import DataFile
from convolt.data.io.table import Table, normalize_column_name
from convolt.data.multi_label import find_multi_label_example
from convolt.utils.text import format_name_list

_MASK_WORD = r"(masks?|labels?|annotations?|gt|ground[_ ]?truth|seg(mentation\w*)?|trimaps?)"
_MASK_PATH = re.compile(rf"(^|[/_. -]){_MASK_WORD}($|[/_. -])", re.IGNORECASE)
_AFFIX_WORD = rf"({_MASK_WORD}|images?|img|rgb)"
_STEM_AFFIX = re.compile(rf"^{_AFFIX_WORD}[_. -]?(?=.)|[_. -]{_AFFIX_WORD}$", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile(r"(^|[/_ -])(jpeg)?(images?|imgs?)/[^/]*$", re.IGNORECASE)
_COCO_NAME = re.compile(r"(coco|instances|annotations).*\.json$", re.IGNORECASE)
_BOX_COLUMN = re.compile(r"bbox.*|[xy](min|max)")
_MEASUREMENT_COLUMN = re.compile(
    r"(^|[\W_])((bone)?age|count|weight|height|length|price|score|year|angle|area)s?($|[\W_])",
    re.IGNORECASE,
)
_MAX_NUMERIC_CLASSES = 20


def describe_task(task: str, evidence: str) -> str:
    return f"{task} is not supported: {evidence}. Convolt trains on one class per image."


def detect_segmentation(images: Sequence[DataFile]) -> str | None:
    """Masks pair with images by name. A directory name alone is no evidence: `mask` is a class."""
    # A mask word in the path of every file, as in `face_masks/`, says nothing about any of them.
    scores = [len(_MASK_PATH.findall(file.name.replace("/", "//"))) for file in images]
    baseline = min(scores, default=0)
    candidates = [file for file, score in zip(images, scores, strict=True) if score > baseline]
    if not candidates:
        return None
    inputs = {_get_pairing_key(file): file for file in set(images).difference(candidates)}
    masks = [file for file in candidates if _get_pairing_key(file) in inputs]
    if 10 * len(masks) < len(images):
        return None
    sample = masks[:: 1 + len(masks) // 8]
    paired_names = [inputs[_get_pairing_key(file)].name for file in sample]
    if not all(map(_IMAGE_DIRECTORY.search, paired_names)) and not all(map(_is_mask, sample)):
        return None
    names = format_name_list((file.name for file in masks), 2)
    message = describe_task("Image segmentation", f"{names} are masks")
    return f"{message} To classify the images, give a directory without the masks."


def detect_object_detection(images: Sequence[DataFile], files: Sequence[DataFile]) -> str | None:
    """Pascal VOC and YOLO have an annotation file per image, and COCO has one JSON file."""
    stems = {PurePosixPath(file.name).stem for file in images}
    names = [
        file.name
        for file in files
        if _COCO_NAME.search(file.name)
        or (file.suffix in (".xml", ".txt", ".json") and PurePosixPath(file.name).stem in stems)
    ]
    evidence = f"the images have annotation files ({format_name_list(names, 2)}) and no classes"
    return describe_task("Object detection", evidence) if names else None


def has_box_columns(table: Table) -> bool:
    return any(_BOX_COLUMN.fullmatch(normalize_column_name(name)) for name in table.columns)


def detect_column_task(table: Table, column: str) -> str | None:
    """Detects regression targets, and several tags in a cell."""
    labels, counts = np.unique(table.get_labels(column).astype(str), return_counts=True)
    source = f"column {column!r} of {table.name}"
    if table.is_numeric(column):
        is_measurement = (
            any(re.search(r"[.,]\d", label) for label in labels)
            or _MEASUREMENT_COLUMN.search(column)
            or np.median(counts) == 1
        )
        if is_measurement and len(labels) > min(_MAX_NUMERIC_CLASSES, len(table) / 2):
            return describe_task("Image regression", f"{source} has {len(labels)} distinct numbers")
    elif example := find_multi_label_example(labels.tolist(), column):
        evidence = f"{source} has several tags in a cell, such as {example!r}"
        return describe_task("Multi-label classification", evidence)
    return None


def _get_pairing_key(file: DataFile) -> str:
    return _STEM_AFFIX.sub("", file.base_name.rpartition(".")[0]).casefold()


def _is_mask(file: DataFile) -> bool:
    """Whether most neighbouring pixels are equal, or the image has only a few colours."""
    try:
        with open_image(file) as image:
            pixels = np.asarray(image.convert("L").resize((64, 64), Image.Resampling.NEAREST))
    except UnreadableImageError, OSError:
        return False
    return len(np.unique(pixels)) <= 8 or bool(np.mean(pixels[:, 1:] == pixels[:, :-1]) > 0.85)
