"""The location of Convolt's caches."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """`CONVOLT_CACHE`, or else the user's cache directory. It may not exist yet."""
    return Path(os.environ.get("CONVOLT_CACHE") or platformdirs.user_cache_dir("convolt"))
