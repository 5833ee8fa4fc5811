"""`metaprobe cache`: size and clear the cache."""

from typing import Annotated

import typer

from metaprobe.store.cache import cache_folder, cached_files


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete it. Saved runs are not touched.")] = False,
) -> None:
    """Show where the cache of finished batches is, and how large."""
    files = cached_files()
    size = sum(path.stat().st_size for path in files)
    for path in files if clear else ():
        path.unlink(missing_ok=True)
    typer.echo(f"{cache_folder()}: {'deleted ' * clear}{len(files):,} batches, {size / 1e6:,.1f} MB")
