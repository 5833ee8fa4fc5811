"""What is fixed, and checked, before any test item runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe.answers import Answers
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import SHUFFLES, Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import REFUSAL, Behavior
from metaprobe.stats.splits import stable_seed


@dataclass(frozen=True)
class Design:
    """The behaviour under test, and the sizes of the test."""

    behavior: Behavior = REFUSAL
    doses: Sequence[float] = DOSES
    n_controls: int = N_CONTROLS
    n_items: int | None = None  # None is every held-out item
    seed: int = 0

    def __post_init__(self) -> None:
        if not np.isfinite(self.doses).all() or not any(self.doses):
            raise InputError("Give at least one dose that is a finite number other than zero.")
        if not N_CONTROLS <= self.n_controls <= SHUFFLES:
            raise InputError(
                f"Use {N_CONTROLS} to {SHUFFLES} controls of each kind; with fewer, none can reach p = 0.05."
            )
        if self.n_items is not None and self.n_items < 1:
            raise InputError("At least one item must be steered.")

    @property
    def default_data(self) -> str:
        """The bundled task on which the behaviour is a real choice."""
        return "arithmetic" if self.behavior.at_end else "facts"


def check_direction(model: Model, direction: Direction, behavior: Behavior | None = None) -> Direction:
    """Refuse one that cannot be applied to this model; return it with its layers counted from 0."""
    if len(direction.vector) != model.width:
        raise InputError(f"The direction has width {len(direction.vector)}, but {model.name} has width {model.width}.")
    check_position(direction.at, behavior)
    band = [model.layers(layer, direction.site)[0] for layer in direction.band] if direction.has_band else ()
    return replace(direction, layer=model.layers(direction.layer, direction.site)[0], band=band)


def check_position(at: str | int | None, behavior: Behavior | None) -> None:
    """Refuse a position in the reply, unless the behaviour is decided after the reply's end."""
    if at == "answer" or (at == "response" and not (behavior and behavior.at_end)):
        raise InputError(
            f"An edit at {at!r} cannot steer a reply that is not yet written. Choose a position in the prompt, or "
            "steer while the model writes with --at generated."
        )


def sample(answers: Answers, n: int | None, seed: int) -> Answers:
    """`n` of the answers, drawn by id alone."""
    chosen = set(sorted((reply.item.id for reply in answers), key=lambda name: stable_seed(seed, name))[:n])
    return answers.where(reply.item.id in chosen for reply in answers)
