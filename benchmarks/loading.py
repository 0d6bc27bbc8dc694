"""Time and peak memory of reading directories of 10,000 to 100,000 small synthetic photos.

python -m benchmarks.loading
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from convolt import data

IMAGE_SIZE, CLASSES = 80, 10


def write_photos(directory: Path, numbers: range) -> None:
    for number in numbers:
        coarse = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
        path = directory / f"class{number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((128, 96), Image.Resampling.BILINEAR).save(path)


def read_epoch(samples: data.Samples) -> str:
    """Images per second, and the megabytes read from disk because of page cache misses."""
    order = np.random.default_rng().permutation(len(samples))
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    started = time.perf_counter()
    count = sum(
        len(samples.inputs[order[start : start + 64]]) for start in range(0, len(order), 64)
    )
    rate = count / (time.perf_counter() - started)
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    # Linux counts blocks of 512 bytes.
    return f"{rate:,.0f} images/s ({blocks * 512 / 2**20:,.0f} MB from disk)"


def measure_loader(directory: Path, cache: Path) -> str:
    os.environ["CONVOLT_CACHE"] = str(cache)
    started = time.perf_counter()
    samples = data.open_data(directory).load(0.2, size=(IMAGE_SIZE, IMAGE_SIZE)).train
    seconds = time.perf_counter() - started
    first, second = read_epoch(samples), read_epoch(samples)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    return f"first load {seconds:.1f} s, then {first}, then {second}, peak {peak:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--photos", type=Path, help="keep the photos here for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for count in arguments.counts:
            directory = (arguments.photos or Path(temporary_directory)) / str(count)
            if not directory.exists():
                write_photos(directory, range(count))
            # A new process each time, since a process's peak never falls.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(
                    f"{count:,}:",
                    pool.apply(measure_loader, (directory, Path(temporary_directory) / "cache")),
                )


if __name__ == "__main__":
    main()
