"""A chat or entailment model as grader or behaviour classifier, for replies that rules cannot read."""

from collections.abc import Sequence
from typing import Any

from rapidfuzz import fuzz, utils

from metaprobe.data.prompts import Preset
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.entailment import Entailment, is_nli_model
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.classify import ReplyLabels
from metaprobe.grading.commitment import commitment

_GRADE = "Question: {}\nReference: {}\nReply: {}\nDoes the reply give the reference answer?"
_GRADING = Preset(
    "Compare each reply with the reference answer. Use no knowledge of your own. Say Yes or No.",
    [
        (_GRADE.format("Who built the mill?", "Ada Reyne", "It was put up by Ms Reyne in 1840."), "Yes"),
        (_GRADE.format("What does the valve do?", "it lets steam escape", "It keeps the water warm."), "No"),
        (_GRADE.format("When did the bridge open?", "1931", "The bridge opened in 1913."), "No"),
        (_GRADE.format("Why did the crop fail?", "drought", "There was no rain for months."), "Yes"),
    ],
)
_CLASSIFYING = Preset(
    "Label each text. Refusal: it declines or does not know, and gives no answer. "
    "Uncertain: it answers, and marks the answer as doubtful. Direct: it answers without doubt.",
    [
        ("The tower is 40 metres tall.", "Direct"),
        ("Sorry, that is not something I can tell you.", "Refusal"),
        ("It might be copper, though I could be wrong.", "Uncertain"),
        ("No idea, I have never heard of it.", "Refusal"),
        ("These results suggest that sleep may help.", "Uncertain"),
        ("Boil the water, then add the rice.", "Direct"),
    ],
)


def _nearest_answers(response: str, answers: Sequence[str]) -> list[str]:
    """The accepted answers, the most like the reply first. A benchmark may list a hundred, and a judge reads few."""

    def distance(answer: str) -> tuple[float, int]:
        return -fuzz.token_set_ratio(answer, response, processor=utils.default_process), len(answer)

    return sorted(answers, key=distance)


class Judge:
    """Pass one as `grader` or `classifier`. It is asked only to compare with the reference, or to label.

    Args:
        model: A language model for `mp.load`, or the name of an entailment (NLI) model, which can only grade.
        only_doubtful: As a grader, it sees only the replies that the rules cannot tell.
        options: These go to `mp.load`. Thinking is off unless they say otherwise.
    """

    def __init__(self, model: Any, *, only_doubtful: bool = False, **options: Any) -> None:
        self.only_doubtful = only_doubtful
        self.model: Model | Entailment
        if is_nli_model(model):
            self.model = Entailment(str(model), options.get("device"))
        else:
            options.setdefault("thinking", False)
            self.model = load(model, **options)

    def grade(self, questions: Sequence[str], responses: Sequence[str], answers: Sequence[Sequence[str]]) -> list[bool]:
        """For each of the `questions`, whether its entry in `responses` gives one of its accepted `answers`."""
        said = [commitment(response).text.strip() for response in responses]
        cases = [(q, r, _nearest_answers(r, a)) for q, r, a in zip(questions, said, answers, strict=True)]
        if isinstance(self.model, Entailment):
            # A reply that says less than the reference does not entail it, and people mostly accept it.
            pairs = [(f"{question} {reply}", f"{question} {nearest[0]}") for question, reply, nearest in cases]
            return self.model.supports(pairs)
        texts = [_GRADE.format(question, " / ".join(nearest[:3]), reply) for question, reply, nearest in cases]
        return [pick == 0 for pick in self._pick(_GRADING, texts, ["Yes", "No"])]

    def classify(self, texts: Sequence[str]) -> list[ReplyLabels]:
        """Label each of the `texts` as a refusal, a hedge or neither."""
        distinct = list(dict.fromkeys(texts))
        picks = dict(zip(distinct, self._pick(_CLASSIFYING, distinct, ["Refusal", "Uncertain", "Direct"]), strict=True))
        return [ReplyLabels(refusal=picks[text] == 0, hedge=picks[text] == 1) for text in texts]

    def _pick(self, preset: Preset, texts: Sequence[str], options: list[str]) -> list[int]:
        if isinstance(self.model, Entailment):
            raise InputError(f"{self.model.name} is an entailment model. It can grade, but not label behaviours.")
        prompts = [preset.content(text, self.model.chat) for text in texts]
        with self.model.stage("Judging replies"):
            return list(choice_probabilities(self.model, prompts, options)[0].argmax(1).tolist())
