"""Builds a `Dataset` from images: decoding, deduplication and splitting."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import ClassVar

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from convolt.data import splitting
from convolt.data.dataset import (
    Array,
    Dataset,
    DuplicatePair,
    ProgressCallback,
    SkippedInput,
    TargetType,
    compute_fingerprint,
    format_sample_name,
)
from convolt.data.images.decoding.decoder import (
    UnreadableImageError,
    is_grey_mode,
    normalize_image,
    open_image,
    read_deep_samples,
)
from convolt.data.images.decoding.deep_samples import is_deep_colour
from convolt.data.images.deduplication.confirmation import find_matches
from convolt.data.images.intensity.scale import IntensityScale
from convolt.data.images.mnist_normalization import measure_bounding_box_fraction
from convolt.data.images.preprocessing import ImagePreprocessor
from convolt.data.images.splitting import EXCLUDED, assign_splits
from convolt.data.images.store import ImageStore, build_unreadable_error
from convolt.data.images.survey import ImageSurvey
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import (
    SPLIT_NAMES,
    TRAIN,
    VALIDATION,
    RawDataset,
    get_class_indices,
    list_classes,
)
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

MAX_EDGE_LENGTH = 4096
_MAX_INSPECTED_FILES = 200
_MAX_PREVIEW_PAIRS = 24


class ImageSource:
    """Images that are not decoded yet: only their count, classes and median size are known."""

    kind: ClassVar[str] = "images"

    def __init__(self, raw: RawDataset, labelled: bool, class_names: Sequence[str] | None) -> None:
        self._raw, self._class_names = raw, class_names
        self.target_type = TargetType.CATEGORICAL if labelled else TargetType.NONE
        train = raw.splits["train"]
        self.sample_count = len(train)
        # If set, it replaces the scale that `load` fits.
        self.fixed_scale: IntensityScale | None = None
        self.classes = () if train.labels is None else list_classes(train.labels, class_names)
        if isinstance(train.inputs, np.ndarray):
            self.size: tuple[int, int] = train.inputs.shape[1:3]
            self.channels = 1 if train.inputs.shape[3] == 1 else 3
        else:
            assert isinstance(train.inputs, Sequence)
            self.size, self.channels = _estimate_image_shape(train.inputs)

    @cached_property
    def survey(self) -> ImageSurvey:
        return ImageSurvey(self._raw.splits)

    def load(
        self,
        validation: float = 0.1,
        group: str | None = None,
        size: tuple[int, int] | None = None,
        channels: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Dataset:
        """Decode the images at `size` (height, width), and hold out the fraction `validation`."""

        preprocessor = self._build_preprocessor(size or self.size, channels or self.channels)
        survey = self.survey
        provisional = survey.with_scale(preprocessor, self.fixed_scale or survey.fit_scale())
        store = ImageStore(self._raw.splits, provisional, progress)
        split_ids, labels = store.split_ids, store.labels
        if not (split_ids == TRAIN).any():
            raise build_unreadable_error(store.skipped)
        classes: tuple[str, ...] = ()
        if self.classes:
            classes = list_classes(labels[split_ids == TRAIN], self._class_names)
        if self.target_type is TargetType.CATEGORICAL:
            self._check_readable(labels[split_ids == TRAIN], store.skipped)
        strata = get_class_indices(labels, classes)
        matches = find_matches(store, strata)
        split_ids, notes = assign_splits(store, strata, matches, validation, group)

        # The split needs pixels, but the images that it holds out must not set the scale.
        scale = self.fixed_scale or survey.fit_scale(compress(store.names, split_ids == TRAIN))
        preprocessor = survey.with_scale(preprocessor, scale)
        if preprocessor.get_levels() != provisional.get_levels():
            store = ImageStore(self._raw.splits, preprocessor, progress)

        train, validation_samples, test = (
            store.select_samples(split_ids == split_id, classes) for split_id in range(3)
        )
        assert train is not None
        preprocessor = replace(
            preprocessor, bounding_box_fraction=measure_bounding_box_fraction(train.inputs)
        )
        # The digests cover the scale's effect, and a run of format 1 can resume if it has none.
        settings = replace(preprocessor, intensity_scale=None).to_json()
        has_validation = VALIDATION in store.split_ids
        return Dataset(
            train,
            validation_samples,
            test,
            classes,
            preprocessor,
            compute_fingerprint([settings, classes], store.digests, strata, split_ids),
            skipped=(*self._raw.skipped, *store.skipped),
            original_labels=strata[store.split_ids == (VALIDATION if has_validation else TRAIN)],
            duplicates=tuple(_build_duplicate_pairs(store, matches.confirmed, split_ids)),
            notes=(
                *self._raw.notes,
                *survey.describe(preprocessor),
                *store.describe_unreadable_classes(),
                *notes,
            ),
        )

    def _build_preprocessor(self, size: tuple[int, int], channels: int) -> ImagePreprocessor:
        if not 1 <= min(size) <= max(size) <= MAX_EDGE_LENGTH or channels not in (1, 3):
            raise ConvoltError(
                f"Images must have an edge length of 1 to {MAX_EDGE_LENGTH} and 1 or 3 channels, "
                f"not {size[0]}x{size[1]} with {channels}."
            )
        return ImagePreprocessor(int(size[0]), int(size[1]), channels)

    def _check_readable(self, labels: Array, skipped: Sequence[SkippedInput]) -> None:
        try:
            if unreadable_classes := set(self.classes) - set(np.unique(labels)):
                raise ConvoltError(
                    f"No image of {format_name_list(sorted(unreadable_classes))} can be read."
                )
            splitting.check_classes(labels, "image")
        except ConvoltError as error:
            raise ConvoltError(f"{error}\n{build_unreadable_error(skipped, 'Skipped')}") from None


def _build_duplicate_pairs(
    store: ImageStore, pairs: Array, split_ids: Array
) -> Iterator[DuplicatePair]:
    """The pairs whose labels conflict come first."""
    # An excluded image is reported with its original split.
    split_ids = np.where(split_ids == EXCLUDED, store.split_ids, split_ids)
    has_same_label = store.labels[pairs[:, 0]] == store.labels[pairs[:, 1]]
    for rank, rows in enumerate(pairs[np.argsort(has_same_label, kind="stable")].tolist()):
        first, second = (
            format_sample_name(store.names[row], SPLIT_NAMES[split_ids[row]]) for row in rows
        )
        first_label, second_label = (str(store.labels[row]) or None for row in rows)
        identical = bool(store.digests[rows[0]] == store.digests[rows[1]])
        images = tuple(map(store.get_image, rows)) if rank < _MAX_PREVIEW_PAIRS else ()
        yield DuplicatePair(first, second, first_label, second_label, identical, images)


def _estimate_image_shape(files: Sequence[DataFile]) -> tuple[tuple[int, int], int]:
    """The median size, and the number of channels, of an evenly spaced sample of `files`."""
    sizes, has_colour, failures = [], False, []
    for file in files[:: math.ceil(len(files) / _MAX_INSPECTED_FILES)]:
        try:
            with open_image(file) as image:
                # Asking a PNG for its EXIF data would decode it.
                is_rotated = "exif" in image.info and image.getexif().get(Tag.Orientation, 1) > 4
                sizes.append(image.size if is_rotated else image.size[::-1])
                has_colour = has_colour or _has_colour(image, file)
        except UnreadableImageError as error:
            failures.append(SkippedInput(file.name, str(error)))
    if not sizes:
        raise build_unreadable_error(failures)
    height, width = np.quantile(sizes, 0.5, axis=0, method="lower")
    return (int(height), int(width)), 3 if has_colour else 1


def _has_colour(image: Image.Image, file: DataFile) -> bool:
    if is_grey_mode(image.mode):
        return False
    if max(image.size) > 128:
        return True
    # Small grey images are often saved as RGB.
    with suppress(OSError):
        samples = (
            read_deep_samples(image, file)[0] if is_deep_colour(image) else normalize_image(image)
        )
        return bool(np.ptp(np.asarray(samples)[..., :3], -1).any())
    return False
