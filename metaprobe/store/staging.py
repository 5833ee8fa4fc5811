"""Fill a folder with all of some files or none, one writer at a time, and leave alone whatever else it holds."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path

_LOCK = ".metaprobe.lock"
_STAGE = re.compile(r"\.metaprobe-[0-9a-f]{32}")
_MOVING = ".moving.json"  # in a stage: the names on their way out of it, each with its time of modification


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other writers out, or raise InputError if one is in. If it stays empty, it is removed."""
    from filelock import FileLock, Timeout

    folder = folder.resolve()  # the work may change the current folder
    with ExitStack() as undo:
        for path in reversed([*takewhile(lambda path: not path.exists(), (folder, *folder.parents))]):
            undo.callback(_remove_if_empty, path)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            undo.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise InputError(f"Another run is using {folder} right now. Choose another output folder.") from None
        undo.callback(_remove_if_empty, folder / _LOCK)
        # The system drops a killed process's lock, so whatever its next holder finds half done is abandoned.
        for stage in _stages(folder):
            _discard(stage)
        yield


@contextmanager
def staged(folder: Path, last: str = "") -> Iterator[Path]:
    """Yield a hidden folder to write in. On success its contents move into `folder`, with the one named `last` last."""
    stage = folder / f".metaprobe-{uuid.uuid4().hex}"
    stage.mkdir(parents=True)
    try:
        yield stage
        times = {path.name: path.lstat().st_mtime_ns for path in stage.iterdir()}
        refuse_overwrite(folder, times)
        with atomic_path(stage / _MOVING) as path:
            path.write_text(json.dumps(times), encoding="utf-8")
        for name in sorted(times, key=lambda name: name == last):
            (stage / name).rename(folder / name)
    finally:
        _discard(stage)


def refuse_overwrite(folder: Path, names: Iterable[str]) -> None:
    """Raise InputError if `folder` holds any of these names, unless an interrupted save left it."""
    for path in (folder / name for name in names):
        if os.path.lexists(path) and path not in leftovers(folder):
            raise InputError(f"Saving would overwrite {path}. Choose another output folder, or move that away.")


def leftovers(folder: Path) -> set[Path]:
    """What unfinished saves have put in `folder`."""
    return {folder / _LOCK, *(path for stage in _stages(folder) for path in (stage, *_half_moved(stage)))}


def _stages(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _STAGE.fullmatch(path.name)]


def _half_moved(stage: Path) -> list[Path]:
    """What an interrupted save had already moved out of its stage, and nobody has replaced or changed since."""
    if not (stage / _MOVING).exists():
        return []
    times = json.loads((stage / _MOVING).read_text(encoding="utf-8"))
    moved = {name: time for name, time in times.items() if not os.path.lexists(stage / name)}
    if moved == times:
        return []
    return [
        path for path in stage.parent.iterdir() if path.name in moved and path.lstat().st_mtime_ns == moved[path.name]
    ]


def _discard(stage: Path) -> None:
    for path in _half_moved(stage):
        path.rename(stage / path.name)
    (stage / _MOVING).unlink(missing_ok=True)
    shutil.rmtree(stage, ignore_errors=True)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        elif not path.stat().st_size:
            path.unlink()
