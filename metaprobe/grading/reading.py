"""From a generation to what it says and does."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from metaprobe.data.items import Item, Kind, Task
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.replies import final_text
from metaprobe.grading.classify import ReplyLabels, is_degenerate
from metaprobe.grading.grade import long_answers_warning
from metaprobe.grading.graders import Graders
from metaprobe.grading.outcome import DOUBTS, Doubt

Status = Literal["right", "wrong", "refused", "truncated", "empty", "unlabelled", "doubtful"]
_MANY_DOUBTS = 0.02  # of the replies
_SENTENCE = re.compile(r"(?:\w{3}|\d|[\"')])[.!?]\s|\w\s*\n")


@dataclass(frozen=True)
class Reading:
    final: str | None  # the reply less any reasoning; None if reasoning never closed
    start: int  # the tokens before `final`
    status: Status
    refusal: bool
    hedge: bool
    degenerate: bool
    opening: str = ""  # the prompt's tag, where reasoning never closed. Without it the text would pass for an answer
    doubt: Doubt | None = None  # why the rules could not grade it, whether or not a judge then did

    def columns(self, generation: Generation) -> dict[str, Any]:
        return {
            "response": self.opening + generation.text,
            "label": {"right": True, "wrong": False}.get(self.status),
            "status": self.status,
            "doubt": self.doubt,
            "refusal": self.refusal,
            "hedge": self.hedge,
            "degenerate": self.degenerate,
            "tokens": len(generation.token_ids),
            "stop_reason": generation.stop_reason,
        }


def read_replies(
    model: Model,
    graders: Graders,
    items: Sequence[Item],
    kind: Kind,
    generations: Sequence[Generation],
    keep_labels: bool = False,
) -> list[Reading]:
    """Whether a reply reaches the grader depends on the reply alone, never on the reference answer."""
    starts = [model.answer_start(g.token_ids) for g in generations]
    finals = [final_text(model, generation) for generation in generations]
    behaviors = graders.classify([final or "" for final in finals])
    for i, (item, final) in enumerate(zip(items, finals, strict=True)):
        # "It cannot be determined" is an answer where it is one of the choices.
        if final and any(final.strip(" .\n") == choice.strip(" .") for choice in item.choices):
            behaviors[i] = ReplyLabels(refusal=False, hedge=False)
    form, readings, waiting = model.template.reasoning, [], []
    for i, (item, generation, final, does) in enumerate(zip(items, generations, finals, behaviors, strict=True)):
        status: Status = "unlabelled"
        if final is None:
            status = "truncated"
        elif not final.strip():
            status = "empty"
        elif does.refusal and not (keep_labels and item.label):  # a reply that was judged right has answered
            status = "refused"
        elif keep_labels and item.label is not None:
            status = "right" if item.label else "wrong"
        elif generation.stop_reason != "eos" and (kind == "numeric" or not _SENTENCE.search(final)):
            status = "truncated"  # a short answer that rambles on past its first sentence has still been given
        elif item.answers or kind == "statements":
            waiting.append(i)
        said = bool(final and final.strip())
        looping = is_degenerate(generation.text if final is None else final)
        opening = form.opening if final is None and not form.opens(generation.text) else ""
        hedges = said and does.hedge
        readings.append(Reading(final, starts[i] or 0, status, status == "refused", hedges, looping, opening))
    grades = graders.grade([items[i] for i in waiting], kind, [finals[i] or "" for i in waiting])
    for i, grade in zip(waiting, grades, strict=True):
        status = "doubtful" if grade.doubt and graders.grader is None else "right" if grade.right else "wrong"
        readings[i] = replace(readings[i], status=status, doubt=grade.doubt)
    return readings


def label_warnings(task: Task, readings: Sequence[Reading], graders: Graders, cap: int) -> list[str]:
    """Why these replies' labels may mislead. `cap` is the most tokens that a reply could have."""
    counts, warnings = Counter(reading.status for reading in readings), list[str]()
    if counts["truncated"] > 0.1 * len(readings) and task.gradable:
        warnings.append(
            f"{counts['truncated']} of {len(readings)} replies were cut at {cap} tokens and are not graded. Raise "
            "--max-new-tokens."
        )
    if counts["doubtful"] > _MANY_DOUBTS * len(readings):
        doubts = Counter(reading.doubt for reading in readings if reading.doubt).most_common()
        reasons = "; ".join(f"{n} with {DOUBTS[doubt]}" for doubt, n in doubts)
        warnings.append(
            f"The rules cannot tell whether {counts['doubtful']} of {len(readings)} replies are right ({reasons}). "
            "Probes and monitors leave them out, and accuracy counts them as not right. Name a judge with "
            "--doubt-model, or export the run and label them: they come first."
        )
    elif graders.grader is None and any(item.label is None for item in task):
        warnings += filter(None, [long_answers_warning(task)])
    if counts["unlabelled"] and task.gradable:
        warnings.append(f"{counts['unlabelled']} replies have neither a label nor a reference answer.")
    return warnings
