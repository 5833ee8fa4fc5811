"""`metaprobe probe` on statements."""

from collections.abc import Mapping

import numpy as np

from metaprobe.causal import indirect
from metaprobe.commands.probe.parts import Plan, add_robustness, add_transfer
from metaprobe.direction import Direction
from metaprobe.engine.prompts import Prompt
from metaprobe.probes import privilege, truth
from metaprobe.probes.examples import Examples, of_statements
from metaprobe.probes.family import METHODS, Fitted, fit_folds, ttpd_skip_reason
from metaprobe.probes.select import final_probe
from metaprobe.probes.signal import Signal
from metaprobe.probes.transfer import transfer
from metaprobe.report import Result, Section, Table
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, undefined, widen
from metaprobe.stats.splits import TEST, stable_seed


def probe_truth(plan: Plan) -> Result:
    model, places, more = plan.model, plan.places or ["last"], ResultBuilder()
    for prompt in model.encode([Prompt(item.text, item.subject) for item in plan.test or ()]):
        [prompt.positions(at) for at in places]  # a place that the test data lacks fails before the slow part
    examples, signal, found = truth.read_truth(model, plan.task, places, plan.layers, plan.site, plan.seed)
    probe = final_probe(examples, signal.sweep, places)
    fitted: dict[str, Fitted | str] = {
        method: (method == "ttpd" and ttpd_skip_reason(examples)) or fit_folds(examples, signal.sweep, method)
        for method in METHODS
    }
    more.findings["auroc.shuffled_label"] = privilege.shuffled_probe(examples, places, plan.layers)
    _compare_methods(more, examples, signal, found, fitted)
    if plan.test:
        target, scores = of_statements(model, plan.test, places, plan.site, plan.seed)
        baseline = {"sequence_probability": np.array([sum(s.logprobs) for s in scores])}
        moved = transfer(
            examples, target, plan.test.name, {"probe": fit_folds(examples, signal.sweep)} | fitted, baseline
        )
        add_transfer(more, moved, found, truth.statement_frame(plan.test))
        more.warnings += [f"{plan.test.name}: {note}" for note in plan.test.notes]
    asked = {"p_true": signal.scores("p_true")} if "p_true" in signal.nested else {}
    add_robustness(more, plan, examples, signal, places[-1], asked)
    _intervene(more, examples, probe.direction, None if asked else found["auroc.p_true"].reason)
    return more.to(truth.result(plan.task, examples, signal, found, probe))


def _compare_methods(
    more: ResultBuilder,
    examples: Examples,
    signal: Signal,
    swept: Mapping[str, Estimate],
    fitted: Mapping[str, Fitted | str],
) -> None:
    found, rows = dict[str, Estimate](), []
    # Only the swept probes have the inner fits that measure this, so the others borrow theirs.
    inflation = signal.folds.inflation(signal.groups, signal.nested["probe"])
    for method, own in fitted.items():
        if isinstance(own, str):
            auroc = accuracy = undefined(own)
        else:
            _, auroc, accuracy = own.assess(examples, examples.folds.folds)
            auroc = swept.get(f"auroc.probe.{method}") or widen(auroc, inflation, least=0.0)
        found |= {f"auroc.probe.{method}": auroc, f"accuracy.probe.{method}": accuracy}
        rows.append([METHODS[method], str(auroc), str(accuracy)])
    text = (
        "The logistic and mass-mean probes each choose a layer inside every fold, and the others take the logistic "
        f"probe's. The same procedure on shuffled labels gives {more.findings['auroc.shuffled_label']}."
    )
    text += "".join(f" {own}" for own in fitted.values() if isinstance(own, str))
    table = Table("Kinds of probe", "Held out, with 95% intervals.", ["Probe", "AUROC", "Accuracy"], rows)
    more.add(found, [Section("Which probe reads it?", text, (), [table])])


def _intervene(more: ResultBuilder, examples: Examples, direction: Direction | None, skip_reason: str | None) -> None:
    held_out = sorted(
        np.flatnonzero(examples.folds.folds == TEST).tolist(),
        key=lambda i: stable_seed(examples.seed, examples.items[i].text),
    )
    chosen = [
        i
        for label in (True, False)
        for i in [j for j in held_out if examples.labels[j] == label][: indirect.ITEMS // 2]
    ]
    if direction is None or skip_reason:
        found = indirect.not_run(skip_reason or "True and false statements have the same activations.")
    else:
        items = [examples.items[i] for i in chosen]
        judged = indirect.measure(examples.model, direction, items, examples.seed)
        found = indirect.findings(judged, examples.labels[chosen], examples.groups[chosen])
        more.rows.append(indirect.item_rows(judged, items))
        more.sections += [indirect.section(found, direction)] if found["nie"].value is not None else []
    more.findings |= found
    more.sentences[indirect.CHECK] = indirect.sentence(found)
