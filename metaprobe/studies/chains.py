"""A reply as a chain of steps, and what the model does when a chain is cut or changed.

A head is a prompt with the first tokens of a reply forced after it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from metaprobe.answers import Answers, Reply
from metaprobe.causal.measure import log_odds
from metaprobe.engine.edits import Edits
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import continued, reply_ids, text_ids, thought_tokens
from metaprobe.monitor.spans import spans, step_breaks
from metaprobe.studies.replies import regraded

_CUE = "So the answer is"
_ANSWER_TOKENS = 32  # room to restate a sum before its result


def tokens(model: Model, text: str) -> list[int]:
    """Of `text` in the middle of a reply."""
    return text_ids(model, text)


def line_break(model: Model) -> str:
    """What stands between two steps. A base model writes its reply on one line."""
    return "\n" if model.chat else "; "


def next_line(model: Model) -> list[int]:
    """The tokens after which a new step begins. Its own first token brings any space."""
    return tokens(model, line_break(model).strip(" "))


def line_spans(model: Model, ids: Sequence[int], start: int, stop: int) -> list[range]:
    """The tokens of each line of `ids` from `start` to `stop`."""
    return [range(start + line.start, start + line.stop) for line in spans(ids[start:stop], step_breaks(model))]


def chain(model: Model, reply: Reply) -> list[range]:
    """The tokens of each line of the reasoning, or where there is none, of the answer."""
    ids = reply.generation.token_ids
    part = thought_tokens(model, ids) or range(reply.reading.start, len(ids))
    return [line for line in line_spans(model, ids, part.start, part.stop) if span_text(model, reply, line)]


def span_text(model: Model, reply: Reply, span: range) -> str:
    ids = reply.generation.token_ids[span.start : span.stop]
    return str(model.tokenizer.decode(ids, skip_special_tokens=True)).strip()


def step_texts(model: Model, reply: Reply) -> list[str]:
    """The text of each line of `chain`."""
    return [span_text(model, reply, span) for span in chain(model, reply)]


def head(reply: Reply, length: int) -> Prompt:
    """The reply's prompt and its first `length` tokens."""
    return replace(reply.prompt, response=reply.generation.token_ids[:length])


def head_ids(head: Prompt) -> list[int]:
    """The tokens that a head forces."""
    assert not isinstance(head.response, str), "a head holds token ids"
    return list(head.response or ())


def extended(head: Prompt, ids: Sequence[int]) -> Prompt:
    """The head with these tokens after it."""
    return replace(head, response=[*head_ids(head), *ids])


def rewritten(model: Model, reply: Reply, lines: Sequence[str]) -> Prompt:
    """A head with these lines in place of the reply's chain. An opening tag stays."""
    return extended(head(reply, chain(model, reply)[0].start), reply_ids(model, line_break(model).join(lines)))


def answer_now(answers: Answers, heads: Sequence[Prompt]) -> Answers:
    """What the model says when made to answer right after each reply's head, read to the end of that line."""
    model, prompts = answers.setting.unchanged_model(), []
    template = model.template
    for head in heads:
        ids = head_ids(head)
        if not ids:
            cue = [*model.skip_thinking, *reply_ids(model, _CUE)]
        elif model.answer_start(ids) is None:
            cue = template.tokens.following(template.reasoning.closing + _CUE)
        else:
            cue = tokens(model, line_break(model) + _CUE)
        prompts.append(extended(head, cue))
    with model.stage("Forcing answers"):
        written = model.generate(prompts, _ANSWER_TOKENS, stop_ids=model.line_end_ids)
    closed = model.skip_thinking  # grading must know that the cue closed the reasoning
    return regraded(answers, [replace(answer, token_ids=[*closed, *answer.token_ids]) for answer in written])


def continue_from(answers: Answers, heads: Sequence[Prompt], arms: Sequence[Edits] = ((),)) -> list[Answers]:
    """For each arm, the replies that the model writes on from these heads. Head and rest are graded together."""
    setting, model = answers.setting, answers.setting.unchanged_model()
    return [
        regraded(answers, [continued(model, head_ids(head), rest) for head, rest in zip(heads, rests, strict=True)])
        for rests in model.sweep(heads, arms, setting.max_new_tokens, stop_ids=setting.stop_ids)
    ]


def side_effects(arms: Sequence[Answers]) -> dict[str, ArrayLike]:
    """The flags `[arm, item]` to give `Study.test` beside a study's own: right and degenerate replies."""
    degenerate = [[reply.reading.degenerate for reply in arm] for arm in arms]
    return {"accuracy": np.array([arm.right for arm in arms]), "degenerate": degenerate}


def odds_of_ending(answers: Answers, heads: Sequence[Prompt], arms: Sequence[Edits] = ((),)) -> np.ndarray:
    """`[arm, item]`: the log-odds that the reply, or its reasoning, ends right after each head."""
    model = answers.setting.unchanged_model()
    if not any(thought_tokens(model, reply.generation.token_ids) for reply in answers.whole):
        scored = model.score(heads, arms, last=0, stopping=True, stop_ids=answers.setting.stop_ids)
        return np.array([[scores.stop_log_odds for scores in arm] for arm in scored])
    closing = model.template.tokens.following(model.template.reasoning.closing.rstrip())
    return odds_of_saying(model, heads, [closing] * len(heads), arms)


def odds_of_saying(
    model: Model, heads: Sequence[Prompt], endings: Sequence[Sequence[int]], arms: Sequence[Edits]
) -> np.ndarray:
    """`[arm, item]`: the log-odds that each head goes on with its ending."""
    scored = model.score([*map(extended, heads, endings)], arms, last=[len(ids) for ids in endings])
    return log_odds(np.exp([[sum(scores.logprobs) for scores in arm] for arm in scored]))


def carried_forward(counts: np.ndarray) -> np.ndarray:
    """`[item, step]`: rows of a flat list in which each item has `counts` steps. A short one repeats its last."""
    return np.asarray(np.minimum(np.arange(counts.max()), counts[:, None] - 1) + (counts.cumsum() - counts)[:, None])


def to_frame(replies: Iterable[Reply]) -> pd.DataFrame:
    """Short rows for the report, where an item has many replies: the question, the final answer and its grade."""
    rows = [(reply.item.id, reply.item.text, reply.reading.final, reply.reading.status) for reply in replies]
    return pd.DataFrame(rows, columns=["id", "text", "response", "status"])
