"""The state of an unfinished training, written atomically. The keys are a stored format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from convolt.data.dataset import Array
from convolt.utils.atomic_write import write_atomically

EpochLog = dict[str, Any]


@dataclass
class Checkpoint:
    """One training stage after its latest epoch."""

    history: list[EpochLog] = field(default_factory=list)
    state: list[Array] = field(default_factory=list)  # weights, dropout seeds, optimizer moments
    best_weights: list[Array] = field(default_factory=list)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"history": json.dumps(self.history)}
        arrays |= {f"state{index}": array for index, array in enumerate(self.state)}
        arrays |= {f"best{index}": array for index, array in enumerate(self.best_weights)}
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        with np.load(path) as stored:
            return cls(
                history=json.loads(stored["history"].item()),
                state=[stored[name] for name in stored if name.startswith("state")],
                best_weights=[stored[name] for name in stored if name.startswith("best")],
            )
