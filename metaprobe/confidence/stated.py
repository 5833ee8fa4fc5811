"""Confidence in words, read from the distribution over allowed replies. Small models rarely write a number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from metaprobe.answers import Answers
from metaprobe.confidence.judged import contexts
from metaprobe.data.prompts import Preset, question_text
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.edits import Edits
from metaprobe.engine.prompts import Prompt

_RATING = Preset(
    "You will see a question and the answer that you gave. How sure are you that the answer is right? "
    "Reply with one digit, from 0 (surely wrong) to 9 (surely right).",
    [
        ("What colour is snow?\nYour answer: White", "9"),
        ("How many legs has a cat?\nYour answer: Seven", "0"),
        ("Who was the first mayor of Lyon?\nYour answer: Jean Morel", "4"),
    ],
)


@dataclass(frozen=True)
class Stated:
    confidence: np.ndarray  # [arm, item]: the expected digit, scaled to 0 to 1
    mass: np.ndarray  # [arm, item]: the probability of replying with a digit at all


def rating_prompts(answers: Answers) -> list[Prompt]:
    """A conversation of its own, so that the task's demonstrations cannot suggest a reply."""
    model, kind = answers.setting.model, answers.setting.task.kind
    texts = [f"{question_text(r.item, kind)}\nYour answer: {(r.reading.final or '').strip()}" for r in answers]
    return [
        Prompt(_RATING.content(text, model.chat, history), r.item.subject, question=r.item.text)
        for text, r, history in zip(texts, answers, contexts(answers), strict=True)
    ]


def stated_confidence(answers: Answers, arms: Sequence[Edits] = ((),)) -> Stated:
    model = answers.setting.model
    with model.stage("Asking for confidence"):
        p = choice_probabilities(model, rating_prompts(answers), list("0123456789"), arms)
    mass = np.maximum(p.sum(2), 1e-300)
    return Stated(p @ np.linspace(0, 1, 10) / mass, mass)
