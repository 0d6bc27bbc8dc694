"""Runs and other state that earlier releases wrote. These fixtures are never regenerated."""

from pathlib import Path

STORED_RUNS = Path(__file__).parents[1] / "fixtures/stored_runs"
