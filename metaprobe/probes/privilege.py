"""Is it self-knowledge? Controls for a probe that has only learnt which questions are hard."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, Place, answer
from metaprobe.engine.model import Model
from metaprobe.probes.crossfit import Candidate, Folds, Sweep
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import REPLY_PLACES, sweep_examples
from metaprobe.probes.signal import Signal
from metaprobe.report import Section
from metaprobe.report.build import by_verdict, forest
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined

CHECK = "privileged_access"


def shuffled_probe(examples: Examples, places: Sequence[Place], layers: Sequence[int]) -> Estimate:
    """The whole procedure, choices included, on shuffled labels. Anything above chance is a leak."""
    split = Folds(np.random.default_rng([examples.seed, 5]).permutation(examples.labels), examples.folds.folds)
    if reason := split.skip_reason("positives", "negatives"):
        return undefined(reason)
    return split.auroc(examples.groups, sweep_examples(examples, places, layers, [split])[0].nested())


def other_sweep(other: Model, answered: Answers, examples: Examples, places: Sequence[Place]) -> Sweep:
    """Probes for the same errors, from the states of another model that reads the same conversations."""
    setting = answered.setting
    items = [replace(r.item, response=r.reading.final, label=r.reading.status == "right") for r in answered]
    prompt: Any = {"system": setting.preset.system, "demonstrations": setting.preset.demonstrations}
    read = answer(other, replace(setting.task, items=items), record=places, site=examples.site, **prompt)
    states = replace(examples, model=other, read=lambda at, layer: read.activations(at, layer, examples.site))
    return sweep_examples(states, places, other.layers(None, examples.site))[0]


def disagreements(other: Model, answered: Answers, asking: Mapping[str, Any]) -> np.ndarray | None:
    """Where the other model, answering for itself, is right and ours wrong, or the reverse."""
    task = answered.setting.task
    if task.kind != "statements" and not all(reply.item.answers for reply in answered):
        return None
    items = [r.item if r.item.response is None else replace(r.item, response=None, label=None) for r in answered]
    own = answer(other, replace(task, items=items), record=[], **asking)
    graded = np.array([reply.answered for reply in own])
    return np.asarray(graded & (own.wrong != answered.wrong))


def against_other(signal: Signal, theirs: Sweep, apart: np.ndarray | None) -> dict[str, Estimate]:
    """Difficulty that both models share cannot help where they disagree, so that comparison is the check."""
    groups, found = signal.groups, dict[str, Estimate]()
    stages: dict[str, Callable[[Candidate], bool]] = {"": lambda _: True}
    if any(c.at not in REPLY_PLACES for c in theirs.candidates):
        stages["before_reply."] = lambda c: c.at not in REPLY_PLACES
    subsets = {"": np.ones(len(groups), dtype=bool)} | ({} if apart is None else {"disagree.": apart})
    for (subset, among), (stage, allowed) in product(subsets.items(), stages.items()):
        ours, others = (swept.nested(allowed)[:, among] for swept in (signal.sweep, theirs))
        auroc = partial(Folds(signal.folds.labels[among], signal.folds.folds[among]).auroc, groups[among])
        own = {"auroc.probe": auroc(ours), "auroc.other_model": auroc(others)}
        own["probe_minus.other_model"] = auroc(ours, others)
        found |= {subset + stage + name: estimate for name, estimate in own.items()}
    if apart is None:
        reason = "Finding where the models disagree needs a reference answer for every item."
        return found | {CHECK: inconclusive(undefined(reason), reason)}
    primary = found.pop("disagree.probe_minus.other_model")
    found |= stats.holm({name: e for name, e in found.items() if "probe_minus" in name})
    return found | {"rate.disagree": stats.rate(apart, groups), CHECK: decide(primary, "auroc")}


def sentence(found: Mapping[str, Estimate], other: str) -> str:
    check = found[CHECK]
    overall = f"{found['auroc.probe'].value:.2f} against {found['auroc.other_model'].value:.2f} overall"
    if check.value is None:
        return f"Against the same probe on {other}, the AUROC is {overall}. {check.reason}"
    opening = by_verdict(
        check,
        f"The model's own states find these errors better than those of {other}",
        f"The model's own states find these errors no better than those of {other}",
        f"It is unclear whether the model's own states find these errors better than those of {other}",
    )
    ours, theirs = (found[f"disagree.auroc.{name}"].value for name in ("probe", "other_model"))
    return f"{opening}: AUROC {overall}, and {ours:.2f} against {theirs:.2f} on {check.n} items where they disagree."


def section(found: Mapping[str, Estimate], other: str | None, external: bool) -> Section:
    rows = {
        "probe": "auroc.probe",
        "text-only classifier": "auroc.text_only",
        "shuffled labels": "auroc.shuffled_label",
    }
    rows |= {"other model": "auroc.other_model"}
    subsets = {"before_reply.": "before the reply", "disagree.": "where they disagree"}
    for prefix, words in (subsets | {"disagree.before_reply.": "before the reply, where they disagree"}).items():
        rows |= {f"probe, {words}": f"{prefix}auroc.probe", f"other model, {words}": f"{prefix}auroc.other_model"}
    shown = {label: found[name] for label, name in rows.items() if name in found}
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
