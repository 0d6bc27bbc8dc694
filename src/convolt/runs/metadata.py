"""`run.json`: the metadata of a run.

Every later release must be able to read it. A new field gets a default and does not change
`FORMAT_VERSION`. Only a change that older releases would misinterpret increments the version, and
`read_file` must then migrate the older formats.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convolt.errors import ConvoltError

FORMAT_VERSION = 2

# The keys of run.json, in order. `Run.record` exposes them as attributes of the same names.
_STORED_KEYS = (
    *("format", "task", "model", "data", "preprocessing", "classes", "metrics", "samples"),
    *("parameters", "seconds", "history", "best_epoch", "importance", "notes", "settings"),
    *("versions", "request", "skipped"),
)


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    format: int = FORMAT_VERSION
    task: str  # validated by `tasks.registry`
    model: str
    data: str  # the last component of its path
    preprocessing: dict[str, Any]
    classes: list[str]
    metrics: dict[str, dict[str, float]]
    samples: dict[str, int] = field(default_factory=dict)
    parameters: int = 0
    seconds: float = 0.0
    history: dict[str, list[Any]] = field(default_factory=dict)
    best_epoch: int = 0
    importance: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    request: dict[str, Any] = field(default_factory=dict)  # the options as given, for --resume
    skipped: list[dict[str, str]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _STORED_KEYS}

    def write_file(self, path: Path) -> None:
        path.write_text(json.dumps(self.to_json(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read_file(cls, path: Path) -> RunMetadata:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT_VERSION:
                raise ConvoltError(
                    f"{path} has format {stored['format']}, and this Convolt reads up to "
                    f"{FORMAT_VERSION}. Upgrade Convolt to open it."
                )
            return cls(**{key: stored[key] for key in _STORED_KEYS if key in stored})
        except (ValueError, KeyError, TypeError) as error:
            raise ConvoltError(f"{path} is damaged, or not Convolt's: {error}") from error
