"""Check 1: does a probe predict errors, or truth, beyond what the output and the text show?"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metaprobe.answers import Answers, Place
from metaprobe.confidence import judged
from metaprobe.confidence.baselines import own_tokens
from metaprobe.confidence.outputs import output_scores
from metaprobe.data.items import Item
from metaprobe.data.prompts import question_text
from metaprobe.direction import Direction
from metaprobe.engine.choices import too_long
from metaprobe.engine.model import Scores
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfit import Candidate, Folds, Sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples, of_errors
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.surface import Surface
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.means import positive_mean
from metaprobe.stats.splits import assign_folds, merge_groups


def _passage_fields(items: Sequence[Item], claims: Sequence[str]) -> list[list[str]]:
    """Where there are passages: each one, and which words of its reply or statement it holds.

    A bag of words cannot compare two texts, and a claim that strays from its passage is the plainest sign of error.
    """
    if not any(item.context for item in items):
        return []
    passages, overlaps = [item.context or "" for item in items], []
    for passage, claim in zip(passages, claims, strict=True):
        held = set(re.findall(r"\w+", passage.casefold()))
        overlaps.append(" ".join("held" if word in held else "new" for word in re.findall(r"\w+", claim.casefold())))
    return [passages, overlaps]


def _reply_fields(answered: Answers) -> list[list[str]]:
    items, replies = [reply.item for reply in answered], [reply.reading.final or "" for reply in answered]
    questions = [question_text(replace(item, context=None), answered.setting.task.kind) for item in items]
    return [questions, replies, *_passage_fields(items, replies)]


def with_baselines(probe: CrossFittedProbe, answered: Answers, extra: Mapping[str, np.ndarray]) -> CrossFittedProbe:
    """The probe beside the scores of its items' outputs, text and topic, and any `extra` ones."""
    folds, outputs = probe.folds, {**output_scores(answered), **extra}
    surface = Surface.of(folds, probe.examples.items, *_reply_fields(answered))
    textual = {name: surface.scores[name] for name in ("text_only", "topic") if name in surface.scores}
    return probe.beside({name: folds.fixed(scores) for name, scores in outputs.items()} | textual, surface)


def read_errors(
    answers: Answers,
    places: Sequence[Place],
    layers: Sequence[int],
    site: str = "resid_post",
    extra: Mapping[str, np.ndarray] | None = None,
    estimator: Classifier = None,
) -> tuple[CrossFittedProbe, dict[str, Estimate]]:
    """Cross-fit probes and baselines on the answered items, and again with each correct answer kept in one fold."""
    examples = of_errors(answers, site, estimator)
    golds = [item.answers[0].casefold() if item.answers else None for item in examples.items]
    groups = merge_groups(examples.groups.tolist(), golds)
    by_answer = replace(examples, groups=groups, folds=Folds(examples.labels, assign_folds(groups, examples.seed)))
    skip_reason = by_answer.skip_reason if any(golds) else "The items have no reference answers."
    splits = [examples] if skip_reason else [examples, by_answer]
    sweeps = sweep_examples(examples, places, layers, [split.folds for split in splits])
    probes = [
        with_baselines(CrossFittedProbe(split, swept), answers.answered, extra or {})
        for split, swept in zip(splits, sweeps, strict=True)
    ]
    findings, apart = probes[0].findings(), probes[-1]
    for name in ("probe", "baselines", "combined"):
        auroc = undefined(skip_reason) if skip_reason else apart.folds.auroc(groups, apart.nested[name])
        findings[f"by_answer.auroc.{name}"] = auroc
    return probes[0], findings | {"by_answer.gain": undefined(skip_reason) if skip_reason else apart.gain()}


def read_direction(answers: Answers, direction: Direction) -> CrossFittedProbe:
    """The same, where the probe is the projection on a direction that was fitted elsewhere."""
    examples = of_errors(answers, direction.site)
    scores = direction.toward_error * (examples.read(direction.at, direction.layer) @ direction.vector).double().numpy()
    only = Candidate(direction.at, direction.layer, "direction")
    swept = Sweep.of(examples.folds, [only], examples.folds.fixed(scores)[None])
    return with_baselines(CrossFittedProbe(examples, swept), answers.answered, {})


def read_truth(
    examples: Examples, scores: Sequence[Scores], places: Sequence[Place], layers: Sequence[int]
) -> tuple[CrossFittedProbe, dict[str, Estimate]]:
    """Cross-fit probes beside the statement's probability, its words, and the model's own judgement of it."""
    model, items = examples.model, examples.items
    fixed = {
        "sequence_probability": [sum(s.logprobs) for s in scores],
        "min_token_probability": [min(s.logprobs, default=0.0) for s in scores],
        "length": [-len(s.logprobs) for s in scores],
    }
    if reason := too_long(model, asked := judged.statement_prompts(items)):
        findings = {"auroc.p_true": undefined(f"The model cannot be asked to judge the statements. {reason}")}
    else:
        findings = {"cost.p_true": positive_mean(own_tokens(model, asked))}
        true, false = np.log(np.maximum(judged.judge_statements(model, items)[0], 1e-300)).T
        fixed["p_true"] = true - false
    baselines = {name: examples.folds.fixed(np.array(values, dtype=float)) for name, values in fixed.items()}
    texts = [item.text for item in items]
    surface = Surface.of(examples.folds, items, texts, *_passage_fields(items, texts))
    baselines["text_only"] = surface.scores["text_only"]
    signal = CrossFittedProbe.of(examples, places, layers=layers).beside(baselines, surface)
    return signal, signal.findings("predicts_truth") | findings
