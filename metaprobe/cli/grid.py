"""Flags that list several values, which make a command a grid."""

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from metaprobe.errors import InputError
from metaprobe.store.runs import REPORT, new_run_folder
from metaprobe.studies.options import AXES, flag

# In --data a comma joins sources into one dataset, so a semicolon parts datasets.
_SEPARATORS = dict.fromkeys(AXES, ",") | {"data": ";"}
HELP = {
    "model": "Several, as in A,B, make a grid.",
    "revision": "Several, as in step1000,step2000, make a grid.",
    "data": "Datasets parted by semicolons, as in 'cities;regions', make a grid.",
    "seed": "Several, as in 0,1,2, make a grid.",
}


def listed_values(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each of these flags that may list several. A path that exists is one value, whatever is in it."""
    lists: dict[str, list[Any]] = {}
    for name in (name for name in AXES if given.get(name) is not None):
        text = str(given[name])
        parts = [part.strip() for part in text.split(_SEPARATORS[name]) if part.strip()]
        lists[name] = [text] if os.path.exists(os.path.expanduser(text)) or not parts else parts
    try:
        return lists | ({"seed": [int(seed) for seed in lists["seed"]]} if "seed" in lists else {})
    except ValueError:
        raise InputError(f"--seed takes a whole number, or several joined by commas, not {given['seed']!r}.") from None


def run_as_grid(
    name: str, act: Callable[..., Any], values: Mapping[str, Any], axes: Mapping[str, list[Any]], words: list[str]
) -> None:
    """Have `act(values, origin)` make each run, and print their comparison. `words` are the command line's."""
    from metaprobe.explore.grid import EXPORT, Grid, run_grid
    from metaprobe.report.methods import with_flags
    from metaprobe.report.text import visible

    if name == "scorecard":
        raise InputError("A scorecard is of one model at one seed. For a grid, run `audit` or one `study`.")
    out = Path(values.get("out") or new_run_folder(f"{name}-grid")).expanduser()
    shared = {option: value for option, value in values.items() if option not in (*axes, "out")}
    first_process = not int(os.environ.get("RANK", 0))
    if "out" not in values:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("Several processes need one folder for their grid. Give --out.")
        print(f"To resume this grid if it stops, add: --out {visible(out)}")

    def run(cell: dict[str, Any]) -> None:
        line = with_flags(words, {flag(option): str(value) for option, value in cell.items()})
        act(shared | cell | {"distributed": True}, {"command_line": shlex.join(line)}, quiet=True)

    result = run_grid(run, Grid(name, axes, shared), out, {"command_line": shlex.join(words)})
    if first_process:
        result.print()
        print(f"\nReport: {visible(out / REPORT)}\nTables and figures: {visible(out / EXPORT)}")
