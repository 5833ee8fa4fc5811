"""The interchange, as a controlled test: swap a direction between items of different labels, at its natural size.

It knows no task, prompt or behaviour. A caller gives a direction, the targets to edit and ways to read the model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.causal.arms import Arm, ArmEdits, Targets, controlled_arms, random_vectors
from metaprobe.causal.controls import Effects
from metaprobe.causal.pairs import Pairs
from metaprobe.direction import Direction
from metaprobe.engine.edits import Ablate, Edit, Patch, Steer
from metaprobe.engine.prompts import At

# From item numbers, and for each arm the edits of each of those items, to log-odds `[arm, item]`.
Readout = Callable[[Sequence[int], Sequence[ArmEdits]], np.ndarray]
# From item numbers and the edits of each, to the edited token's activations at the direction's layers.
Capture = Callable[[Sequence[int], ArmEdits], Float[Tensor, "item layer width"]]

# A direction that some controls match, but no more than this share, may have lost to their sampling error.
_NEAR_MISS = 0.2
_SECOND_LOOK = 3  # times the pairs; odd, so that the larger sample holds the smaller


@dataclass(frozen=True, eq=False)
class Tokens:
    """For each item, some tokens and their unedited activations at the direction's layers. Several give their mean."""

    positions: Sequence[Sequence[int]]
    states: Float[Tensor, "item layer width"]


@dataclass(frozen=True, eq=False)
class Swaps:
    """Which items swap, and at which tokens."""

    pairs: Pairs
    edited: Tokens
    elsewhere: Sequence[Sequence[int]]  # each item's positions for the random-position control


@dataclass(frozen=True, eq=False)
class Interchange:
    """The unedited log-odds of every item, and each arm's log-odds for each pair's target."""

    pairs: Pairs
    unedited: np.ndarray
    arms: Mapping[str, np.ndarray]  # "full", "direction", "random_position" and any others to compare with
    sampled: Mapping[str, np.ndarray]  # the pairs that each kind of control direction ran on
    controls: Mapping[str, Float[np.ndarray, "control sampled"]]  # by kind, such as "shuffled_label"

    def effect(self, arm: str) -> Float[np.ndarray, " pair"]:
        """The change in log-odds, signed toward the donor."""
        return np.asarray(self.pairs.toward_donor * (self.arms[arm] - self.unedited[self.pairs.targets]))

    @property
    def effects(self) -> Effects:
        """Those of the direction and of its controls."""
        directions = {kind: np.full((len(odds), len(self.pairs)), np.nan) for kind, odds in self.controls.items()}
        for kind, rows in directions.items():
            rows[:, self.sampled[kind]] = self.controls[kind]
            rows[:] = self.pairs.toward_donor * (rows - self.unedited[self.pairs.targets])
        return Effects(self.effect("direction"), self.effect("random_position"), directions)

    def matching(self, kind: str) -> float:
        """The share of these controls that go as far as the direction does, the same way, on their pairs."""
        real = self.effect("direction")[self.sampled[kind]].mean()
        return float(np.mean(np.sign(real) * np.nanmean(self.effects.directions[kind], axis=1) >= abs(real)))


def run_interchange(
    direction: Direction,
    swaps: Swaps,
    read: Readout,
    capture: Capture,
    *,
    n_controls: int,
    control_pairs: int,
    seed: int,
) -> Interchange:
    """Swap the direction and the whole state on all the pairs, and control directions on `control_pairs` of them."""
    pairs, units, pushes = swaps.pairs, direction.band_vectors, _pushes(direction, swaps, capture)
    assert units is not None, "the direction has been measured"
    vectors = {"random_direction": rotations(units, n_controls, seed)}
    if direction.band_shuffled is not None:
        vectors["shuffled_label"] = direction.band_shuffled[:n_controls]

    def arms(among: np.ndarray, kinds: Sequence[str]) -> list[Arm]:
        def push(along: Float[Tensor, "layer width"], row: int, at: At) -> list[Edit]:
            """The swap's own pushes, along these vectors. A vector's length scales its push."""
            layers = zip((pushes[among[row], :, None] * along).unbind(), direction.band, strict=True)
            return [Steer(vector, layer, at, site=direction.site) for vector, layer in layers]

        items = pairs.targets[among]
        here, elsewhere = ([positions[i] for i in items] for positions in (swaps.edited.positions, swaps.elsewhere))
        controls = {kind: vectors[kind] for kind in kinds}
        return controlled_arms("swap", push, units, controls, Targets(here, elsewhere))

    full = whole_state(pairs, swaps.edited, direction.band, direction.site)
    return controlled_swap(pairs, arms, {"full": full}, [*vectors], read, control_pairs)


def controlled_swap(
    pairs: Pairs,
    arms: Callable[[np.ndarray, Sequence[str]], list[Arm]],
    references: Mapping[str, ArmEdits],
    kinds: Sequence[str],
    read: Readout,
    control_pairs: int,
) -> Interchange:
    """Run a swap and the `references` on all the pairs, and each kind of control on a sample of `control_pairs`.

    `arms(among, kinds)` gives what `controlled_arms` does, for those pairs. A kind of control that the swap only just
    fails to beat runs on a larger sample.
    """
    real, moved = arms(np.arange(len(pairs)), ())
    edits = {**references, "direction": real.edits, "random_position": moved.edits}
    unedited = np.full(len(pairs.labels), np.nan)
    unedited[pairs.targets], *edited = read(pairs.targets.tolist(), [[()] * len(pairs), *edits.values()])
    by_arm = dict(zip(edits, edited, strict=True))
    effects = pairs.toward_donor * (by_arm["direction"] - unedited[pairs.targets])

    def controlled(kinds: Sequence[str], among: np.ndarray) -> dict[str, np.ndarray]:
        edits = [arm.edits for arm in arms(among, kinds) if arm.control in kinds]
        return dict(zip(kinds, np.split(read(pairs.targets[among].tolist(), edits), len(kinds)), strict=True))

    first = representative(effects, control_pairs)
    run = Interchange(pairs, unedited, by_arm, dict.fromkeys(kinds, first), controlled(kinds, first))
    close = [kind for kind in kinds if 0 < run.matching(kind) <= _NEAR_MISS]
    more = np.setdiff1d(representative(effects, _SECOND_LOOK * control_pairs), first)
    if not close or not len(more):
        return run
    extended = {kind: np.hstack([run.controls[kind], odds]) for kind, odds in controlled(close, more).items()}
    sampled = dict.fromkeys(close, np.concatenate([first, more]))
    return replace(run, sampled={**run.sampled, **sampled}, controls={**run.controls, **extended})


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


def rotations(units: Float[Tensor, "layer width"], n: int, seed: int) -> Float[Tensor, "control layer width"]:
    """The band's vectors under `n` random rotations, which keep their lengths and the angles between them."""
    coordinates = torch.linalg.qr(units.T).R
    draws = random_vectors(n * len(coordinates), units.shape[1], seed).unflatten(0, (n, -1))
    frames, triangles = torch.linalg.qr(draws.mT)
    # QR picks each axis's sign by a convention, which would make the rotations less than uniform.
    return (frames * triangles.diagonal(dim1=1, dim2=2).sign()[:, None] @ coordinates).mT


def _pushes(direction: Direction, swaps: Swaps, capture: Capture) -> Float[Tensor, "pair layer"]:
    """How far each layer must push along its vector for the target's projection to become the donor's.

    A later layer inherits most of the move from the earlier ones, so its push is measured with those in place. A
    control that held its own projection instead would push much further, because the model lets a random push fade.
    """
    units, pairs, band = direction.band_vectors, swaps.pairs, direction.band
    assert units is not None
    projections = torch.einsum("ilw,lw->il", swaps.edited.states, units)
    wanted, arriving = projections[pairs.donors], projections[pairs.targets]
    if len(band) > 1:
        settings = [
            [
                Ablate(unit, layer, swaps.edited.positions[item], mean=level, site=direction.site)
                for unit, layer, level in zip(units, band, levels, strict=True)
            ]
            for item, levels in zip(pairs.targets, wanted.tolist(), strict=True)
        ]
        later = range(1, len(band))
        begun = [edits[:layers] for edits in settings for layers in later]
        states = capture(pairs.targets.repeat(len(later)).tolist(), begun).unflatten(0, (len(pairs), -1))
        arriving[:, 1:] = torch.einsum("pllw,lw->pl", states[:, :, 1:], units[1:])
    return wanted - arriving
