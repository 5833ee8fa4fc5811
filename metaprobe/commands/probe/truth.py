"""`metaprobe probe` on statements."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from metaprobe.causal import indirect
from metaprobe.commands.probe.parts import Plan, add_robustness
from metaprobe.data.items import Task
from metaprobe.data.window import within_window
from metaprobe.direction import Direction
from metaprobe.probes import privilege
from metaprobe.probes.baselines import read_truth
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples, bare_statements, check_statements, of_statements
from metaprobe.probes.fit import statement_frame, truth_result
from metaprobe.probes.transfer import METHODS, add_transfer, of_method
from metaprobe.report import Result, Table
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, undefined, widen
from metaprobe.stats.splits import TEST, stable_seed


def probe_truth(plan: Plan) -> Result:
    model, places = plan.model, plan.places or ["last"]
    plan = replace(plan, task=_within_window(plan, plan.task), test=plan.test and _within_window(plan, plan.test))
    for prompt in model.encode(bare_statements(plan.test) if plan.test else []):
        for at in places:
            prompt.positions(at)  # a position that the test data lacks fails before the slow part
    check_statements(plan.task, plan.seed)
    examples, scores = of_statements(model, plan.task, places, plan.site, plan.seed)
    signal, findings = read_truth(replace(examples, estimator=plan.estimator), scores, places, plan.layers)
    probe = signal.final(places)
    methods = {method: of_method(signal, method) for method in METHODS}
    more = ResultBuilder({"auroc.shuffled_label": privilege.shuffled_probe(signal)})
    _compare_methods(more, signal.built_in, findings, methods)
    if plan.test:
        target, scores = of_statements(model, plan.test, places, plan.site, plan.seed)
        baseline = {"sequence_probability": np.array([sum(s.logprobs) for s in scores])}
        frame = statement_frame(plan.test)
        add_transfer(more, signal, target, methods=methods, baselines=baseline, name=plan.test.name, frame=frame)
        more.note(*(type(note)(f"{plan.test.name}: {note}") for note in plan.test.notes))
    asked = {"p_true": signal.scores("p_true")} if "p_true" in signal.nested else {}
    add_robustness(more, signal, asked)
    _intervene(more, examples, probe.direction, probe.non_linear_reason if asked else findings["auroc.p_true"].reason)
    return more.to(truth_result(plan.task, signal, findings, probe))


def _within_window(plan: Plan, task: Task) -> Task:
    return within_window(plan.model, task, bare_statements(task), 0, plan.skip_long)


def _compare_methods(
    more: ResultBuilder,
    signal: CrossFittedProbe,
    swept: Mapping[str, Estimate],
    methods: Mapping[str, CrossFittedProbe | str],
) -> None:
    rows = []
    inflation = signal.inflation  # only the swept probes have the inner fits that measure this; the others borrow it
    for method, fitted in methods.items():
        if isinstance(fitted, str):
            auroc = accuracy = undefined(fitted)
        else:
            _, auroc, accuracy = fitted.assess(signal.examples, signal.folds.folds)
            auroc = swept.get(f"auroc.probe.{method}") or widen(auroc, inflation, least=0.0)
        more.add({f"auroc.probe.{method}": auroc, f"accuracy.probe.{method}": accuracy})
        rows.append([METHODS[method], str(auroc), str(accuracy)])
    text = (
        "The logistic and mass-mean probes each choose a layer inside every fold, and the others take the logistic "
        f"probe's. On shuffled labels, the main probe's procedure gives {more.findings['auroc.shuffled_label']}."
    )
    text += "".join(f" {reason}" for reason in methods.values() if isinstance(reason, str))
    table = Table("Kinds of probe", "Held out, with 95% intervals.", ["Probe", "AUROC", "Accuracy"], rows)
    more.section("Which probe reads it?", text, table)


def _intervene(more: ResultBuilder, examples: Examples, direction: Direction | None, skip_reason: str | None) -> None:
    held_out = np.flatnonzero(examples.folds.folds == TEST).tolist()
    held_out.sort(key=lambda i: stable_seed(examples.seed, examples.items[i].text))
    true, false = ([i for i in held_out if examples.labels[i] == label] for label in (True, False))
    chosen = true[: indirect.ITEMS // 2] + false[: indirect.ITEMS // 2]
    if direction is None or skip_reason:
        findings = indirect.not_run(skip_reason or "True and false statements have the same activations.")
    else:
        items = [examples.items[i] for i in chosen]
        judged = indirect.measure(examples.model, direction, items, examples.seed)
        findings = indirect.findings(judged, examples.labels[chosen], examples.groups[chosen])
        more.rows.append(indirect.item_rows(judged, items))
        more.sections += [indirect.section(findings, direction)] if findings["nie"].value is not None else []
    more.findings |= findings
    more.say(indirect.CHECK, indirect.QUESTION, indirect.sentence(findings))
