"""`metaprobe scorecard`: run what the six mechanisms need, and draw one page over those runs."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metaprobe.commands.audit import audit
from metaprobe.commands.card import Run, draw
from metaprobe.commands.mechanisms import MECHANISMS, Mechanism
from metaprobe.commands.options import ScorecardOptions
from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.report import Result, load_result
from metaprobe.store.runs import RESULTS
from metaprobe.studies.catalog import study
from metaprobe.studies.runner import command, load_model


@command(ScorecardOptions)
def scorecard(options: ScorecardOptions) -> Result:
    """For six mechanisms: can we read it, does the model use it, and does the model say it?

    It runs the audit and five studies on `model`, each saved in a folder under `out`. Called again with the same `out`,
    it goes on from those that finished. Given the folders of one model's `runs`, it draws them, and loads no model.
    """
    out = None if options.out is None else Path(options.out).expanduser()
    if options.runs is not None:
        folders = dict.fromkeys(Path(folder).expanduser() for folder in options.runs)
        return draw([Run(load_result(folder), folder) for folder in folders], out)
    model = load_model(options, DEFAULT_MODEL if options.model is None else options.model)
    shared = {"limit": options.limit, "seed": options.seed}
    folders_of = {name: out and out / row.command.split()[-1] for name, row in MECHANISMS.items()}
    # Every finished run is checked before anything slow.
    finished = {name: _finished(folders_of[name], row, model, shared) for name, row in MECHANISMS.items()}
    runs = []
    for number, (name, row) in enumerate(MECHANISMS.items(), 1):
        if model.shows_progress:
            state = ", finished earlier" if finished[name] else ""
            print(f"{number} of {len(MECHANISMS)}: {row.title}{state}.", file=sys.stderr)
        chosen: dict[str, Any] = {"out": folders_of[name], **shared, **row.options}
        result = finished[name] or (
            audit(model, **chosen) if row.command == "audit" else study(row.command.split()[-1], model, **chosen)
        )
        runs.append(Run(result, folders_of[name]))
    return draw(runs, out)


def _finished(folder: Path | None, row: Mechanism, model: Model, shared: Mapping[str, Any]) -> Result | None:
    """The run that `folder` holds, if any. One of another model or other options is an `InputError`."""
    if folder is None or not (folder / RESULTS).is_file():
        return None
    result = load_result(folder)
    about, now = result.provenance, model.describe() | {"fingerprint": fingerprint(model).describe()}
    same = {"command": result.command == row.command}
    same |= {name: about.get(name) == now.get(name) for name in ("fingerprint", "dtype", "thinking", "chat")}
    same |= {name: about.get("options", {}).get(name) == value for name, value in shared.items()}
    if differing := [name.replace("fingerprint", "model") for name in same if not same[name]]:
        raise InputError(f"{folder} holds a run with another {differing[0]}. Choose another --out, or move it away.")
    return result
