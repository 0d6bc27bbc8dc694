import io
import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def make_photo():
    """Returns a different smooth RGB image at each call."""
    seeds = itertools.count()

    def build_image(size=(24, 20)):
        coarse = np.random.default_rng(next(seeds)).integers(0, 256, (4, 4, 3), np.uint8)
        return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)

    return build_image


@pytest.fixture
def write_files(tmp_path, make_photo):
    """Writes a new image for each of `names`, and the given `contents`, under one directory."""
    root = tmp_path / "data"

    def write_paths(*names, **contents):
        for name, content in (dict.fromkeys(names) | contents).items():
            if content is None:
                make_photo().save(stream := io.BytesIO(), "PNG")
                content = stream.getvalue()
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return write_paths


@pytest.fixture
def write_classes(write_files):
    """Writes `count` numbered images into each of `directories`."""

    def write_paths(*directories, count=4, start=0):
        numbers = range(start, start + count)
        return write_files(
            *(f"{directory}/{number}.png" for directory in directories for number in numbers)
        )

    return write_paths


@pytest.fixture
def write_file(tmp_path):
    def write_paths(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_paths
