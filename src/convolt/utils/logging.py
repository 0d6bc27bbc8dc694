"""The `convolt` logger. By default it writes each message to stderr with a `convolt: ` prefix."""

import functools
import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.name == status_logger.name else "convolt: "
        print(prefix + self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("convolt")
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
# A program that configures the root logger would otherwise print each message twice.
logger.propagate = False
# Progress and errors of Convolt's own commands and functions, whose origin needs no prefix.
status_logger = logger.getChild("status")


@functools.cache
def log_warning_once(message: str) -> None:
    logger.warning(message)
