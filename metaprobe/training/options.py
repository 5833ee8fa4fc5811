"""The options that the training protocols share: their help, their checks and the values that hold them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from metaprobe.confidence.prompt import ConfidencePrompt
from metaprobe.errors import InputError

Attempts = Annotated[int, "Sampled answers to each question, from which its label comes."]
TestData = Annotated[Any, "Another task, on which nothing is trained, or 'none'. By default, the bundled skills."]
Epochs = Annotated[float, "Passes over the training items."]
LearningRate = Annotated[float | None, "By default 1e-3, or 2e-4 for GRPO. With --full, a hundredth of that."]
Batch = Annotated[int, "Items a step, in each process."]
Full = Annotated[bool, "Train every weight, in float32, in place of a LoRA adapter."]
Rank = Annotated[int, "The rank of the LoRA adapter."]
Shuffled = Annotated[bool, "A control: permute the rewards, or the replies to teach."]
Rehearse = Annotated[float, "The share of training items on which it is also taught its own answer, to keep answering."]
Rollouts = Annotated[int, "Replies sampled for each item at each step of GRPO."]
Kl = Annotated[float, "The weight of GRPO's penalty on moving from the untrained model."]


def positive(zero: bool = False, **values: float) -> None:
    """Refuse any of these options that is not finite and above 0, or with `zero` at least 0."""
    for name, value in values.items():
        if not (0 < value < math.inf or (zero and value == 0)):
            raise InputError(f"--{name.replace('_', '-')} must be {'0 or more' if zero else 'above 0'}, not {value}.")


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

    @classmethod
    def of(
        cls, rate: float | None, seed: int, batch: int, full: bool, rank: int, shuffled: bool, kl: float | None = None
    ) -> "Recipe":
        """Check the options before any model loads, and fill in the learning `rate`. Only GRPO has a `kl`."""
        require("trl", "peft")
        if rate is None:
            rate = (1e-3 if kl is None else 2e-4) / (100 if full else 1)
        positive(learning_rate=rate, batch=batch, rank=rank)
        positive(zero=True, kl=kl or 0.0)
        return cls(rate, batch=batch, full=full, rank=rank, shuffled=shuffled, seed=seed, kl=kl or 0.0)


@dataclass(frozen=True)
class Grpo:
    """How GRPO samples and rewards replies."""

    prompt: ConfidencePrompt
    reward: Callable[[Sequence[int | None], Any], list[float]]  # from an item's sampled replies and its target
    rollouts: int
    balance: bool = False  # whether the targets take turns
