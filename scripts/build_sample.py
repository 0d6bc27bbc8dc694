"""Rebuild the `sample` data set from Debian's package `dataset-fashion-mnist`.

The sample is the first 700 training and 100 test images of each class, in their original order.

    python scripts/build_sample.py [IDX_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np

from convolt.data.builtin_datasets import SAMPLE_PATH
from convolt.data.io.files import DataFile
from convolt.data.io.idx import read_idx

source = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
arrays = {}
for split, prefix, per_class in [("train", "train", 700), ("test", "t10k", 100)]:
    images = read_idx(DataFile.from_path(source / f"{prefix}-images-idx3-ubyte.gz"))
    labels = read_idx(DataFile.from_path(source / f"{prefix}-labels-idx1-ubyte.gz"))
    rows = np.sort(np.ravel([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
    arrays |= {f"x_{split}": images[rows], f"y_{split}": labels[rows]}
np.savez_compressed(SAMPLE_PATH, **arrays)
print(f"{SAMPLE_PATH.name}: {SAMPLE_PATH.stat().st_size:,} bytes")
