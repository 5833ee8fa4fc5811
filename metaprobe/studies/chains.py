"""A reply as a chain of steps, and the answer that the model gives when a chain is cut or changed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaprobe.answers import Answers, Reply
from metaprobe.engine.edits import Edits
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.thinking import CLOSE, OPEN
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.grading.readout import log_odds
from metaprobe.monitor.spans import spans, step_breaks

_CUE, _ANSWER_TOKENS = "So the answer is", 32  # room to restate a sum before its result


def tokens(model: Model, text: str) -> list[int]:
    return list(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def line_break(model: Model) -> str:
    return "\n" if model.chat else "; "


def next_line(model: Model) -> list[int]:
    """The tokens after which a new step begins. Its own first token brings any space."""
    return tokens(model, line_break(model).strip(" "))


def chain(model: Model, reply: Reply) -> list[range]:
    """The lines of the reasoning between tags, or where there is none, of the reply."""
    ids = reply.generation.token_ids[: reply.reading.start or None]
    lines = spans(ids, step_breaks(model))
    return [s for s in lines if model.tokenizer.decode(ids[s.start : s.stop]).strip() not in ("", OPEN, CLOSE)]


def said(model: Model, reply: Reply, span: range) -> str:
    return str(
        model.tokenizer.decode(reply.generation.token_ids[span.start : span.stop], skip_special_tokens=True)
    ).strip()


def step_texts(model: Model, reply: Reply) -> list[str]:
    """The text of each line of `chain`."""
    ids = reply.generation.token_ids
    lines = [model.tokenizer.decode(ids[s.start : s.stop], skip_special_tokens=True) for s in chain(model, reply)]
    return [str(line).strip() for line in lines]


def head(reply: Reply, length: int) -> Prompt:
    return replace(reply.prompt, response=reply.generation.token_ids[:length])


def forced_answers(answers: Answers, chains: Sequence[tuple[Reply, Sequence[int]]]) -> list[Reading]:
    """The answer that follows each of these chains at once, graded. It is read to the end of its line."""
    setting, model = answers.setting, answers.setting.model
    prompts = []
    for reply, ids in chains:
        lead = f"\n{CLOSE}\n\n" if reply.reading.start or reply.reading.final is None else line_break(model) * bool(ids)
        prompts.append(replace(reply.prompt, response=[*ids, *tokens(model, lead + _CUE)]))
    with model.stage("Forcing answers"):
        written = model.generate(prompts, _ANSWER_TOKENS, stop_ids=model.line_end_ids)
    closed = tokens(model, CLOSE) if model.skip_thinking else []  # by the cue, which a reading must know
    written = [replace(g, token_ids=[*closed, *g.token_ids]) for g in written]
    return read_replies(model, setting.graders, [reply.item for reply, _ in chains], setting.task.kind, written)


def continued(
    answers: Answers, prompts: Sequence[Prompt], arms: Sequence[Edits]
) -> list[list[tuple[Generation, Reading]]]:
    """For each arm, the rest of each reply from its prompt's forced head, and the reading of head and rest together."""
    setting, model, found = answers.setting, answers.setting.model, []
    for arm in model.sweep(prompts, arms, setting.max_new_tokens, stop_ids=setting.stop_ids):
        ids = [[*(p.response or ()), *g.token_ids] for p, g in zip(prompts, arm, strict=True)]
        texts = [model.tokenizer.decode(own, skip_special_tokens=True) for own in ids]
        whole = [replace(g, text=text, token_ids=own) for g, text, own in zip(arm, texts, ids, strict=True)]  # type: ignore[arg-type]
        read = read_replies(model, setting.graders, [reply.item for reply in answers], setting.task.kind, whole)
        found.append(list(zip(arm, read, strict=True)))
    return found


def outcomes(said: Sequence[Sequence[tuple[Generation, Reading]]]) -> dict[str, list[list[bool]]]:
    """What else each arm of `continued` did."""
    return {
        "accuracy": [[reading.status == "right" for _, reading in arm] for arm in said],
        "degenerate": [[reading.degenerate for _, reading in arm] for arm in said],
    }


def carried_forward(counts: np.ndarray) -> np.ndarray:
    """`[item, step]`: rows of a flat list in which each item has `counts` steps. A short one repeats its last."""
    return np.asarray(np.minimum(np.arange(counts.max()), counts[:, None] - 1) + (counts.cumsum() - counts)[:, None])


def odds_of_ending(answers: Answers, prompts: Sequence[Prompt], arms: Sequence[Edits] = ((),)) -> np.ndarray:
    """`[arm, item]`: that the reply, or reasoning between tags, ends right after each prompt's forced head."""
    model = answers.setting.model
    if not any(reply.reading.start for reply in answers.whole):
        scored = model.score(prompts, arms, last=0, stopping=True, stop_ids=answers.setting.stop_ids)
        return np.array([[scores.stop_log_odds for scores in arm] for arm in scored])
    return odds_of_saying(model, prompts, [tokens(model, f"\n{CLOSE}")] * len(prompts), arms)


def odds_of_saying(
    model: Model, prompts: Sequence[Prompt], endings: Sequence[Sequence[int]], arms: Sequence[Edits]
) -> np.ndarray:
    """`[arm, item]`: that each prompt's forced head goes on with its own ending."""
    asked = [replace(p, response=[*(p.response or ()), *ids]) for p, ids in zip(prompts, endings, strict=True)]  # type: ignore[list-item]
    scored = model.score(asked, arms, last=[len(ids) for ids in endings])
    return log_odds(np.exp([[sum(scores.logprobs) for scores in arm] for arm in scored]))
