"""Check 1: does a probe predict errors, or truth, beyond what the output and the text show?"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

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
from metaprobe.probes.crossfit import Candidate, Folds, Nested, Sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples, of_errors
from metaprobe.probes.select import sweep_examples
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.means import positive_mean
from metaprobe.stats.splits import assign_folds, merge_groups


def text_scores(folds: Folds, *fields: Sequence[str]) -> Nested:
    """The text-only classifier: logistic regression on the words and character n-grams of each field."""
    counters = (
        CountVectorizer(token_pattern=r"\w+|\W"),
        CountVectorizer(analyzer="char_wb", ngram_range=(2, 4)),
    )
    # The marks keep a field of empty texts from having no vocabulary.
    blocks = [counter.fit_transform([f"^{text}$" for text in texts]) for texts in fields for counter in counters]
    counts = sparse.hstack(blocks, format="csr", dtype=float)
    block_of = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])

    def scorer(train: np.ndarray) -> np.ndarray:
        seen = counts[train].getnnz(axis=0) > 0
        known = counts[:, seen]
        x = TfidfTransformer(sublinear_tf=True, norm=None).fit(known[train]).transform(known).tocoo()
        part = x.row * len(blocks) + block_of[seen][x.col]  # each block of each row is scaled to length one
        x.data /= np.sqrt(np.bincount(part, x.data**2))[part]
        x = x.tocsr()
        fitted = LogisticRegression(solver="liblinear", dual=True, random_state=0).fit(x[train], folds.labels[train])
        scores = fitted.decision_function(x)
        return np.asarray(scores - scores[train].mean())

    return folds.standardised(folds.fit(scorer))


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


def baseline_scores(answered: Answers, folds: Folds, extra: Mapping[str, np.ndarray]) -> dict[str, Nested]:
    items, replies = [reply.item for reply in answered], [reply.reading.final or "" for reply in answered]
    questions = [question_text(replace(item, context=None), answered.setting.task.kind) for item in items]
    fixed = {name: folds.fixed(scores) for name, scores in {**output_scores(answered), **extra}.items()}
    return fixed | {"text_only": text_scores(folds, questions, replies, *_passage_fields(items, replies))}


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
        CrossFittedProbe(split, swept, baseline_scores(answers.answered, split.folds, extra or {}))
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
    return CrossFittedProbe(examples, swept, baseline_scores(answers.answered, examples.folds, {}))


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
    baselines["text_only"] = text_scores(examples.folds, texts, *_passage_fields(items, texts))
    signal = CrossFittedProbe.of(examples, places, layers=layers).beside(baselines)
    return signal, signal.findings("predicts_truth") | findings
