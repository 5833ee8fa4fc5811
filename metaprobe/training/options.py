"""The options that the training protocols share: their help, their checks and the values that hold them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from metaprobe.confidence.prompt import ConfidencePrompt
from metaprobe.errors import InputError
from metaprobe.studies.options import OptionGroup, at_least, flag

Attempts = Annotated[int, "Sampled answers to each question, from which its label comes."]
TestData = Annotated[Any, "Another task, on which nothing is trained, or 'none'. By default, the bundled skills."]
Epochs = Annotated[float, "Passes over the training items."]
Shuffled = Annotated[bool, "A control: permute the rewards, or the replies to teach."]
Rehearse = Annotated[float, "The share of training items on which it is also taught its own answer, to keep answering."]
Rollouts = Annotated[int, "Replies sampled for each item at each step of GRPO."]
Kl = Annotated[float, "The weight of GRPO's penalty on moving from the untrained model."]


def positive(**values: float) -> None:
    """Refuse any of these options that is not finite and above 0."""
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{flag(name)} must be above 0, not {value}.")


def require(*packages: str) -> None:
    """Refuse to go on without these optional packages."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, from the extra 'train'. In metaprobe's clone: pip install '.[train]'"
        )


@dataclass(frozen=True)
class Recipe:
    """What is trained, and how fast."""

    learning_rate: float
    batch: int
    full: bool
    rank: int
    shuffled: bool
    seed: int
    kl: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Tuning(OptionGroup):
    """The options of every protocol that trains."""

    learning_rate: Annotated[float | None, "By default 1e-3, or 2e-4 for GRPO; with --full, a hundredth of it."] = None
    batch: Annotated[int, "Items a step, in each process."] = 8
    full: Annotated[bool, "Train every weight, in float32, in place of a LoRA adapter."] = False
    rank: Annotated[int, "The rank of the LoRA adapter."] = 8

    def recipe(self, seed: int, shuffled: bool = False, kl: float | None = None) -> Recipe:
        """Check the options before any model loads, and fill in the learning rate. Only GRPO has a `kl`."""
        require("trl", "peft")
        rate = self.learning_rate
        if rate is None:
            rate = (1e-3 if kl is None else 2e-4) / (100 if self.full else 1)
        positive(learning_rate=rate, batch=self.batch, rank=self.rank)
        at_least(0, kl=kl)
        return Recipe(rate, self.batch, full=self.full, rank=self.rank, shuffled=shuffled, seed=seed, kl=kl or 0.0)


@dataclass(frozen=True)
class Grpo:
    """How GRPO samples and rewards replies."""

    prompt: ConfidencePrompt
    reward: Callable[[Sequence[int | None], Any], list[float]]  # from an item's sampled replies and its target
    rollouts: int
    balance: bool = False  # whether the targets take turns
