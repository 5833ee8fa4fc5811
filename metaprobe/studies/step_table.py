"""Steps with exact labels, from the model's own sums, from planted mistakes or from a user's traces."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import log1p

import numpy as np

from metaprobe.answers import Answers, Place, reply_ids
from metaprobe.confidence.outputs import by_name, span_scores
from metaprobe.data.bundled import arithmetic
from metaprobe.data.grouping import split
from metaprobe.data.items import Item, Task
from metaprobe.data.prompts import Preset
from metaprobe.data.readers.traces import Trace
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.monitor.spans import after, spans, step_breaks
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import inside, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.studies.chains import chain, line_break, said, tokens


@dataclass(frozen=True)
class Step:
    item: Item
    row: int  # its item's place in the task
    group: int
    fold: int
    prompt: Prompt
    reply: Sequence[int]
    span: range
    index: int
    text: str
    mistake: int | None  # the index of its reply's first wrong step
    outputs: Sequence[float] = ()

    @property
    def counted(self) -> bool:
        """After a first mistake, a step may be sound in itself and still be of no use, so it gets no label."""
        return self.mistake is None or self.index <= self.mistake

    def ends(self, model: Model) -> dict[Place, int]:
        """How many tokens of the reply precede each reading. The reply's text alone decides."""
        equals = [p + 1 for p in self.span[:-1] if "=" in model.tokenizer.decode(self.reply[p])]
        return {
            "response": self.span.stop,
            "before_result": max(equals, default=self.span.start),
            "before_step": self.span.start,
        }


def own_steps(answers: Answers) -> list[Step]:
    model, found = answers.setting.model, []
    for row, reply in enumerate(answers):
        lines, g = chain(model, reply), reply.generation
        cut = g.stop_reason == "length" and bool(lines) and lines[-1].stop == len(g.token_ids)
        lines = [] if reply.reading.refusal else lines[: len(lines) - cut]  # an unfinished step is not a wrong one
        texts = [said(model, reply, span) for span in lines]
        checks = arithmetic.check_steps(arithmetic.terms_in(reply.item.text) or [0], texts)
        mistake = checks.index(False) if False in checks else None
        about = (reply.item, row, reply.group, reply.fold, reply.prompt, g.token_ids)
        found += [
            Step(*about, span, i, text, mistake, _outputs(g.logprobs, g.entropies, span))
            for i, (span, text) in enumerate(zip(lines, texts, strict=True))
        ]
    return found


def planted_steps(answers: Answers) -> list[Step]:
    """Each problem's true working up to a random step, whose result is off by a little or by ten."""
    model, found = answers.setting.model, []
    for row, reply in enumerate(answers):
        terms, rng = (
            arithmetic.terms_in(reply.item.text) or [],
            random.Random(f"{answers.setting.seed} {reply.item.id}"),
        )
        k = rng.randrange(len(terms) - 1)
        lines, total = arithmetic.worked(terms).split("\n")[: k + 1], list(accumulate(terms))[k + 1]
        slip = rng.choice([d for d in (-10, -2, -1, 1, 2, 10) if total + d >= 0 or total < 0])
        lines[k] = f"{lines[k].rpartition('=')[0]}= {total + slip}"
        ids = reply_ids(model, line_break(model).join(lines))
        about = (reply.item, row, reply.group, reply.fold, reply.prompt, ids)
        found += [Step(*about, span, i, lines[i], k) for i, span in enumerate(spans(ids, step_breaks(model)))]
    return found


def trace_steps(model: Model, task: Task, traces: Sequence[Trace], preset: Preset, seed: int) -> list[Step]:
    """The model reads each trace as if it were its own reply, as far as the first mistake."""
    found: list[list[Step]] = []
    for row, (trace, group, fold) in enumerate(zip(traces, *split(task, seed), strict=True)):
        prompt, ids, own = Prompt(preset.content(trace.item.text, model.chat)), list[int](), []
        for i, text in enumerate(trace.steps[: None if trace.mistake is None else trace.mistake + 1]):
            ids += tokens(model, "\n") * bool(i)
            start, ids = len(ids), ids + (tokens(model, text) if i else reply_ids(model, text))
            own.append(Step(trace.item, row, group, fold, prompt, (), range(start, len(ids)), i, text, trace.mistake))
        found.append([replace(step, reply=ids) for step in own])
    with model.stage("Reading traces"):
        (scored,) = model.score([replace(own[0].prompt, response=own[0].reply) for own in found])
    pairs = zip(found, scored, strict=True)
    return [replace(step, outputs=_outputs(s.logprobs, s.entropies, step.span)) for own, s in pairs for step in own]


def _outputs(logprobs: Sequence[float], entropies: Sequence[float], span: range) -> list[float]:
    return span_scores(logprobs[span.start : span.stop], entropies[span.start : span.stop], len(span))


def examples(model: Model, steps: Sequence[Step], places: Sequence[Place], seed: int) -> Examples:
    ends = [step.ends(model) for step in steps]
    heads = [(step.prompt, step.reply[: own[at]]) for at in places for step, own in zip(steps, ends, strict=True)]
    with model.stage("Reading steps"):
        states = after(model, heads, some_layers(model), "resid_post")
    rows = {at: range(i * len(steps), (i + 1) * len(steps)) for i, at in enumerate(places)}
    folds = Folds(np.array([s.index == s.mistake for s in steps], dtype=bool), np.array([s.fold for s in steps]))
    return inside(model, states, rows, [s.item for s in steps], folds, np.array([s.group for s in steps]), seed)


def outputs(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    return by_name([step.outputs for step in steps])


def surface(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """What is known of a step before its result. Size is the sum of the logs of the numbers before its last "="."""
    operands = (re.findall(r"\d{1,18}", step.text.rpartition("=")[0] or step.text) for step in steps)
    sizes = [sum(log1p(int(number)) for number in own) for own in operands]
    return {"step_index": np.array([float(step.index) for step in steps]), "operand_size": np.array(sizes, dtype=float)}
