"""The controlled test: swap a direction between items of different labels, at its natural size.

It knows no task, prompt or behaviour. A caller gives a direction, the targets to edit and a readout.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from metaprobe.causal.arms import random_vectors
from metaprobe.causal.pairs import Pairs
from metaprobe.direction import Direction
from metaprobe.engine.edits import Ablate, Edit, Patch, Steer

ArmEdits = Sequence[Sequence[Edit]]  # for each item
# From item numbers, and for each arm the edits of each of those items, to log-odds `[arm, item]`.
Readout = Callable[[Sequence[int], Sequence[ArmEdits]], np.ndarray]


@dataclass(frozen=True, eq=False)
class Tokens:
    """For each item, some tokens and their unedited activations at the direction's layers. Several give their mean."""

    positions: Sequence[Sequence[int]]
    states: Float[Tensor, "item layer width"]


@dataclass(frozen=True, eq=False)
class Targets:
    pairs: Pairs
    edited: Tokens
    elsewhere: Tokens  # the random-position control's


@dataclass(frozen=True, eq=False)
class Interchange:
    """The unedited log-odds of every item, and each arm's log-odds for each pair's target."""

    pairs: Pairs
    unedited: np.ndarray
    arms: Mapping[str, np.ndarray]  # "full", "direction" and "random_position"
    sampled: np.ndarray  # the pairs that the control directions ran on
    controls: Mapping[str, Float[np.ndarray, "control sampled"]]  # "random_direction" and "shuffled_label"

    def effect(self, arm: str) -> Float[np.ndarray, " pair"]:
        """The change in log-odds, signed toward the donor."""
        return np.asarray(self.pairs.toward_donor * (self.arms[arm] - self.unedited[self.pairs.targets]))

    def control_effects(self, kind: str) -> Float[np.ndarray, " control"]:
        """The same for each control direction, as a mean over its pairs."""
        changes = self.controls[kind] - self.unedited[self.pairs.targets[self.sampled]]
        return np.asarray((self.pairs.toward_donor[self.sampled] * changes).mean(1))


def run_interchange(
    direction: Direction,
    targets: Targets,
    read: Readout,
    *,
    n_controls: int,
    control_pairs: int,
    seed: int,
) -> Interchange:
    """Run every arm on all the pairs, but for the control directions, which take a sample of `control_pairs`."""
    units, shuffled = direction.band_vectors, direction.band_shuffled
    assert units is not None and shuffled is not None, "the direction has been measured"
    pairs, states, every_pair = targets.pairs, targets.edited.states, np.arange(len(targets.pairs))
    moves = torch.einsum("plw,lw->pl", states[pairs.donors] - states[pairs.targets], units)

    def arm(vectors: Float[Tensor, "layer width"], tokens: Tokens, among: np.ndarray) -> ArmEdits:
        """A vector's length scales the move along it."""
        along, lengths = normalize(vectors, dim=1), vectors.norm(dim=1)
        return [
            _moved(direction, along, lengths * move, tokens.positions[item], tokens.states[item])
            for item, move in zip(pairs.targets[among], moves[among], strict=True)
        ]

    arms = {
        "full": whole_state(pairs, targets.edited, direction.band, direction.site),
        "direction": arm(units, targets.edited, every_pair),
        "random_position": arm(units, targets.elsewhere, every_pair),
    }
    unedited = np.full(len(states), np.nan)
    unedited[pairs.targets], *edited = read(pairs.targets.tolist(), [[()] * len(pairs), *arms.values()])
    by_arm = dict(zip(arms, edited, strict=True))

    sampled = representative(pairs.toward_donor * (by_arm["direction"] - unedited[pairs.targets]), control_pairs)
    random = normalize(random_vectors(n_controls, units.shape[1], seed), dim=1)
    vectors = [*(vector.expand_as(units) for vector in random), *shuffled[:n_controls]]
    controlled = read(pairs.targets[sampled].tolist(), [arm(vector, targets.edited, sampled) for vector in vectors])
    controls = {"random_direction": controlled[:n_controls], "shuffled_label": controlled[n_controls:]}
    return Interchange(pairs, unedited, by_arm, sampled, controls)


def representative(effects: np.ndarray, n: int) -> np.ndarray:
    """Up to `n` pairs, at evenly spaced quantiles of the direction's effect.

    A few items respond far more than the rest to any edit, so a random sample would make the comparison a matter of
    luck. On this one the direction's mean is that of all the pairs, less its extremes, while the controls keep their
    sampling error, which makes the largest of them harder to beat.
    """
    order, n = np.argsort(effects, kind="stable"), min(n, len(effects))
    return np.sort(order[((np.arange(n) + 0.5) * len(order) / n).astype(int)])


def whole_state(pairs: Pairs, tokens: Tokens, layers: Sequence[int], site: str) -> ArmEdits:
    """Each target takes its donor's activation. Spans differ in length, so a span is shifted to its donor's mean."""
    arm: list[list[Edit]] = []
    for target, donor in zip(pairs.targets, pairs.donors, strict=True):
        at, theirs = tokens.positions[target], tokens.states[donor]
        if len(at) == 1:
            arm.append([Patch(state, layer, at, site=site) for state, layer in zip(theirs, layers, strict=True)])
        else:
            (layer,) = layers
            arm.append([Steer(theirs[0] - tokens.states[target, 0], layer, at, site=site)])
    return arm


def _moved(
    direction: Direction,
    units: Float[Tensor, "layer width"],
    moves: Float[Tensor, " layer"],
    at: Sequence[int],
    unedited: Float[Tensor, "layer width"],
) -> list[Edit]:
    """Edits that leave the projection on each layer's unit vector `moves` away from its unedited value.

    Later layers inherit the earlier moves, so adding each anew would pile them up. They set the projection instead.
    """
    first, *later = direction.band
    levels = ((unedited * units).sum(1) + moves).tolist()
    return [
        Steer(moves[0] * units[0], first, at, site=direction.site),
        *(
            Ablate(unit, layer, at, mean=level, site=direction.site)
            for unit, layer, level in zip(units[1:], later, levels[1:], strict=True)
            if unit.any()
        ),
    ]
