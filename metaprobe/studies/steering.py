"""What a study needs to steer its error direction: held-out items, places, and the verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from metaprobe.answers import Answers, Place
from metaprobe.causal.swing import Arms, Readout, Target, sentence, swing_tests
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.splits import TEST, stable_seed

STEERED = 24


def direction_within(examples: Examples, at: Place, strata: np.ndarray) -> Direction | None:
    """The error direction with the strata's own means taken out.

    Where errors gather in last steps, a plain difference of means also says "this is the last step", and ends replies.
    """
    train = examples.folds.folds != TEST

    def read(place: Place, layer: int) -> Tensor:
        x = examples.read(place, layer).clone()
        whole = x[train].mean(0)
        for own in (strata == name for name in np.unique(strata[train])):
            x[own] += whole - x[own & train].mean(0)
        return x

    return CrossFittedProbe.of(replace(examples, read=read), at).direction


def to_steer(answers: Answers, usable: Sequence[bool] | None = None) -> list[int]:
    """The places in `answers` of test items, drawn by id alone."""
    rows = [i for i, reply in enumerate(answers) if reply.fold == TEST and (usable is None or usable[i])]
    return sorted(sorted(rows, key=lambda i: stable_seed(answers.setting.seed, answers.replies[i].item.id))[:STEERED])


def targets(steered: Answers, prompts: Sequence[Prompt], at: str) -> list[Target]:
    """The edit goes at `at`, and its control on another token of the question or the reply, off the subject."""
    found = []
    for prompt, reply in zip(steered.setting.model.encode(prompts), steered, strict=True):
        (place,) = prompt.positions(at)
        own = (*prompt.spans["question"], *prompt.spans["response"])
        taken = {0, place, *prompt.spans.get("subject", ())}
        found.append(Target(place, [p for p in own if p not in taken], reply.group))
    return found


def steer(
    parts: ResultBuilder,
    steered: Answers,
    direction: Direction | None,
    places: Sequence[Target],
    readouts: Mapping[str, Readout],
    act: Callable[[Arms], Mapping[str, ArrayLike]],
) -> None:
    """Claims each readout by its name."""
    if direction is None or not places:
        return parts.untested("There is no direction, or no held-out item to steer.", *readouts)
    found, section = swing_tests(steered.setting.model, direction, places, readouts, act, steered.setting.seed)
    parts.add(found, [section])
    for name in readouts:
        parts.claim(name, found[name], sentence(name, found))


def claim_by_steering(
    builder: ResultBuilder,
    model: Model,
    direction: Direction | None,
    targets: Sequence[Target],
    readouts: Mapping[str, Readout],
    act: Callable[[Arms], Mapping[str, ArrayLike]],
    seed: int,
    variant: str,
) -> None:
    """Steer under every control, and claim each readout by its name. `Study.test` describes the arguments."""
    if direction is None or not targets:
        return builder.untested("There is no direction, or no held-out item to steer.", *readouts)
    findings, section = swing_tests(model, direction, targets, readouts, act, seed)
    if variant:
        findings = {k if k.startswith(tuple(readouts)) else f"{k}.{variant}": e for k, e in findings.items()}
        figures = [replace(figure, title=f"{figure.title} ({variant})") for figure in section.figures]
        section = replace(section, title=f"{section.title} ({variant})", figures=figures)
    builder.add(findings, [section])
    for name in readouts:
        builder.claim(name, findings[name], sentence(name, findings))
