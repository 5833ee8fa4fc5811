"""A direction's scale and controls, measured where it is about to be edited."""

from dataclasses import replace

from metaprobe.answers import Answers
from metaprobe.direction import CONTRAST, Direction
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import OPEN_ENDED
from metaprobe.guesses import labelled


def is_measured(direction: Direction, model: Model) -> bool:
    """Whether it brings a scale that holds for this model."""
    return direction.model == model.name and direction.norm is not None and direction.mean is not None


def tracks_errors(direction: Direction) -> bool:
    """Whether it was fitted to labels that say what the model gets right."""
    return direction.has_labels and direction.target != CONTRAST


def with_scale(direction: Direction, answers: Answers, seed: int) -> Direction:
    """The direction, with whatever it lacks for this model and position measured on these answers.

    Only an error direction gets its class gap and shuffled-label controls anew, since only its labels are to be had
    here. Shuffled labels say nothing about any item, so the tested items may be among them.
    """
    model = answers.setting.model
    if is_measured(direction, model) and direction.has_band:
        return direction
    if tracks_errors(direction) and answers.gradable and direction.at not in OPEN_ENDED:
        graded, wrong = labelled(answers)
        if min(wrong.sum(), (~wrong).sum()) >= 2:
            x = graded.activations(direction.at, direction.layer, direction.site)
            again = direction.measured(x, wrong if direction.toward_error > 0 else ~wrong, seed, graded.groups)
            if not is_measured(direction, model):
                return again
            # A direction of format 1 keeps the unit of its strengths, and lacks only the controls at their own length.
            return replace(
                direction, band=again.band, band_vectors=again.band_vectors, band_shuffled=again.band_shuffled
            )
    if not is_measured(direction, model):
        # The mean of a whole reply's activations is shorter than any one of them.
        x = answers.activations("last" if direction.at in OPEN_ENDED else direction.at, direction.layer, direction.site)
        scale = {"norm": float(x.norm(dim=1).mean()), "mean": float((x @ direction.vector).mean())}
        direction = replace(direction, model=direction.model or model.name, gap=None, **scale)  # type: ignore[arg-type]
    if direction.has_labels:
        return direction
    return replace(direction, band=(direction.layer,), band_vectors=direction.vector[None].clone())
