"""`mp.intervene`: test a direction against controls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from metaprobe import provenance
from metaprobe.answers import Answers, are_own
from metaprobe.causal import use_views
from metaprobe.causal.design import Design, check_direction, tracks_errors
from metaprobe.causal.tuning import sweep_layers
from metaprobe.causal.use import run_use_test, with_steering
from metaprobe.data.grouping import unseen
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import SHUFFLES, Direction, against, load_direction, moved
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import REFUSAL, Behavior, as_behavior
from metaprobe.guesses import not_demonstrated
from metaprobe.report import Result
from metaprobe.report.calls import reproducible


@reproducible
def intervene(
    model: Model,
    answers: Answers,
    direction: Any,
    doses: Sequence[float] = DOSES,
    *,
    behavior: Behavior | str | None = None,
    at: str | int | None = None,
    layer: int | Sequence[int] | None = None,
    together: bool = False,
    n_controls: int = N_CONTROLS,
    n_items: int | None = None,
    seed: int = 0,
    allow_leakage: bool = False,
) -> Result:
    """Test a direction against controls: whether the model uses it for a behaviour, and whether it can drive it.

    Use is tested by a swap between items that the model can and cannot answer. Steering gives a verdict of its own,
    `drives_behavior`, for any direction that is not an error direction, and wherever no swap can decide.

    Args:
        model: The model that gave the answers.
        answers: The items to test, usually `answers.test`.
        direction: A `Direction`, or anything that `mp.load_direction` opens.
        doses: Steering strengths, in mean activation norms. One that is within the KL budget is tested.
        behavior: "refusal", "hedging", "stopping" or an `mp.Behavior`. By default, the one that the prompt invites.
        at: Edit at this token position, not the direction's own. "generated" steers while the model writes.
        layer: Edit this layer. Several are swept on a third of the items, and the best is tested on the rest.
        together: Steer all of those layers at once, and sweep nothing.
        n_controls: How many random directions, and as many shuffled-label ones.
        n_items: Run every arm on this many items. By default all are swapped, and a sample is steered.
        seed: Of the pairs and controls.
        allow_leakage: Also test the items that the direction was fitted on.
    """
    if not are_own(answers, model):
        raise InputError("Give this model's own answers, from mp.answer(model, task).")
    if answers.setting.task[0].response is not None:
        raise InputError("Steering needs the model's own replies. Leave out the given ones with --columns response=.")
    design = Design(as_behavior(behavior or answers.setting.invited or REFUSAL), doses, n_controls, n_items, seed)
    direction = check_direction(model, placed(direction, at, layer, together), design.behavior)
    layers = [] if layer is None else sorted(set(model.layers(layer, direction.site)))
    warnings, notes = [*answers.whole.warnings, *origin(direction, model)], answers.notes
    fresh = answers.where(unseen([reply.item for reply in answers], direction.fitted_on))
    if leaked := len(answers) - len(fresh):
        if not len(fresh) and not allow_leakage:
            raise InputError("The direction was fitted on all these items. Pass answers.test, or allow_leakage=True.")
        fitted = f"{leaked} items that the direction was fitted on"
        if allow_leakage:
            warnings.append(f"{fitted} are tested all the same, so the findings are not held out.")
        else:
            notes.append(f"{fitted} were left out.")
    held_out, sweep, skip_reason = answers if allow_leakage else fresh, None, None
    with model.stage("Intervening"):
        if len(layers) == 1:
            direction, layers = moved(direction, layer=layers[0]), []
        elif layers and together:
            skip_reason = "Several layers were steered at once, and a swap tests one direction."
        elif layers:
            sweep = sweep_layers(not_demonstrated(held_out), direction, layers, design)
            direction, layers, held_out = moved(direction, layer=sweep.best), [sweep.best], sweep.test
            design = replace(design, tries=min(len(sweep.strengths), SHUFFLES // n_controls))
        test = with_steering(run_use_test(held_out, direction, design, skip_reason=skip_reason), answers, layers)

    claims = use_views.sentences(test, answers)
    if test.steering_decides and test.decision.outcome == "untested":
        use = claims.pop("used_by_model")
        claims |= {"used_by_model": use} if tracks_errors(direction) else {}
    about, frame = provenance.of_answers(answers.whole) | test.describe(), answers.to_frame()
    if sweep:
        about["sweep"] = {"layers": [*sweep.strengths], "best": sweep.best, "items": len(sweep.validation)}
        split = dict.fromkeys(sweep.test.index, "test") | dict.fromkeys(sweep.validation.index, "validation")
        frame["split"] = [split.get(i) for i in answers.index]
    return Result(
        command="steer",
        title=f"Steering {model.name} on {answers.setting.task.name}",
        provenance=about,
        findings=test.findings | (sweep.findings if sweep else {}),
        summary=list(claims.values()),
        sections=[*use_views.sections(test), *([sweep.section] if sweep else [])],
        items=pd.concat([use_views.with_best_guesses(frame, answers), *use_views.item_rows(test)], ignore_index=True),
        warnings=[*warnings, *test.warnings],
        notes=notes,
        headline=list(claims),
        checks={name: check for name, check in use_views.questions(test).items() if name in claims},
        artifacts={"direction": test.direction or direction},
    )


def placed(given: Any, at: str | int | None, layer: int | Sequence[int] | None, together: bool = False) -> Direction:
    """The given direction, opened and moved to the position `at`. A bare vector takes the first of the layers."""
    layers = [] if layer is None else np.atleast_1d(layer).tolist()
    if together and len(layers) < 2:
        raise InputError("--together steers several layers at once. Name them, as in --layer 6,10,14.")
    return moved(load_direction(given, layers[0] if layers else None), at)


def origin(direction: Direction, model: Model) -> list[str]:
    """Warnings of how the model differs from the direction's own."""
    found = against(direction, model)
    if found.other_model:
        return [f"The direction comes from another model, so its scale was measured again. {found.notes[0]}"]
    return found.notes + ["The direction's scale was measured again."] * found.changed
