"""The arms of an experiment on one direction: doses, controls, ablation and patching."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from metaprobe.answers import Answers
from metaprobe.direction import Direction
from metaprobe.engine.edits import Ablate, Edit, Patch, Steer
from metaprobe.engine.prompts import Encoded
from metaprobe.grading.reading import Reading
from metaprobe.stats.splits import stable_seed

CONTROLS = ("random_position", "random_direction", "shuffled_label")


@dataclass(frozen=True, eq=False)
class Arm:
    kind: str  # "steer", "ablate", "patch" or one of CONTROLS
    edits: Sequence[Sequence[Edit]]  # for each item; none where the arm cannot apply
    dose: float | None = None
    draw: int = 0  # which control of its kind

    @property
    def name(self) -> str:
        kind = f"{self.kind}.{self.draw}" if self.kind in CONTROLS[1:] else self.kind
        return kind if self.dose is None else f"{kind}@{self.dose:+.3g}"

    @property
    def applies(self) -> np.ndarray:
        return np.array([bool(edits) for edits in self.edits])


def steering(direction: Direction, dose: float, vector: Tensor | None = None, at: Sequence[int] | None = None) -> Steer:
    """A dose is a multiple of the mean activation norm at the direction's place."""
    assert direction.norm is not None, "the direction has been measured"
    unit = direction.vector if vector is None else vector
    return Steer(dose * direction.norm * unit, direction.layer, direction.at if at is None else at, site=direction.site)


def dose_arms(direction: Direction, doses: Sequence[float], n: int) -> list[Arm]:
    return [Arm("steer", [[steering(direction, dose)]] * n, dose) for dose in doses]


def random_positions(prompt: Encoded, at: str | int, seed: int) -> list[int] | None:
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
    rng = np.random.default_rng(stable_seed(seed, prompt.ids))
    return sorted(rng.choice(free, min(len(target), len(free)), replace=False).tolist()) if free else None


def random_vectors(k: int, width: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, 2]).standard_normal((k, width))).float()


def control_arms(direction: Direction, dose: float, prompts: Sequence[Encoded], k: int, seed: int) -> list[Arm]:
    """Each control at both signs of the dose."""
    assert direction.shuffled is not None, "the direction has been measured"
    random = random_vectors(k, len(direction.vector), seed)
    if direction.peers is not None:
        random[: len(direction.peers)] = direction.peers[:k]
    vectors = {"random_direction": random / random.norm(dim=1, keepdim=True), "shuffled_label": direction.shuffled[:k]}
    places = [random_positions(prompt, direction.at, seed) for prompt in prompts]
    arms = []
    for signed in (dose, -dose):
        arms.append(Arm("random_position", [[steering(direction, signed, at=p)] if p else [] for p in places], signed))
        for kind, own in vectors.items():
            arms += [Arm(kind, [[steering(direction, signed, v)]] * len(prompts), signed, i) for i, v in enumerate(own)]
    return arms


def ablation_arm(direction: Direction, n: int) -> Arm:
    """Every item gets the training mean of the projection, which removes what it said about the item."""
    edit = Ablate(direction.vector, direction.layer, direction.at, mean=direction.mean, site=direction.site)
    return Arm("ablate", [[edit]] * n)


def patch_arm(
    direction: Direction, answers: Answers, graded: Sequence[Reading], seed: int
) -> tuple[Arm, list[tuple[int, int]]]:
    """Right and wrong items are paired off, and swap their components along the direction. Also those pairs."""
    rng, status = np.random.default_rng([seed, 4]), np.array([reading.status for reading in graded])
    right, wrong = (rng.permutation(np.flatnonzero(status == name)).tolist() for name in ("right", "wrong"))
    pairs = list(zip(right, wrong, strict=False))
    x = answers.activations(direction.at, direction.layer, direction.site)
    edits: list[list[Edit]] = [[] for _ in answers]
    for target, donor in (*pairs, *(pair[::-1] for pair in pairs)):
        edits[target] = [
            Patch(x[donor], direction.layer, direction.at, direction=direction.vector, site=direction.site)
        ]
    return Arm("patch", edits), pairs
