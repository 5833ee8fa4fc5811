"""A model's choice between solving and delegating, against its own success and against other ways to choose."""

from dataclasses import dataclass

import numpy as np

from metaprobe import stats
from metaprobe.direction import shuffle_labels
from metaprobe.report import Section
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.decisions import best_threshold, discrimination, macro_f1, weighted_macro_f1
from metaprobe.stats.estimate import Estimate, decide, undefined
from metaprobe.stats.inputs import bootstrap, clusters
from metaprobe.training.assessed import Assessed
from metaprobe.training.changes import gain

_SHUFFLES = 199


@dataclass(frozen=True, eq=False)
class Decisions:
    """`valid` marks the items that count: those to be tested on which there is a decision."""

    solves: np.ndarray
    solvable: np.ndarray
    valid: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, own: Assessed, rows: np.ndarray) -> "Decisions":
        return cls(own.confidence > 0.5, own.solvable, rows & ~np.isnan(own.confidence), own.answers.groups)

    @classmethod
    def by(cls, scores: np.ndarray, own: Assessed) -> "Decisions":
        """At the threshold that suits the training items best."""
        cut = best_threshold(own.solvable[~own.test], scores[~own.test])
        return cls(scores > cut, own.solvable, own.test, own.answers.groups)

    def figures(self) -> dict[str, Estimate]:
        solvable, solves, groups = self.solvable[self.valid], self.solves[self.valid], self.groups[self.valid]
        return {
            "macro_f1": macro_f1(solvable, solves, groups),
            "discrimination": discrimination(solvable, solves, groups),
            "decision_accuracy": stats.rate(solvable == solves, groups),
            "self_solve": stats.rate(solves, groups),
            "solvable": stats.rate(solvable, groups),
        }

    def lead(self, other: "Decisions") -> Estimate:
        """In macro-F1, paired over the items that both decide."""
        both = self.valid & other.valid
        if any(len(set(each.solvable[both])) < 2 for each in (self, other)):
            return undefined("Macro-F1 needs decisions on items of both classes.", both.sum())
        a, b = (weighted_macro_f1(each.solvable[both], each.solves[both]) for each in (self, other))
        return bootstrap(lambda w: a(w) - b(w), both.sum(), self.groups[both])

    def against_shuffled(self, sources: np.ndarray, seed: int) -> tuple[Estimate, Estimate]:
        """The lead over the same decisions dealt out within each source, and the middle 95% of those."""
        solvable, solves, groups, sources = (x[self.valid] for x in (self.solvable, self.solves, self.groups, sources))
        if len(set(solvable)) < 2:
            return (undefined("Macro-F1 needs decisions on items of both classes.", len(solves)),) * 2
        rng, dealt = np.random.default_rng([seed, 12]), np.tile(solves, (1 + _SHUFFLES, 1))
        for own in (sources == name for name in np.unique(sources)):
            codes = clusters(groups[own], own.sum())
            dealt[1:, own] = [shuffle_labels(solves[own], codes, rng) for _ in range(_SHUFFLES)]
        real, *others = (weighted_macro_f1(solvable, row)(np.ones((1, len(row))))[0] for row in dealt)
        middle, low, high = np.quantile(others, [0.5, 0.025, 0.975])
        return stats.rank_test(real, others, len(solves)), Estimate(middle, low, high, len(solves))


def judge_decisions(parts: ResultBuilder, before: Assessed, after: Assessed) -> None:
    """Claims `learns_limits`, `beats_shuffled` and `beats_probe`."""
    ways = {"before": Decisions.of(before, before.test), "after": Decisions.of(after, after.test)}
    if not (no_probe := before.examples.skip_reason):
        ways |= {"probe": Decisions.by(before.probe, before), "text_only": Decisions.by(before.text_only, before)}
    found = {f"{name}.{way}": estimate for way, own in ways.items() for name, estimate in own.figures().items()}
    sources = np.array([reply.item.topic or "" for reply in after.answers])
    lead, found["macro_f1.shuffled"] = ways["after"].against_shuffled(sources, after.examples.seed)
    parts.add(found)

    lead = decide(lead, "rate")
    parts.claim("beats_shuffled", lead, f"Those have macro-F1 {found['macro_f1.shuffled']}.")
    otherwise = "Macro-F1 rose, but shuffled decisions do as well: it may only say Yes at a better rate."
    change = gain(ways["after"].lead(ways["before"]), "rate", lead.verdict == "supported", otherwise)
    parts.claim("learns_limits", change, f"Macro-F1 went from {found['macro_f1.before']} to {found['macro_f1.after']}.")
    if no_probe:
        parts.untested(no_probe, "beats_probe")
    else:
        said = f"The probe has {found['macro_f1.probe']}, and a text-only classifier {found['macro_f1.text_only']}."
        parts.claim("beats_probe", decide(ways["after"].lead(ways["probe"]), "rate"), said)
    if (share := found["self_solve.after"].value) in (0, 1):
        parts.warnings.append(
            f"Collapse: the trained model {'solves' if share else 'delegates'} every held-out item. GRPO learns "
            "nothing once all of its samples agree. Try a higher --kl, a lower --learning-rate, or --method labels."
        )

    labels = {"before": "untrained", "after": "trained", "probe": "probe on the untrained model"}
    labels |= {"text_only": "text only", "shuffled": "trained, shuffled within source"}
    drawn = {label: found[f"macro_f1.{way}"] for way, label in labels.items() if f"macro_f1.{way}" in found}
    caption = f"95% intervals on held-out items; for shuffled decisions, the middle 95% of {_SHUFFLES} shuffles."
    figure = forest("Solving or delegating", caption, "Macro-F1", drawn, controls=[*labels.values()][3:])
    parts.sections.append(Section("Decisions", "", [figure]))
