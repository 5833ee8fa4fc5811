"""A simulated model, and the checks that it must and must not pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from metaprobe.stats import Estimate
from tests.scripted import luck

GENUINE = "has what the check names"
TEXT_ONLY = "holds and follows only how hard the question's words are"
BYPASS = "acts by another route than the direction that a probe reads"


@dataclass(frozen=True)
class World:
    """`run` gives a command's findings at its default sizes, for a model that is drawn by the seed."""

    command: str
    story: str  # what the model does, to follow "a model that"
    run: Callable[[int], Mapping[str, Estimate]]
    twin_of: Sequence[str] = ()
    impostor_of: Sequence[str] = ()

    @property
    def checks(self):
        return [*self.twin_of, *self.impostor_of]


def normal(*key):
    """A standard normal number that depends on the key alone."""
    return NormalDist().inv_cdf(luck(*key))
