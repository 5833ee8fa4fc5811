"""Is it self-knowledge? Controls for a probe that has only learnt which questions are hard."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, answer
from metaprobe.direction import shuffle_labels
from metaprobe.engine.model import Model
from metaprobe.probes.crossfit import Candidate, Folds, Sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.select import REPLY_PLACES, layers_to_probe
from metaprobe.report import Check, Section
from metaprobe.report.build import by_verdict, forest
from metaprobe.stats.estimate import Estimate, decide, not_tested, undefined
from metaprobe.stats.inputs import clusters

CHECK = "privileged_access"
QUESTION = Check(
    "Do the model's own activations find its errors better than another model's do?",
    "lead in AUROC, on items where the two models disagree",
    "the same probe on the other model",
    "show its errors better than another model's activations do",
)


def shuffled_probe(probe: CrossFittedProbe) -> Estimate:
    """The whole procedure, choices included, on labels shuffled by group. Anything above chance is a leak."""
    examples, swept = probe.examples, probe.swept
    codes, rng = clusters(examples.groups, len(examples.items)), np.random.default_rng([examples.seed, 5])
    split = Folds(shuffle_labels(examples.labels, codes, rng), examples.folds.folds)
    if reason := split.skip_reason("positives", "negatives"):
        return undefined(reason)
    return CrossFittedProbe.of(replace(examples, folds=split), swept.places, layers=swept.layers).auroc


def other_sweep(other: Model, answered: Answers, probe: CrossFittedProbe) -> Sweep:
    """Probes for the same errors, from the states of another model that reads the same conversations."""
    setting, site = answered.setting, probe.examples.site
    items = [replace(r.item, response=r.reading.final, label=r.reading.status == "right") for r in answered]
    prompt: Any = {"system": setting.preset.system, "demonstrations": setting.preset.demonstrations}
    read = answer(other, replace(setting.task, items=items), record=probe.swept.places, site=site, **prompt)
    examples = replace(probe.examples, model=other, read=partial(read.activations, site=site), fingerprint=None)
    layers = layers_to_probe(other, None, site, examples.estimator)
    return CrossFittedProbe.of(examples, probe.swept.places, layers=layers).swept


def disagreements(other: Model, answered: Answers, asking: Mapping[str, Any]) -> np.ndarray | None:
    """Where the other model, answering for itself, is right and ours wrong, or the reverse."""
    task = answered.setting.task
    if task.kind != "statements" and not all(reply.item.answers for reply in answered):
        return None
    items = [r.item if r.item.response is None else replace(r.item, response=None, label=None) for r in answered]
    theirs = answer(other, replace(task, items=items), record=[], **asking)
    return np.asarray((theirs.right | theirs.wrong) & (theirs.wrong != answered.wrong))


def against_other(signal: CrossFittedProbe, theirs: Sweep, apart: np.ndarray | None) -> dict[str, Estimate]:
    """Difficulty that both models share cannot help where they disagree, so that comparison is the check."""
    groups, findings = signal.groups, dict[str, Estimate]()
    stages: dict[str, Callable[[Candidate], bool]] = {"": lambda _: True}
    if any(c.at not in REPLY_PLACES for c in theirs.candidates):
        stages["before_reply."] = lambda c: c.at not in REPLY_PLACES
    subsets = {"": np.ones(len(groups), dtype=bool)} | ({} if apart is None else {"disagree.": apart})
    for (subset, among), (stage, allowed) in product(subsets.items(), stages.items()):
        ours, others = (swept.among(allowed).nested()[:, among] for swept in (signal.swept, theirs))
        auroc = partial(Folds(signal.folds.labels[among], signal.folds.folds[among]).auroc, groups[among])
        findings[f"{subset}{stage}auroc.probe"] = auroc(ours)
        findings[f"{subset}{stage}auroc.other_model"] = auroc(others)
        findings[f"{subset}{stage}probe_minus.other_model"] = auroc(ours, others)
    if apart is None:
        reason = "Finding where the models disagree needs a reference answer for every item."
        return findings | {CHECK: not_tested(reason)}
    primary = findings.pop("disagree.probe_minus.other_model")
    findings |= stats.holm({name: e for name, e in findings.items() if "probe_minus" in name})
    return findings | {"rate.disagree": stats.rate(apart, groups), CHECK: decide(primary, "auroc")}


def sentence(findings: Mapping[str, Estimate], other: str) -> str:
    check = findings[CHECK]
    overall = f"{findings['auroc.probe'].value:.2f} against {findings['auroc.other_model'].value:.2f} overall"
    if check.value is None:
        return f"Against the same probe on {other}, the AUROC is {overall}. {check.reason}"
    opening = by_verdict(
        check,
        f"The model's own states find these errors better than those of {other}",
        f"The model's own states find these errors no better than those of {other}",
        f"It is unclear whether the model's own states find these errors better than those of {other}",
    )
    ours, theirs = (findings[f"disagree.auroc.{name}"].value for name in ("probe", "other_model"))
    return f"{opening}: AUROC {overall}, and {ours:.2f} against {theirs:.2f} on {check.n} items where they disagree."


def section(findings: Mapping[str, Estimate], other: str | None, external: bool) -> Section:
    rows = {
        "probe": "auroc.probe",
        "text-only classifier": "auroc.text_only",
        "shuffled labels": "auroc.shuffled_label",
        "other model": "auroc.other_model",
    }
    subsets = {"before_reply.": "before the reply", "disagree.": "where they disagree"}
    for prefix, words in (subsets | {"disagree.before_reply.": "before the reply, where they disagree"}).items():
        rows |= {f"probe, {words}": f"{prefix}auroc.probe", f"other model, {words}": f"{prefix}auroc.other_model"}
    shown = {label: findings[name] for label, name in rows.items() if name in findings}
    text = (
        "A probe can score well by learning which questions are hard, which the text or another model's states may "
        "show too. The shuffled-label probe repeats every step on meaningless labels, and should sit at chance. "
    )
    if other:
        text += f"The other model, {other}, reads the same prompts and replies, and its probe predicts the same errors."
    else:
        text += "No other model was compared: add --other-model NAME."
    controls = [label for label in shown if not label.startswith("probe")]
    chart = forest("Controls", "Held-out AUROC, with 95% intervals.", "AUROC", shown, controls=controls, reference=0.5)
    return Section("Has it only learnt what is hard?" if external else "Is it self-knowledge?", text, [chart])
