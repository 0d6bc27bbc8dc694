"""The intensity scale of a data set: which sample values become 0 and 255."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from convolt.data.dataset import Array
from convolt.data.images.intensity import statistics as intensity_statistics
from convolt.data.images.intensity.uint8_conversion import scale_to_bytes
from convolt.errors import ConvoltError
from convolt.utils.logging import log_warning_once

STANDARD_LEVELS = ((0, 1), (0, 255), (0, 65535))
# An input this many times brighter or darker than all training images has another bit depth.
_DEPTH_RATIO = 4
# The keys in run.json, in the order of the fields of `IntensityRange`.
_RANGE_KEYS = ("sample_type", "black", "white", "darkest_peak")


@dataclass(frozen=True)
class IntensityRange:
    """The levels of one sample type. `darkest_peak` is the lowest peak of a non-blank image."""

    sample_type: str
    black: float
    white: float
    darkest_peak: float

    def matches(self, statistics: Array) -> bool:
        """Whether the input that `statistics` describes is in the units of this range."""
        peaks = statistics["high"][statistics["high"] > 0]
        if not len(peaks):
            return True
        sample_type, maximum = statistics["sample_type"][0].decode(), statistics["maximum"].max()
        ratio = 2 if self.white == 1 else _DEPTH_RATIO
        if np.median(peaks) > ratio * max(self.white, self.white - self.black):
            return False
        is_dark = maximum * _DEPTH_RATIO < self.darkest_peak
        if sample_type == "float" and statistics["low"].min() >= -0.25 and peaks.max() <= 1.25:
            is_other_type = sample_type != self.sample_type
            return self.white <= 32 or not (is_dark or is_other_type)
        if sample_type != self.sample_type:
            return self.black < 0 or not is_dark
        # Below 12 bits, an underexposed frame is likelier than another sensor.
        return not (is_dark and self.white == 65535 and 1023 < maximum <= 4095)


@dataclass(frozen=True)
class IntensityScale:
    """One range for each deep sample type in the training data. 8-bit images need none."""

    ranges: tuple[IntensityRange, ...] = ()

    @classmethod
    def fit(cls, statistics: Array) -> IntensityScale:
        """`statistics` has one `STATISTICS` record for each deep training image."""
        statistics, ranges = intensity_statistics.select_valid(statistics), []
        for sample_type in np.unique(statistics["sample_type"]):
            group = statistics[statistics["sample_type"] == sample_type]
            black, white = intensity_statistics.fit_levels(group)
            darkest_peak = float(group["high"].min(initial=white, where=group["high"] > 0))
            ranges.append(IntensityRange(sample_type.decode(), black, white, darkest_peak))
        return cls(tuple(ranges))

    def to_json(self) -> list[dict[str, Any]]:
        return [dict(zip(_RANGE_KEYS, astuple(entry), strict=True)) for entry in self.ranges]

    @classmethod
    def from_json(cls, record: list[dict[str, Any]]) -> IntensityScale:
        return cls(tuple(IntensityRange(*(entry[key] for key in _RANGE_KEYS)) for entry in record))

    def convert_image(self, image: Array) -> Array:
        """A deep image of shape (height, width, channels), as bytes."""
        return self._convert(image[np.newaxis], is_user_array=False).reshape(image.shape)

    def convert_array(self, images: Array) -> Array:
        """A deep array of shape (samples, height, width, channels), as bytes on one scale."""
        return self._convert(images, is_user_array=True)

    def _convert(self, images: Array, is_user_array: bool) -> Array:
        statistics = intensity_statistics.select_valid(intensity_statistics.measure_images(images))
        if not len(statistics):
            if is_user_array:
                raise ConvoltError("Every pixel of the images is NaN, infinite or a no-data value.")
            return np.zeros(images.shape, np.uint8)
        sample_type = intensity_statistics.get_sample_type(images)
        candidates = [entry for entry in self.ranges if entry.sample_type == sample_type]
        match = next(
            (entry for entry in candidates or self.ranges if entry.matches(statistics)), None
        )
        black, white = (
            (match.black, match.white) if match else intensity_statistics.infer_levels(statistics)
        )
        if is_user_array and sample_type == "float" and not (match and match.black < 0):
            _reject_centred_pixels(statistics, white)
        if match is None and (black, white) not in STANDARD_LEVELS:
            is_bit_depth = black == 0 and white in (1023, 4095, 16383)
            levels = f"0 to {white:g}" if is_bit_depth else "their own minimum to maximum"
            log_warning_once(
                f"Some {sample_type} images are not on the intensity scale of the training data. "
                f"They are read with {levels} as black to white."
            )
        elif match and 0 < statistics["maximum"].max() * _DEPTH_RATIO < match.darkest_peak:
            log_warning_once(
                f"Some {sample_type} images are far darker than every training image, and are read "
                f"with {black:g} to {white:g} as black to white. If their bit depth differs from "
                "that of the training images, convert them to 8 bits."
            )
        return scale_to_bytes(images, black, white, intensity_statistics.convert_to_float)


def _reject_centred_pixels(statistics: Array, white: float) -> None:
    """Negative floats in an array mean that the caller has normalised the pixels already."""
    if np.median(statistics["low"]) < -0.25 * abs(white):
        raise ConvoltError(
            f"The pixels range from {statistics['minimum'].min():g} to "
            f"{statistics['maximum'].max():g}, unlike the training images. "
            "Give them from 0 to 255, or from 0 to 1."
        )
