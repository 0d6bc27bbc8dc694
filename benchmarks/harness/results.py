"""Benchmark samples, the ratios derived from them, and their JSON file."""

import dataclasses
import json
import os
import platform
import statistics
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from benchmarks.harness.worker import FRAMEWORKS

TITLES = {name: framework.title for name, framework in FRAMEWORKS.items()}
TITLES["convolt-cold"] = "Convolt, empty cache"

MEASURES = {
    "train": "Training: milliseconds per step",
    "predict": "Bulk prediction: milliseconds per batch",
    "latency": "Prediction at batch 1: milliseconds per call",
    "startup": "Seconds from the first import to the end of the first training step",
    "memory": "Peak resident megabytes in training",
}

_PACKAGES = {"convolt", "keras", "jax", "torch", "tensorflow", "tensorflow-cpu", "onnxruntime"}


def is_peer(name: str) -> bool:
    """Whether it is a training framework. ONNX Runtime is not, and has a separate ratio."""
    return not name.startswith("convolt") and name != "onnxruntime"


@dataclass
class ModelResult:
    """Every framework's samples on one model, and the setting that each ran with."""

    model: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    group: str = ""

    def get_median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def get_relative_half_range(self, name: str) -> float:
        """Half the samples' range, as a fraction of their median."""
        return (max(self.samples[name]) - min(self.samples[name])) / 2 / self.get_median(name)

    def get_fastest_peer(self) -> str | None:
        return min(filter(is_peer, self.samples), key=self.get_median, default=None)

    def get_speedup(self, baseline: str | None = None) -> float | None:
        """How many times faster Convolt is than `baseline`, by default the fastest peer."""
        baseline = baseline or self.get_fastest_peer()
        if baseline not in self.samples or "convolt" not in self.samples:
            return None
        return self.get_median(baseline) / self.get_median("convolt")


@dataclass
class BenchmarkResults:
    """Rows by measure, and the machine and versions that gave them."""

    machine: str
    versions: dict[str, str]
    measures: dict[str, list[ModelResult]] = field(default_factory=dict)

    @classmethod
    def create_for_host(cls) -> BenchmarkResults:
        from llvmlite import binding

        versions = {
            package.name: package.version
            for package in metadata.distributions()
            if package.name in _PACKAGES
        }
        processor = f"{platform.machine()} {binding.get_host_cpu_name()}"
        machine = f"{os.process_cpu_count()} cores of {processor}, {platform.system()}"
        return cls(machine, {"python": platform.python_version(), **dict(sorted(versions.items()))})

    @classmethod
    def load(cls, path: Path) -> BenchmarkResults:
        stored = json.loads(path.read_text(encoding="utf-8"))
        measures = {
            name: [ModelResult(**row) for row in rows] for name, rows in stored["measures"].items()
        }
        return cls(stored["machine"], stored["versions"], measures)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", encoding="utf-8")
