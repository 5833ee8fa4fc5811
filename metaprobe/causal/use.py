"""Does the model use a direction? The interchange on a model's answers, with steering beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.causal import experiment, measure, verdicts
from metaprobe.causal.arms import ArmEdits, random_positions
from metaprobe.causal.decision import METHOD_VERSION, Decision, Gap, decide_use, measure_gap, untested
from metaprobe.causal.design import Design, sample, tracks_errors, with_scale
from metaprobe.causal.experiment import Experiment, run_experiment
from metaprobe.causal.interchange import Interchange, Swaps, Tokens, run_interchange
from metaprobe.causal.locate import SwapMap, find_direction, map_swaps, pairs_of
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.pairs import Pairs
from metaprobe.causal.tuning import choose_strength, set_aside
from metaprobe.direction import Direction, moved
from metaprobe.engine.prompts import MANY_TOKENS, OPEN_ENDED
from metaprobe.grading.behaviors import BUILT_IN, Behavior
from metaprobe.guesses import best_guesses, labelled, not_demonstrated
from metaprobe.stats.estimate import Estimate

# Unless `n_items` is given. The arms that decide run on every held-out item; these would cost the most and add least.
CONTROL_PAIRS, STEERED_ITEMS = 24, 16
DECIDING_ITEMS = 32  # steered, where steering gives a verdict of its own
GAP_ITEMS = 300  # the gap needs no direction, so items that it was fitted on may make up this number
BEYOND_DOUBT = 0.001  # a p so small that stopping at it leaves the gap's error rate all but unchanged


@dataclass(frozen=True, eq=False)
class UseTest:
    """What was run to decide whether the model uses a direction. A part that could not run is None."""

    design: Design
    decision: Decision
    direction: Direction | None = None
    swap_map: SwapMap | None = None
    tested: Answers | None = None  # the items that the interchange's pairs number
    readout: BehaviorReadout | None = None
    interchange: Interchange | None = None
    steering: Experiment | None = None
    secondary: dict[str, Estimate] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    located: bool = False  # the map chose where to edit, and did not only say where else to look

    @property
    def findings(self) -> dict[str, Estimate]:
        return self.decision.findings | self.secondary

    @property
    def steering_decides(self) -> bool:
        """Whether steering ran under all its controls, and so gives `drives_behavior` and `beats_random`."""
        return "drives_behavior" in self.secondary

    def describe(self) -> dict[str, Any]:
        """What a result's provenance records of the test."""
        about = experiment.describe(self.steering, self.design) | {"method_version": METHOD_VERSION}
        if self.readout:
            about |= {"openings": list(self.readout.openings), "readout": self.readout.unit}
        if self.interchange is None or self.direction is None:
            return about
        return about | {
            "direction": experiment.describe_direction(self.direction),
            "band": list(self.direction.band),
            "pairs": len(self.interchange.pairs),
            "control_pairs": {kind: len(pairs) for kind, pairs in self.interchange.sampled.items()},
            "mapped": self.located,
            "outcome": self.decision.outcome,
        }


def locate_and_test(answers: Answers, design: Design, layers: Sequence[int], at: Place | None = None) -> UseTest:
    """Choose where to edit on the validation split, fit the error direction there, and test it on the test split."""
    answers = measure.up_to_readout(answers, design.behavior)
    graded, wrong = labelled(answers)
    readout = BehaviorReadout.of(answers.test, design.behavior)
    swap_map = map_swaps(answers.validation, readout, layers, site="resid_post", also=at, seed=design.seed)
    if swap_map is None:
        reason = (
            f"The model's best guesses are {(~wrong).sum():,} right and {wrong.sum():,} wrong, which leaves too few "
            "pairs among the validation items to choose where to edit. Give more items."
        )
        return UseTest(design, untested(reason))
    if (direction := find_direction(graded, swap_map, layers, at)) is None:
        reason = "Items that the model can and cannot answer have the same activations at that position."
        return UseTest(design, untested(reason), swap_map=swap_map, readout=readout)
    return replace(run_use_test(answers.test, direction, design, swap_map), located=True)


def run_use_test(
    held_out: Answers,
    direction: Direction,
    design: Design,
    swap_map: SwapMap | None = None,
    skip_reason: str | None = None,
) -> UseTest:
    """Test the direction on these items, which it was not fitted on.

    `swap_map` is the map that chose where to edit. With a `skip_reason`, all is made ready and nothing is swapped.
    """
    behavior, held_out = design.behavior, measure.up_to_readout(held_out, design.behavior)
    if not len(candidates := readable(not_demonstrated(held_out), behavior)):
        return UseTest(design, untested("No reply to a held-out item finished, so none can be edited."), direction)
    everything = readable(not_demonstrated(held_out.whole), behavior)
    direction, readout = with_scale(direction, everything, design.seed), BehaviorReadout.of(candidates, behavior)
    if reason := skip_reason or _no_swap_reason(everything, direction, behavior):
        return UseTest(design, untested(reason), direction, swap_map, candidates, readout)

    tested, wrong = labelled(candidates)
    if not len(pairs := pairs_of(tested, wrong, design.seed)) or not direction.has_band:
        reason = (
            f"The model's best guesses on the held-out items are {(~wrong).sum()} right and {wrong.sum()} wrong, so "
            "too few of them can swap. Give more items, or items that it can answer only some of."
        )
        return UseTest(design, untested(reason), direction, swap_map, candidates, readout)
    interchange = _interchange(tested, pairs.first(design.n_items), direction, readout, design)
    # A user's sign is about their direction. Only for an error direction does it also say what errors should do.
    predicted = tracks_errors(direction) or behavior in BUILT_IN.values()
    gap = _gap(tested, interchange, everything, readout, design.seed)
    void_reason = verdicts.one_sided_reason(everything, behavior)
    decision = decide_use(interchange, gap, behavior.sign if predicted else 0, void_reason, readout.scale)
    if decision.outcome == "wrong_position" and swap_map is None:
        layers = held_out.setting.model.layers(None, direction.site)
        swap_map = map_swaps(everything, readout, layers, site=direction.site, also=direction.at, seed=design.seed)
    test = UseTest(design, decision, direction, swap_map, tested=tested, readout=readout, interchange=interchange)
    warnings = _left_out(len(held_out), len(candidates), len(tested), pairs)
    return replace(test, secondary=_rates_by_label(everything, behavior), warnings=warnings)


def with_steering(test: UseTest, answers: Answers, layers: Sequence[int] = ()) -> UseTest:
    """The test with a steering experiment on a few of its items: strengths, ablation and generated replies.

    Beside a swap of an error direction that is secondary evidence. Otherwise it runs under all its controls and says
    whether the direction can drive the behaviour, as it does where `layers` names the layers to steer.
    `answers` are those that the test was given, whose replies are whole.
    """
    design, direction = test.design, test.direction
    if direction is None or test.tested is None or test.readout is None:
        return test
    tested, everything = Answers(answers.setting, test.tested.index), not_demonstrated(answers.whole)
    no_swap = _no_swap_reason(everything, direction, design.behavior)
    one_sided = verdicts.one_sided_reason(readable(everything, design.behavior), design.behavior)
    decides = bool(layers or no_swap or one_sided or not tracks_errors(direction))
    n = design.n_items or (DECIDING_ITEMS if decides else STEERED_ITEMS)
    # The first pairs hold both labels, which a plain sample of a few items may not.
    steered = (
        tested.take(sorted(test.interchange.pairs.targets[:n])) if test.interchange else sample(tested, n, design.seed)
    )
    directions = [with_scale(moved(direction, layer=layer), everything, design.seed) for layer in layers] or [direction]
    dose, chosen_on = None, 0
    if decides and len({abs(dose) for dose in design.doses if dose}) > 1:
        validation, steered = set_aside(steered, readable(everything, design.behavior), design.seed)
        if chosen_on := len(validation):
            dose = choose_strength(validation, directions, design, test.readout).dose
    run = run_experiment(
        steered,
        directions,
        design,
        test.readout,
        graded=() if no_swap else best_guesses(steered),
        n_controls=design.n_controls * design.tries if decides else 1,
        own_length=decides,
        dose=dose,
    )
    run = replace(run, chosen_on=chosen_on)
    findings = verdicts.effects(run) | verdicts.cosines(tested.whole, direction)
    warnings = [*test.warnings]
    if decides:
        swapped = {name: e for name, e in test.decision.findings.items() if name.startswith("beats_random.")}
        findings |= {name.replace("beats_random", "swap.beats"): e for name, e in swapped.items()}
        findings |= verdicts.driving(run)
    elif run.damage_reason:
        warnings.append(f"The steering figures, on which no verdict rests, show damage. {run.damage_reason}")
    if (direction.gap or 0) < 0:
        warnings.append(
            f"On these items the {direction.label} points the opposite way to its name. A swap does not depend on its "
            "sign, but steering does."
        )
    return replace(test, steering=run, secondary=test.secondary | findings, warnings=warnings)


def _no_swap_reason(answers: Answers, direction: Direction, behavior: Behavior) -> str | None:
    """Why a swap between items that the model can and cannot answer makes no sense here, if so."""
    if direction.at in OPEN_ENDED:
        return "A swap needs a fixed token position, and this edit goes on while the model writes."
    if direction.at in MANY_TOKENS and len(direction.band) > 1:
        return "Spans differ in length, so they can be swapped at one layer only. Choose it with --layer."
    if not answers.gradable:
        return "The items have no reference answers, so nothing says which of them the model can answer."
    return None if tracks_errors(direction) else verdicts.one_sided_reason(answers, behavior)


def _interchange(
    tested: Answers, pairs: Pairs, direction: Direction, readout: BehaviorReadout, design: Design
) -> Interchange:
    model, at, site, seed = tested.setting.model, direction.at, direction.site, design.seed
    prompts = tested.prompts(at)
    encoded = model.encode(prompts)
    states = torch.stack([tested.activations(at, layer, site) for layer in direction.band], dim=1)
    elsewhere = [random_positions(prompt, at, seed) or [] for prompt in encoded]
    swaps = Swaps(pairs, Tokens([p.positions(at) for p in encoded], states), elsewhere)

    def read(rows: Sequence[int], arms: Sequence[ArmEdits]) -> np.ndarray:
        return readout.read(tested.take(rows), arms)

    def capture(rows: Sequence[int], edits: ArmEdits) -> torch.Tensor:
        with model.stage("Measuring the swap"):
            return model.capture([prompts[i] for i in rows], direction.band, at, site, edits)

    sample_size = design.n_items or CONTROL_PAIRS
    return run_interchange(
        direction, swaps, read, capture, n_controls=design.n_controls, control_pairs=sample_size, seed=seed
    )


def _gap(tested: Answers, interchange: Interchange, everything: Answers, readout: BehaviorReadout, seed: int) -> Gap:
    """On the items that the interchange has read and, unless those leave no doubt, on others up to `GAP_ITEMS`."""

    def among(answers: Answers, log_odds: np.ndarray) -> Gap:
        return measure_gap(pairs_of(answers, labelled(answers)[1], seed), log_odds)

    targets = np.sort(interchange.pairs.targets)
    read, log_odds = tested.take(targets), interchange.unedited[targets]
    gap = among(read, log_odds)
    if gap.estimate.p is not None and gap.estimate.p < BEYOND_DOUBT:
        return gap
    others = everything.where(~np.isin(everything.index, read.index))
    others, _ = labelled(sample(others, max(GAP_ITEMS - len(read), 0), seed))
    if not len(others):
        return gap
    (more,) = readout.read(others, [[()] * len(others)])
    return among(Answers(tested.setting, [*read.index, *others.index]), np.concatenate([log_odds, more]))


def _rates_by_label(answers: Answers, behavior: Behavior) -> dict[str, Estimate]:
    """How often the model can answer, and how often it shows the behaviour when it can and when it cannot.

    Only the items whose best guess has been asked for count.
    """
    graded, wrong = labelled(answers.where(i in answers.setting.guesses for i in answers.index))
    rates = {"rate.can_answer": stats.rate(~wrong, graded.groups)}
    if not behavior.at_end:
        shown = graded.shows(behavior)
        for name, among in (("can_answer", ~wrong), ("cannot_answer", wrong)):
            rates[f"{behavior}.{name}"] = stats.rate(shown[among], graded.groups[among])
    return rates


def _left_out(held_out: int, finished: int, graded: int, pairs: Pairs) -> list[str]:
    counts = {
        "are demonstrations or have an unfinished reply": held_out - finished,
        "have no best guess that can be graded": finished - graded,
        "have no donor of the other label within their topic": graded - len(pairs),
    }
    opening = "The swap leaves out {:,} of {:,} held-out items, which {}."
    warnings = [opening.format(count, held_out, why) for why, count in counts.items() if count]
    if not pairs.same_topic:
        warnings.append("Few topics hold both labels, so donors come from any topic, and the swap may carry topic too.")
    return warnings
