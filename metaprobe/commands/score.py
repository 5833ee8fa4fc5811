"""`metaprobe score`: apply a saved monitor to new questions, or to replies that exist."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metaprobe import provenance, stats
from metaprobe.commands.options import ScoreOptions
from metaprobe.commands.score_spans import add_parts
from metaprobe.data.grouping import group_numbers, unseen
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.engine.model import Generation
from metaprobe.engine.replies import given_ids, stop_notes
from metaprobe.errors import FingerprintWarning, InputError
from metaprobe.grading.graders import Graders, resolve
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.monitor import views
from metaprobe.monitor.monitor import Delegate, Guarded, Monitor, load_monitor
from metaprobe.monitor.scope import MANY_OUT_OF_SCOPE
from metaprobe.monitor.stored import saved_model
from metaprobe.probes.tokens.detector import TokenDetector
from metaprobe.probes.tokens.views import part_columns
from metaprobe.report import Check, Result, Section
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.means import positive_mean
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model, load_other

_CHECKS = {
    "rate.fired": Check("How often did the monitor fire?", "of the replies"),
    "rate.out_of_scope": Check(
        "How many inputs are unlike the data that it was fitted on?",
        "of the inputs",
        "about 0.02 for data of the same kind",
    ),
    "error_kept": Check("How many of the graded answers that it passed are wrong?", "of those answers"),
    "auroc.token": Check("How well did it find the labelled spans?", "AUROC over tokens", "0.5 for chance"),
}


@command(ScoreOptions)
def score(options: ScoreOptions) -> Result:
    """Score the replies in the data with a monitor, or have the model answer its questions under the monitor.

    Labels and reference answers are optional. They grade the outcome afterwards, and enter no decision.
    """
    task = read_task(options.data, **options.reading, limit=options.limit, seed=options.seed)
    if given := any(item.response is not None for item in task):
        task = selection.keep(task, [item.response is not None for item in task], "have no reply")
        if options.action not in (None, "flag") or options.delegate or options.temperature:
            raise InputError(
                f"{task.name} holds replies, which can only be scored. To answer anew: --columns response=."
            )
    graders = Graders.of(answer_options(options).get("grader"), None, None)
    graders.check(task[0], task.kind)
    with _quietly():
        monitor = _monitor(options)
    if (task.kind == "statements") != (monitor.kind == "statements"):
        raise InputError(f"The monitor was fitted on {monitor.kind}, and {task.name} holds {task.kind}.")
    action = options.action or ("delegate" if options.delegate else None)
    monitor = monitor.using(action, threshold=options.threshold, out_of_scope=options.out_of_scope)
    if options.temperature:
        monitor = replace(monitor, certificate=None)
    task = monitor.answerable(task, options.max_new_tokens, options.skip_long)
    with monitor.model.stage("Scoring"), _quietly():
        if given:
            replies = monitor.assess(task.items, [item.response or "" for item in task])
        else:
            sampling: Any = {"seed": options.seed, "temperature": options.temperature, "top_p": options.top_p}
            replies = monitor.generate(task.items, options.max_new_tokens, delegate=_delegate(options), **sampling)
    frame = _frame(monitor, task, replies, graders, given)
    builder = _findings(monitor, task, frame, given)
    if isinstance(monitor.detector, TokenDetector):
        frame = pd.concat([frame, pd.DataFrame([part_columns(r.sentences, r.spans) for r in replies])], axis=1)
        add_parts(builder, monitor, task, replies, given)
    else:
        _most_doubtful(builder, frame)
    builder.rows.append(frame)
    dropped = stop_notes(monitor.model, [item.response or "" for item in task])
    builder.note(*task.notes, *monitor.model.notes, *dropped)
    builder.warnings = [*monitor.warnings, *builder.warnings]
    policy = {"policy": vars(monitor.policy), "certified": monitor.certified, "monitor_fitted_on": monitor.task}
    builder.provenance = provenance.of_task(monitor.model, task, options.seed) | policy | graders.describe()
    builder.methods.append(
        f"A monitor fitted on {monitor.task} scored each reply from layer {monitor.detector.layer} and its token "
        f"probabilities, and fired above {monitor.policy.threshold:.3f}. No label entered a decision."
    )
    builder.provenance["replies"] = dict(Counter(frame["draft_status"]))  # before the monitor acted
    builder.opening = _answer(builder.findings)
    return builder.with_questions(_CHECKS).result("score", f"{monitor.model.name} under a monitor, on {task.name}")


def _answer(findings: Mapping[str, Estimate]) -> str:
    fired = f"The monitor fired on {findings['rate.fired'].value:.0%} of the replies"
    if "error_kept" not in findings or (kept := findings["error_kept"].value) is None:
        return f"{fired}."
    return f"{fired}; {kept:.0%} of the answers that it passed are wrong, against {findings['error'].value:.0%} of all."


def _quietly() -> AbstractContextManager[None]:
    """The report carries these warnings."""
    return warnings.catch_warnings(action="ignore", category=FingerprintWarning)


def _monitor(options: ScoreOptions) -> Monitor:
    """A saved one is opened on the model that it names, unless the options name another."""
    monitor, model = options.monitor, options.model
    if isinstance(monitor, Monitor):
        if model is not None and load_model(options, model).module is not monitor.model.module:
            raise InputError(f"This monitor is bound to its own {monitor.model.name}. Give None for the model.")
        return monitor
    name, saved = saved_model(monitor)
    if model is None:
        model, options = name, replace(options, revision=options.revision or saved["revision"])
        options = replace(options, quantize=options.quantize or saved["quantize"])
    return load_monitor(monitor, load_model(options, model), carry=options.carry)


def _delegate(options: ScoreOptions) -> Delegate | None:
    delegate = options.delegate
    if not isinstance(delegate, str):
        return delegate
    return resolve(delegate) if ":" in delegate and not Path(delegate).exists() else load_other(options, delegate)


def _frame(monitor: Monitor, task: Task, replies: list[Guarded], graders: Graders, given: bool) -> pd.DataFrame:
    model, action = monitor.model, monitor.policy.action

    def read(said: list[Generation]) -> list[Reading]:
        return read_replies(model, graders, task.items, task.kind, said, keep_labels=given)

    drafts = [Generation(r.draft, r.token_ids, r.draft_stop_reason or "eos", [], []) for r in replies]
    finals = [
        replace(draft, text=r.text, token_ids=given_ids(model, r.text), stop_reason="eos")
        if r.fired and action in ("abstain", "delegate") and not given
        else draft
        for r, draft in zip(replies, drafts, strict=True)
    ]
    rows = [
        {"id": item.id, "arm": "clean" if given else action, "text": item.text, "context": item.context}
        | {"answers": list(item.answers)}
        | final.columns(said)
        | {"response": r.text, "stop_reason": r.stop_reason, "error_probability": r.score, "fired": r.fired > 0}
        | {"draft": r.draft, "draft_status": draft.status, "tokens_written": r.tokens_written}
        | {"out_of_scope": r.out_of_scope}
        for item, r, said, draft, final in zip(task, replies, finals, read(drafts), read(finals), strict=True)
    ]
    frame = pd.DataFrame(rows)
    if action == "hedge":
        frame["hedge"] |= frame["response"] != frame["draft"]
    return frame.assign(seen_in_fitting=~np.array(unseen(task.items, monitor.fitted_on)))


def _findings(monitor: Monitor, task: Task, frame: pd.DataFrame, given: bool) -> ResultBuilder:
    builder = ResultBuilder()
    groups, fired = group_numbers(task.items), frame["fired"].to_numpy()
    acted = "" if given else f" Its action is to {monitor.policy.action}."
    counted = f"It fired on {fired.sum():,} of {len(fired):,} replies.{acted} {views.status(monitor)}"
    builder.claim("rate.fired", stats.rate(fired, groups), counted)
    if not given:
        builder.findings["tokens_written"] = positive_mean(frame["tokens_written"], groups)
    if monitor.certified and task.name != monitor.task:
        builder.warnings.append(f"The certificate holds only if {task.name} is drawn like {monitor.task}.")
    if monitor.scope:
        _scope(builder, monitor, frame, groups)
    fresh = ~frame["seen_in_fitting"].to_numpy()
    graded = frame["draft_status"].isin(["right", "wrong"]).to_numpy()
    if (graded & ~fresh).any():
        builder.note(f"{(~fresh).sum():,} items were used to make the monitor, and count in no figure of error.")
    if (used := graded & fresh).any():
        _errors(builder, monitor, frame[used], groups[used])
        known = fresh & (frame["status"] != "unlabelled").to_numpy()
        builder.findings["accuracy"] = stats.rate((frame["status"] == "right")[known], groups[known])
    return builder


def _scope(builder: ResultBuilder, monitor: Monitor, frame: pd.DataFrame, groups: np.ndarray) -> None:
    reasons = frame["out_of_scope"].dropna()
    detail = f"{len(reasons):,} of {len(frame):,} are unlike it; about 2% of inputs drawn like it would be."
    if len(reasons):
        passed = monitor.policy.out_of_scope == "pass"
        detail += " Their scores are not calibrated, and no certificate covers them. "
        detail += "They were passed through." if passed else "To pass them through, give --out-of-scope pass."
        detail += f" The commonest reason: {reasons.mode().iloc[0]}"
    builder.claim("rate.out_of_scope", stats.rate(frame["out_of_scope"].notna(), groups), detail)
    if len(reasons) > MANY_OUT_OF_SCOPE * len(frame):
        builder.warnings.append("Many of these inputs are out of the monitor's scope. Fit one on data like these.")


def _most_doubtful(builder: ResultBuilder, frame: pd.DataFrame) -> None:
    worst = frame[frame["error_probability"] < 1].nlargest(15, "error_probability")
    shown = worst[["text", "draft", "error_probability", "draft_status"]].to_numpy().tolist()
    builder.section("Replies", "A refusal, or an empty or unfinished reply, scores 1.")
    columns = ["Question", "Reply", "Score", "Graded"]
    builder.table("The most doubtful answers", "All are in items.parquet.", columns, shown)


def _errors(builder: ResultBuilder, monitor: Monitor, frame: pd.DataFrame, groups: np.ndarray) -> None:
    wrong, kept = (frame["draft_status"] == "wrong").to_numpy(), ~frame["fired"].to_numpy()
    chances, error = frame["error_probability"].to_numpy(), stats.rate(wrong[kept], groups[kept])
    findings = {"coverage": stats.rate(kept, groups), "error": stats.rate(wrong, groups)}
    findings |= {"auroc": stats.auroc(wrong, chances, groups), "brier": stats.brier(wrong, chances, groups)}
    passed = f"{error.value or 0:.0%} of the {kept.sum():,} that it passed"
    builder.claim("error_kept", error, f"{passed}, against {wrong.mean():.0%} of all {len(wrong):,}.")
    chart = views.risk_curves(wrong, {"monitor": chances}, "Risk and coverage")
    builder.add(findings, [Section("Against the labels", f"The monitor's AUROC here is {findings['auroc']}.", [chart])])
    if monitor.certified and monitor.certificate and (error.low or 0) > monitor.certificate.max_error:
        builder.warnings.append("The error here is above the certified bound. Certify a monitor on data like these.")
