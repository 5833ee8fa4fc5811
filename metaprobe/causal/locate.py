"""Where to edit: a map of the whole-state swap over layers and token positions, and the direction fitted there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.causal.arms import ArmEdits
from metaprobe.causal.decision import CARRIES, measure_gap
from metaprobe.causal.interchange import Tokens, whole_state
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.pairs import Pairs, pair_up
from metaprobe.direction import Direction, joined, mean_difference
from metaprobe.engine.prompts import MANY_TOKENS, Encoded
from metaprobe.guesses import error_direction, labelled
from metaprobe.report.text import place_name
from metaprobe.stats.estimate import Estimate, widen
from metaprobe.stats.inputs import FEWEST_GROUPS
from metaprobe.stats.splits import TEST

MAP_PAIRS = 24
MAP_LAYERS = 7
_CLOSING_TOKENS, _QUESTION_TOKENS = 8, 4  # the most that the map takes one by one, counting back from their ends
_LONG_REPLY = 8  # tokens before the readout, which every cell must read again
_READABLE = 0.75  # of the best layer's lead over chance
_DEEPEST = 0.8  # of the layers. Later ones hold the decision itself, which any swap there would move


class MapEdits(NamedTuple):
    """The items that a map edited, each one's donor, and an arm for each cell, position by position."""

    targets: Answers
    donors: Answers
    arms: Sequence[ArmEdits]


@dataclass(frozen=True, eq=False)
class SwapMap:
    """The effect of swapping one token's whole state after one layer, in log-odds toward the donor."""

    positions: Sequence[Place]  # in the order of the text
    names: Sequence[str]
    layers: Sequence[int]
    effects: Float[np.ndarray, "position layer"]
    gap: Estimate  # between the same pairs, unedited
    edits: MapEdits | None = None

    @property
    def shares(self) -> Float[np.ndarray, "position layer"]:
        """Each effect over the gap."""
        return self.effects / self.gap.value if self.gap.value else np.zeros_like(self.effects)


@dataclass(frozen=True, eq=False)
class Fitting:
    """The items outside the test split, on which a direction is fitted."""

    activations: Callable[[Place, int], Float[Tensor, "item width"]]
    wrong: np.ndarray
    folds: np.ndarray
    groups: np.ndarray


def pairs_of(answers: Answers, wrong: np.ndarray, seed: int) -> Pairs:
    """Items that the model can answer, paired with items of the same topic that it cannot."""
    return pair_up(wrong, answers.groups, [reply.item.topic for reply in answers], seed)


def map_swaps(
    answers: Answers,
    readout: BehaviorReadout,
    layers: Sequence[int],
    *,
    site: str,
    also: Place | None,
    seed: int,
    n_pairs: int = MAP_PAIRS,
) -> SwapMap | None:
    """The map on a few of these answers, at some of `layers`, with a row for `also`. None if too few pair up."""
    answers, wrong = labelled(readable(answers, readout.behavior))
    pairs = pairs_of(answers, wrong, seed).first(n_pairs)
    if len(pairs) < FEWEST_GROUPS:
        return None
    involved, (targets, donors) = np.unique([pairs.targets, pairs.donors], return_inverse=True)
    answers, pairs = answers.take(involved), Pairs(targets, donors, wrong[involved], answers.groups[involved])
    model, layers = answers.setting.model, layers_to_map(layers)
    prompts = [reply.forced if readout.behavior.at_end else reply.prompt for reply in answers]
    encoded = model.encode(prompts)
    positions = _positions(answers, encoded, readout.behavior.at_end, also)

    with model.stage("Mapping layers and positions"):
        recorded = model.record(prompts, positions, layers=layers, site=site, scores=False)[1].load()
        states = recorded.unflatten(0, (len(answers), len(positions)))
        tokens = [[p.positions(at) for p in encoded] for at in positions]
        (unedited,) = readout.read(answers, [[()] * len(answers)])
        edits = MapEdits(
            answers.take(targets), answers.take(donors), whole_state_arms(pairs, tokens, states, layers, site)
        )
        effects = cell_effects(pairs, readout.read(edits.targets, edits.arms), unedited, len(positions))
    names = [_name(at, encoded, answers) for at in positions]
    return SwapMap(positions, names, layers, effects, measure_gap(pairs, unedited).estimate, edits)


def layers_to_map(layers: Sequence[int]) -> list[int]:
    """Up to `MAP_LAYERS` of them, evenly spaced."""
    step = -(-len(layers) // MAP_LAYERS)
    return sorted(layers)[step // 2 :: step]


def whole_state_arms(
    pairs: Pairs,
    tokens: Sequence[Sequence[Sequence[int]]],
    states: Float[Tensor, "item position layer width"],
    layers: Sequence[int],
    site: str,
) -> list[ArmEdits]:
    """An arm that swaps the whole state for each position and layer. `tokens` is `[position][item]`."""
    return [
        whole_state(pairs, Tokens(at, states[:, row, [column]]), [layer], site)
        for row, at in enumerate(tokens)
        for column, layer in enumerate(layers)
    ]


def cell_effects(
    pairs: Pairs, edited: Float[np.ndarray, "arm pair"], unedited: np.ndarray, n_positions: int
) -> Float[np.ndarray, "position layer"]:
    """The mean effect toward the donor of each of the `whole_state_arms`."""
    effects = pairs.toward_donor * (edited - unedited[pairs.targets])
    return np.asarray(effects.mean(1).reshape(n_positions, -1))


def _positions(answers: Answers, encoded: Sequence[Encoded], at_end: bool, also: Place | None) -> list[Place]:
    """The subject, the question's end and the prompt's, and single tokens wherever all the prompts line up."""
    has_subjects = all(reply.item.subject for reply in answers.whole)
    positions: list[Place] = ["subject"] if has_subjects else []
    positions += ["question_end", "last"]
    if at_end:
        positions.append("response")
    closing = {len(prompt.spans["closing"]) for prompt in encoded}
    before_readout = [len(r.generation.token_ids) if at_end else r.reading.start for r in answers]
    if len(closing) == 1 and (length := closing.pop()) <= _CLOSING_TOKENS and np.median(before_readout) <= _LONG_REPLY:
        shortest = min(len(prompt.spans["question"]) for prompt in encoded)
        earlier = 0 if has_subjects else min(_QUESTION_TOKENS, shortest - 1)
        positions += [*range(-length - 1 - earlier, -length - 1), *range(-length, -1)]
    if also is not None and also not in positions:
        positions.append(also)
    return sorted(positions, key=lambda at: float(np.mean([p.positions(at)[-1] - p.n_prompt for p in encoded])))


def _name(at: Place, encoded: Sequence[Encoded], answers: Answers) -> str:
    tokens = {prompt.ids[prompt.positions(at)[-1]] for prompt in encoded}
    if isinstance(at, str) or len(tokens) > 1:
        return place_name(at)
    return f"token {at}, {answers.setting.model.tokenizer.decode([*tokens])!r}"


def find_direction(answers: Answers, swaps: SwapMap, layers: Sequence[int], at: Place | None) -> Direction | None:
    """The error direction over a band of `layers`, fitted outside the test split. No swap of it has been seen."""
    graded, wrong = labelled(answers.where(answers.folds != TEST))
    fitting = Fitting(graded.activations, wrong, graded.folds, graded.groups)
    position, band = choose_band(fitting, swaps, layers, answers.setting.model.n_layers, at)
    directions = [error_direction(answers, position, layer) for layer in band]
    fitted = [direction for direction in directions if direction is not None]
    return joined(fitted) if fitted else None


def choose_band(
    fitting: Fitting, swaps: SwapMap, layers: Sequence[int], depth: int, at: Place | None
) -> tuple[Place, list[int]]:
    """The token position to edit, and which of `layers`, in a model that has `depth` of them.

    The position is `at`, or else the earliest whose whole state carries the gap at a layer where the labels can be
    read. Later positions carry the gap too, but only because the decision has been made by then.
    """
    layers = [layer for layer in sorted(layers) if layer < int(_DEEPEST * depth)] or sorted(layers)
    shares = np.where(np.isin(swaps.layers, layers) | (swaps.layers[0] > layers[-1]), swaps.shares, -np.inf)
    peaks = shares.max(1)
    rows = [swaps.positions.index(at)] if at is not None else np.flatnonzero(peaks >= CARRIES).tolist()
    rows = rows or [int(peaks.argmax())]

    row, cells = rows[0], _carrying(shares[rows[0]])
    for candidate in rows:
        usable = _carrying(shares[candidate]) & _shows_labels(fitting, swaps.positions[candidate], swaps.layers)
        if usable.any():
            row, cells = candidate, usable
            break
    position, band = swaps.positions[row], _band(swaps.layers, shares[row], cells, layers)
    if position in MANY_TOKENS:  # spans differ in length, so they can be shifted at one layer only
        band = [band[len(band) // 2]]
    return position, band


def _shows_labels(fitting: Fitting, at: Place, layers: Sequence[int]) -> np.ndarray:
    """For each layer, whether a difference of means reads the labels clearly, and nearly as well as anywhere."""
    estimates, wrong = [], fitting.wrong
    for layer in layers:
        x, scores = fitting.activations(at, layer), np.zeros(len(wrong))
        for held_out in (fitting.folds == fold for fold in np.unique(fitting.folds)):
            if len(set(wrong[~held_out])) == 2:
                vector = torch.nn.functional.normalize(mean_difference(x[~held_out], wrong[~held_out]), dim=0)
                scores[held_out] = ((x[held_out] - x[~held_out].mean(0)) @ vector).numpy()
        # Folds train one another, which makes chance patterns look surer than they are.
        estimates.append(widen(stats.auroc(wrong, scores, fitting.groups), 1.5))
    leads = np.array([(e.value or 0.5) - 0.5 for e in estimates])
    return np.asarray(np.array([(e.low or 0) > 0.5 for e in estimates]) & (leads >= _READABLE * leads.max()))


def _run(mapped: Sequence[int], cells: np.ndarray, around: int) -> tuple[int, int]:
    """The first and last layer of the unbroken run of marked cells around one of them."""
    first = last = around
    while first > 0 and cells[first - 1]:
        first -= 1
    while last + 1 < len(mapped) and cells[last + 1]:
        last += 1
    return mapped[first], mapped[last]


def _band(mapped: Sequence[int], shares: np.ndarray, usable: np.ndarray, layers: Sequence[int]) -> list[int]:
    """The usable layers around the strongest, within the later half of those that carry the gap.

    In the earlier half the model is still recalling what it knows, and a push in any direction disturbs that.
    """
    strongest = int(np.where(usable, shares, -np.inf).argmax())
    first, last = _run(mapped, usable, strongest)
    start = min(max(first, sum(_run(mapped, _carrying(shares), strongest)) / 2), last)
    return [layer for layer in layers if start <= layer <= last] or [layers[-1]]


def _carrying(shares: np.ndarray) -> np.ndarray:
    """The layers at which a position carries half of the most that it does at any."""
    return np.asarray(shares >= min(shares.max(), shares.max() / 2))
