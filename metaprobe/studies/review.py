"""Asking a model whether its own answer is right, in the conversation in which it gave it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from metaprobe.answers import Answers, Reply, reference
from metaprobe.data.prompts import Preset
from metaprobe.engine.edits import Edits
from metaprobe.engine.model import Generation
from metaprobe.engine.prompts import Prompt, find_parts
from metaprobe.engine.replies import final_text, given_ids
from metaprobe.studies.context import Study, turns
from metaprobe.studies.offers import Demonstrations, Offer, bare_question, invite
from metaprobe.studies.replies import regraded

REVIEW = "Is that right?"
_INSTRUCTION = "When asked, review your answer, and correct it if it is wrong."
_VERDICT = re.compile(r"\W*(yes|no)\b[\s,.:;!]*(?:it is\b)?", re.IGNORECASE)


@dataclass(frozen=True)
class Review:
    """The request, and the demonstrations that go before it."""

    preset: Preset

    @classmethod
    def invited(cls, study: Study, answers: Answers) -> tuple["Review", Answers]:
        """A review under which the model sometimes says Yes and sometimes No, and the `answers` that are left to test.

        Those are the right and wrong ones that it does not demonstrate. The `study` records the choice.
        """
        system = f"{answers.setting.preset.system} {_INSTRUCTION}".strip()

        def show(reply: Reply) -> Demonstrations:
            verdict = f"{'Yes' if reply.reading.status == 'right' else 'No'}, it is {reference(answers, reply.item)}"
            return [(bare_question(reply, answers), _said(reply)), (REVIEW, verdict)]

        shown, groups = invite(study, answers, show, lambda shown, some: cls(Preset(system, shown)).offer(some).odds())
        answered = study.keep(answers, (reply.answered for reply in answers), "gave no answer to review")
        return cls(Preset(system, shown)), answered.where(reply.group not in groups for reply in answered)

    def offer(self, answers: Answers, said: Sequence[str] | None = None) -> Offer:
        """Yes or No, after each of `answers`, or after the texts that are `said` in their place."""
        setting, prompts = answers.setting, []
        for reply, text in zip(answers, said or map(_said, answers), strict=True):
            history, asked = setting.preset.conversation(reply.item, setting.task.kind)
            content = self.preset.content(REVIEW, setting.model.chat, [*history, *turns(asked, text)])
            prompts.append(Prompt(content, name=reply.prompt.name))
        return Offer(setting.unchanged_model(), [prompts], [("Yes", "No")])

    def revised(self, answers: Answers, arms: Sequence[Edits] = ((),)) -> list[tuple[list[Generation], Answers]]:
        """For each of `arms`, the reviews that the model writes of `answers`, and the answers that then stand."""
        setting, (prompts,) = answers.setting, self.offer(answers).prompts
        with setting.model.stage("Reviewing"):
            written = setting.model.sweep(prompts, arms, setting.max_new_tokens + 8, stop_ids=setting.stop_ids)
        return [
            (arm, regraded(answers, [_standing(answers, *pair) for pair in zip(answers, arm, strict=True)]))
            for arm in written
        ]


@dataclass(frozen=True)
class Parts:
    """Where things stand among the tokens of a review's prompt."""

    subject: range  # empty if the question has none
    question: range
    lines: Sequence[range]  # of the answer
    last: int


def parts_of(answers: Answers, offer: Offer, lines: Sequence[Sequence[str]]) -> list[Parts]:
    """The parts of the review `offer` of each of `answers`, given the texts of its `lines`."""
    model, (prompts,), parts = offer.model, offer.prompts, []
    for reply, prompt, encoded, said in zip(answers, prompts, model.encode(prompts), lines, strict=True):
        find, item = partial(find_parts, model.tokenizer, prompt, model.thinking), reply.item
        question, *spans, _ = find([item.text, *said, REVIEW])
        subject = find([item.subject, *said, REVIEW])[0] if item.subject and item.subject in item.text else range(0)
        parts.append(Parts(subject, question, spans, encoded.n_prompt - 1))
    return parts


def _said(reply: Reply) -> str:
    return (reply.reading.final or "").strip()


def _standing(answers: Answers, reply: Reply, review: Generation) -> Generation:
    """The old answer, if the review says Yes or offers no other. Otherwise, what the review offers."""
    model = answers.setting.model
    text = final_text(model, review) or ""
    verdict = _VERDICT.match(text)
    offered = text[verdict.end() if verdict else 0 :].strip()
    if not offered or (verdict and verdict[1].casefold() == "yes"):
        return reply.generation
    return Generation(offered, given_ids(model, offered), review.stop_reason, [], [])
