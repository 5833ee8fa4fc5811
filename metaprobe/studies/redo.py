"""Redoing steps during generation, each reply under a monitor that never saw its fold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from metaprobe.answers import Answers
from metaprobe.data.grouping import fingerprints
from metaprobe.engine.model import Generation
from metaprobe.monitor.monitor import Monitor, generate_each
from metaprobe.monitor.policy import Policy
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.studies.replies import regraded, token_counts


def step_monitors(answers: Answers, probe: CrossFittedProbe, tries: int) -> list[Monitor]:
    """For each fold, a monitor that redoes as large a share of steps as was wrong in the other folds."""
    setting, folds, monitors = answers.setting, probe.folds, []
    template = replace(setting.preset, max_new_tokens=setting.max_new_tokens)
    for k, detector in enumerate(probe.detectors):
        policy = Policy(float(probe.thresholds(folds.labels[folds.folds != k].mean())[k]), "redo", tries)
        seen = fingerprints([reply.item for reply in answers if reply.fold != k])
        about: Any = {"task": setting.task.name, "fitted_on": seen, "fingerprint": setting.fingerprint}
        monitors.append(Monitor(setting.model, detector, policy, template, setting.task.kind, "step", **about))
    return monitors


@dataclass(frozen=True, eq=False)
class Redone:
    """What redoing some steps did to a set of answers."""

    replies: Answers  # those that ran again
    right: np.ndarray  # for every item
    extra_tokens: np.ndarray  # for every item, with those that were thrown away
    steps: int  # how many were redone


def redo(answers: Answers, monitors: Sequence[Monitor], triggers: Mapping[int, Collection[int] | None]) -> Redone:
    """Run some replies again. `triggers` gives, by row, the indices of the steps to redo, or None to let it choose."""
    answers.setting.unchanged_model()
    rows, before = list(triggers), answers.take(triggers)
    fires = [None if indices is None else indices.__contains__ for indices in triggers.values()]
    guarded = generate_each(
        [monitors[k] for k in before.folds], [r.prompt for r in before], fires, answers.setting.seed
    )
    after = regraded(before, [Generation(g.draft, g.token_ids, g.draft_stop_reason or "eos", [], []) for g in guarded])
    right, extra_tokens = answers.right.copy(), np.zeros(len(answers))
    right[rows] = after.right
    stop_tokens = [reply.generation.stop_reason == "eos" for reply in before]
    extra_tokens[rows] = np.array([g.tokens_written for g in guarded]) - token_counts(before) - stop_tokens
    return Redone(after, right, extra_tokens, sum(g.fired for g in guarded))
