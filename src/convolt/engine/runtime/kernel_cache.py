"""The disk cache of compiled kernels. An I/O error or a corrupt entry is a cache miss."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

import jaxlib.version
import llvmlite

from convolt.codegen.target import get_host_target
from convolt.utils.atomic_write import write_atomically
from convolt.utils.cache_paths import get_cache_directory

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compute_fingerprint(package: Path = Path(__file__).parents[2]) -> bytes:
    """Hashes everything that generated code depends on, apart from the kernel's fields."""
    sources = [
        path
        for name in ("codegen", "engine", "kernels")
        for path in sorted((package / name).rglob("*.py"))
    ]
    versions = (get_host_target(), llvmlite.__version__, jaxlib.version.__version__)
    return hashlib.sha256(
        b"".join([repr(versions).encode(), *map(Path.read_bytes, sources)])
    ).digest()


# Computed at import: after an upgrade, the files no longer match the code of a running process.
_FINGERPRINT = _compute_fingerprint()


def compute_key(description: str) -> str:
    return hashlib.sha256(_FINGERPRINT + description.encode()).hexdigest()[:32]


def _get_private_directory() -> Path:
    directory = get_cache_directory() / "kernels"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The entries are executed. Windows has no POSIX modes, and its cache directory is per user.
    if sys.platform != "win32":
        status = directory.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"Other users can write to {directory}.")
    return directory


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    try:
        stored = (_get_private_directory() / key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _compute_checksum(key, content) else None


def write_entry(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError), write_atomically(_get_private_directory() / key) as path:
        path.write_bytes(_compute_checksum(key, content) + content)
