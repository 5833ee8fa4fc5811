"""Check 1: does a probe predict errors beyond what the output shows?"""

from collections.abc import Mapping, Sequence

import numpy as np

from metaprobe.answers import Answers, Place
from metaprobe.confidence.outputs import output_scores
from metaprobe.data.prompts import question_text
from metaprobe.direction import Direction
from metaprobe.probes.crossfit import Candidate, Folds, Nested, Sweep
from metaprobe.probes.examples import Examples, of_errors
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.signal import Signal
from metaprobe.probes.text import text_scores
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import assign_folds, merge_groups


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
) -> tuple[Examples, Signal, dict[str, Estimate]]:
    """Cross-fit probes and baselines on the answered items, and again with each correct answer kept in one fold."""
    answered, examples = answers.answered, of_errors(answers, site)
    golds = [item.answers[0].casefold() if item.answers else None for item in examples.items]
    groups = merge_groups(examples.groups.tolist(), golds)
    by_answer = Folds(examples.labels, assign_folds(groups, examples.seed))
    skip_reason = (
        by_answer.skip_reason("wrong answers", "right ones") if any(golds) else "The items have no reference answers."
    )
    sweeps = sweep_examples(examples, places, layers, [examples.folds, *[by_answer] * (not skip_reason)])
    signal = Signal.of(sweeps[0], examples.groups, baseline_scores(answered, examples.folds, extra or {}))
    findings = signal.findings()
    names = ("auroc.probe", "auroc.baselines", "auroc.combined", "gain")
    if skip_reason:
        return examples, signal, findings | {f"by_answer.{name}": undefined(skip_reason) for name in names}
    apart = Signal.of(sweeps[1], groups, baseline_scores(answered, by_answer, extra or {}))
    found = [*(by_answer.auroc(groups, apart.nested[n]) for n in ("probe", "baselines", "combined")), apart.gain()]
    return examples, signal, findings | {f"by_answer.{name}": e for name, e in zip(names, found, strict=True)}


def read_direction(answers: Answers, direction: Direction) -> Signal:
    """The same, where the probe is the projection on a direction that was fitted elsewhere."""
    examples = of_errors(answers, direction.site)
    scores = direction.toward_error * (examples.read(direction.at, direction.layer) @ direction.vector).double().numpy()
    nested = examples.folds.fixed(scores)[None]
    only = Candidate(direction.at, direction.layer, "direction")
    swept = Sweep(examples.folds, [only], nested, examples.folds.inner_auroc(nested))
    return Signal.of(swept, examples.groups, baseline_scores(answers.answered, examples.folds, {}))
