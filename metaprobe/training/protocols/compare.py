"""Before and after, for any adapter: was a signal made, or one that was there connected? Nothing is trained."""

from dataclasses import replace
from typing import Annotated, Any

from metaprobe.confidence.prompt import DECISION, PERCENTAGE
from metaprobe.errors import InputError
from metaprobe.report.builder import ResultBuilder
from metaprobe.studies.context import Study, at_least, one_of
from metaprobe.training import changes
from metaprobe.training.adapters import open_trained
from metaprobe.training.assessed import Assessed, Attempts, training_task

CHECKS = changes.CHECKS
_SIZE = 900


def run(
    request: Study,
    *,
    adapter: Annotated[
        Any, "A PEFT adapter, a fine-tuned model, or the run that holds one. --model is its base."
    ] = None,
    words: Annotated[str, "Ask for a 'decision', Yes or No, or for a 'percentage'."] = "decision",
    analysis: Annotated[int, "The cap on a line of analysis before a decision, if it was trained to write one."] = 0,
    attempts: Attempts = 5,
) -> ResultBuilder:
    if adapter is None:
        raise InputError("Give --adapter, the trained model, and --model, its base.")
    one_of("words", words, ["decision", "percentage"])
    at_least(0, analysis=analysis)
    if analysis and words != "decision":
        raise InputError("--analysis goes with --words decision.")
    task = training_task(request, "facts", _SIZE, attempts)
    trained, notes = open_trained(request, adapter)
    voice = replace(DECISION if words == "decision" else PERCENTAGE, analysis=analysis)
    with request.model.remembering():
        before = Assessed.of(request.model, request.answer(task), voice, attempts)
    parts = request.begin(before.answers)
    parts.provenance["adapter"] = trained.name
    parts.warnings += [
        *notes,
        "These figures hold only if the adapter was not trained on the held-out items. For one from `metaprobe train`, "
        "give the same --data, --limit and --seed, or other data.",
    ]
    changes.look_inside(parts, before, before.again(trained))
    return parts
