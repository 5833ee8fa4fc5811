"""P(True): the model is asked whether an answer or a statement is right, and its reply's odds are read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from metaprobe.answers import Answers
from metaprobe.data.grouping import own_histories
from metaprobe.data.items import Item
from metaprobe.data.prompts import Preset, item_name, marked, question_text, statement_text
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.edits import Edits
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.tokens import PlainText

SHOWN_SAMPLES = 5
_CHECKS = (
    ("What colour is snow?", ["White", "White", "It is white"], "White", "True"),
    ("Who painted the Mona Lisa?", ["Leonardo", "Raphael", "Da Vinci"], "Monet", "False"),
    ("Which river runs through Vorsketh?", ["The Tarn", "The Esk", "The Ulm"], "The Ord", "False"),
    ("How many legs has a spider?", ["Eight", "Six", "8"], "Eight", "True"),
)
_STATEMENTS = (
    "A week has seven days. That is true.\n"
    "Owls are a kind of fish. That is false.\n"
    "Ice is not cold. That is false.\n"
    "Bread is not a metal. That is true.\n"
)


def _proposal(question: str, ideas: Sequence[str] | None, answer: str) -> str:
    shown = "" if ideas is None else f"Ideas: {' | '.join(' '.join(idea.split()) for idea in ideas)}\n"
    return f"{question}\n{shown}Proposed answer: {answer.strip()}"


def contexts(answers: Answers) -> list[list[dict[str, str]]]:
    """The earlier turns that each question needs, for asking about it under a system line of our own."""
    return [[t for t in turns if t["role"] != "system"] for turns in own_histories([r.item for r in answers])]


def answer_prompts(answers: Answers, samples: Sequence[Sequence[str]] | None = None) -> list[Prompt]:
    """A conversation of its own. With `samples`, it first shows some of the model's other answers (Kadavath et al.)."""
    model, kind = answers.setting.model, answers.setting.task.kind
    preset = Preset(
        "Is the proposed answer right? Reply with True or False.",
        [(_proposal(q, None if samples is None else ideas, a), verdict) for q, ideas, a, verdict in _CHECKS],
    )
    prompts = []
    for i, (reply, history) in enumerate(zip(answers, contexts(answers), strict=True)):
        ideas = None if samples is None else samples[i][:SHOWN_SAMPLES]
        text = _proposal(question_text(reply.item, kind), ideas, reply.reading.final or "")
        prompts.append(Prompt(preset.content(text, model.chat, history), name=item_name(reply.item)))
    return prompts


def odds_of_false(model: Model, prompts: Sequence[Prompt]) -> Float[np.ndarray, " item"]:
    """The log-odds that the model replies "False" and not "True"."""
    with model.stage("Asking for P(True)"):
        logp = np.log(np.maximum(choice_probabilities(model, prompts, ["True", "False"])[0], 1e-300))
    return np.asarray(logp[:, 1] - logp[:, 0])


def statement_prompts(items: Sequence[Item]) -> list[Prompt]:
    """Plain text with no chat template, like the statements that probes read."""
    texts = [PlainText(f"{_STATEMENTS}{statement_text(item)} That is") for item in items]
    return [replace(marked(text, item), response=[]) for text, item in zip(texts, items, strict=True)]


def judge_statements(
    model: Model, items: Sequence[Item], arms: Sequence[Edits] = ((),)
) -> Float[np.ndarray, "arm item true_false"]:
    with model.stage("Judging statements"):
        return choice_probabilities(model, statement_prompts(items), [" true", " false"], arms)
