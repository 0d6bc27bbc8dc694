"""The command-line interface. Commands import dependencies lazily, so that `--help` is fast."""

from convolt.cli.app import main

__all__ = ["main"]
