"""`metaprobe cache`: size and clear the cache."""

import shutil
from contextlib import suppress
from typing import Annotated

import typer

from metaprobe.errors import InputError
from metaprobe.store.cache import cache_folder, cached_checkpoints, cached_files


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete it. Saved runs are not touched.")] = False,
) -> None:
    """Show where the cache of finished batches is, and how large."""
    from metaprobe.report.text import visible

    sizes, unfinished = [], []
    try:
        for path in cached_files():
            with suppress(FileNotFoundError):  # a run may be renaming it just now
                sizes.append(path.stat().st_size)
                if clear:
                    path.unlink()
        for folder in cached_checkpoints():
            with suppress(FileNotFoundError):
                unfinished.append(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))
                if clear:
                    shutil.rmtree(folder)
    except OSError as error:
        raise InputError(f"Cannot {'clear' if clear else 'read'} the cache: {error}") from error
    size = f"{len(sizes):,} batches, {sum(sizes) / 1e6:,.1f} MB"
    typer.echo(f"{visible(cache_folder())}: {'deleted ' if clear else ''}{size}")
    if unfinished:
        typer.echo(f"Also the checkpoints of {len(unfinished)} unfinished trainings, {sum(unfinished) / 1e6:,.1f} MB")
