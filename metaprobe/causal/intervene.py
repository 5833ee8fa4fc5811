"""`mp.intervene`: test whether a model uses a direction, against controls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from metaprobe import provenance
from metaprobe.answers import Answers
from metaprobe.causal import use_views
from metaprobe.causal.decision import CHECKS
from metaprobe.causal.experiment import DOSES, Design, check_direction
from metaprobe.causal.use import run_use_test, with_steering
from metaprobe.data.grouping import unseen
from metaprobe.direction import Direction, load_direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.report import Result
from metaprobe.report.calls import reproducible, source, supplied


@source.register
def _direction_source(direction: Direction, name: str, lines: list[str]) -> str:
    about = f"{direction.target} direction of layer {direction.layer}; mp.load_direction opens a saved run's"
    return supplied(name, about, lines)


@reproducible
def intervene(
    model: Model,
    answers: Answers,
    direction: Any,
    doses: Sequence[float] = DOSES,
    *,
    behavior: str | None = None,
    at: str | int | None = None,
    n_controls: int = 19,
    n_items: int | None = None,
    seed: int = 0,
    allow_leakage: bool = False,
) -> Result:
    """Test whether the model uses a direction for a behaviour: swap it between items that it can and cannot answer.

    Args:
        model: The model that gave the answers.
        answers: The items to test, usually `answers.test`.
        direction: A `Direction`, or the folder of a saved one.
        doses: Steering strengths for the dose curve, in mean activation norms. No verdict rests on them.
        behavior: "refusal", "hedging" or "stopping". By default, the one that the answers' prompt invites.
        at: Edit at this token position, not the direction's own.
        n_controls: How many random directions, and as many shuffled-label ones.
        n_items: Run every arm on this many items. By default all are swapped, and a sample is steered.
        seed: Of the pairs and controls.
        allow_leakage: Also test the items that the direction was fitted on.
    """
    if not isinstance(answers, Answers) or answers.setting.model.module is not model.module:
        raise InputError("Give this model's own answers, from mp.answer(model, task).")
    if answers.setting.task[0].response is not None:
        raise InputError("Steering needs the model's own replies. Leave out the given ones with --columns response=.")
    design = Design(behavior or answers.setting.behavior or "refusal", doses, n_controls, n_items, seed)
    direction = check_direction(model, moved(load_direction(direction), at), design.behavior)
    warnings = [*answers.whole.warnings, *origin(direction, model)]
    fresh = answers.where(unseen([reply.item for reply in answers], direction.fitted_on))
    if leaked := len(answers) - len(fresh):
        if not len(fresh) and not allow_leakage:
            raise InputError("The direction was fitted on all these items. Pass answers.test, or allow_leakage=True.")
        fate = "are tested all the same, so the findings are not held out" if allow_leakage else "were left out"
        warnings.append(f"{leaked} items that the direction was fitted on {fate}.")
    with model.stage("Intervening"):
        test = with_steering(run_use_test(answers if allow_leakage else fresh, direction, design), answers)
    return Result(
        command="steer",
        title=f"Steering {model.name} on {answers.setting.task.name}",
        provenance=provenance.of_answers(answers.whole) | test.describe(),
        findings=test.findings,
        summary=use_views.sentences(test, answers),
        sections=use_views.sections(test),
        items=pd.concat(
            [use_views.with_best_guesses(answers.to_frame(), answers), *use_views.item_rows(test)], ignore_index=True
        ),
        warnings=[*warnings, *test.warnings],
        headline=CHECKS,
        artifacts={"direction": test.direction or direction},
    )


def moved(direction: Direction, at: str | int | None = None, layer: int | None = None) -> Direction:
    """The direction at another position, or at one layer alone. What no longer holds there is measured again."""
    if at is not None and at != direction.at:
        direction = replace(direction, at=at, norm=None)
    if layer is None or (layer == direction.layer and len(direction.band) < 2):
        return direction
    vector = direction.vector
    if direction.has_band and layer in direction.band:
        assert direction.band_vectors is not None
        vector = direction.band_vectors[direction.band.index(layer)]
    return replace(direction, vector=vector, layer=layer, norm=None, band=(), band_vectors=None, band_shuffled=None)


def origin(direction: Direction, model: Model) -> list[str]:
    """A warning, if the direction was fitted on another model."""
    return (
        [] if direction.model in (None, model.name) else [f"The direction comes from another model, {direction.model}."]
    )
