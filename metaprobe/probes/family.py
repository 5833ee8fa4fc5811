"""Every kind of probe, fitted where each fold's sweep chose, so that it can score other items too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from metaprobe import stats
from metaprobe.answers import Place
from metaprobe.data.items import Item
from metaprobe.probes.crossfit import FEWEST_PER_CLASS, Candidate, Sweep
from metaprobe.probes.estimators import MassMeanProbe, MLPProbe, TTPDProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import fit_at
from metaprobe.stats.estimate import Estimate

METHODS = {
    "logistic": "logistic",
    "mass_mean": "mass-mean",
    "whitened": "mass-mean, whitened",
    "ttpd": "TTPD",
    "mlp": "MLP (non-linear)",
}
_NEGATION = re.compile(r"\b(?:not|no|never|cannot)\b|n['’]t\b")


def negated(items: Sequence[Item]) -> np.ndarray:
    """As the data marks it, else by an English word of negation."""
    return np.array([bool(_NEGATION.search(i.text)) if i.negated is None else i.negated for i in items], dtype=bool)


def ttpd_skip_reason(examples: Examples) -> str | None:
    cells = np.bincount(2 * negated(examples.items) + examples.labels, minlength=4)
    polarity, folds = negated(examples.items), examples.folds.folds
    if cells.min() >= FEWEST_PER_CLASS and all(len(set(polarity[folds != k])) == 2 for k in set(folds)):
        return None
    return (
        "TTPD learns from true and false statements that are affirmed, and from some that are negated. "
        "Give both kinds, as in --data statements,negations."
    )


@dataclass(frozen=True, eq=False)
class Fitted:
    """For each fold, an estimator that saw none of it, and where it reads."""

    places: Sequence[Candidate]
    estimators: Sequence[Any]

    def logits(self, examples: Examples) -> Float[np.ndarray, "fold item"]:
        pairs = zip(self.places, self.estimators, strict=True)
        return np.stack([e.decision_function(examples.read(c.at, c.layer).numpy()) for c, e in pairs])

    def assess(self, examples: Examples, folds: np.ndarray) -> tuple[np.ndarray, Estimate, Estimate]:
        """Each item's score from its own fold's estimator, their AUROC, and the accuracy at the fitted threshold.

        Estimators differ in scale, and on other data in offset, so each is standardised first. No label enters that.
        """
        logits, own = self.logits(examples), (folds, np.arange(len(folds)))
        scores = ((logits - logits.mean(1, keepdims=True)) / np.maximum(logits.std(1, keepdims=True), 1e-12))[own]
        accuracy = stats.rate((logits[own] > 0) == examples.labels, examples.groups)
        return scores, stats.auroc(examples.labels, scores, examples.groups), accuracy


def fit_folds(
    examples: Examples, swept: Sweep, method: str | None = None, places: Sequence[Place] | None = None
) -> Fitted:
    """With no `method`, each fold's best. Those that the sweep does not hold read where its logistic probe does."""
    kinds = {None: ("logistic", "mass_mean"), "mass_mean": ("mass_mean",)}.get(method, ("logistic",))
    best = swept.best(lambda c: c.method in kinds and (places is None or c.at in places))
    chosen = [swept.candidates[i] for i in best]
    return Fitted(chosen, [_fit(examples, method, c, examples.folds.folds != k) for k, c in enumerate(chosen)])


def _fit(examples: Examples, method: str | None, candidate: Candidate, train: np.ndarray) -> Any:
    if method in (None, "logistic", "mass_mean"):
        return fit_at(examples, candidate, train)
    x, y = examples.read(candidate.at, candidate.layer).numpy()[train], examples.labels[train]
    if method == "ttpd":
        topics = np.array([item.topic or "" for item in examples.items])
        return TTPDProbe().fit(x, y, negated(examples.items)[train], topics[train])
    return (MLPProbe(random_state=examples.seed) if method == "mlp" else MassMeanProbe(whiten=True)).fit(x, y)
