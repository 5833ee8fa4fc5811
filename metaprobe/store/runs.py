"""Run folders: never overwritten, and finished exactly when they hold results.json."""

import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path

RESULTS, ITEMS, REPORT = "results.json", "items.parquet", "report.html"
_STAGE, _LOCK = ".saving", ".saving.lock"
_MOVING = ".moving.json"  # in the stage: the names on their way out of it


def new_run_folder(command: str) -> Path:
    """An unused folder under runs/, not yet created."""
    while True:
        # The random tail keeps apart jobs that start in the same second and save much later.
        folder = Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if not os.path.lexists(folder):
            return folder


def check_run_folder(folder: str | Path, artifacts: Iterable[str] = ()) -> None:
    """Raise InputError unless a run with these artifacts can be saved in `folder`. Leaves nothing behind."""
    folder = Path(folder).expanduser()
    with writing_to(folder):
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"Cannot save a run in {folder}: {nearest} is not a folder. Choose another output folder.")
        _refuse_overwrite(folder, artifacts)
        # Only a real write tells: permission bits miss read-only mounts, full disks and names that are too long.
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".tmp-") as trial:
            inner = Path(trial, *(part for part in folder.relative_to(nearest).parts if part != ".."))
            inner.mkdir(parents=True, exist_ok=True)
            (inner / RESULTS).write_bytes(bytes(4096))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn the system's refusal to write into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors reports a full disk with its own exception.
        if isinstance(error, SafetensorError) and "os error" not in str(error):
            raise
        raise InputError(
            f"Cannot write to {folder}: {getattr(error, 'strerror', None) or error}. "
            "Free some space, mend the permissions or choose another output folder."
        ) from error


@contextmanager
def staged_run(folder: Path, artifacts: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to write a run in. On success its contents move into `folder`, results.json last."""
    from filelock import FileLock

    check_run_folder(folder, artifacts)
    stage = folder / _STAGE
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # The system drops a killed process's lock, so whatever its next holder finds half done is abandoned.
            with FileLock(folder / _LOCK):
                _discard_unfinished(folder)
                try:
                    stage.mkdir()
                    yield stage
                    names = sorted((path.name for path in stage.iterdir()), key=lambda name: name == RESULTS)
                    _refuse_overwrite(folder, names)
                    with atomic_path(stage / _MOVING) as path:
                        path.write_text(json.dumps(names), encoding="utf-8")
                    for name in names:
                        (stage / name).rename(folder / name)
                finally:
                    _discard_unfinished(folder)
        finally:
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _refuse_overwrite(folder: Path, names: Iterable[str]) -> None:
    if os.path.lexists(folder / RESULTS):
        raise InputError(f"{folder} already holds a run. Choose another output folder, or move that run away.")
    abandoned = _abandoned(folder)
    for path in (folder / name for name in (ITEMS, REPORT, *names)):
        if os.path.lexists(path) and path not in abandoned:
            raise InputError(f"The run would overwrite {path}. Choose another output folder, or move that away.")


def _abandoned(folder: Path) -> list[Path]:
    """What an interrupted save had already moved out of its stage."""
    stage = folder / _STAGE
    if os.path.lexists(folder / RESULTS) or not (stage / _MOVING).exists():
        return []
    names = json.loads((stage / _MOVING).read_text(encoding="utf-8"))
    return [path for path in folder.iterdir() if path.name in names and not (stage / path.name).exists()]


def _discard_unfinished(folder: Path) -> None:
    stage = folder / _STAGE
    for path in _abandoned(folder):
        path.rename(stage / path.name)
    (stage / _MOVING).unlink(missing_ok=True)
    shutil.rmtree(stage, ignore_errors=True)
