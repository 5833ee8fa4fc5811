"""The commands that run a model."""

from typing import Annotated, Any

from typer import Option

from metaprobe.cli import options as o
from metaprobe.cli.session import Session, with_shared_flags
from metaprobe.defaults import default_data
from metaprobe.errors import InputError


@with_shared_flags
def audit(
    session: Session,
    data: o.Data = None,
    limit: o.Limit = None,
    behavior: o.Behavior = "refusal",
    direction: o.Direction = None,
    at: o.EditAt = None,
    layers: o.Layers = None,
    doses: o.Doses = "0.25,0.5,1",
    n_controls: o.Controls = 19,
    n_items: o.Items = 48,
    stop_measure: o.StopMeasure = None,
) -> None:
    """Run the five checks. By default on the bundled facts, or for stopping on the bundled arithmetic."""
    task, probed = session.task(data or default_data(behavior)), o.layer_list(layers)
    options = _causal(behavior, direction, at, doses, n_controls, n_items)
    from metaprobe.studies.audit import audit

    session.run(audit, data=task, limit=limit, layers=probed, **options)


@with_shared_flags
def steer(
    session: Session,
    direction: o.Direction = None,
    data: o.Data = None,
    limit: o.Limit = 300,
    behavior: o.Behavior = "refusal",
    at: o.EditAt = None,
    layer: Annotated[int | None, Option(help="Edit at this layer, not the direction's own.")] = None,
    doses: o.Doses = "0.25,0.5,1",
    n_controls: o.Controls = 19,
    n_items: o.Items = 48,
    stop_measure: o.StopMeasure = None,
) -> None:
    """Steer, ablate and patch a saved direction, against controls."""
    if direction is None:
        raise InputError("Give --direction: the run folder of an audit or a probe, or a saved direction's.")
    task = session.task(data or default_data(behavior))
    options = _causal(behavior, direction, at, doses, n_controls, n_items)
    from metaprobe.studies.steer import steer

    session.run(steer, data=task, limit=limit, layer=layer, **options)


def _causal(
    behavior: str, direction: str | None, at: str | None, doses: str, n_controls: int, n_items: int
) -> dict[str, Any]:
    design = {"behavior": behavior, "doses": o.numbers(doses, "--doses"), "n_controls": n_controls, "n_items": n_items}
    from metaprobe.causal.experiment import Design
    from metaprobe.direction import load_direction

    Design(**design)  # type: ignore[arg-type]
    return design | {"direction": direction and load_direction(direction), "at": o.place(at)}


@with_shared_flags
def probe(session: Session) -> None:
    """x"""
