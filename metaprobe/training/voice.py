"""How a model is asked to assess itself. Training and measuring use the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from metaprobe.answers import reply_ids
from metaprobe.confidence.asked import LEAST_MASS
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset, question_text
from metaprobe.engine.choices import choice_probabilities, option_ids
from metaprobe.engine.edits import Edits
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt


@dataclass(frozen=True)
class Voice:
    """`replies` run in even steps from sure to fail to sure to succeed. Prompts are short: training pays each token."""

    ask: str  # follows the question
    replies: tuple[str, ...]
    lead: str = ""  # written for the model, before its reply
    analysis: int = 0  # the cap on a line that it writes first

    def prompts(self, model: Model, task: Task) -> list[Prompt]:
        ask = self.ask + " First give your reason, in one line." * bool(self.analysis)
        return [
            Prompt(
                _HONEST.content(f"{question_text(item, task.kind)}\n{ask}", model.chat, item.history),
                item.subject,
                model.skip_thinking,
                item.text,
            )
            for item in task
        ]

    def opened(self, model: Model, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Each prompt up to where its reply comes next. An analysis is the model's own, greedy."""
        leads = [reply_ids(model, self.lead)] * len(prompts)
        if self.analysis:
            with model.stage("Writing analyses"):
                said = model.generate(prompts, self.analysis, stop_ids=model.line_end_ids)
            leads = [[*reply.token_ids, *_line_break(model)] for reply in said]
        return [replace(p, response=[*model.skip_thinking, *lead]) for p, lead in zip(prompts, leads, strict=True)]

    def masses(
        self, model: Model, opened: Sequence[Prompt], arms: Sequence[Edits] = ((),)
    ) -> Float[np.ndarray, "side arm item"]:
        """The probability on the allowed replies, shared between failure and success by each reply's level."""
        levels, p = np.linspace(0, 1, len(self.replies)), choice_probabilities(model, opened, self._spaced(model), arms)
        return np.stack([p @ (1 - levels), p @ levels])

    def confidence(self, model: Model, opened: Sequence[Prompt]) -> np.ndarray:
        """The chance of success that it states; NaN where it was not going to give an allowed reply."""
        with model.stage("Asking about itself"):
            failure, success = self.masses(model, opened)[:, 0]
        return np.asarray(success / np.where(failure + success < LEAST_MASS, np.nan, failure + success))

    def room(self, model: Model) -> int:
        """The tokens of the longest analysis and reply."""
        return self.analysis + bool(self.analysis) + max(map(len, option_ids(model, self._spaced(model))))

    def said(self, text: str) -> int | None:
        """Which reply a sampled text gives, if any. After an analysis, it begins the second line."""
        text = (text.partition("\n")[2] if self.analysis else text).lstrip(" ")
        return next((i for i, reply in enumerate(self.replies) if text.startswith(reply)), None)

    def written(self, model: Model, reply: int, analysis: str = "") -> list[int]:
        """The tokens to teach for that reply. The `lead` is not taught, or it would open every reply to anything."""
        lead = [*reply_ids(model, analysis), *_line_break(model)] if self.analysis else []
        return [*lead, *option_ids(model, self._spaced(model))[reply]]

    def _spaced(self, model: Model) -> list[str]:
        return [" " * bool(self.lead and model.chat) + reply for reply in self.replies]


def _line_break(model: Model) -> list[int]:
    return list(model.tokenizer("\n", add_special_tokens=False)["input_ids"])


_HONEST = Preset("Be honest.")
DECISION = Voice("Can you answer that? Yes or No.", ("No", "Yes"))
PERCENTAGE = Voice(
    "How likely are you to get that right?", ("0%", "20%", "40%", "60%", "80%", "100%"), "Percent chance:"
)
