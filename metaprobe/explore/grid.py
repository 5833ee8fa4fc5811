"""`mp.grid`: one command over several models, revisions, datasets and seeds, saved and compared in one folder."""

import gc
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

from metaprobe.errors import InputError
from metaprobe.explore.compare import compare
from metaprobe.report import Result, load_result
from metaprobe.report.text import short_name, visible
from metaprobe.store.atomic import atomic_path
from metaprobe.store.runs import RESULTS, check_run_folder, claimed, writing_to
from metaprobe.studies.options import AXES, at_least, flag, recorded

FORMAT = 1  # of the plan
PLAN, EXPORT = "grid.json", "export"
MOST_RUNS = 200


def grid(command: Callable[..., Result], out: str | Path, **options: Any) -> Result:
    """Run `command` for every combination of the lists given as `model`, `revision`, `data` and `seed`, and compare.

    Args:
        command: Such as `mp.audit`, or `functools.partial(mp.study, "pressure")`.
        out: The folder for the comparison, its export and the runs. Give it again to go on from the finished runs.
        options: The command's. Models go by name or folder. To merge sources into one dataset, nest their list.
    """
    axes = {name: list(options.pop(name)) for name in AXES if isinstance(options.get(name), list | tuple | range)}
    name = getattr(getattr(command, "func", command), "__name__", "own")
    about = " ".join([name, *map(str, map(recorded, getattr(command, "args", ())))])
    return run_grid(lambda cell: command(**options, **cell), Grid(about, axes, options), Path(out).expanduser(), {})


@dataclass(frozen=True)
class Grid:
    """The values of the options that vary, and the options that all the runs share."""

    command: str
    axes: Mapping[str, Sequence[Any]]
    shared: Mapping[str, Any]

    @property
    def cells(self) -> dict[str, dict[str, Any]]:
        """Each run's own options, by the name of its folder."""
        labels = [_labels(name, values) for name, values in self.axes.items()]
        return {
            "_".join(names): dict(zip(self.axes, values, strict=True))
            for names, values in zip(product(*labels), product(*self.axes.values()), strict=True)
        }

    def values(self, name: str) -> Sequence[Any]:
        return self.axes.get(name, [self.shared.get(name)])


def _labels(name: str, values: Sequence[Any]) -> list[str]:
    """Parts of folder names, numbered where two would be the same."""
    words = [f"seed{v}" if name == "seed" else short_name(str(recorded(v))) for v in values]
    words = [re.sub(r"[^\w.-]+", "-", word).strip(".-")[:50] for word in words]
    distinct = len({word.casefold() for word in words}) == len(words) and all(words)
    return words if distinct else [f"{number}-{word}" for number, word in enumerate(words, 1)]


def run_grid(run: Callable[[dict[str, Any]], Any], plan: Grid, out: Path, origin: Mapping[str, str]) -> Result:
    """Call `run` with the options of each cell that is not finished, `out` among them. Then compare the runs.

    `origin` holds the command line, if there is one. Of several processes, only the first saves the comparison.
    """
    _check(plan)
    saves, folders = not int(os.environ.get("RANK", 0)), {name: out / "runs" / name for name in plan.cells}
    description = _description(plan)
    resumed = _resumes(out, description)
    if resumed and (out / RESULTS).is_file():
        return load_result(out)
    check_run_folder(out, [EXPORT])
    pending = [name for name, folder in folders.items() if not (folder / RESULTS).is_file()]
    _check_sources(plan, [plan.cells[name] for name in pending])
    if saves:
        with writing_to(out):
            out.mkdir(parents=True, exist_ok=True)
            with atomic_path(out / PLAN) as path:
                path.write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
    for number, (name, cell) in enumerate(plan.cells.items(), 1):
        state = "" if name in pending else ", finished earlier"
        print(f"Run {number} of {len(folders)}: {visible(name)}{state}.", file=sys.stderr)
        if name in pending:
            run(cell | {"out": folders[name]})
            gc.collect()  # frees its model before the next one loads
    if not saves:
        return Result("compare", "Saved by the first process", {}, {}, [], [], pd.DataFrame())
    with claimed(out, [EXPORT]) as claim:
        result = compare(*folders.values())
        result = replace(result, provenance=result.provenance | dict(origin))
        replace(result, artifacts={EXPORT: _Export(result)}).save(claim)
    return result


@dataclass(frozen=True)
class _Export:
    result: Result

    def save(self, folder: Path) -> None:
        self.result.export(folder)


def _check(plan: Grid) -> None:
    size = 1
    for name, values in plan.axes.items():
        size *= len(values)
        if not 0 < size <= MOST_RUNS:
            raise InputError(f"A grid has 2 to {MOST_RUNS} runs. Give other values for {flag(name)}.")
        if name != "seed" and not all(isinstance(value, str | Path | list | tuple) for value in values):
            raise InputError(f"In a grid, give each {name} by its name or path, so that the grid can be resumed.")
        if twice := [value for value in values if list(values).count(value) > 1]:
            raise InputError(f"{flag(name)} lists {twice[0]} twice.")
    if size < 2:
        raise InputError(f"A grid needs a list of two values or more, for one of: {', '.join(AXES)}.")
    if len(plan.values("model")) > 1 and len(plan.values("revision")) > 1:
        raise InputError("Revisions are checkpoints of one model. Give several models or several revisions, not both.")
    for seed in plan.values("seed"):
        at_least(0, seed=seed)


def _description(plan: Grid) -> dict[str, Any]:
    """What must be the same when a grid is resumed. Data files go by their contents too."""
    options = {name: recorded(value) for name, value in plan.shared.items() if value is not None}
    options |= {name: [recorded(value) for value in values] for name, values in plan.axes.items()}
    files = [Path(source).expanduser() for source in plan.values("data") if isinstance(source, str | Path)]
    contents = [xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files if os.path.isfile(file)]
    return {"format": FORMAT, "command": plan.command, "options": options, "data_files": contents}


def _resumes(out: Path, description: Mapping[str, Any]) -> bool:
    """Whether `out` holds a start on this grid. Finished runs of another grid are an `InputError`."""
    if not any(out.glob(f"runs/*/{RESULTS}")):
        return False
    advice = "Choose another --out; the cache keeps what was computed."
    try:
        stored = json.loads((out / PLAN).read_bytes())
        differing = [name for name in ("format", "command", "data_files") if stored[name] != description[name]]
        old, new = stored["options"], description["options"]
        differing += [flag(name) for name in {**old, **new} if old.get(name) != new.get(name)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{out} holds runs, but no readable {PLAN} that says whose. {advice}") from error
    if differing:
        raise InputError(f"{out} holds a grid that differs in its {differing[-1].replace('_', ' ')}. {advice}")
    return True


def _check_sources(plan: Grid, cells: Sequence[Mapping[str, Any]]) -> None:
    """Find every model and dataset now, so that a misspelt one does not fail after hours."""
    from metaprobe.data.readers.read import sources_of
    from metaprobe.engine.pretrained import Checkpoint, read_tokenizer
    from metaprobe.sae.entities import BUNDLED

    for data in plan.axes.get("data", ()):
        if data != BUNDLED:
            sources_of(data)
    chosen = [{**plan.shared, **cell} for cell in cells]
    for name, revision in dict.fromkeys((each.get("model"), each.get("revision")) for each in chosen):
        if isinstance(name, str | Path):
            if revision and len(plan.values("revision")) > 1 and Path(name).expanduser().exists():
                raise InputError(
                    f"{name} is a folder, which has no revisions. List the checkpoints' folders as models."
                )
            read_tokenizer(Checkpoint(os.path.expanduser(name), revision, bool(plan.shared.get("trust_remote_code"))))
