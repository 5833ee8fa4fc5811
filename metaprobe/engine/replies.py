"""Replies that are given as text, in whole or in part, as the tokens that the model would have written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from metaprobe.engine.model import Generation, Model
from metaprobe.engine.outputs import Activations
from metaprobe.engine.prompts import At, Prompt
from metaprobe.engine.reasoning import divide


def reply_ids(model: Model, text: str) -> list[int]:
    """The tokens of `text` as the start of an answer, which in a reasoning model comes after `model.skip_thinking`."""
    template = model.template
    escaped = template.escape_reply(text)
    if not model.chat:
        return template.tokens.following(escaped and f" {escaped.lstrip()}", "A:")
    if not text[:1].strip():  # it brings its own space
        return template.tokens.following(escaped)
    return template.tokens.following(("" if model.reasons else template.gap) + escaped, template.context(model.reasons))


def text_ids(model: Model, text: str) -> list[int]:
    """The tokens of `text` in the middle of a reply."""
    tokens = model.template.tokens
    return tokens.following(tokens.escape(text))


def given_ids(model: Model, text: str) -> list[int]:
    """The tokens of a whole reply. One that has no reasoning stands where the model's answer would."""
    template, form = model.template, model.template.reasoning
    text = without_stop(model, text)
    if not model.reasons:
        return reply_ids(model, text)
    if not form.opens(text) and form.marker not in text:
        return [*model.skip_thinking, *reply_ids(model, text)]
    escaped, opening = template.escape_reply(text), form.opening.strip()
    if not template.opened:  # a reply that was written after an opening tag lacks it
        escaped = escaped if form.opens(text) or text.lstrip().startswith(form.marker) else form.opening + escaped
    elif form.opens(text):
        escaped = escaped.lstrip().removeprefix(opening).lstrip("\n")
    return template.tokens.following(escaped, template.context(reasons=False))


def without_stop(model: Model, text: str) -> str:
    """Logs often keep the token that ended a reply, which is no part of it."""
    stops = model.template.tokens.names(model.stop_ids)
    while stop := next((name for name in stops if text.rstrip().endswith(name)), None):
        text = text.rstrip().removesuffix(stop)
    return text


def continued(model: Model, lead: Sequence[int], rest: Generation) -> Generation:
    """The whole of a reply whose first tokens were given and whose rest was generated. It has no scores."""
    ids = [*lead, *rest.token_ids]
    return Generation(model.text(ids) + rest.tail, ids, rest.stop_reason, [], [], tail=rest.tail)


def final_text(model: Model, generation: Generation) -> str | None:
    """The reply without any reasoning before it; None if the reasoning never closed."""
    start = model.answer_start(generation.token_ids)
    if start is None:
        return None
    if not start:
        return generation.text
    return str(model.tokenizer.decode(generation.token_ids[start:], skip_special_tokens=True)) + generation.tail


def thought_tokens(model: Model, token_ids: Sequence[int]) -> range:
    """Which of a reply's tokens are its reasoning, without the tags around it."""
    template = model.template
    text = template.tokens.spell(token_ids)
    (begins, ends), _ = divide(text, template.reasoning, model.chat and template.opened)
    return template.tokens.covering(token_ids, (begins, ends)) if begins < ends else range(0)


def record_given(
    model: Model, prompts: Sequence[Prompt], texts: Sequence[str], at: Sequence[At], **where: Any
) -> tuple[list[Generation], Activations, list[str]]:
    """As `Model.record`, with each text as its prompt's reply. Also returns notes on what was changed in the texts."""
    kept = [without_stop(model, text) for text in texts]
    ids = [given_ids(model, text) for text in kept]
    forced = [replace(prompt, response=reply) for prompt, reply in zip(prompts, ids, strict=True)]
    scores, recorded = model.record(forced, at, **where)
    replies = zip(kept, ids, scores, strict=True)
    generations = [Generation(text, reply, "eos", s.logprobs, s.entropies) for text, reply, s in replies]
    return generations, recorded, stop_notes(model, texts)


def stop_notes(model: Model, texts: Sequence[str]) -> list[str]:
    """What a report should say if `without_stop` shortens any of these replies."""
    dropped = [end for text in texts if (end := text.removeprefix(without_stop(model, text)).strip())]
    if not dropped:
        return []
    return [f"{len(dropped):,} of {len(texts):,} replies ended in a stop token, such as {dropped[0]}. It was dropped."]
