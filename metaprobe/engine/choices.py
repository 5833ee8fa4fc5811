"""The probability that a reply begins in each of a few allowed ways."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from metaprobe.engine.edits import Edit, Edits
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt, PromptLike
from metaprobe.engine.replies import reply_ids
from metaprobe.errors import InputError


def option_ids(model: Model, options: Sequence[str]) -> list[list[int]]:
    """The tokens of each option, as the start of an answer."""
    return [reply_ids(model, option) for option in options]


def _spellings(model: Model, option: str) -> list[list[int]]:
    """The ways to write an option, of which none begins another.

    A base model ends its reply with a line break, which some tokenizers join to a closing "%" or ".".
    """
    found = [reply_ids(model, option)]
    for ids in () if model.chat else (reply_ids(model, option + ending) for ending in ("\n", "\n\n")):
        if not any(ids[: len(other)] == other for other in found):
            found.append(ids)
    return found


def spread(arms: Sequence[Edits], n: int, times: int) -> list[Any]:
    """The same arms, for `n` prompts that are each repeated `times` in a row. Their vectors must be `[width]`."""
    each = [[arm] * n if all(isinstance(edit, Edit) for edit in arm) else arm for arm in arms]
    return [[edits for edits in arm for _ in range(times)] for arm in each]


def choice_probabilities(
    model: Model, prompts: Sequence[PromptLike], options: Sequence[str], arms: Sequence[Edits] = ((),)
) -> Float[np.ndarray, "arm item option"]:
    """Not normalised. A prompt's `response`, as token ids, leads the option; without one, any reasoning is skipped."""
    spellings = [_spellings(model, option) for option in options]
    endings = [ids for ways in spellings for ids in ways]
    asked = []
    for prompt in (p if isinstance(p, Prompt) else Prompt(p) for p in prompts):
        lead: Any = prompt.response if prompt.response is not None else model.skip_thinking
        asked += [replace(prompt, response=[*lead, *ids]) for ids in endings]
    last = [len(ids) for ids in endings] * len(prompts)
    scored = model.score(asked, spread(arms, len(prompts), len(endings)), last=last)
    each = np.exp([[sum(s.logprobs) for s in arm] for arm in scored]).reshape(len(arms), len(prompts), len(endings))
    return np.add.reduceat(each, np.cumsum([0, *map(len, spellings)])[:-1], axis=2)


def too_long(model: Model, prompts: Sequence[PromptLike]) -> str | None:
    """Why a short option cannot follow these prompts, if so. A further question may not fit where its item did."""
    try:
        model.encode(prompts, max_new_tokens=8 + len(model.skip_thinking))
    except InputError as error:
        return str(error)
    return None
