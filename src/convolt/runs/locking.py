"""The lock that gives one training exclusive use of a run directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from convolt.errors import ConvoltError

LOCK_FILE = ".convolt.lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock of a killed process."""
    path = directory / LOCK_FILE
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ConvoltError(
            f"Another training is running in {directory}. "
            "Wait for it to finish, stop it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        # Unlinked before the release: filelock rejects a lock on an unlinked file, so a process
        # that has just opened this one cannot acquire it. On Windows the release unlinks it.
        with suppress(OSError):
            path.unlink()
        lock.release()
