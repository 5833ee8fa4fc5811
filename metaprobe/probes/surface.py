"""What can be told of an item with no model: from its words, its length, its numbers and its topic."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import log1p

import numpy as np
from scipy import sparse
from scipy.special import logit
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge

from metaprobe.data.items import Item
from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.stats.splits import FOLDS

_COMMON = 5  # texts that must hold a word or an n-gram, for an imitation to use it
_PENALTY = 10.0


@dataclass(frozen=True, eq=False)
class Surface:
    """The baselines that need no model, for some items and labels."""

    folds: Folds
    scores: dict[str, Nested]
    features: sparse.csr_matrix

    @classmethod
    def of(cls, folds: Folds, items: Sequence[Item], *fields: Sequence[str]) -> "Surface":
        """From the `items`' topics, and from each of the `fields`, such as their questions and their replies."""
        sizes = {}
        for i, texts in enumerate(fields):
            numbers = [[log1p(int(number)) for number in re.findall(r"\d{1,18}", text)] or [0.0] for text in texts]
            sizes[f"length.{i}"] = [log1p(len(text)) for text in texts]
            sizes[f"minus_signs.{i}"] = [text.count("-") for text in texts]
            sizes |= {f"largest_number.{i}": [*map(max, numbers)], f"all_numbers.{i}": [*map(sum, numbers)]}
        varying = {name: (np.array(x) - np.mean(x)) / np.std(x) for name, x in sizes.items() if np.ptp(x)}
        scores = {name: folds.fixed(x) for name, x in varying.items()} | topic_scores(folds, items)
        counts = sparse.hstack(_counts([*fields, [item.topic or "" for item in items]]), format="csr", dtype=float)
        common = counts[:, counts.getnnz(axis=0) >= min(_COMMON, len(items))]
        features = sparse.hstack([common, *(x[:, None] for x in varying.values())], format="csr")
        return cls(folds, scores | {"text_only": text_scores(folds, *fields)}, features)

    def imitation(self, score: Nested) -> Nested:
        """The `score` as a regression on the text predicts it, out of fold.

        A classifier learns the text poorly from a few hundred noisy labels, so a score that only reads the text would
        add to it. That score is itself an easy thing to learn.
        """
        folds, imitated = self.folds.folds, np.empty(score.shape)
        for outer, own in product(range(FOLDS), repeat=2):
            train = (folds != outer) & (folds != own)
            fitted = Ridge(_PENALTY, solver="lsqr", tol=1e-3).fit(self.features[train], score[outer, train])
            imitated[outer, folds == own] = fitted.predict(self.features[folds == own])
        return imitated

    def against(self, score: Nested) -> dict[str, Nested]:
        """The baselines for this `score`, its imitation among them."""
        return self.scores | {"imitation": self.imitation(score)}


def _counts(fields: Sequence[Sequence[str]]) -> list[sparse.csr_matrix]:
    """For each field, the counts of its words, then those of its character n-grams."""
    counters = CountVectorizer(token_pattern=r"\w+|\W"), CountVectorizer(analyzer="char_wb", ngram_range=(2, 4))
    # The marks keep a field of empty texts from having no vocabulary.
    return [counter.fit_transform([f"^{text}$" for text in texts]) for texts in fields for counter in counters]


def text_scores(folds: Folds, *fields: Sequence[str]) -> Nested:
    """The text-only classifier: logistic regression on the words and character n-grams of each field."""
    blocks = _counts(fields)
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


def topic_scores(folds: Folds, items: Sequence[Item]) -> dict[str, Nested]:
    """The baseline "topic", where there are several: the log-odds of a positive label among the topic's other items."""
    names, codes = np.unique([item.topic or "" for item in items], return_inverse=True)
    if len(names) < 2:
        return {}

    def scorer(train: np.ndarray) -> np.ndarray:
        overall = folds.labels[train].mean()
        positives, counts = (np.bincount(codes, train * weights) for weights in (folds.labels, 1))
        # Each topic starts with two items' worth of the overall rate.
        return np.asarray(logit((positives + 2 * overall) / (counts + 2))[codes] - logit(overall))

    return {"topic": folds.fit(scorer)}
