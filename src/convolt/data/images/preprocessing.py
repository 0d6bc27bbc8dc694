"""The image preprocessor, shared by training and prediction."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from convolt.data.dataset import Array
from convolt.data.images import mnist_normalization
from convolt.data.images.decoding.decoder import (
    UnreadableImageError,
    decode_image,
    normalize_image,
    remove_alpha,
)
from convolt.data.images.intensity.scale import IntensityScale
from convolt.data.images.intensity.uint8_conversion import convert_to_uint8, is_8_bit
from convolt.data.io.files import DataFile


@dataclass(frozen=True)
class ImagePreprocessor:
    """Composites images on white and resizes them by bicubic interpolation, to channels-last uint8.

    `bounding_box_fraction` is set if the training images were MNIST-style. `value_range` has the
    black and white levels of training arrays in neither 0 to 1 nor 0 to 255. `intensity_scale`
    converts deep images; it is None in a run of format 1, which keeps its original conversion.
    """

    kind: ClassVar[str] = "images"

    height: int
    width: int
    channels: int
    bounding_box_fraction: float | None = None
    value_range: tuple[float, float] | None = None
    intensity_scale: IntensityScale | None = field(default_factory=IntensityScale)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def is_mnist_style(self) -> bool:
        return self.bounding_box_fraction is not None

    @property
    def is_format_1(self) -> bool:
        return self.intensity_scale is None

    def get_levels(self) -> dict[str, tuple[float, float]]:
        """Black and white for each deep sample type in the training data."""
        ranges = self.intensity_scale.ranges if self.intensity_scale else ()
        return {entry.sample_type: (entry.black, entry.white) for entry in ranges}

    def to_json(self) -> dict[str, Any]:
        record = {
            "kind": self.kind,
            "height": self.height,
            "width": self.width,
            "channels": self.channels,
            "mark_extent": self.bounding_box_fraction,
            "value_range": self.value_range and list(self.value_range),
        }
        scale = self.intensity_scale
        return record if scale is None else {**record, "intensity_scale": scale.to_json()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> ImagePreprocessor:
        size = record["height"], record["width"], record["channels"]
        value_range = record.get("value_range")
        ranges = record.get("intensity_scale")
        scale = None if ranges is None else IntensityScale.from_json(ranges)
        return cls(*size, record.get("mark_extent"), value_range and tuple(value_range), scale)

    def read_file(self, file: DataFile) -> Array:
        """Raises `UnreadableImageError`."""
        min_size = (
            mnist_normalization.WORKING_SIZE
            if self.is_mnist_style
            else max(self.height, self.width)
        )
        return self._transform_image(decode_image(file, min_size, self.intensity_scale))

    def convert_pillow_image(self, image: Image.Image) -> Array:
        """`image` is in any mode and orientation."""
        return self._transform_image(normalize_image(image, self.intensity_scale))

    def convert_to_bytes(self, images: Array) -> Array:
        """`images` as pixels from 0 to 255, at their own size."""
        if self.intensity_scale is None or is_8_bit(images):
            return convert_to_uint8(images, self.value_range)
        return self.intensity_scale.convert_array(images)

    def _transform_image(self, image: Image.Image) -> Array:
        """`image` is in mode L, LA, RGB or RGBA."""
        opaque = remove_alpha(image).convert("L" if self.channels == 1 else "RGB")
        pixels = np.asarray(opaque.resize((self.width, self.height), Image.Resampling.BICUBIC))
        if self.bounding_box_fraction is not None and not mnist_normalization.is_normalized(
            pixels, self.bounding_box_fraction
        ):
            pixels = mnist_normalization.normalize_drawing(
                image, (self.height, self.width), self.bounding_box_fraction
            )
        return pixels.reshape(self.shape)

    def convert_array(self, images: Array) -> Array:
        """`images` is (samples, height, width, channels), of any numeric type."""
        pixels = self.convert_to_bytes(images)
        if pixels.shape[1:] != self.shape:
            rows, converted = np.arange(len(pixels)), np.empty((len(pixels), *self.shape), np.uint8)
        elif self.is_mnist_style and (is_light := pixels[:, 0].mean(axis=(1, 2)) > 127).any():
            # At the training shape, only a light background identifies a hand-drawn image.
            rows, converted = np.flatnonzero(is_light), pixels.copy()
        else:
            return pixels
        for row in rows:
            grey_or_colour = pixels[row, ..., 0] if pixels.shape[-1] == 1 else pixels[row]
            converted[row] = self._transform_image(Image.fromarray(grey_or_colour))
        return converted


def read_images(
    files: Sequence[DataFile], read: Callable[[DataFile], Array], shape: tuple[int, ...]
) -> tuple[Array, dict[int, str]]:
    """Reads files in parallel. Returns the images, black on failure, and the reasons by row."""
    images = np.zeros((len(files), *shape), np.uint8)
    failures: dict[int, str] = {}

    def read_rows(rows: Iterable[int]) -> None:
        for row in rows:
            try:
                images[row] = read(files[row])
            except UnreadableImageError as error:
                failures[row] = str(error)

    # Threads suffice: Pillow releases the GIL while it decodes and resizes.
    worker_count = max(1, min(os.process_cpu_count() or 1, len(files)))
    with ThreadPoolExecutor(worker_count) as executor:
        list(
            executor.map(
                read_rows, [range(first, len(files), worker_count) for first in range(worker_count)]
            )
        )
    return images, dict(sorted(failures.items()))
