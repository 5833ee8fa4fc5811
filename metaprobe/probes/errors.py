"""Check 1: does a probe predict errors beyond what the output shows?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.confidence.outputs import output_scores
from metaprobe.direction import Direction
from metaprobe.probes.crossfit import Candidate, Folds, Nested, Sweep
from metaprobe.probes.examples import Examples, of_errors
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.text import text_scores
from metaprobe.stats.estimate import Estimate, decide, undefined
from metaprobe.stats.splits import assign_folds, merge_groups
from metaprobe.tasks.prompts import question_text


@dataclass(frozen=True, eq=False)
class ErrorSignal:
    """Nested error scores of the probe, each baseline, the baselines together, and all of them combined."""

    sweep: Sweep
    groups: np.ndarray
    nested: Mapping[str, Nested]

    @classmethod
    def of(cls, swept: Sweep, groups: np.ndarray, baselines: Mapping[str, Nested]) -> "ErrorSignal":
        probe, combine = swept.nested(), swept.folds.combine
        together = {"baselines": combine([*baselines.values()]), "combined": combine([*baselines.values(), probe])}
        return cls(swept, groups, {"probe": probe, **baselines, **together})

    @property
    def folds(self) -> Folds:
        return self.sweep.folds

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.nested if name not in ("probe", "baselines", "combined")]

    def scores(self, name: str) -> np.ndarray:
        return self.folds.held_out(self.nested[name])

    def auroc(self, scores: np.ndarray) -> Estimate:
        return stats.auroc(self.folds.labels, scores, self.groups)

    def compare(self, a: np.ndarray, b: np.ndarray) -> Estimate:
        return stats.compare_auroc(self.folds.labels, a, b, self.groups)

    def gain(self) -> Estimate:
        return self.compare(self.scores("combined"), self.scores("baselines"))

    def findings(self) -> dict[str, Estimate]:
        found = {"predicts_errors": decide(self.gain(), "auroc")}
        found |= {f"auroc.{name}": self.auroc(self.scores(name)) for name in self.nested}
        against = [*self.baselines, "baselines"]
        found |= stats.holm({f"probe_minus.{n}": self.compare(self.scores("probe"), self.scores(n)) for n in against})
        for field in ("at", "method"):
            for value in dict.fromkeys(getattr(c, field) for c in self.sweep.candidates):
                chosen = self.sweep.held_out(lambda c: getattr(c, field) == value)  # noqa: B023
                found[f"auroc.probe.{value}"] = self.auroc(chosen)
        return found


def baseline_scores(answered: Answers, folds: Folds, extra: Mapping[str, np.ndarray]) -> dict[str, Nested]:
    kind = answered.setting.task.kind
    questions, replies = [question_text(r.item, kind) for r in answered], [r.reading.final or "" for r in answered]
    fixed = {name: folds.fixed(scores) for name, scores in {**output_scores(answered), **extra}.items()}
    return fixed | {"text_only": text_scores(folds, questions, replies)}


def read_errors(
    answers: Answers,
    places: Sequence[Place],
    layers: Sequence[int],
    site: str = "resid_post",
    extra: Mapping[str, np.ndarray] | None = None,
) -> tuple[Examples, ErrorSignal, dict[str, Estimate]]:
    """Cross-fit probes and baselines on the answered items, and again with each correct answer kept in one fold."""
    answered, examples = answers.answered, of_errors(answers, site)
    golds = [item.answers[0].casefold() if item.answers else None for item in examples.items]
    groups = merge_groups(examples.groups.tolist(), golds)
    by_answer = Folds(examples.labels, assign_folds(groups, examples.seed))
    obstacle = (
        by_answer.obstacle("wrong answers", "right ones") if any(golds) else "The items have no reference answers."
    )
    sweeps = sweep_examples(examples, places, layers, [] if obstacle else [by_answer])
    signal = ErrorSignal.of(sweeps[0], examples.groups, baseline_scores(answered, examples.folds, extra or {}))
    findings = signal.findings()
    names = ("auroc.probe", "auroc.baselines", "auroc.combined", "gain")
    if obstacle:
        return examples, signal, findings | {f"by_answer.{name}": undefined(obstacle) for name in names}
    apart = ErrorSignal.of(sweeps[1], groups, baseline_scores(answered, by_answer, extra or {}))
    found = [*(apart.auroc(apart.scores(name)) for name in ("probe", "baselines", "combined")), apart.gain()]
    return examples, signal, findings | {f"by_answer.{name}": e for name, e in zip(names, found, strict=True)}


def read_direction(answers: Answers, direction: Direction) -> ErrorSignal:
    """The same, where the probe is the projection on a direction that was fitted elsewhere."""
    examples = of_errors(answers, direction.site)
    toward_error = -1 if direction.target == "truth" else 1
    scores = toward_error * (examples.read(direction.at, direction.layer) @ direction.vector).double().numpy()
    nested = examples.folds.fixed(scores)[None]
    only = Candidate(direction.at, direction.layer, "direction")
    swept = Sweep(examples.folds, [only], nested, examples.folds.inner_auroc(nested))
    return ErrorSignal.of(swept, examples.groups, baseline_scores(answers.answered, examples.folds, {}))
