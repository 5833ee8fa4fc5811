"""`metaprobe score`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from metaprobe.cli import options as o
from metaprobe.cli.session import Session, with_shared_flags
from metaprobe.errors import InputError


@with_shared_flags
def score(
    session: Session,
    monitor: Annotated[str | None, Option(help="The folder of a saved monitor, or of the run that holds it.")] = None,
    data: o.Data = None,
    limit: o.Limit = None,
    action: Annotated[str | None, Option(help="abstain, hedge, resample, redo, steer, stop or delegate.")] = None,
    threshold: Annotated[float | None, Option(help="Fire above this chance of error. It voids a certificate.")] = None,
    delegate: Annotated[str | None, Option(help="A model, or MODULE:FUNCTION, that answers where it fires.")] = None,
) -> None:
    """Score replies with a saved monitor, or answer questions under it. The model is the monitor's own by default."""
    if monitor is None or data is None:
        raise InputError("Give --monitor, the run folder of an audit or a probe, and --data, the questions or replies.")
    for flag in ("--system", "--demonstrations", "--classifier", "--classifier-model"):
        if session.given(flag):
            raise InputError(f"{flag} does not apply: a monitor keeps the prompt and rules that it was fitted with.")
    task = session.task(data)
    from metaprobe.commands.score import score
    from metaprobe.grading.graders import resolve
    from metaprobe.monitor.stored import saved_model

    own = saved_model(monitor)
    own["thinking"] = {True: "on", False: "off"}.get(own["thinking"])
    if session.given("--model"):
        own["revision"] = None
    session.flags = {**session.flags, **{flag: own[flag] for flag in own if not session.given(f"--{flag}")}}
    asking = {name: value for name, value in session.asking().items() if name in ("grader", "max_new_tokens")}
    helper = delegate and (resolve if ":" in delegate and not Path(delegate).exists() else session.model)(delegate)
    model = session.model()
    options: dict[str, Any] = {"action": action, "threshold": threshold, "delegate": helper, "limit": limit}
    session.finish(score(model, monitor, task, seed=session.flags["seed"], **options, **asking), model.rank)
