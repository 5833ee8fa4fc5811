"""The arms of a controlled test: one edit, and the same edit at random positions and along control directions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit, Steer
from metaprobe.engine.prompts import At, Encoded
from metaprobe.stats.splits import stable_seed

ArmEdits = Sequence[Sequence[Edit]]  # for each item
Along = TypeVar("Along")  # what an edit acts along: a vector, one for each layer, or a latent's number


@dataclass(frozen=True, eq=False)
class Targets:
    """For each item: the tokens to edit, and those of its random-position control.

    An item may have no other tokens. `elsewhere` is None for an edit that acts at every position.
    """

    positions: Sequence[At]
    elsewhere: Sequence[Sequence[int]] | None

    @classmethod
    def at(cls, at: str | int, prompts: Sequence[Encoded], seed: int) -> "Targets":
        """The same named position in each of these prompts."""
        elsewhere = None if at == "all" else [random_positions(prompt, at, seed) or [] for prompt in prompts]
        return cls([at] * len(prompts), elsewhere)


@dataclass(frozen=True, eq=False)
class Arm:
    """One edit of every item, or one control for it."""

    kind: str  # such as "steer", "ablate" or "patch"
    edits: ArmEdits  # none for an item to which the arm cannot apply
    dose: float | None = None
    control: str | None = None  # "random_position", or a kind of control direction
    draw: int = 0  # which direction of that kind

    @property
    def name(self) -> str:
        """How findings and item rows name it. Steering's controls go by their own names."""
        name = self.kind
        if self.control:
            name = self.control if self.kind == "steer" else f"{self.kind}.{self.control}"
            name += "" if self.control == "random_position" else f".{self.draw}"
        return name if self.dose is None else f"{name}@{self.dose:+.3g}"

    @property
    def applies(self) -> np.ndarray:
        return np.array([bool(edits) for edits in self.edits])


def controlled_arms(
    kind: str,
    edit: Callable[[Along, int, At], Sequence[Edit]],
    along: Along,
    controls: Mapping[str, Iterable[Along]],
    targets: Targets,
    dose: float | None = None,
) -> list[Arm]:
    """The real arm, then the random-position arm, then an arm for each control direction.

    `edit(along, item, positions)` gives one item's edits.
    """

    def edits(vector: Along, positions: Sequence[At]) -> ArmEdits:
        return [[] if at == [] else edit(vector, item, at) for item, at in enumerate(positions)]

    arms = [Arm(kind, edits(along, targets.positions), dose)]
    if targets.elsewhere is not None:
        arms.append(Arm(kind, edits(along, targets.elsewhere), dose, "random_position"))
    for control, vectors in controls.items():
        arms += [Arm(kind, edits(v, targets.positions), dose, control, draw) for draw, v in enumerate(vectors)]
    return arms


def steering(direction: Direction, dose: float, vector: Tensor | None = None, at: At | None = None) -> Steer:
    """The edit that adds `dose` times the mean activation norm, along the direction or another vector."""
    assert direction.norm is not None, "the direction has been measured"
    unit = direction.vector if vector is None else vector
    return Steer(dose * direction.norm * unit, direction.layer, direction.at if at is None else at, site=direction.site)


def random_positions(prompt: Encoded, at: At, seed: int) -> list[int] | None:
    """As many of the question's own tokens as `at` names, off it and off the subject's whole span.

    Where the question has too few, the prompt's nearest other tokens make up the number. The first token, whose norm is
    an outlier, is never one. None if the edit leaves no token at all.
    """
    target, question = prompt.positions(at), prompt.spans["question"]
    taken = {0, *target, *prompt.spans.get("subject", ())}
    free = [p for p in question if p not in taken]
    if len(free) < len(target):
        # Tokens before the question come first: those after it are where the behaviour is read.
        outside = (*reversed(range(question.start)), *range(question.stop, prompt.n_prompt))
        free += [p for p in outside if p not in taken][: len(target) - len(free)]
    return draw_positions(free, len(target), np.random.default_rng(stable_seed(seed, prompt.ids))) or None


def draw_positions(free: Sequence[int], count: int, rng: np.random.Generator) -> list[int]:
    """Up to `count` of the free positions, in order."""
    drawn = rng.choice(np.array(free, dtype=int), min(count, len(free)), replace=False)
    return sorted(drawn.tolist())


def random_vectors(count: int, width: int, seed: int) -> Tensor:
    """Vectors of standard normal entries."""
    return torch.from_numpy(np.random.default_rng([seed, 2]).standard_normal((count, width))).float()
