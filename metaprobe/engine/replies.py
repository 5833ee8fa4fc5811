"""Replies that are given as text, in whole or in part, as the tokens that the model would have written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from metaprobe.engine.model import Generation, Model
from metaprobe.engine.outputs import Activations
from metaprobe.engine.prompts import At, Prompt


def reply_ids(model: Model, text: str) -> list[int]:
    """A base model's reply follows "A:", so it starts with a space."""
    text = text if model.chat or not text else f" {text.lstrip()}"
    return list(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def continued(model: Model, lead: Sequence[int], rest: Generation) -> Generation:
    """The whole of a reply whose first tokens were given and whose rest was generated. It has no scores."""
    ids = [*lead, *rest.token_ids]
    return Generation(model.tokenizer.decode(ids, skip_special_tokens=True), ids, rest.stop_reason, [], [])


def record_given(
    model: Model, prompts: Sequence[Prompt], texts: Sequence[str], at: Sequence[At], **where: Any
) -> tuple[list[Generation], Activations, list[str]]:
    """As `Model.record`, with each text as its prompt's reply. Also returns notes on what was changed in the texts."""
    ids = [reply_ids(model, text) for text in texts]
    forced = [replace(prompt, response=reply) for prompt, reply in zip(prompts, ids, strict=True)]
    scores, recorded = model.record(forced, at, **where)
    replies = zip(texts, ids, scores, strict=True)
    return [Generation(text, reply, "eos", s.logprobs, s.entropies) for text, reply, s in replies], recorded, []
