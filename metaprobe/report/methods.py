"""The methods paragraph and the command that reproduces a run. A sentence is written only from what the run records."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from metaprobe.report.calls import call, script
from metaprobe.report.codec import plain
from metaprobe.report.procedures import COMMANDS, describe_steps
from metaprobe.report.record import Record
from metaprobe.report.text import listed

_RULES = ("metaprobe.grading.", "metaprobe.tasks.", "metaprobe.behavior.")  # the last two, in runs of release 0.1.0


def paragraph(result: Record) -> str:
    """The methods of a run, ready for a paper."""
    about = plain(result.provenance)
    if result.command in ("audit", "steer", "features"):  # these always have the model answer
        about["given_replies"] = False
    try:
        sentences = [*_setting(about)]
        # A study that states its own method may have several prompts, and use these keys in another sense.
        if result.command in COMMANDS or not result.methods:
            sentences += _asking(about)
        if result.command in COMMANDS:
            sentences += describe_steps(result, about)
        return " ".join(filter(None, [*sentences, result.methods, *_judges(result, about), *_closing(result, about)]))
    except (TypeError, ValueError, LookupError, AttributeError):  # provenance is free-form; it is printed in full below
        return result.methods


def _setting(about: Mapping[str, Any]) -> Iterator[str]:
    if about.get("model"):
        revision = f"revision {about['revision'][:10]}" if about.get("revision") else None
        details = ", ".join(filter(None, [revision, about.get("dtype"), about.get("device")]))
        data = f" on {about['items']:,} items of “{about['data']}”" if "items" in about and "data" in about else ""
        yield f"We ran {about['model']} ({details}){data}." if details else f"We analysed {about['model']}{data}."


def _asking(about: Mapping[str, Any]) -> Iterator[str]:
    if not (counts := about.get("replies")):
        return
    parts = [f"the system line “{about['system']}”"] if about.get("system") else []
    if shown := len(about.get("demonstrations") or ()):
        parts.append("1 demonstration" if shown == 1 else f"{shown} demonstrations")
    if parts:
        yield f"Each prompt held {listed(parts)}."
    if about.get("external_detector"):
        yield "The replies had been written by another model, and were read by teacher forcing."
    elif about.get("given_replies"):
        yield "The replies came with the data, and were read by teacher forcing."
    elif about.get("given_replies") is False:
        yield f"Replies were greedy, of at most {about['max_new_tokens']} tokens."
    grader, classifier = (
        "metaprobe's rules" if name.startswith(_RULES) else name
        for name in (about.get("grader", ""), about.get("classifier", ""))
    )
    if grader and classifier:
        unlabelled = "" if about.get("given_replies") is False else ", where the data gave no label,"
        by = "" if grader == classifier else f" by {grader},"
        yield f"Replies were graded{unlabelled}{by} and marked as refusals or hedges by {classifier}."
    yield f"The outcomes were {listed([f'{n:,} {status}' for status, n in counts.items()])}."


def _judges(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    if result.command not in COMMANDS and result.methods:
        for role in ("grader", "classifier"):
            if about.get(role) and not about[role].startswith("metaprobe."):
                yield f"The {role} was {about[role]}."


def _closing(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    levels = {estimate.level for estimate in result.findings.values() if estimate.low is not None}
    if 0.95 in levels:
        yield "Intervals are 95%." if len(levels) == 1 else "Intervals are 95% unless marked otherwise."
    if versions := about.get("versions"):
        seed = f", with seed {about['seed']}" if "seed" in about else ""
        yield f"We used {listed([f'{name} {number}' for name, number in versions.items()])}{seed}."


def reproduction(result: Record) -> str | None:
    """The command or the Python that makes this run again."""
    about = plain(result.provenance)
    if line := about.get("command_line"):
        return _without_out(str(line))
    if about.get("python_call"):
        return str(about["python_call"])
    if result.command not in COMMANDS or not {"model", "data"} <= set(about):
        return None
    loading = {key: repr(about[key]) for key in ("revision", "dtype", "thinking") if about.get(key) is not None}
    lines = [
        "# Rebuilt from the provenance. Add any other option that the run had, such as limit or layers.",
        f"model = {call('load', repr(about['model']), **loading)}",
    ]
    options = {key: repr(about[key]) for key in ("data", "behavior", "seed") if about.get(key) is not None}
    if result.command == "features":
        options.pop("behavior", None)  # that of the quiz, not of the steering
    if result.command == "steer":
        options["direction"] = "run_folder"
    return script(lines, call(result.command, "model", **options))


def _without_out(line: str) -> str:
    """The run's own folder would be refused."""
    try:
        words = shlex.split(line)
    except ValueError:
        return line
    kept = [w for w, before in zip(words, ["", *words], strict=False) if "--out" not in (w.partition("=")[0], before)]
    return line if kept == words else shlex.join(kept)
