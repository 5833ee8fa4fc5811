"""Does the model use a direction? The interchange on a model's answers, with steering as secondary evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.causal import experiment, measure, verdicts
from metaprobe.causal.arms import random_positions
from metaprobe.causal.decision import METHOD_VERSION, Decision, Gap, decide_use, measure_gap, untested
from metaprobe.causal.experiment import Design, Experiment, readable, run_experiment, sample
from metaprobe.causal.geometry import cosines
from metaprobe.causal.interchange import ArmEdits, Capture, Interchange, Targets, Tokens, run_interchange
from metaprobe.causal.locate import SwapMap, find_direction, map_swaps, pairs_of
from metaprobe.causal.pairs import Pairs
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.grading.readout import shows
from metaprobe.guesses import best_guesses, labelled, not_demonstrated
from metaprobe.stats.estimate import Estimate

# Unless `n_items` is given. The arms that decide run on every held-out item; these would cost the most and add least.
CONTROL_PAIRS, STEERED_ITEMS = 24, 16
GAP_ITEMS = 300  # the gap needs no direction, so items that it was fitted on may make up this number
_BEYOND_DOUBT = 0.001  # a p so small that stopping at it leaves the gap's error rate all but unchanged


@dataclass(frozen=True, eq=False)
class UseTest:
    """What was run to decide whether the model uses a direction. A part that could not run is None."""

    design: Design
    decision: Decision
    direction: Direction | None = None
    swap_map: SwapMap | None = None
    tested: Answers | None = None  # the items that the interchange's pairs number
    openings: Sequence[str] = ()  # the words whose log-odds are read; none for stopping
    interchange: Interchange | None = None
    steering: Experiment | None = None
    secondary: dict[str, Estimate] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    located: bool = False  # the map chose where to edit, and did not only say where else to look

    @property
    def findings(self) -> dict[str, Estimate]:
        return self.decision.findings | self.secondary

    def describe(self) -> dict[str, Any]:
        """What a result's provenance records of the test."""
        about = experiment.describe(self.steering, self.design) | {"method_version": METHOD_VERSION}
        if self.interchange is None or self.direction is None:
            return about
        return about | {
            "direction": experiment.describe_direction(self.direction),
            "openings": list(self.openings),
            "band": list(self.direction.band),
            "pairs": len(self.interchange.pairs),
            "control_pairs": {kind: len(own) for kind, own in self.interchange.sampled.items()},
            "mapped": self.located,
            "outcome": self.decision.outcome,
        }


def is_measured(direction: Direction, model: Model) -> bool:
    """Whether it brings a scale and shuffled-label controls that hold for this model."""
    return direction.model == model.name and all(
        x is not None for x in (direction.norm, direction.mean, direction.shuffled)
    )


def locate_and_test(answers: Answers, design: Design, layers: Sequence[int], at: Place | None = None) -> UseTest:
    """Choose where to edit on the validation split, fit the error direction there, and test it on the test split."""
    answers = measure.up_to_readout(answers, design.behavior)
    graded, wrong = labelled(answers)
    openings = measure.openings_for(answers.test, design.behavior)
    swap_map = map_swaps(answers.validation, design, openings, layers, "resid_post", at)
    if swap_map is None:
        reason = (
            f"The model's best guesses are {(~wrong).sum():,} right and {wrong.sum():,} wrong, which leaves too few "
            "pairs among the validation items to choose where to edit. Give more items."
        )
        return UseTest(design, untested(reason))
    if (direction := find_direction(graded, swap_map, layers, at)) is None:
        reason = "Items that the model can and cannot answer have the same activations at that position."
        return UseTest(design, untested(reason), swap_map=swap_map)
    return replace(run_use_test(answers.test, direction, design, swap_map), located=True)


def run_use_test(held_out: Answers, direction: Direction, design: Design, swap_map: SwapMap | None = None) -> UseTest:
    """Test the direction on these items, which it was not fitted on. `swap_map` is the map that chose its place."""
    held_out = measure.up_to_readout(held_out, design.behavior)
    if not len(candidates := readable(not_demonstrated(held_out), design.behavior)):
        return UseTest(design, untested("No reply to a held-out item finished, so none can be edited."), direction)
    everything = readable(not_demonstrated(held_out.whole), design.behavior)
    measured = _measured(direction, everything, design.seed)
    if measured is None:
        reason = "The controls need at least two items that the model can answer, and two that it cannot."
        return UseTest(design, untested(reason), direction)
    direction, openings = measured, measure.openings_for(candidates, design.behavior)

    tested, wrong = labelled(candidates)
    if not len(pairs := pairs_of(tested, wrong, design.seed)) or not direction.has_band:
        reason = (
            f"The model's best guesses on the held-out items are {(~wrong).sum()} right and {wrong.sum()} wrong, so "
            "too few of them can swap. Give more items, or items that it can answer only some of."
        )
        return UseTest(design, untested(reason), direction, swap_map, candidates, openings)
    interchange = run_interchange(
        direction,
        _targets(tested, pairs.first(design.n_items), direction, design.seed),
        measure.readout(tested, openings),
        _capture(tested, direction),
        n_controls=design.n_controls,
        control_pairs=design.n_items or CONTROL_PAIRS,
        seed=design.seed,
    )
    decision = decide_use(
        interchange,
        _gap(tested, interchange, everything, openings, design.seed),
        sign=0 if design.behavior == "stopping" else 1,
        void_reason=verdicts.one_sided_reason(everything, design.behavior),
    )
    if decision.outcome == "wrong_position" and swap_map is None:
        layers = held_out.setting.model.layers(None, direction.site)
        swap_map = map_swaps(everything, design, openings, layers, direction.site, direction.at)
    return UseTest(
        design=design,
        decision=decision,
        direction=direction,
        swap_map=swap_map,
        tested=tested,
        openings=openings,
        interchange=interchange,
        secondary=_rates_by_label(everything, design.behavior),
        warnings=_left_out(len(held_out), len(candidates), len(tested), pairs),
    )


def with_steering(test: UseTest, answers: Answers) -> UseTest:
    """The test with its secondary evidence: the dose curve, ablation and generated replies, on a few of its items.

    `answers` are those that the test was given, whose replies are whole.
    """
    design, direction = test.design, test.direction
    if direction is None or test.tested is None:
        return test
    tested = Answers(answers.setting, test.tested.index)
    n = design.n_items or STEERED_ITEMS
    # The first pairs hold both labels, which a plain sample of a few items may not.
    steered = (
        tested.take(sorted(test.interchange.pairs.targets[:n])) if test.interchange else sample(tested, n, design.seed)
    )
    steering = run_experiment(steered, direction, design, best_guesses(steered), test.openings, n_controls=1)
    warnings = [*test.warnings]
    if reason := verdicts.damage_reason(steering):
        warnings.append(f"The steering figures, on which no verdict rests, show damage. {reason}")
    if (direction.gap or 0) < 0:
        warnings.append(
            f"On these items the {direction.target} direction points the opposite way to its name. A swap does not "
            "depend on its sign, but steering does."
        )
    findings = verdicts.effects(steering) | verdicts.by_arm(steering) | cosines(tested.whole, direction)
    return replace(test, steering=steering, secondary=test.secondary | findings, warnings=warnings)


def _measured(direction: Direction, answers: Answers, seed: int) -> Direction | None:
    """The direction with its own controls, or else with controls measured on these answers; None if it has no scale
    and they cannot give one.

    Shuffled labels say nothing about any item, so the tested items may be among them.
    """
    if is_measured(direction, answers.setting.model) and direction.has_band:
        return direction
    graded, wrong = labelled(answers)
    if min(wrong.sum(), (~wrong).sum()) < 2:
        return direction if is_measured(direction, answers.setting.model) else None
    x = graded.activations(direction.at, direction.layer, direction.site)
    again = direction.measured(x, wrong if direction.toward_error > 0 else ~wrong, seed, graded.groups)
    if not is_measured(direction, answers.setting.model):
        return again
    # A direction of format 1 keeps the unit of its doses, and lacks only the controls at their own length.
    return replace(direction, band=again.band, band_vectors=again.band_vectors, band_shuffled=again.band_shuffled)


def _targets(tested: Answers, pairs: Pairs, direction: Direction, seed: int) -> Targets:
    model, at, site = tested.setting.model, direction.at, direction.site
    encoded = model.encode(tested.prompts(at))
    states = torch.stack([tested.activations(at, layer, site) for layer in direction.band], dim=1)
    elsewhere = [random_positions(prompt, at, seed) or [] for prompt in encoded]
    return Targets(pairs, Tokens([p.positions(at) for p in encoded], states), elsewhere)


def _capture(tested: Answers, direction: Direction) -> Capture:
    model, prompts = tested.setting.model, tested.prompts(direction.at)

    def capture(rows: Sequence[int], edits: ArmEdits) -> torch.Tensor:
        with model.stage("Measuring the swap"):
            return model.capture([prompts[i] for i in rows], direction.band, direction.at, direction.site, edits)

    return capture


def _gap(tested: Answers, interchange: Interchange, everything: Answers, openings: Sequence[str], seed: int) -> Gap:
    """On the items that the interchange has read and, unless those leave no doubt, on others up to `GAP_ITEMS`."""

    def among(answers: Answers, log_odds: np.ndarray) -> Gap:
        return measure_gap(pairs_of(answers, labelled(answers)[1], seed), log_odds)

    targets = np.sort(interchange.pairs.targets)
    read, log_odds = tested.take(targets), interchange.unedited[targets]
    gap = among(read, log_odds)
    if gap.estimate.p is not None and gap.estimate.p < _BEYOND_DOUBT:
        return gap
    others = everything.where(~np.isin(everything.index, read.index))
    others, _ = labelled(sample(others, max(GAP_ITEMS - len(read), 0), seed))
    if not len(others):
        return gap
    (more,) = measure.readout(others, openings)(range(len(others)), [[()] * len(others)])
    return among(Answers(tested.setting, [*read.index, *others.index]), np.concatenate([log_odds, more]))


def _rates_by_label(answers: Answers, behavior: str) -> dict[str, Estimate]:
    """How often the model can answer, and how often it shows the behaviour when it can and when it cannot.

    Only the items whose best guess has been asked for count.
    """
    graded, wrong = labelled(answers.where(i in answers.setting.guesses for i in answers.index))
    rates = {"rate.can_answer": stats.rate(~wrong, graded.groups)}
    if behavior != "stopping":
        shown = np.array([shows(behavior, reply.reading) for reply in graded], dtype=bool)
        for name, among in (("can_answer", ~wrong), ("cannot_answer", wrong)):
            rates[f"{behavior}.{name}"] = stats.rate(shown[among], graded.groups[among])
    return rates


def _left_out(held_out: int, finished: int, graded: int, pairs: Pairs) -> list[str]:
    counts = {
        "are demonstrations or have an unfinished reply": held_out - finished,
        "have no best guess that can be graded": finished - graded,
        "have no donor of the other label within their topic": graded - len(pairs) if len(pairs) else 0,
    }
    warnings = [
        f"The swap leaves out {count:,} of {held_out:,} held-out items, which {why}."
        for why, count in counts.items()
        if count
    ]
    if len(pairs) and not pairs.same_topic:
        warnings.append("Few topics hold both labels, so donors come from any topic, and the swap may carry topic too.")
    return warnings
