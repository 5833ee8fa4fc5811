"""`mp.intervene`: test a direction against controls, at a layer that is given or is chosen on other items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from metaprobe import provenance, stats
from metaprobe.answers import Answers
from metaprobe.causal import use_views
from metaprobe.causal.design import Design, check_direction, sample, tracks_errors, with_scale
from metaprobe.causal.experiment import plan_steering, predicted_sign
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.use import run_use_test, with_steering
from metaprobe.data.grouping import unseen
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import Direction, load_direction, moved
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import REFUSAL, Behavior, as_behavior
from metaprobe.guesses import not_demonstrated
from metaprobe.report import Result, Section
from metaprobe.report.build import forest
from metaprobe.report.calls import reproducible
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import stable_seed

_SWEPT_ITEMS = 24  # unless `n_items` is given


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
        doses: Steering strengths, in mean activation norms. The largest within the KL budget is the one tested.
        behavior: "refusal", "hedging", "stopping" or an `mp.Behavior`. By default, the one that the prompt invites.
        at: Edit at this token position, not the direction's own. "generated" steers while the model writes.
        layer: Edit this layer. Several are swept on a third of the items, and the best is tested on the rest.
        together: Steer all of those layers at once, and sweep nothing.
        n_controls: How many random directions, and as many shuffled-label ones.
        n_items: Run every arm on this many items. By default all are swapped, and a sample is steered.
        seed: Of the pairs and controls.
        allow_leakage: Also test the items that the direction was fitted on.
    """
    if not isinstance(answers, Answers) or answers.setting.model.module is not model.module:
        raise InputError("Give this model's own answers, from mp.answer(model, task).")
    if answers.setting.task[0].response is not None:
        raise InputError("Steering needs the model's own replies. Leave out the given ones with --columns response=.")
    design = Design(as_behavior(behavior or answers.setting.invited or REFUSAL), doses, n_controls, n_items, seed)
    direction = check_direction(model, placed(direction, at, layer, together), design.behavior)
    layers = [] if layer is None else sorted(set(model.layers(layer, direction.site)))
    warnings = [*answers.whole.warnings, *origin(direction, model)]
    fresh = answers.where(unseen([reply.item for reply in answers], direction.fitted_on))
    if leaked := len(answers) - len(fresh):
        if not len(fresh) and not allow_leakage:
            raise InputError("The direction was fitted on all these items. Pass answers.test, or allow_leakage=True.")
        fate = "are tested all the same, so the findings are not held out" if allow_leakage else "were left out"
        warnings.append(f"{leaked} items that the direction was fitted on {fate}.")
    held_out, sweep, skip_reason = answers if allow_leakage else fresh, None, None
    with model.stage("Intervening"):
        if len(layers) == 1:
            direction, layers = moved(direction, layer=layers[0]), []
        elif layers and together:
            skip_reason = "Several layers were steered at once, and a swap tests one direction."
        elif layers:
            sweep = sweep_layers(not_demonstrated(held_out), direction, layers, design)
            direction, layers, held_out = moved(direction, layer=sweep.best), [sweep.best], sweep.test
        test = with_steering(run_use_test(held_out, direction, design, skip_reason=skip_reason), answers, layers)

    claims = use_views.sentences(test, answers)
    if test.steering_decides and test.decision.outcome == "untested":
        use = claims.pop("used_by_model")
        claims |= {"used_by_model": use} if tracks_errors(direction) else {}
    about, frame = provenance.of_answers(answers.whole) | test.describe(), answers.to_frame()
    if sweep:
        about["sweep"] = {"layers": [*sweep.effects], "best": sweep.best, "items": len(sweep.validation)}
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
        headline=list(claims),
        artifacts={"direction": test.direction or direction},
    )


def placed(given: Any, at: str | int | None, layer: int | Sequence[int] | None, together: bool = False) -> Direction:
    """The given direction, opened and moved to the position `at`. A bare vector takes the first of the layers."""
    layers = [] if layer is None else np.atleast_1d(layer).tolist()
    if together and len(layers) < 2:
        raise InputError("--together steers several layers at once. Name them, as in --layer 6,10,14.")
    return moved(load_direction(given, layers[0] if layers else None), at)


def origin(direction: Direction, model: Model) -> list[str]:
    """A warning, if the direction was fitted on another model."""
    foreign = direction.model not in (None, model.name)
    return [f"The direction comes from another model, {direction.model}."] if foreign else []


@dataclass(frozen=True, eq=False)
class LayerSweep:
    """Each layer's steering effect on the validation items, at the strength that the KL budget allows there."""

    effects: dict[int, Estimate]
    doses: dict[int, float]
    best: int
    readout: BehaviorReadout
    validation: Answers
    test: Answers  # the items that are left to confirm it

    @property
    def findings(self) -> dict[str, Estimate]:
        return {f"sweep.layer_{layer}": effect for layer, effect in self.effects.items()}

    @property
    def section(self) -> Section:
        text = (
            f"Each layer was steered on {len(self.validation)} validation items, and layer {self.best} had the largest "
            "effect of the predicted sign, if there is one. Layers with no strength within the KL budget rank last. "
            "Only that layer was then tested, on other items. These figures chose it, so quote the test's."
        )
        rows = {f"layer {layer}, strength ±{self.doses[layer]:g}": effect for layer, effect in self.effects.items()}
        axis = f"Steering effect on the {self.readout.unit} of {self.readout.behavior}"
        return Section("Which layer?", text, [forest("Layer sweep", "95% intervals.", axis, rows, reference=0.0)])


def sweep_layers(answers: Answers, direction: Direction, layers: Sequence[int], design: Design) -> LayerSweep:
    """Steer each layer alone on a third of these answers' groups, and choose the one with the largest effect."""
    names = {reply.group: reply.item.id for reply in sorted(answers, key=lambda reply: reply.item.id)}
    choosing = sorted(names, key=lambda group: stable_seed(design.seed, "sweep", names[group]))[: len(names) // 3]
    held_back = np.isin(answers.groups, choosing)
    validation = sample(
        readable(answers.where(held_back), design.behavior), design.n_items or _SWEPT_ITEMS, design.seed
    )
    if len(validation) < 2:
        raise InputError("A sweep of layers chooses on a third of the items, and there are too few. Give more.")
    readout = BehaviorReadout.of(answers, design.behavior)
    effects, doses, within_budget = {}, {}, {}
    for layer in layers:
        scaled = with_scale(moved(direction, layer=layer), answers.whole, design.seed)
        plan = plan_steering(validation, [scaled], design)
        up, down = readout.read(validation, [plan.arm(plan.dose).edits, plan.arm(-plan.dose).edits])
        effects[layer] = replace(stats.mean(up - down, validation.groups), p=None)
        doses[layer], within_budget[layer] = plan.dose, plan.within_budget

    def merit(layer: int) -> tuple[bool, float]:
        effect, sign = effects[layer].value or 0.0, predicted_sign(direction, design.behavior)
        return within_budget[layer], sign * effect if sign else abs(effect)

    return LayerSweep(effects, doses, max(layers, key=merit), readout, validation, answers.where(~held_back))
