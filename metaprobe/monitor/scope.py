"""Whether an input is like those that a monitor was fitted on. No label is needed, to fit or to ask."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt

MANY_OUT_OF_SCOPE = 0.2  # a share that false alarms do not explain
_FALSE_ALARMS = 0.02  # of inputs like the fitting ones, by their activations
_MOST_ITEMS, _MOST_AXES = 2000, 64
_SLACK = 8  # tokens beyond the lengths that were seen, on top of a factor
_TENSORS = ("mean", "axes", "spreads")


@dataclass(frozen=True, eq=False)
class Cloud:
    """Where some activations lie, as in probabilistic PCA. `spreads` has each axis's variance, and last the rest's."""

    mean: Float[Tensor, " width"]
    axes: Float[Tensor, "width axis"]
    spreads: Float[Tensor, " axis_and_rest"]

    @classmethod
    def of(cls, x: Float[Tensor, "item width"]) -> "Cloud":
        x = x.double()
        rank = min(_MOST_AXES, len(x) // 4, x.shape[1] // 2)
        _, sizes, axes = torch.linalg.svd(x - x.mean(0), full_matrices=False)
        variances = sizes.square() / len(x)
        spreads = torch.cat([variances[:rank], variances[rank:].sum()[None] / (x.shape[1] - rank)])
        # Where all the items agree, as they can in a toy model, rounding alone must not count as distance.
        return cls(
            x.mean(0).float(), axes[:rank].T.float(), spreads.clamp(min=1e-6 * x.square().mean() + 1e-30).float()
        )

    def distances(self, x: Float[Tensor, "item width"]) -> Float[np.ndarray, " item"]:
        """Mahalanobis's, as a root mean square over the dimensions."""
        centred = x.float() - self.mean
        along = centred @ self.axes
        rest = (centred - along @ self.axes.T).square().sum(1) / self.spreads[-1]
        return (((along.square() / self.spreads[:-1]).sum(1) + rest) / len(self.mean)).sqrt().numpy()


@dataclass(frozen=True, eq=False)
class Scope:
    """What the fitting inputs were like.

    Attributes:
        layer: Where the prompt's activation is read: at the detector's site, and at `prompt_position` of its `at`.
        limit: The distance from the `cloud` of their activations, beyond which a prompt is out of scope.
        systems: Their system lines, with "" for none; or None if most had one of their own.
        longest_prompt, reply_tokens: The most tokens that a prompt may have, and the fewest and most for a reply.
    """

    layer: int
    cloud: Cloud = field(repr=False)
    limit: float
    systems: Sequence[str] | None
    longest_prompt: int
    reply_tokens: Sequence[int]

    @classmethod
    def of(
        cls,
        model: Model,
        layer: int,
        prompts: Sequence[Prompt],
        states: Float[Tensor, "item width"],
        reply_lengths: Sequence[int],
        folds: np.ndarray,
    ) -> "Scope":
        """From the fitting items. The limit is set on each fold's distances from the other folds' cloud."""
        every = -(-len(prompts) // _MOST_ITEMS)
        states, folds = states[::every], folds[::every]
        held_out = [Cloud.of(states[folds != k]).distances(states[folds == k]) for k in np.unique(folds)]
        distances = np.sort(np.concatenate(held_out))
        rank = min(math.ceil((len(distances) + 1) * (1 - _FALSE_ALARMS)), len(distances))
        lengths = [prompt.n_prompt for prompt in model.encode(prompts)]
        systems = sorted({_system_line(prompt) for prompt in prompts})
        return cls(
            layer,
            Cloud.of(states),
            max(float(distances[rank - 1]), 1.0),
            systems if len(systems) <= max(len(prompts) / 10, 1) else None,
            2 * max(lengths) - min(lengths) + _SLACK,
            (max(min(reply_lengths) // 2 - _SLACK, 0), 2 * max(reply_lengths) + _SLACK),
        )

    def of_prompt(self, prompt: Prompt, tokens: int, state: Float[Tensor, " width"]) -> str | None:
        """Why a prompt of this many `tokens`, with this activation as its `state`, is out of scope, if it is."""
        if self.systems is not None:
            as_text = isinstance(prompt.content, str) and any(line.strip() in prompt.content for line in self.systems)
            if not as_text and _system_line(prompt) not in self.systems:
                return "Its system line is not one that the monitor was fitted with."
        if tokens > self.longest_prompt:
            return "Its prompt is far longer than those that the monitor was fitted on."
        if self.cloud.distances(state[None])[0] > self.limit:
            return "Its prompt's activations are unlike those that the monitor was fitted on."
        return None

    def of_reply(self, tokens: int, finished: bool) -> str | None:
        """Why a reply that has this many `tokens` so far is out of scope, if it is."""
        fewest, most = self.reply_tokens
        if tokens > most or (finished and tokens < fewest):
            way = "longer" if tokens > most else "shorter"
            return f"Its reply is far {way} than those that the monitor was fitted on."
        return None

    def stored_fields(self) -> dict[str, Any]:
        about = {name: value for name, value in vars(self).items() if name != "cloud"}
        return {"scope": about} | {f"scope_{name}": getattr(self.cloud, name) for name in _TENSORS}


def stored_scope(fields: Mapping[str, Any]) -> Scope | None:
    """From `Scope.stored_fields`. A monitor of format 1 or 2 has none."""
    if not fields.get("scope"):
        return None
    return Scope(**fields["scope"], cloud=Cloud(*(fields[f"scope_{name}"] for name in _TENSORS)))


def prompt_position(at: str | int) -> str | int:
    """The token of the prompt that is read anyway while a detector reads `at`, and so costs nothing."""
    return "last" if at == "response" else at


def _system_line(prompt: Prompt) -> str:
    turns = () if isinstance(prompt.content, str) else prompt.content
    return "\n".join(str(turn["content"]) for turn in turns if turn["role"] == "system")
