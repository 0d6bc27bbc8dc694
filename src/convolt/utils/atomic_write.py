"""Atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success."""
    # Threads, and containers on one volume, share a process id. Writers check the suffix.
    temporary_path = path.with_name(f"draft-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        # A private file stays private. Some file systems have no permission bits.
        with suppress(OSError):
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
