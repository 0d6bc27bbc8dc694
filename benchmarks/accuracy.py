"""Accuracy and time of `convolt train` with its defaults, and of a PyTorch baseline.

python -m benchmarks.accuracy DATA, where DATA holds mnist, fashion-mnist, horses-or-humans and
trashnet. The rows that end in /pytorch need the `benchmarks` extra.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.commands import (
    format_mean_and_range,
    format_metric,
    format_seconds,
    parse_arguments,
    print_header,
    print_row,
    run_training,
)

ROWS = [
    *("mnist/quick", "mnist/normal"),
    *("fashion-mnist/normal", "fashion-mnist/best", "fashion-mnist/pytorch"),
    "horses-or-humans/normal",
    *("trashnet/quick", "trashnet/normal", "trashnet/best", "trashnet/pytorch"),
]


def copy_with_test_split(source: Path, directory: Path) -> Path:
    """A copy of class directories as train/ and test/, the same for every framework and seed."""
    for class_directory in sorted(path for path in source.iterdir() if path.is_dir()):
        files = sorted(class_directory.iterdir())
        random.Random(0).shuffle(files)
        for index, file in enumerate(files):
            target = directory / ("train" if index % 5 else "test") / class_directory.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
    return directory


def run_pytorch(name: str, data: Path, seed: int) -> tuple[float, float]:
    """The peer's test accuracy, and the seconds of its whole command."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.frameworks.torch_accuracy",
        name,
        str(data),
        str(seed),
    ]
    started = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return float(printed), time.perf_counter() - started


def measure_row(row: str, root: Path, seeds: list[int], temporary_directory: Path) -> list[str]:
    name, effort = row.split("/")
    data, options = root / name, ["--effort", effort]
    if name == "trashnet":
        data = copy_with_test_split(data, temporary_directory)
    elif name == "horses-or-humans":
        data, options = data / "train", [*options, "--test", str(data / "validation")]
    if effort == "pytorch":
        accuracies, times = zip(*(run_pytorch(name, data, seed) for seed in seeds), strict=True)
        return [
            name,
            "PyTorch",
            "",
            "",
            format_mean_and_range(accuracies),
            format_mean_and_range(times, ".0f"),
        ]
    runs = [run_training(data, options, seed) for seed in seeds]
    scores = format_metric(runs, "validation"), format_metric(runs, "test")
    return [name, effort, f"`{runs[0]['model']}`", *scores, format_seconds(runs)]


def main() -> None:
    arguments = parse_arguments(__doc__, ROWS)
    print_header("Data", "Effort", "Model", "Validation", "Test", "Seconds")
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as temporary_directory:
            print_row(*measure_row(row, arguments.data, arguments.seeds, Path(temporary_directory)))


if __name__ == "__main__":
    main()
