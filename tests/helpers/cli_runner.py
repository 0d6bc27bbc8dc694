"""Run the `convolt` command in this process, through its real entry point."""

import csv
import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import keras
import pytest

from convolt.cli import main


class CliResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """`out`, parsed as CSV."""
        return list(csv.reader(io.StringIO(self.out)))


def run_cli(*arguments):
    # As in a fresh process, where new layers get the same names as stored ones.
    keras.backend.clear_session(free_memory=False)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="") for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    out.seek(0)
    err.seek(0)
    return CliResult(exit_info.value.code, out.read(), err.read())
