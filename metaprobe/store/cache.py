"""Where finished batches are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`METAPROBE_CACHE`, or metaprobe's folder in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "metaprobe"
    return Path(os.environ.get("METAPROBE_CACHE") or default).expanduser()


def batch_folder() -> Path:
    return cache_folder() / "batches"


def cached_files() -> list[Path]:
    """Our own files and no others, since the cache may have been pointed at a folder with other things in it."""
    return [path for path in batch_folder().glob("*.safetensors*") if path.is_file()]
