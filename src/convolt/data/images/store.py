"""The images of all splits, decoded once, in memory if they fit and on disk otherwise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from PIL import Image

from convolt.data.dataset import Array, ArrayLike, ProgressCallback, Samples, SkippedInput
from convolt.data.images.cache import CachedImages, ImageCache
from convolt.data.images.decoding.decoder import UnreadableImageError, decode_image, remove_alpha
from convolt.data.images.preprocessing import ImagePreprocessor
from convolt.data.images.signatures import ImageSignatures
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import SPLIT_NAMES, RawSplit, get_class_indices
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list, sort_unique_names

MAX_MEMORY_BYTES = 128 * 2**20
_CHUNK_BYTES = 4 * 2**20


class ResizedImages:
    """Small images in memory, upscaled per batch because the results would not fit."""

    def __init__(self, originals: Array, preprocessor: ImagePreprocessor) -> None:
        self.originals = originals
        self._preprocessor = replace(preprocessor, value_range=None)
        self.shape: tuple[int, ...] = (len(originals), *preprocessor.shape)

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, rows: slice | Array) -> Array:
        return self._preprocessor.convert_array(self.originals[rows])


class ImageStore:
    """One row for each readable image: its name, label ("" if none), split id and signature."""

    def __init__(
        self,
        splits: Mapping[str, RawSplit],
        preprocessor: ImagePreprocessor,
        progress: ProgressCallback | None,
    ) -> None:
        self._splits = [splits[split_name] for split_name in SPLIT_NAMES if split_name in splits]
        self._preprocessor = preprocessor
        files = [file for split in self._splits for file in _get_files(split)]
        self._cache = ImageCache(files, preprocessor) if files else None
        self._files_fit = len(files) * math.prod(preprocessor.shape) <= MAX_MEMORY_BYTES
        self._starts = np.cumsum([0, *map(len, self._splits)])
        self.is_file_based = bool(_get_files(self._splits[0]))

        total = int(self._starts[-1])
        self._signatures = ImageSignatures(total, preprocessor.shape)
        self._failures: dict[int, str] = {}
        self._progress = progress or (lambda done, total: None)
        self._pixels = list(map(self._decode_split, self._splits, self._starts, strict=False))

        names = [name for split in self._splits for name in split.names]
        self.skipped = [SkippedInput(names[row], reason) for row, reason in self._failures.items()]
        self._rows = np.delete(np.arange(total), list(self._failures))
        self.names = [name for row, name in enumerate(names) if row not in self._failures]
        self._present_split_ids = [
            split_index
            for split_index, split_name in enumerate(SPLIT_NAMES)
            if split_name in splits
        ]
        self.split_ids = np.repeat(self._present_split_ids, np.diff(self._starts))[self._rows]
        labels = [
            np.full(len(split), "") if split.labels is None else split.labels
            for split in self._splits
        ]
        self.labels = np.concatenate(labels)[self._rows]
        self._signatures.keep_rows(self._rows)
        self.digests, self.thumbnails = self._signatures.digests, self._signatures.thumbnails
        self.grid = self._signatures.grid

    def select_samples(self, selected: Array, classes: Sequence[str]) -> Samples | None:
        """The rows of the mask `selected`, which must all come from one original split."""
        rows = np.flatnonzero(selected)
        if not len(rows):
            return None
        labelled = classes and self._splits[self._get_split_index(rows)].labels is not None
        labels = get_class_indices(self.labels[rows], classes) if labelled else None
        return Samples(self._get_images(rows), labels, list(compress(self.names, selected)))

    def describe_unreadable_classes(self) -> Iterator[str]:
        """A note for each split in which all images of some class are unreadable."""
        for split_id, split in zip(self._present_split_ids, self._splits, strict=True):
            if self._failures and split.labels is not None:
                classes = sort_unique_names(
                    set(split.labels) - set(self.labels[self.split_ids == split_id])
                )
                if classes:
                    names = format_name_list(classes, len(classes))
                    yield f"No {SPLIT_NAMES[split_id]} image of {names} can be read."

    def get_image(self, row: int) -> Array:
        (image,) = self._get_images(np.array([row]))[:]
        return np.asarray(image)

    def read_original(self, row: int, min_size: int) -> Image.Image:
        """The image before it is resized for the model, which can erase a small defect."""
        split_index = self._get_split_index(np.array([row]))
        inputs, index = (
            self._splits[split_index].inputs,
            self._rows[row] - self._starts[split_index],
        )
        if isinstance(inputs, np.ndarray):
            (pixels,) = self._preprocessor.convert_to_bytes(inputs[index : index + 1])
            return remove_alpha(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        file = _get_files(self._splits[split_index])[index]
        try:
            image = remove_alpha(decode_image(file, min_size, self._preprocessor.intensity_scale))
        except UnreadableImageError as error:
            raise ConvoltError(f"{file.name} changed while it was in use: {error}.") from error
        image.thumbnail((2 * min_size, 2 * min_size))
        return image

    def _get_split_index(self, rows: Array) -> int:
        return int(np.searchsorted(self._starts, self._rows[rows[0]], side="right")) - 1

    def _get_images(self, rows: Array) -> ArrayLike:
        split_index = self._get_split_index(rows)
        pixels, indices = self._pixels[split_index], self._rows[rows] - self._starts[split_index]
        if isinstance(pixels, ResizedImages):
            return ResizedImages(pixels.originals[indices], self._preprocessor)
        if pixels is not None:
            return pixels if len(indices) == len(pixels) else pixels[indices]
        assert self._cache is not None
        files = _get_files(self._splits[split_index])
        return CachedImages((files[row] for row in indices), self._cache)

    def _decode_split(self, split: RawSplit, start: int) -> ArrayLike | None:
        """Computes the signatures of a split's images. Returns the images if they fit in memory."""
        shape = self._preprocessor.shape
        pixels: Array | ResizedImages | None = None
        if isinstance(split.inputs, np.ndarray):
            if len(split) * math.prod(shape) > max(MAX_MEMORY_BYTES, split.inputs.size):
                originals = self._preprocessor.convert_to_bytes(split.inputs)
                pixels = ResizedImages(originals, self._preprocessor)
            else:
                pixels = self._preprocessor.convert_array(split.inputs)
        elif self._files_fit:
            pixels = np.empty((len(split), *shape), np.uint8)
        step = min(1024, max(32, _CHUNK_BYTES // math.prod(shape)))
        for first in range(0, len(split), step):
            rows = slice(first, first + step)
            if files := _get_files(split)[rows]:
                assert self._cache is not None
                images, failures = self._cache.read_files(files)
                self._failures |= {start + first + row: reason for row, reason in failures.items()}
                if isinstance(pixels, np.ndarray):
                    pixels[rows] = images
            else:
                assert pixels is not None
                images = pixels[rows]
            self._signatures.add_images(start + first, images)
            self._progress(int(start) + first + len(images), int(self._starts[-1]))
        return pixels


def _get_files(split: RawSplit) -> Sequence[DataFile]:
    return split.inputs if isinstance(split.inputs, Sequence) else ()


def build_unreadable_error(
    skipped: Sequence[SkippedInput], heading: str = "No image can be read"
) -> ConvoltError:
    lines = [f"  {entry.path}: {entry.reason}" for entry in skipped[:5]]
    more = [f"  and {len(skipped) - 5:,} more"] * (len(skipped) > 5)
    return ConvoltError("\n".join([f"{heading}:", *lines, *more]))
