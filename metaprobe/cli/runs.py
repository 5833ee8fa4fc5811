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
    n_items: o.Items = None,
    max_error: o.MaxError = None,
    stop_measure: o.StopMeasure = None,
) -> None:
    """Run the five checks. By default on the bundled facts, or for stopping on the bundled arithmetic."""
    task, probed = session.task(data or default_data(behavior)), o.layer_list(layers)
    options = _causal(session, behavior, direction, at, doses, n_controls, n_items)
    from metaprobe.commands.audit import audit

    session.run(audit, data=task, limit=limit, layers=probed, max_error=max_error, **options)


@with_shared_flags
def steer(
    session: Session,
    direction: o.Direction = None,
    data: o.Data = None,
    limit: o.Limit = 300,
    behavior: o.Behavior = "refusal",
    at: o.EditAt = None,
    layer: Annotated[int | None, Option(help="Edit at this layer alone, not at the direction's own.")] = None,
    doses: o.Doses = "0.25,0.5,1",
    n_controls: o.Controls = 19,
    n_items: o.Items = None,
    stop_measure: o.StopMeasure = None,
) -> None:
    """Test whether a model uses a saved direction, against controls. By default, the model that it names."""
    if direction is None:
        raise InputError("Give --direction: the run folder of an audit or a probe, or a saved direction's.")
    task = session.task(data or default_data(behavior))
    options = _causal(session, behavior, direction, at, doses, n_controls, n_items)
    from metaprobe.commands.steer import steer

    session.run(steer, data=task, limit=limit, layer=layer, **options)


def _causal(
    session: Session,
    behavior: str,
    direction: str | None,
    at: str | None,
    doses: str,
    n_controls: int,
    n_items: int | None,
) -> dict[str, Any]:
    design = {"behavior": behavior, "doses": o.numbers(doses, "--doses"), "n_controls": n_controls, "n_items": n_items}
    from metaprobe.causal.experiment import Design
    from metaprobe.direction import load_direction

    Design(**design)  # type: ignore[arg-type]
    loaded = load_direction(direction) if direction else None
    if loaded and loaded.model and not session.given("--model"):
        session.flags = {**session.flags, "model": loaded.model}
    return design | {"direction": loaded, "at": o.place(at)}


@with_shared_flags
def probe(
    session: Session,
    data: o.Data = "facts",
    test_data: Annotated[str | None, Option(help="Other data, to test whether the probe transfers.")] = None,
    test_columns: Annotated[str | None, Option(help="--columns for the test data, where it differs.")] = None,
    limit: o.Limit = None,
    at: Annotated[str | None, Option(help="Where to read, as in subject,last,answer,response or -2,-1.")] = None,
    layers: o.Layers = None,
    site: Annotated[str, Option(help="resid_post, resid_pre, attn_out or mlp_out.")] = "resid_post",
    behavior: Annotated[str | None, Option(help="Use the audit's prompt for refusal, hedging or stopping.")] = None,
    samples: Annotated[int, Option(help="Sample this many replies an item, for the methods that need them.")] = 0,
    nli: Annotated[str | None, Option(help="An NLI model that clusters samples; by default, string match.")] = None,
    other_model: Annotated[str | None, Option(help="Fit the same probe on this model's states too.")] = None,
    max_error: o.MaxError = None,
) -> None:
    """Fit truth probes on statements, or error probes on questions or replies, beside every baseline."""
    task, probed = session.task(data or "facts"), o.layer_list(layers)
    test = session.test_task(test_data, test_columns) if test_data else None
    places = [o.place(part.strip()) for part in at.split(",")] if at else None
    from metaprobe.commands.probe.command import check_options, probe

    check_options(task, test, samples, nli, other_model, max_error)
    options = {"at": places, "layers": probed, "site": site, "behavior": behavior, "samples": samples, "nli": nli}
    other = other_model and session.model(other_model)
    session.run(probe, data=task, test_data=test, limit=limit, other_model=other, max_error=max_error, **options)
