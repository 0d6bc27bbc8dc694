"""Which files in an output directory Convolt wrote, and so may replace or delete."""

import json
from pathlib import Path

from convolt.errors import ConvoltError
from convolt.runs.locking import LOCK_FILE
from convolt.runs.metadata import RunMetadata
from convolt.runs.reader import CHECKPOINT_DIRECTORY, METADATA_FILE

REQUEST_FILE = "request.json"
STAGING_DIRECTORY = "finished"
DISCARDED_DIRECTORY = f"draft-{CHECKPOINT_DIRECTORY}"

# `write_atomically` names a temporary file by a hexadecimal token. Format 1 used a process id.
_TEMPORARY_REQUEST = "draft-[0-9a-f]*.json"
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db")
_CHECKPOINT_PATTERNS = (
    REQUEST_FILE,
    "*.npz",
    "features-*.npy",
    "draft-*",
    f"{STAGING_DIRECTORY}/*",
)


def has_request(checkpoint_directory: Path) -> bool:
    """Whether the directory has the request file with which a training starts its checkpoints."""
    try:
        request = json.loads((checkpoint_directory / REQUEST_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return isinstance(request, dict) and {"fingerprint", "effort", "label_from"} <= request.keys()


def check_ownership(directory: Path) -> None:
    """Raise unless `directory` is absent, empty, or a run with only Convolt's checkpoints.

    Other programs use the names `run.json` and `checkpoint` too, so the contents decide.
    """
    if (directory / METADATA_FILE).exists():
        try:
            RunMetadata.read_file(directory / METADATA_FILE)
        except ConvoltError as error:
            raise _create_ownership_error(directory, str(error).rstrip(".")) from error
    elif not has_request(directory / CHECKPOINT_DIRECTORY):
        if directory.is_file():
            raise ConvoltError(f"--out must be a directory, and {directory} is a file.")
        for path in directory.rglob("*"):
            is_temporary = path.name == LOCK_FILE or path.match(
                f"{CHECKPOINT_DIRECTORY}/{_TEMPORARY_REQUEST}"
            )
            if (
                _has_content(path)
                and not is_temporary
                and directory / DISCARDED_DIRECTORY not in path.parents
            ):
                raise _create_ownership_error(directory, f"Convolt did not write {path}")
    for name in (CHECKPOINT_DIRECTORY, DISCARDED_DIRECTORY):
        root = directory / name
        is_complete = name == DISCARDED_DIRECTORY or has_request(root)
        patterns = _CHECKPOINT_PATTERNS if is_complete else (_TEMPORARY_REQUEST,)
        for path in filter(_has_content, (root, *root.rglob("*"))):
            if not any(map(path.relative_to(root).full_match, patterns)):
                raise _create_ownership_error(directory, f"Convolt did not write {path}")


def _has_content(path: Path) -> bool:
    # NFS renames a file that is unlinked while open to `.nfs...`.
    is_metadata = path.name in _FILE_MANAGER_FILES or path.name.startswith(".nfs")
    return (path.is_file() or path.is_symlink()) and not is_metadata


def _create_ownership_error(directory: Path, reason: str) -> ConvoltError:
    return ConvoltError(
        f"{directory} holds files that are not a run: {reason}. "
        "Give a new or empty --out directory."
    )
