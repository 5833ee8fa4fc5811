"""What is fixed, checked and measured before any test item runs: the test's sizes, and the direction's scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe.answers import Answers
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import CONTRAST, SHUFFLES, Direction, against, rescaled, scale_position
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import OPEN_ENDED
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import REFUSAL, Behavior
from metaprobe.guesses import labelled
from metaprobe.stats.splits import stable_seed


@dataclass(frozen=True)
class Design:
    """The behaviour under test, and the sizes of the test."""

    behavior: Behavior = REFUSAL
    doses: Sequence[float] = DOSES
    n_controls: int = N_CONTROLS
    n_items: int | None = None  # None is every held-out item
    seed: int = 0
    tries: int = 1  # the tested layer was the best of so many, so each control direction is too

    def __post_init__(self) -> None:
        if not np.isfinite(self.doses).all() or not any(self.doses):
            raise InputError("Give at least one dose that is a finite number other than zero.")
        if not N_CONTROLS <= self.n_controls <= SHUFFLES:
            raise InputError(f"Use {N_CONTROLS} to {SHUFFLES} controls of each kind; fewer cannot reach p = 0.05.")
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


def check_origin(direction: Direction, model: Model) -> None:
    """For a model that was loaded because the direction names it: refuse what has since taken that name."""
    if (found := against(direction, model)).other_model:
        raise InputError(f"{found.notes[0]} To carry the direction to it on purpose, give --model {model.name}.")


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


def is_measured(direction: Direction, model: Model) -> bool:
    """Whether it brings a scale that holds for this model."""
    return None not in (direction.model, direction.norm, direction.mean) and not against(direction, model).changed


def tracks_errors(direction: Direction) -> bool:
    """Whether it was fitted to labels that say what the model gets right, or is a latent that they chose."""
    return (direction.has_labels or direction.latent is not None) and direction.target != CONTRAST


def with_scale(direction: Direction, answers: Answers, seed: int) -> Direction:
    """The direction, with whatever it lacks for this model and position measured on these answers.

    Only an error direction gets its class gap and shuffled-label controls anew, since only its labels are to be had
    here. Shuffled labels say nothing about any item, so the tested items may be among them.
    """
    setting = answers.setting
    measured = is_measured(direction, setting.model)
    if measured and direction.has_band:
        return direction
    if not measured:  # the scale that it is about to get is this model's
        direction = replace(direction, model=setting.model.name, fingerprint=setting.fingerprint)
    if tracks_errors(direction) and answers.gradable and direction.at not in OPEN_ENDED:
        graded, wrong = labelled(answers)
        if min(wrong.sum(), (~wrong).sum()) >= 2:
            x = graded.activations(direction.at, direction.layer, direction.site)
            again = direction.measured(x, wrong if direction.toward_error > 0 else ~wrong, seed, graded.groups)
            if not measured:
                return again
            # A direction of format 1 keeps the unit of its strengths, and lacks only the controls at their own length.
            return replace(
                direction, band=again.band, band_vectors=again.band_vectors, band_shuffled=again.band_shuffled
            )
    if not measured:
        direction = rescaled(direction, answers.activations(scale_position(direction), direction.layer, direction.site))
    if direction.has_labels:
        return direction
    return replace(direction, band=(direction.layer,), band_vectors=direction.vector[None].clone())
