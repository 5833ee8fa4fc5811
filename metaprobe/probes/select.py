"""Fitting: the sweep over positions and layers, the candidate that it chose, and the direction to keep."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from metaprobe.answers import Place
from metaprobe.direction import Direction, class_difference
from metaprobe.engine.model import Model
from metaprobe.probes.contract import Classifier, estimator_name, estimator_scores, fit_copy, linear_form
from metaprobe.probes.crossfit import Candidate, Folds, Sweep, sweep
from metaprobe.probes.estimators import LogisticProbe, MassMeanProbe, TTPDProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.probe import Detector, Outputs, Scorer
from metaprobe.stats.estimate import SMALLEST_EFFECT, widen
from metaprobe.stats.ranks import auroc
from metaprobe.stats.splits import FOLDS, TEST

REPLY_PLACES = ("answer", "response")
_PLATEAU = (0.01, SMALLEST_EFFECT["auroc"])
_DEPTHS = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875)


def some_layers(model: Model) -> list[int]:
    """Six layers, spread over the model. Neighbours read much alike, and all would take longer than the model does."""
    return sorted({int(depth * model.n_layers) for depth in _DEPTHS})


def layers_to_probe(
    model: Model, layers: int | Sequence[int] | None, site: str, estimator: Classifier
) -> Sequence[int]:
    """By default all, or six for a user's estimator, which is fitted 15 times at each layer and position."""
    thinned = layers is None and estimator is not None and model.n_layers > len(_DEPTHS)
    return model.layers(some_layers(model) if thinned else layers, site)


def sweep_examples(
    examples: Examples, places: Sequence[Place], layers: Sequence[int], splits: Sequence[Folds] | None = None
) -> list[Sweep]:
    """A sweep under each of `splits`, by default under the examples' own labels and folds."""
    splits = [examples.folds] if splits is None else splits
    for at in places:
        examples.read(at, layers[0])  # any capture comes first, with a progress bar of its own
    steps = len(places) * len(layers)
    size = len(examples.items) * examples.model.width * len(splits)
    if examples.estimator is None:
        with examples.model.bar("Fitting probes", steps, seconds=steps * size / 5e6) as advance:
            return sweep(examples.read, places, layers, splits, advance)
    candidates = [Candidate(at, layer, estimator_name(examples.estimator)) for at in places for layer in layers]
    with examples.model.bar("Fitting probes", steps * len(splits), seconds=steps * size / 1e5) as advance:
        # One fit at a time: liblinear and libsvm share one random generator among threads.
        scores = np.empty((len(splits), len(candidates), FOLDS, len(examples.items)))
        for (i, split), (j, candidate) in product(enumerate(splits), enumerate(candidates)):
            scores[i, j] = split.fit(partial(scores_at, replace(examples, folds=split), candidate))
            advance(1)
    return [Sweep.of(split, candidates, nested) for split, nested in zip(splits, scores, strict=True)]


def fit_at(examples: Examples, candidate: Candidate, train: np.ndarray) -> Classifier:
    """The examples' estimator, or else the candidate's built-in one, fitted on the items that `train` marks."""
    estimator, fit_params = examples.estimator, {}
    if estimator is None:
        estimator = MassMeanProbe() if candidate.c is None else LogisticProbe(candidate.c)
    elif isinstance(estimator, TTPDProbe):
        topics = np.array([item.topic or "" for item in examples.items])
        fit_params = {"negated": examples.negated[train], "datasets": topics[train]}
    x = examples.read(candidate.at, candidate.layer).numpy()
    return fit_copy(estimator, x[train], examples.labels[train], examples.seed, **fit_params)


def scores_at(examples: Examples, candidate: Candidate, train: np.ndarray) -> np.ndarray:
    """What that fit gives to every item."""
    return estimator_scores(fit_at(examples, candidate, train), examples.read(candidate.at, candidate.layer).numpy())


def fit_scorer(examples: Examples, chosen: Candidate, train: np.ndarray) -> Scorer:
    """A fit that scores on the sweep's scale, so that whatever was fitted to the sweep's scores carries over."""
    fitted = fit_at(examples, chosen, train)
    x = examples.read(chosen.at, chosen.layer).numpy()[train].astype(float)
    scorer = partial(Scorer, layer=chosen.layer, at=chosen.at, site=examples.site, width=x.shape[1])
    if examples.estimator is None:
        scores = x @ fitted.coef_[0]
        scale = max(scores.std(), 1e-20) if chosen.c is None else 1.0
        return scorer(torch.from_numpy(fitted.coef_[0] / scale), float(-scores.mean() / scale))
    if linear := linear_form(fitted, x):
        return scorer(torch.from_numpy(linear[0]), linear[1], estimator=fitted)
    return scorer(None, 0.0, estimator=fitted)


def fit_detector(
    examples: Examples, swept: Sweep, outputs: Outputs, left_out: int | None
) -> tuple[Detector, np.ndarray]:
    """Chosen, fitted and calibrated without the fold `left_out`. Also the out-of-fold chances of the items it saw."""
    train = examples.folds.folds != left_out
    if left_out is None:
        best = int(swept.validation.mean(1).argmax())
        scores = examples.folds.held_out(swept.scores[best])
    else:
        best = swept.best()[left_out]
        scores = swept.scores[best, left_out]
    x = np.stack([scores, *outputs.values()], axis=1)[train].astype(float)
    centre, scale = x.mean(0), np.where(np.ptp(x, axis=0) > 1e-6, x.std(0), np.inf)
    combiner = LogisticRegression().fit((x - centre) / scale, examples.labels[train])
    slopes = combiner.coef_[0] / scale
    intercept = float(combiner.intercept_[0] - slopes @ centre)
    scorer = fit_scorer(examples, swept.candidates[best], train).rescaled(float(slopes[0]), intercept)
    detector = Detector(**vars(scorer), stack=dict(zip(outputs, slopes[1:].tolist(), strict=True)))
    return detector, combiner.predict_proba((x - centre) / scale)[:, 1]


def choose_direction(examples: Examples, swept: Sweep, places: Sequence[Place]) -> Direction | None:
    """The difference of class means outside the test fold, at a position and layer chosen by probe fit alone."""
    usable = [i for i, c in enumerate(swept.candidates) if c.at in places]
    # An edit in the last fifth of the layers has little left to act through (Arditi et al.).
    usable = [i for i in usable if swept.candidates[i].layer < int(0.8 * examples.model.n_layers)] or usable
    if not usable:
        return None
    # Editing the whole question leaves the random-position control nowhere to go, so it must win clearly.
    handicap = {"question": SMALLEST_EFFECT["auroc"]}
    fits = {swept.candidates[i]: swept.validation[i, TEST] for i in usable}
    if examples.target == "truth":  # a logistic probe reads truth well before the class means part
        fits = {c: fit for c, fit in fits.items() if c.method != "logistic"}
    best = max(fits, key=lambda c: fits[c] - handicap.get(str(c.at), 0))
    # A signal stays readable long after later tokens have read it, and then an edit comes too late. Along that plateau
    # the best fit is a matter of chance, so take the layer where it begins. A late start gets a second, looser look.
    for slack in _PLATEAU:
        chosen = min((c for c in fits if c.at == best.at and fits[c] >= fits[best] - slack), key=lambda c: c.layer)
        if chosen.layer < examples.model.n_layers / 2:
            break
    train = examples.folds.folds != TEST
    x, labels = examples.read(chosen.at, chosen.layer)[train], examples.labels[train]
    if (vector := class_difference(x, labels)) is None:
        return None  # every item has the same activation there
    # Unless the winner's fit is far beyond what choosing among noise gives, its controls get as many tries as it had.
    groups, scores = examples.groups[train], swept.scores[swept.candidates.index(best), TEST, train]
    clear = (widen(auroc(labels, scores, groups), 2).low or 0) > 0.5
    tries = 1 if clear else len({(c.at, c.layer) for c in fits})
    direction = Direction(vector, chosen.layer, chosen.at, examples.site, examples.model.name, examples.target)
    direction = replace(direction, fitted_on=examples.fitted_on, fingerprint=examples.fingerprint)
    return direction.measured(x, labels, examples.seed, groups, tries)
