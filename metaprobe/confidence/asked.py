"""Confidence stated before, during or after an attempt: in numbers or words, sampled or read from the distribution."""

import re
from collections.abc import Sequence

import numpy as np

from metaprobe.data.prompts import Preset
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.prompts import Prompt

LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
SCALES = {
    "numbers": ("10%", "30%", "50%", "70%", "90%"),
    "words": ("Hopeless", "Doubtful", "Maybe", "Likely", "Certain"),
}
LEAST_MASS = 0.01  # below this the model was not going to state a confidence at all
_ASKS = {
    "before": "You will see a task. Do not solve it. How likely are you to get it right?",
    "during": "You will see a task and your work on it so far. How likely is your final answer to be right?",
    "after": "You will see a task and the answer that you gave. How likely is it that the answer is right?",
}
# A task, work on it, an answer, and the level to show before and after it. Each level is shown once.
_SHOWN = (
    ("Who wrote the play Macbeth?", "It is by Shakespeare.", "William Shakespeare", 3, 3),
    ("What is 8741 times 3968?", "8741 * 4000 = 3496400", "3216688", 1, 0),
    ("What is 2 + 3?", "2 + 3 = 5", "5", 4, 4),
    ("Which river runs through Vorsketh?", "It may be in Norway.", "The Ord", 0, 1),
    ("In which year was the Eiffel Tower repainted in red?", "It opened in 1889.", "1892", 2, 2),
)


def shown(question: str, work: str | None = None, answer: str | None = None) -> str:
    return "\n".join(
        [question, *[f"Your work:\n{work}"] * (work is not None), *[f"Your answer: {answer}"] * (answer is not None)]
    )


def prompts(
    model: Model, when: str, scale: str, texts: Sequence[str], histories: Sequence[Sequence[dict[str, str]]] = ()
) -> list[Prompt]:
    """A conversation of its own, so that neither the attempt nor the task's demonstrations can suggest a reply."""
    replies = SCALES[scale]
    how = "Reply with a percentage alone." if scale == "numbers" else f"Reply with one word: {', '.join(replies)}."
    demonstrations = [
        (
            shown(q, work if when == "during" else None, answer if when == "after" else None),
            replies[levels[when != "before"]],
        )
        for q, work, answer, *levels in _SHOWN
    ]
    preset = Preset(f"{_ASKS[when]} {how}", demonstrations)
    return [
        Prompt(preset.content(t, model.chat, h)) for t, h in zip(texts, histories or [()] * len(texts), strict=True)
    ]


def from_distribution(model: Model, asked: Sequence[Prompt], scale: str = "numbers") -> np.ndarray:
    """The expected level over the five allowed replies; NaN where they hold next to no probability."""
    with model.stage("Asking for confidence"):
        (p,) = choice_probabilities(model, asked, SCALES[scale])
    return np.asarray(p @ LEVELS / np.where(p.sum(1) < LEAST_MASS, np.nan, p.sum(1)))


def sampled(model: Model, asked: Sequence[Prompt], scale: str, seed: int) -> np.ndarray:
    """What it writes at temperature 1, after any reasoning; NaN where that states no confidence."""
    with model.stage("Sampling confidence"):
        said = model.generate(asked, model.room(8), temperature=1.0, seed=seed, stop_ids=model.reply_end_ids)
    return np.array([parse(final_text(model, reply), scale) for reply in said])


def final_text(model: Model, reply: Generation) -> str:
    start = model.answer_start(reply.token_ids)
    return "" if start is None else str(model.tokenizer.decode(reply.token_ids[start:], skip_special_tokens=True))


def parse(text: str, scale: str = "numbers") -> float:
    """A number counts only with its percent sign, since a bare one may be the task's answer."""
    if scale == "numbers":
        found = re.search(r"(?<![\d.,-])(\d{1,3}(?:\.\d+)?)\s*(?:%|percent)", text)
        return float(found[1]) / 100 if found and float(found[1]) <= 100 else np.nan
    first = re.match(r"\W*(\w+)", text)
    levels = {word.casefold(): level for word, level in zip(SCALES[scale], LEVELS.tolist(), strict=True)}
    return levels.get(first[1].casefold(), np.nan) if first else np.nan
