"""Run folders: never overwritten, and finished exactly when they hold results.json."""

import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from metaprobe.errors import InputError
from metaprobe.store.staging import locked, refuse_overwrite, staged

RESULTS, ITEMS, REPORT = "results.json", "items.parquet", "report.html"


def new_run_folder(command: str) -> Path:
    """An unused folder under runs/, not yet created."""
    while True:
        # The random tail keeps apart jobs that start in the same second and save much later.
        folder = Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if not os.path.lexists(folder):
            return folder


def check_run_folder(folder: str | os.PathLike[str], artifacts: Iterable[str] = ()) -> None:
    """Raise InputError unless a run with these artifacts can be saved in `folder`. Leaves nothing behind."""
    folder = Path(folder).expanduser()
    with writing_to(folder):
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"Cannot save a run in {folder}: {nearest} is not a folder. Choose another output folder.")
        _refuse_taken(folder, artifacts)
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


@dataclass(frozen=True)
class Claim:
    """An output folder that no other run will take. It stands in for the path, so that saving does not claim again."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


@contextmanager
def claimed(out: str | os.PathLike[str], artifacts: Sequence[str] = ()) -> Iterator[Claim]:
    """Keep other runs out of the folder `out`, or raise InputError if a run with these artifacts cannot go there."""
    if isinstance(out, Claim):
        yield out
        return
    folder = Path(out).expanduser()
    check_run_folder(folder, artifacts)
    with ExitStack() as held:
        with writing_to(folder):  # not around the run, whose own errors are not about this folder
            held.enter_context(locked(folder))
            _refuse_taken(folder, artifacts)  # another run may have finished since the check
        yield Claim(folder)


@contextmanager
def staged_run(out: str | os.PathLike[str], artifacts: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to write a run in. On success its contents move into `out`, results.json last."""
    with claimed(out, artifacts) as claim, writing_to(claim.folder), staged(claim.folder, last=RESULTS) as stage:
        yield stage


def _refuse_taken(folder: Path, artifacts: Iterable[str]) -> None:
    if os.path.lexists(folder / RESULTS):
        raise InputError(f"{folder} already holds a run. Choose another output folder, or move that run away.")
    refuse_overwrite(folder, (ITEMS, REPORT, *artifacts))
