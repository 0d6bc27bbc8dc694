"""One pass over a data set's images before preprocessing, to fit the intensity scale."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from convolt.data.dataset import Array
from convolt.data.images.cache import ImageCache
from convolt.data.images.decoding.decoder import open_image, read_deep_samples
from convolt.data.images.decoding.headers import describe_ignored_frames, scan_headers
from convolt.data.images.intensity.scale import STANDARD_LEVELS, IntensityScale
from convolt.data.images.intensity.statistics import STATISTICS, measure_images
from convolt.data.images.intensity.uint8_conversion import is_8_bit
from convolt.data.images.preprocessing import ImagePreprocessor
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import RawSplit
from convolt.utils.text import format_name_list


@dataclass(frozen=True)
class _StatisticsReader:
    """Yields a file's statistics as bytes, so that the image cache can store them."""

    shape: tuple[int, ...] = (STATISTICS.itemsize,)

    def read_file(self, file: DataFile) -> Array:
        with open_image(file) as image:
            values, _ = read_deep_samples(image, file)
        return measure_images(values[np.newaxis]).view(np.uint8)


class ImageSurvey:
    """The statistics of each deep image in the training split, and the headers of all splits."""

    def __init__(self, splits: Mapping[str, RawSplit]) -> None:
        self._scans = {
            split_name: scan_headers(split.inputs) for split_name, split in splits.items()
        }
        train = splits["train"]
        self._array = train.inputs if isinstance(train.inputs, np.ndarray) else None
        self._names: list[str] = []
        self._statistics = np.empty(0, STATISTICS)
        if files := self._scans["train"].deep_files:
            records, failures = ImageCache(files, _StatisticsReader()).read_files(files)
            self._names = [file.name for row, file in enumerate(files) if row not in failures]
            self._statistics = np.delete(records.view(STATISTICS)[:, 0], list(failures))
        elif self._array is not None and not is_8_bit(self._array):
            self._names, self._statistics = list(train.names), measure_images(self._array)

    def fit_scale(self, names: Iterable[str] | None = None) -> IntensityScale:
        """The scale of the training images in `names`, by default of all."""
        statistics = self._statistics
        if names is not None and self._names:
            selected = set(names)
            statistics = statistics[[name in selected for name in self._names]]
        return IntensityScale.fit(statistics)

    def with_scale(
        self, preprocessor: ImagePreprocessor, scale: IntensityScale
    ) -> ImagePreprocessor:
        value_range: tuple[float, float] | None = None
        if self._array is not None and is_8_bit(self._array):
            value_range = (0.0, 1.0) if self._array.max() == 1 else None
        elif self._array is not None and scale.ranges:
            levels = scale.ranges[0].black, scale.ranges[0].white
            value_range = None if levels in STANDARD_LEVELS else levels
        return replace(preprocessor, value_range=value_range, intensity_scale=scale)

    def describe(self, preprocessor: ImagePreprocessor) -> Iterator[str]:
        """Notes on the scale, on no-data pixels and on ignored frames."""
        peaks = self._statistics["high"]
        for sample_type, (black, white) in preprocessor.get_levels().items():
            if (black, white) not in STANDARD_LEVELS:
                yield (
                    f"The {sample_type} images are read with {black:g} as black and "
                    f"{white:g} as white, as measured on the training images."
                )
            # The peak of an image that has the next lower bit depth, or that runs from 0 to 1.
            dark_limit = white / 16 if white > 255 else 1.25 if white > 32 else 0
            is_of_type = self._statistics["sample_type"] == sample_type.encode()
            is_dark = is_of_type & (peaks > 0) & (peaks < dark_limit)
            if black == 0 and (names := self._get_names(is_dark)):
                yield (
                    f"With {white:g} as white, {len(names):,} of the images are almost "
                    f"black: {format_name_list(names, 3)}. If their bit depth differs from that of "
                    "the others, convert all to one depth."
                )
        if names := self._get_names(self._statistics["missing_count"] > 0):
            yield (
                f"NaN, infinite and no-data pixels are read as black, in {len(names):,} of the "
                f"images: {format_name_list(names, 3)}."
            )
        yield from describe_ignored_frames(*self._scans.values())

    def _get_names(self, mask: Array) -> list[str]:
        return [self._names[row] for row in np.flatnonzero(mask)]
