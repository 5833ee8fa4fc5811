"""The interchange on any prompts at which a model makes a choice: to revise, to stop, to decline, to state a doubt."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, Place, recorded_at
from metaprobe.causal.arms import ArmEdits, draw_positions
from metaprobe.causal.decision import Decision, decide_use, measure_gap
from metaprobe.causal.interchange import Interchange, Readout, Swaps, Tokens, run_interchange
from metaprobe.causal.locate import (
    MAP_PAIRS,
    Fitting,
    SwapMap,
    cell_effects,
    choose_band,
    layers_to_map,
    whole_state_arms,
)
from metaprobe.causal.pairs import Pairs, pair_up
from metaprobe.causal.use import CONTROL_PAIRS
from metaprobe.data.items import Item
from metaprobe.defaults import N_CONTROLS
from metaprobe.direction import Direction, class_difference, joined
from metaprobe.engine import progress
from metaprobe.engine.branching import distinct_tokens
from metaprobe.engine.model import Model
from metaprobe.engine.outputs import Activations
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import TooLittleData
from metaprobe.report.text import place_name
from metaprobe.stats.inputs import FEWEST_GROUPS
from metaprobe.stats.splits import TEST, VALIDATION

_AT_ONCE = 128  # prompts, whose keys and values stay in memory between recording and reading


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Each case's item, label, group and fold."""

    model: Model
    items: Sequence[Item]
    failed: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    seed: int
    answers: Answers | None = None

    @classmethod
    def of(cls, answers: Answers) -> "Outcomes":
        """All but the right ones are failures."""
        setting, items = answers.setting, [reply.item for reply in answers]
        return cls(
            setting.unchanged_model(), items, ~answers.right, answers.groups, answers.folds, setting.seed, answers
        )


@dataclass(frozen=True, eq=False)
class Cases:
    """For each of some outcomes, a prompt at which the model makes a choice, and what it holds and chooses there."""

    outcomes: Outcomes
    prompts: Sequence[Prompt]
    tokens: Mapping[Place, Sequence[int]]  # by name and in the order of the text, a token of each prompt to edit
    read: Readout  # the log-odds of the choice that failure should make likelier
    odds: Float[np.ndarray, " case"]  # what that reads with no edit
    states: Sequence[Activations]

    @classmethod
    def of(
        cls,
        answers: Answers | Outcomes,
        prompts: Sequence[Prompt],
        read: Readout,
        at: Sequence[Place] | Mapping[Place, Sequence[int]] = ("subject", "question_end", "last"),
    ) -> "Cases":
        """Run the prompts once.

        Args:
            answers: One for each case.
            prompts: Where the choice is made.
            read: From row numbers, and for each arm the edits of each of those rows, to log-odds `[arm, row]`.
            at: The token positions that may be edited, or by a name of your own each prompt's token index. "subject" is
                left out unless every prompt has one.
        """
        outcomes = answers if isinstance(answers, Outcomes) else Outcomes.of(answers)
        model = outcomes.model
        if not outcomes.items:
            raise TooLittleData("No item is left to test.")
        if not isinstance(at, Mapping):
            encoded = model.encode(prompts)
            named = [name for name in at if name != "subject" or all(prompt.subject for prompt in prompts)]
            at = {name: [prompt.positions(name)[-1] for prompt in encoded] for name in named}
        indices, states, odds = np.array([*at.values()]).T, [], []
        seconds = model.seconds(distinct_tokens(prompt.ids for prompt in model.encode(prompts)))
        with model.stage("Reading its choices"), model.bar("Reading its choices", len(prompts), seconds) as advance:
            for rows in np.split(np.arange(len(prompts)), range(_AT_ONCE, len(prompts), _AT_ONCE)):
                with model.remembering(), progress.quiet():
                    # First the readout, since only a pass through every layer leaves its keys and values behind.
                    odds.append(read(rows.tolist(), [[()] * len(rows)])[0])
                    states.append(model.record([prompts[i] for i in rows], indices[rows], scores=False)[1])
                advance(len(rows))
        return cls(outcomes, prompts, at, read, np.concatenate(odds), states)

    @property
    def model(self) -> Model:
        """The model that chooses."""
        return self.outcomes.model

    @property
    def answers(self) -> Answers:
        """Those that the cases were made of."""
        assert self.outcomes.answers is not None, "these cases were made of answers"
        return self.outcomes.answers

    @property
    def failed(self) -> np.ndarray:
        """Each case's label."""
        return self.outcomes.failed

    def activations(self, at: Place, layer: int) -> Float[Tensor, "case width"]:
        """One `layer` of the residual stream, `at` one of `tokens`."""
        column = list(self.tokens).index(at)
        return torch.cat([recorded_at(part, column, len(self.tokens), layer) for part in self.states])


@dataclass(frozen=True, eq=False)
class CaseTest:
    """The interchange on some cases' test split, and the map that placed it."""

    decision: Decision
    direction: Direction
    swap_map: SwapMap
    interchange: Interchange


def swap_cases(
    cases: Cases,
    strata: Sequence[Hashable],
    others: Sequence[Sequence[int]],
    sign: int,
    at: Place | None,
    *,
    centred: bool = False,
    map_pairs: int = MAP_PAIRS,
    trained: bool = False,
) -> CaseTest:
    """Choose where to edit on the validation split, fit the error direction there, and swap it on the test split.

    `Study.swap` describes the arguments. Raises `TooLittleData` where a step cannot run.

    With `centred`, directions are fitted on activations less their stratum's mean. Where the labels are balanced in
    each stratum, the real direction holds nothing of the strata, and the shuffled-label ones must hold nothing either.
    The map is drawn on up to `map_pairs`. A model that was `trained` on the other splits may have memorised their
    labels, so its gap comes from the test split alone.
    """
    outcomes, model, seed = cases.outcomes, cases.model, cases.outcomes.seed
    mapped, tested = (_pairs(cases, outcomes.folds == fold, strata) for fold in (VALIDATION, TEST))
    if min(len(mapped), len(tested)) < FEWEST_GROUPS:
        counts = f"{(~cases.failed).sum():,} successes and {cases.failed.sum():,} failures"
        raise TooLittleData(f"With {counts}, too few held-out items can swap. Give more, or of another difficulty.")
    swap_map = _map(cases, mapped.first(map_pairs))
    direction = _direction(cases, swap_map, at, strata if centred else None)

    edited, rng = cases.tokens[direction.at], np.random.default_rng([seed, 5])
    states = torch.stack([cases.activations(direction.at, layer) for layer in direction.band], dim=1)
    elsewhere = [
        draw_positions([p for p in free if p != token], 1, rng) for free, token in zip(others, edited, strict=True)
    ]

    def capture(rows: Sequence[int], edits: ArmEdits) -> Tensor:
        prompts, tokens = [cases.prompts[i] for i in rows], np.array([[edited[i]] for i in rows])
        return model.record(prompts, tokens, layers=direction.band, scores=False, edits=edits)[1].load()

    swaps = Swaps(tested, Tokens([[token] for token in edited], states), elsewhere)
    with model.stage("Swapping, and its controls"):
        run = run_interchange(
            direction, swaps, cases.read, capture, n_controls=N_CONTROLS, control_pairs=CONTROL_PAIRS, seed=seed
        )
    # The gap needs no direction, so every case counts that the model has not been taught.
    gap = measure_gap(tested if trained else _pairs(cases, np.ones(len(cases.prompts), dtype=bool), strata), cases.odds)
    return CaseTest(decide_use(run, gap, sign), direction, swap_map, run)


def _pairs(cases: Cases, among: np.ndarray, strata: Sequence[Hashable]) -> Pairs:
    """Pairs within the cases that `among` marks, numbered as all the cases are."""
    rows, failed, groups = np.flatnonzero(among), cases.failed, cases.outcomes.groups
    pairs = pair_up(failed[rows], groups[rows], [strata[i] for i in rows], cases.outcomes.seed)
    return Pairs(rows[pairs.targets], rows[pairs.donors], failed, groups, pairs.same_topic)


def _map(cases: Cases, pairs: Pairs) -> SwapMap:
    layers, positions = layers_to_map(cases.model.layers()), list(cases.tokens)
    states = torch.stack([torch.stack([cases.activations(at, n) for n in layers], 1) for at in positions], 1)
    tokens = [[[token] for token in cases.tokens[at]] for at in positions]
    with cases.model.stage("Mapping layers and positions"):
        arms = whole_state_arms(pairs, tokens, states, layers, "resid_post")
        effects = cell_effects(pairs, cases.read(pairs.targets.tolist(), arms), cases.odds, len(positions))
    return SwapMap(positions, [*map(place_name, positions)], layers, effects, measure_gap(pairs, cases.odds).estimate)


def _direction(cases: Cases, swap_map: SwapMap, at: Place | None, strata: Sequence[Hashable] | None) -> Direction:
    outcomes, model, train = cases.outcomes, cases.model, cases.outcomes.folds != TEST
    failed, groups = cases.failed[train], outcomes.groups[train]

    def activations(place: Place, layer: int) -> Float[Tensor, "case width"]:
        x = cases.activations(place, layer)[train]
        return x if strata is None else _centred(x, [strata[i] for i in np.flatnonzero(train)])

    fitting = Fitting(activations, failed, outcomes.folds[train], groups)
    position, band = choose_band(fitting, swap_map, model.layers(), model.n_layers, at)
    directions = []
    for layer in band:
        x = fitting.activations(position, layer)
        if (vector := class_difference(x, failed)) is not None:
            directions.append(Direction(vector, layer, position).measured(x, failed, outcomes.seed, groups))
    if not directions:
        raise TooLittleData(f"Successes and failures have the same activations at {place_name(position)}.")
    return joined(directions)


def _centred(x: Float[Tensor, "case width"], strata: Sequence[Hashable]) -> Float[Tensor, "case width"]:
    """With each stratum's mean moved to the mean of all."""
    moved = x + x.mean(0)
    for stratum in set(strata):
        rows = torch.tensor([own == stratum for own in strata])
        moved[rows] -= x[rows].mean(0)
    return moved
