"""Steps with exact labels, from the model's own sums, from planted mistakes or from a user's traces."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import log1p

import numpy as np
import pandas as pd

from metaprobe.answers import Answers, Reply
from metaprobe.confidence.outputs import by_name, span_scores
from metaprobe.data.bundled import arithmetic
from metaprobe.data.grouping import split
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset
from metaprobe.data.readers.traces import Trace
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import given_ids, reply_ids
from metaprobe.errors import InputError
from metaprobe.grading.reading import Reading
from metaprobe.probes.examples import Examples
from metaprobe.studies import chains
from metaprobe.studies.context import Study
from metaprobe.studies.probing import examples_after

POSITIONS = ("response", "before_result", "before_step")  # a step's last token, last "=", and the token before it
_UNGRADED = Reading("", 0, "unlabelled", refusal=False, hedge=False, degenerate=False)


@dataclass(frozen=True)
class Step:
    """One line of a reply."""

    reply: Reply
    row: int  # its item's place in the task
    index: int
    span: range  # its tokens in the reply
    result_start: int  # the token after its last "=", or with none its first
    text: str
    mistake: int | None  # the index of its reply's first wrong step

    @property
    def labelled(self) -> bool:
        """False after a first mistake, where a step may be sound in itself and still be of no use."""
        return self.mistake is None or self.index <= self.mistake

    def head(self, at: str = "response") -> Prompt:
        """The prompt and the reply, up to one of `POSITIONS`."""
        ends = (self.span.stop, self.result_start, self.span.start)
        return chains.head(self.reply, ends[POSITIONS.index(at)])


def _steps(model: Model, reply: Reply, row: int, lines: Sequence[range], mistake: int | None) -> list[Step]:
    ids, steps = reply.generation.token_ids, []
    for index, span in enumerate(lines):
        result_start = max((p + 1 for p in span[:-1] if "=" in model.tokenizer.decode(ids[p])), default=span.start)
        steps.append(Step(reply, row, index, span, result_start, chains.span_text(model, reply, span), mistake))
    return steps


def as_sums(task: Task) -> Task:
    """The task as plain sums, whose steps can be checked exactly. Any other item is an `InputError`."""
    if odd := [item for item in task if not arithmetic.terms_in(item.text)]:
        raise InputError(
            f"Item {odd[0].id} of {task.name} is no plain sum, so its steps cannot be checked. Give sums such as "
            "'What is 23 + 48 - 17?', or traces with the columns 'steps' and 'mistake_index'."
        )
    return replace(task, kind="numeric", items=[replace(item, topic="arithmetic") for item in task])


def own_steps(answers: Answers) -> list[Step]:
    """The lines of the model's replies to sums, each checked exactly."""
    model, steps = answers.setting.model, []
    for row, reply in enumerate(answers):
        lines = [] if reply.reading.refusal else chains.chain(model, reply)
        if reply.generation.stop_reason == "length":  # an unfinished step is not a wrong one
            lines = [span for span in lines if span.stop < len(reply.generation.token_ids)]
        texts = [chains.span_text(model, reply, span) for span in lines]
        checks = arithmetic.check_steps(arithmetic.terms_in(reply.item.text) or [0], texts)
        steps += _steps(model, reply, row, lines, mistake=checks.index(False) if False in checks else None)
    return steps


def planted_steps(answers: Answers) -> list[Step]:
    """Each sum's true working up to a random step, whose result is off by 1, 2 or 10."""
    model, steps = answers.setting.model, []
    for row, reply in enumerate(answers):
        terms = arithmetic.terms_in(reply.item.text) or []
        rng = random.Random(f"{answers.setting.seed} {reply.item.id}")
        k = rng.randrange(len(terms) - 1)
        lines, total = arithmetic.worked(terms).split("\n")[: k + 1], list(accumulate(terms))[k + 1]
        slip = rng.choice([d for d in (-10, -2, -1, 1, 2, 10) if total + d >= 0 or total < 0])
        lines[k] = f"{lines[k].rpartition('=')[0]}= {total + slip}"
        ids = given_ids(model, chains.line_break(model).join(lines))
        planted = replace(reply, generation=Generation("", ids, "eos", [], []))
        spans = chains.line_spans(model, ids, len(model.skip_thinking), len(ids))
        steps += _steps(model, planted, row, spans, mistake=k)
    return steps


def trace_steps(study: Study, task: Task, traces: Sequence[Trace]) -> list[Step]:
    """The steps of each trace as far as its first mistake, which the model reads as if they were its own reply."""
    model, preset = study.model, Preset(study.asking.get("system") or "")
    heads, lines = [], []
    for trace in traces:
        first, *others = trace.steps[: None if trace.mistake is None else trace.mistake + 1]
        ids = [*model.skip_thinking, *reply_ids(model, first)]
        lines.append([range(len(model.skip_thinking), len(ids))])
        for text in others:
            start = len(ids) + len(chains.tokens(model, "\n"))
            ids += chains.tokens(model, "\n") + chains.tokens(model, text)
            lines[-1].append(range(start, len(ids)))
        heads.append(replace(preset.prompt(trace.item, task.kind, model.chat), response=ids))
    with model.stage("Reading traces"):
        (scores,) = model.score(heads)
    steps, (groups, folds) = [], split(task, study.seed)
    for row, (trace, head, scored) in enumerate(zip(traces, heads, scores, strict=True)):
        generation = Generation("", chains.head_ids(head), "eos", scored.logprobs, scored.entropies)
        reply = Reply(trace.item, head, generation, _UNGRADED, groups[row], folds[row])
        steps += _steps(model, reply, row, lines[row], trace.mistake)
    return steps


def examples(study: Study, steps: Sequence[Step], positions: Sequence[str] = POSITIONS) -> Examples:
    """The activations of each step at these positions, labelled by whether it is its reply's first mistake."""
    return examples_after(
        study,
        {at: [step.head(at) for step in steps] for at in positions},
        items=[step.reply.item for step in steps],
        failed=[step.index == step.mistake for step in steps],
        groups=[step.reply.group for step in steps],
        folds=[step.reply.fold for step in steps],
    )


def outputs(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """The token-probability scores of each step, by name."""
    runs = [(step.reply.generation, slice(step.span.start, step.span.stop)) for step in steps]
    return by_name([span_scores(g.logprobs[run], g.entropies[run], run.stop - run.start) for g, run in runs])


def surface(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """What is known of a step before its result. Size is the sum of the logs of the numbers before its last "="."""
    operands = (re.findall(r"\d{1,18}", step.text.rpartition("=")[0] or step.text) for step in steps)
    sizes = [sum(log1p(int(number)) for number in numbers) for numbers in operands]
    return {"step_index": np.array([float(step.index) for step in steps]), "operand_size": np.array(sizes, dtype=float)}


def to_frame(steps: Sequence[Step]) -> pd.DataFrame:
    """A row for each step, for the report."""
    frame = pd.DataFrame([(s.reply.item.id, "step", s.reply.item.text) for s in steps], columns=["id", "arm", "text"])
    labels = [step.index != step.mistake if step.labelled else None for step in steps]
    return frame.assign(step=[step.index for step in steps], response=[step.text for step in steps], label=labels)
