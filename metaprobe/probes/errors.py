"""Check 1: does a probe predict errors beyond what the output shows?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metaprobe.answers import Answers, Place
from metaprobe.confidence.outputs import output_scores
from metaprobe.data.prompts import question_text
from metaprobe.direction import Direction
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfit import Candidate, Folds, Nested, Sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import of_errors
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.text import text_scores
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import assign_folds, merge_groups


def baseline_scores(answered: Answers, folds: Folds, extra: Mapping[str, np.ndarray]) -> dict[str, Nested]:
    questions = [question_text(reply.item, answered.setting.task.kind) for reply in answered]
    replies = [reply.reading.final or "" for reply in answered]
    fixed = {name: folds.fixed(scores) for name, scores in {**output_scores(answered), **extra}.items()}
    return fixed | {"text_only": text_scores(folds, questions, replies)}


def read_errors(
    answers: Answers,
    places: Sequence[Place],
    layers: Sequence[int],
    site: str = "resid_post",
    extra: Mapping[str, np.ndarray] | None = None,
    estimator: Classifier = None,
) -> tuple[CrossFittedProbe, dict[str, Estimate]]:
    """Cross-fit probes and baselines on the answered items, and again with each correct answer kept in one fold."""
    examples = of_errors(answers, site, estimator)
    golds = [item.answers[0].casefold() if item.answers else None for item in examples.items]
    groups = merge_groups(examples.groups.tolist(), golds)
    by_answer = replace(examples, groups=groups, folds=Folds(examples.labels, assign_folds(groups, examples.seed)))
    skip_reason = by_answer.skip_reason if any(golds) else "The items have no reference answers."
    splits = [examples] if skip_reason else [examples, by_answer]
    sweeps = sweep_examples(examples, places, layers, [split.folds for split in splits])
    probes = [
        CrossFittedProbe(split, swept, baseline_scores(answers.answered, split.folds, extra or {}))
        for split, swept in zip(splits, sweeps, strict=True)
    ]
    findings, apart = probes[0].findings(), probes[-1]
    for name in ("probe", "baselines", "combined"):
        auroc = undefined(skip_reason) if skip_reason else apart.folds.auroc(groups, apart.nested[name])
        findings[f"by_answer.auroc.{name}"] = auroc
    return probes[0], findings | {"by_answer.gain": undefined(skip_reason) if skip_reason else apart.gain()}


def read_direction(answers: Answers, direction: Direction) -> CrossFittedProbe:
    """The same, where the probe is the projection on a direction that was fitted elsewhere."""
    examples = of_errors(answers, direction.site)
    scores = direction.toward_error * (examples.read(direction.at, direction.layer) @ direction.vector).double().numpy()
    only = Candidate(direction.at, direction.layer, "direction")
    swept = Sweep.of(examples.folds, [only], examples.folds.fixed(scores)[None])
    return CrossFittedProbe(examples, swept, baseline_scores(answers.answered, examples.folds, {}))
