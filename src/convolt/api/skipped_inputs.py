"""Warnings about inputs that could not be read."""

from collections.abc import Iterable

from convolt.data import SkippedInput
from convolt.utils.logging import status_logger


def log_skipped_inputs(skipped: Iterable[SkippedInput]) -> None:
    """Log each input with its reason, even under `quiet=True`."""
    for item in skipped:
        status_logger.warning(f"Skipped {item.path}: {item.reason}")
