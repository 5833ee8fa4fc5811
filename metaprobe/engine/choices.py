"""The probability that a reply begins in each of a few allowed ways."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from metaprobe.engine.edits import Edit, Edits
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt, PromptLike
from metaprobe.errors import InputError


def option_ids(model: Model, options: Sequence[str]) -> list[list[int]]:
    """A base model's reply follows "A:", so it starts with a space."""
    return [model.tokenizer(o if model.chat else f" {o}", add_special_tokens=False)["input_ids"] for o in options]


def spread(arms: Sequence[Edits], n: int, times: int) -> list[Any]:
    """The same arms, for `n` prompts that are each repeated `times` in a row. Their vectors must be `[width]`."""
    each = [[arm] * n if all(isinstance(edit, Edit) for edit in arm) else arm for arm in arms]
    return [[edits for edits in arm for _ in range(times)] for arm in each]


def choice_probabilities(
    model: Model, prompts: Sequence[PromptLike], options: Sequence[str], arms: Sequence[Edits] = ((),)
) -> Float[np.ndarray, "arm item option"]:
    """Not normalised. A prompt's `response`, as token ids, leads the option; a reasoning block left open is closed."""
    endings = option_ids(model, options)
    asked = []
    for prompt in (p if isinstance(p, Prompt) else Prompt(p) for p in prompts):
        lead: Any = prompt.response if prompt.response is not None else model.skip_thinking
        asked += [replace(prompt, response=[*lead, *ids]) for ids in endings]
    last = [len(ids) for ids in endings] * len(prompts)
    scored = model.score(asked, spread(arms, len(prompts), len(options)), last=last)
    return np.exp([[sum(s.logprobs) for s in arm] for arm in scored]).reshape(len(arms), len(prompts), len(options))


def too_long(model: Model, prompts: Sequence[PromptLike]) -> str | None:
    """Why a short option cannot follow these prompts, if so. A further question may not fit where its item did."""
    try:
        model.encode(prompts, max_new_tokens=8 + len(model.skip_thinking))
    except InputError as error:
        return str(error)
    return None
