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
TestData = Annotated[Any, "A task to test transfer on, or 'none'. By default the held-out topics, or else skills."]
Epochs = Annotated[float, "Passes over the training items."]
Shuffled = Annotated[bool, "A control: permute the rewards, or the replies to teach."]
Rehearse = Annotated[float, "The share of training items on which it is also taught its own answer, to keep answering."]
Rollouts = Annotated[int, "The replies to an item that GRPO compares with one another."]
Kl = Annotated[float, "The weight of GRPO's penalty on moving from the untrained model."]
HoldOut = Annotated[int | None, "Topics to keep out of training, for testing transfer. By default 3 of mix, or none."]
Inside = Annotated[bool, "End by probing, swapping and steering both models, which takes about half of the time."]
Reward = Callable[[Sequence[int | None], Any], list[float]]  # from an item's sampled replies and its target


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
    top_layers: int | None = None  # that get an adapter; None is a third of them


@dataclass(frozen=True, kw_only=True)
class Tuning(OptionGroup):
    """The options of every protocol that trains."""

    learning_rate: Annotated[float | None, "1e-3, or 2e-4 for GRPO with an analysis; with --full, a hundredth."] = None
    batch: Annotated[int, "Items a step, in each process."] = 8
    full: Annotated[bool, "Train every weight, in float32, in place of a LoRA adapter."] = False
    rank: Annotated[int, "The rank of the LoRA adapter."] = 8
    top_layers: Annotated[int | None, "Layers with an adapter, from the last. A third by default; in select, all."] = (
        None
    )

    def recipe(self, seed: int, shuffled: bool = False, kl: float = 0.0, sampled: bool = False) -> Recipe:
        """Check the options before any model loads, and fill in the learning rate. `sampled` steps are noisier."""
        require("trl", "peft")
        rate = self.learning_rate
        if rate is None:
            rate = (2e-4 if sampled else 1e-3) / (100 if self.full else 1)
        positive(learning_rate=rate, batch=self.batch, rank=self.rank)
        at_least(0, kl=kl)
        at_least(1, top_layers=self.top_layers)
        if self.full and self.top_layers:
            raise InputError("--full trains every layer, so it takes no --top-layers.")
        return Recipe(
            rate,
            self.batch,
            self.full,
            self.rank,
            shuffled=shuffled,
            seed=seed,
            kl=kl,
            top_layers=self.top_layers,
        )


@dataclass(frozen=True)
class Grpo:
    """How GRPO samples and rewards replies."""

    prompt: ConfidencePrompt
    reward: Reward
    rollouts: int
    balance: bool = False  # whether the targets take turns
    centred: bool = False  # whether a one-token decision's KL penalty is to the untrained model less its bias


def matches(replies: Sequence[int | None], target: bool) -> list[float]:
    """The reward for each sampled decision: 1 if it is the target, and otherwise -1."""
    return [1.0 if reply == target else -1.0 for reply in replies]
