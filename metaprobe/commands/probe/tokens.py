"""`metaprobe probe` on replies with labelled spans: which tokens, sentences and claims are wrong?"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from metaprobe import provenance
from metaprobe.commands.probe.claims import add_claim_swaps
from metaprobe.commands.probe.long_replies import LongReplies, is_long, prepare, written
from metaprobe.commands.probe.parts import Plan
from metaprobe.data.grouping import passage_warnings, unseen
from metaprobe.data.items import Item
from metaprobe.monitor.fit_tokens import token_monitor
from metaprobe.monitor.monitor import Monitor
from metaprobe.monitor.views import SAVED_MONITOR
from metaprobe.probes import checks
from metaprobe.probes.fit import authors_besides
from metaprobe.probes.tokens import views
from metaprobe.probes.tokens.crossfit import cross_fit, skip_reason
from metaprobe.probes.tokens.detector import TokenDetector, pooled
from metaprobe.probes.tokens.findings import CHECKS, Assessment, assess, on_new_data, unfitted
from metaprobe.probes.tokens.states import read_tokens
from metaprobe.probes.tokens.table import ReplyTokens, TokenTable, first_rows, last_rows
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import undefined
from metaprobe.stats.splits import TEST
from metaprobe.studies import selection

TRANSFER = "token_transfer"
_VALUES_A_SECOND = 5e6  # of activations, roughly, that two cores fit probes on


@dataclass(frozen=True, eq=False)
class TokenPlan:
    """The replies to fit on, and any to test the transfer to."""

    plan: Plan
    replies: LongReplies
    test: LongReplies | None

    @classmethod
    def of(cls, plan: Plan, asking: Mapping[str, Any]) -> "TokenPlan":
        """Whatever would fail for an item's length fails here, before the model runs."""
        replies = prepare(plan.model, plan.task, asking, plan.skip_long)
        if plan.test is None or not is_long(plan.test):
            return cls(plan, replies, None)
        return cls(plan, replies, prepare(plan.model, plan.test, asking, plan.skip_long))


def probe_tokens(planned: TokenPlan) -> Result:
    plan, model = planned.plan, planned.plan.model
    replies, report = written(model, planned.replies), ResultBuilder()
    report.note(*replies.task.notes, *model.notes)
    report.warnings += passage_warnings(replies.task)
    prompt = {"system": replies.preset.system, "demonstrations": [list(pair) for pair in replies.preset.demonstrations]}
    report.provenance = provenance.of_task(model, planned.replies.task, plan.seed) | prompt
    _describe_replies(report, replies, model.name)
    with read_tokens(model, replies.task, replies.prompts, plan.layers, plan.site, plan.seed) as states:
        table, assessed = states.table, None
        if reason := skip_reason(table):
            report.add(unfitted(reason) | ({f"auroc.{TRANSFER}": undefined(reason)} if planned.test else {}))
            report.sentences[CHECKS[0]] = f"No token probe could be fitted. {reason}"
        else:
            seconds = len(table) * model.width * len(plan.layers) / _VALUES_A_SECOND
            with model.bar("Fitting token probes", len(plan.layers) + 1, seconds) as advance:
                probes = cross_fit(states, advance)
            assessed = assess(table, probes)
            report.add(assessed.findings, views.sections(table, probes, assessed))
            report.sentences |= views.sentences(table, assessed.findings)
            report.warnings += views.warnings(assessed.findings)
            report.methods.append(views.methods(table, plan.layers, plan.site))
            report.provenance["token_probes"] = [
                dict(zip(("layer", "penalty", "loss"), c, strict=True)) for c in probes.chosen
            ]
            monitor = token_monitor(
                model, planned.replies.task, replies.preset, states, probes, assessed.calibrations[TEST]
            )
            report.artifacts["monitor"] = monitor
    report.checks |= checks.tokens(report.findings)
    report.rows.append(_frame(replies, table, assessed))
    if planned.test and assessed:
        add_token_transfer(report, monitor, written(model, planned.test), plan.layers)
    if replies.claims:
        add_claim_swaps(report, model, replies, plan.seed)
    return report.result("probe", f"Token probes of {model.name} on {plan.task.name}")


def _describe_replies(report: ResultBuilder, replies: LongReplies, model: str) -> None:
    if replies.claims:
        report.methods.append(
            f"The model wrote a greedy reply of at most {replies.preset.max_new_tokens} tokens about each entity, "
            f"after {len(replies.preset.demonstrations)} demonstrations. Rules found the attributes that it stated, "
            "and checked them against the fact tables."
        )
        return
    report.methods.append("The replies and their labelled spans came with the data, and were read by teacher forcing.")
    if authors := authors_besides(model, replies.task.items):
        report.provenance["external_detector"] = True
        report.note(
            f"The replies were written by {authors}. The token probe is thus an external detector, and says nothing of "
            f"what {model} knows of its own errors."
        )


def add_token_transfer(report: ResultBuilder, monitor: Monitor, test: LongReplies, layers: Sequence[int]) -> None:
    """The monitor's token probe on other replies, without those that it was fitted on."""
    detector, name, fresh = monitor.detector, test.task.name, unseen(test.task.items, monitor.fitted_on)
    assert isinstance(detector, TokenDetector) and detector.weights is not None
    report.checks[f"auroc.{TRANSFER}"] = checks.transfer(name)
    if not any(fresh):
        report.claim(f"auroc.{TRANSFER}", undefined(f"Every item of {name} was used to fit the probe."))
        return
    task = selection.keep(test.task, fresh, "were used to fit the probe", by_design=True)
    report.note(*(type(note)(f"{name}: {note}") for note in task.notes))
    prompts = [prompt for prompt, kept in zip(test.prompts, fresh, strict=True) if kept]
    # All the layers are read, so that a run on the test data itself finds them in the cache.
    with read_tokens(monitor.model, task, prompts, layers, detector.site, seed=0) as states:
        scores = states.project(detector.layer, detector.weights.numpy())
    findings = on_new_data(states.table, scores, TRANSFER)
    report.add(findings)
    report.sentences[f"auroc.{TRANSFER}"] = views.new_data_sentence(findings, TRANSFER, name)
    report.provenance["test_data"] = name


def with_reply_probe(tokens: Result, whole: Result, certifying: bool) -> Result:
    """One result for data whose replies have labels of their own as well as spans.

    Its monitor scores sentences, and acts as that of whole replies would. Only the latter can be certified.
    """
    artifacts, own = {**tokens.artifacts, **whole.artifacts}, tokens.artifacts.get("monitor")
    sections = [*tokens.sections, *whole.sections]
    if isinstance(own, Monitor) and isinstance(theirs := whole.artifacts.get("monitor"), Monitor) and not certifying:
        artifacts["monitor"] = replace(own.using(theirs.policy.action), direction=theirs.direction)
        sections = [section for section in sections if section.title != SAVED_MONITOR]
    elif certifying:
        sections = [section for section in sections if section.title != views.CALIBRATION]
    sentences = dict(zip([*tokens.headline, *whole.headline], [*tokens.summary, *whole.summary], strict=True))
    added = tokens.items[["id", *tokens.items.columns.difference(whole.items.columns, sort=False)]]
    note = "The replies have labels of their own, so whole replies were probed too. To skip that: --columns label=."
    return replace(
        whole,
        provenance=tokens.provenance | whole.provenance,
        findings=tokens.findings | whole.findings,
        headline=list(sentences),
        summary=list(sentences.values()),
        checks={**tokens.checks, **whole.checks},
        answer=tokens.answer,
        lead_figure=tokens.lead_figure,
        sections=sections,
        items=whole.items.merge(added, on="id", how="left"),
        warnings=list(dict.fromkeys([*tokens.warnings, *whole.warnings])),
        notes=list(dict.fromkeys([*tokens.notes, *whole.notes, note])),
        artifacts=artifacts,
        methods=" ".join(filter(None, [whole.methods, tokens.methods])),
    )


def _frame(replies: LongReplies, table: TokenTable, assessed: Assessment | None) -> pd.DataFrame:
    """A row for each reply, which `mp.read_task` reads back."""
    rows = {
        item.id: _row(item, replies) | {"fold": int(fold)} for item, fold in zip(table.items, table.folds, strict=True)
    }
    firsts, (wrong, known) = first_rows(table.reply), table.labels_of(table.reply)
    for i, (first, last) in enumerate(zip(firsts, last_rows(table.reply), strict=True)):
        item, own = table.items[table.reply[first]], slice(first, last + 1)
        rows[item.id]["status"] = "wrong" if wrong[i] else "right" if known[i] else "unlabelled"
        if assessed:
            calibration, odds = assessed.calibrations[table.folds[table.reply[first]]], assessed.odds[own]
            (chance,) = calibration.chances("reply", pooled(odds, table.reply[own]))
            tokens = ReplyTokens.within(item.response or "", np.arange(len(odds)), table.ranges[own])
            rows[item.id] |= {"error_probability": chance} | views.part_columns(
                *calibration.parts(item.response or "", tokens, odds)
            )
    return pd.DataFrame([rows[item.id] for item in replies.task])


def _row(item: Item, replies: LongReplies) -> dict[str, Any]:
    history, _ = replies.preset.conversation(item, replies.task.kind)
    return {
        "id": item.id,
        "arm": "clean",
        "text": item.text,
        "context": item.context,
        "history": replies.preset.turns(history),
        **{name: getattr(item, name) for name in ("subject", "group", "topic", "author", "response")},
        "spans": json.dumps([span._asdict() for span in item.spans or ()]),
        "status": "empty",
    }
