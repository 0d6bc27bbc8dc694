"""`convolt.images`: the loader of `convolt train`, for a plain `model.fit`."""

import math
from pathlib import Path
from typing import Literal

import keras
import numpy as np

from convolt import keras_integration
from convolt.api.skipped_inputs import log_skipped_inputs
from convolt.data import Dataset, ImageSource, Samples, TargetType, open_data
from convolt.data.dataset import Array
from convolt.data.raw_dataset import SPLIT_NAMES, parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.logging import logger


class ImageBatches(keras.utils.PyDataset):  # type: ignore[misc]
    """Batches of (uint8 pixels, indices into `classes`). A `seed` of None disables shuffling."""

    def __init__(
        self, dataset: Dataset, samples: Samples, batch_size: int, seed: int | None
    ) -> None:
        super().__init__()
        self.samples, self.batch_size = samples, batch_size
        self.classes, self.skipped = list(dataset.classes), list(dataset.skipped)
        self._random = None if seed is None else np.random.default_rng(seed)
        self._order = np.arange(len(samples))
        self.on_epoch_end()

    @property
    def class_names(self) -> list[str]:
        """What `image_dataset_from_directory` calls the classes."""
        return self.classes

    def __repr__(self) -> str:
        return f"<{len(self)} batches of images in {len(self.classes)} classes>"

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        start = range(0, len(self.samples), self.batch_size)[index]
        rows = self._order[start : start + self.batch_size]
        assert self.samples.labels is not None
        # JAX warns about 64-bit integers, which it disables by default.
        return self.samples.inputs[rows], self.samples.labels[rows].astype(np.int32)

    def on_epoch_end(self) -> None:
        if self._random is not None:
            self._order = self._random.permutation(len(self.samples))


def _share_intensity_scale(source: ImageSource, directory: Path) -> None:
    """High-bit-depth images in `test/` or `val/` use the scale of the adjacent `train/`."""
    directory = directory.expanduser().absolute()
    siblings = directory.parent.iterdir() if parse_split_name(directory.name) else ()
    matches = [
        path for path in siblings if path.is_dir() and parse_split_name(path.name) == "train"
    ]
    if len(matches) != 1:
        logger.warning(
            f"The intensity scale of the high-bit-depth images in {directory.name} is fitted to "
            "this directory alone, and may differ for another. For one scale, put the splits in "
            "sibling directories named train, val and test."
        )
    elif matches[0] != directory:
        train = open_data(matches[0], kind="images", target_type=TargetType.NONE)
        assert isinstance(train, ImageSource)
        scale = train.survey.fit_scale()
        source.fixed_scale = scale if scale.ranges else None


def images(
    folder: str | Path,
    size: int | tuple[int, int] | None = None,
    *,
    batch_size: int = 32,
    channels: int | None = None,
    subset: Literal["train", "validation", "test"] | None = None,
    validation: float = 0.2,
    shuffle: bool = True,
    seed: int = 0,
    label_from: str | None = None,
    group: str | None = None,
) -> ImageBatches:
    """A directory of class directories as batches for `fit`, `evaluate` or `predict`.

    Each image is decoded once. `size` is one edge length or (height, width). `subset` selects the
    split directory of that name, or a part of a split that holds out the fraction `validation`.
    """
    keras_integration.enable_by_default()
    split_name = {None: "train", "training": "train"}.get(subset, str(subset))
    if split_name not in SPLIT_NAMES:
        raise ConvoltError(f"subset is 'train', 'validation' or 'test', not {subset!r}.")
    if batch_size < 1:
        raise ConvoltError(f"batch_size must be at least 1, not {batch_size}.")
    source = open_data(folder, label_from=label_from, kind="images")
    assert isinstance(source, ImageSource)
    if subset is None and source.survey.fit_scale().ranges:
        _share_intensity_scale(source, Path(folder))
    size = (size, size) if isinstance(size, int) else size
    dataset = source.load(validation if subset else 0, group, size, channels)
    samples = getattr(dataset, split_name)
    if samples is None:
        raise ConvoltError(f"There are no {split_name} images in {folder}.")
    log_skipped_inputs(dataset.skipped)
    for note in dataset.notes:
        logger.info(note)
    return ImageBatches(dataset, samples, batch_size, seed if shuffle else None)
