"""The output file of `impute` and `balance`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from convolt.errors import ConvoltError
from convolt.utils.atomic_write import write_atomically
from convolt.utils.logging import status_logger


def check_table_paths(path: Path, out: Path) -> None:
    if not path.is_file():
        raise ConvoltError(f"There is no table file {str(path)!r}.")
    if out.exists() and not out.is_file():
        raise ConvoltError(f"--out names a table to write, and {out} is not a file.")
    if out.exists() and out.samefile(path):
        raise ConvoltError(f"{out} is the input, and is never overwritten. Choose another --out.")


def write_table(out: Path, lines: Iterable[str]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(out) as path, path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(lines)


def log_table_notes(notes: Iterable[str], left_empty: Mapping[str, str]) -> None:
    """`left_empty` maps each column that was not filled to the reason."""
    for note in notes:
        status_logger.info(note)
    for column, reason in left_empty.items():
        status_logger.info(f"{column}: left empty, as {reason}")
