"""Times whole commands, such as `convolt train`, in subprocesses, and prints their tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.tables import format_row


class ProcessCost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def run_python(*arguments: object, **environment: object) -> ProcessCost:
    """The time and peak memory of a fresh interpreter. Its stderr is shown if it fails.

    A child's peak memory starts at its parent's, so the caller should use little memory.
    """
    command = [sys.executable, *map(str, arguments)]
    variables = {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        started = time.perf_counter()
        with subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=output
        ) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return ProcessCost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def parse_arguments(description: str, rows: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    known = list(rows)
    parser.add_argument("data", type=Path, help="a directory that holds each data set by its name")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    arguments.rows = arguments.rows or known
    return arguments


def run_training(data: Path, options: Sequence[object], seed: int) -> dict[str, Any]:
    """The run's metadata, with the seconds of the whole command under "command_seconds".

    The cache starts empty, so the time includes compiling every kernel and decoding every image.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = Path(temporary_directory, "run")
        command = ["-m", "convolt", "train", data, *options, "--seed", seed, "--out", run]
        seconds = run_python(*command, CONVOLT_CACHE=Path(temporary_directory, "cache")).seconds
        return json.loads((run / "run.json").read_bytes()) | {"command_seconds": seconds}


def format_mean_and_range(values: Iterable[float], style: str = ".2%") -> str:
    """The mean, and the range if there are several."""
    values = list(values)
    mean = format(statistics.mean(values), style)
    return mean if len(values) == 1 else f"{mean} ({min(values):{style}} to {max(values):{style}})"


def format_metric(records: Sequence[dict[str, Any]], split: str, name: str = "accuracy") -> str:
    style = ".2%" if name == "accuracy" else ".4g"
    return format_mean_and_range((record["metrics"][split][name] for record in records), style)


def format_seconds(records: Sequence[dict[str, Any]]) -> str:
    return format_mean_and_range((record["command_seconds"] for record in records), ".0f")


def print_row(*cells: object) -> None:
    print(format_row(map(str, cells)), flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
