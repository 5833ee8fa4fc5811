"""The probe and direction that are kept. They are fitted and chosen without the test fold."""

from collections.abc import Sequence

import numpy as np
import torch

from metaprobe.answers import Place
from metaprobe.data.grouping import fingerprints
from metaprobe.direction import Direction, mean_difference
from metaprobe.probes.calibrate import platt
from metaprobe.probes.crossfit import Candidate, Folds, Sweep, sweep
from metaprobe.probes.estimators import LogisticProbe, MassMeanProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.probe import Probe
from metaprobe.stats.estimate import SMALLEST_EFFECT, widen
from metaprobe.stats.ranks import auroc
from metaprobe.stats.splits import TEST

REPLY_PLACES = ("answer", "response")
_PLATEAU = (0.01, SMALLEST_EFFECT["auroc"])


def sweep_examples(
    examples: Examples, places: Sequence[Place], layers: Sequence[int], splits: Sequence[Folds] | None = None
) -> list[Sweep]:
    """A sweep under each of `splits`, by default under the examples' own labels and folds."""
    splits = [examples.folds] if splits is None else splits
    for at in places:
        examples.read(at, layers[0])  # any capture comes first, with a progress bar of its own
    steps = len(places) * len(layers)
    size = len(examples.items) * examples.model.width * len(splits)
    with examples.model.bar("Fitting probes", steps, seconds=steps * size / 5e6) as advance:
        return sweep(examples.read, places, layers, splits, advance)


def fit_at(examples: Examples, candidate: Candidate, train: np.ndarray) -> LogisticProbe | MassMeanProbe:
    estimator = MassMeanProbe() if candidate.c is None else LogisticProbe(candidate.c)
    return estimator.fit(examples.read(candidate.at, candidate.layer).numpy()[train], examples.labels[train])


def centred_fit(examples: Examples, chosen: Candidate, train: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and an offset that score on the sweep's scale, so that whatever is fitted to its scores carries over."""
    weights = fit_at(examples, chosen, train).coef_[0]
    scores = examples.read(chosen.at, chosen.layer).numpy()[train].astype(float) @ weights
    scale = max(scores.std(), 1e-20) if chosen.c is None else 1.0
    return weights / scale, float(-scores.mean() / scale)


def final_probe(examples: Examples, swept: Sweep, edit_places: Sequence[Place]) -> Probe:
    best = swept.best()[TEST]
    chosen, train = swept.candidates[best], examples.folds.folds != TEST
    weights, offset = centred_fit(examples, chosen, train)
    slope, intercept = platt(swept.scores[best, TEST, train], examples.labels[train])
    about = (chosen.layer, chosen.at, examples.site, chosen.method, examples.model.name, examples.target)
    direction = choose_direction(examples, swept, [at for at in edit_places if at not in REPLY_PLACES])
    return Probe(torch.from_numpy(slope * weights), intercept + slope * offset, *about, direction)


def choose_direction(examples: Examples, swept: Sweep, places: Sequence[Place]) -> Direction | None:
    """Its place and layer come from probe fit alone; no effect on behaviour has been seen."""
    usable = [i for i, c in enumerate(swept.candidates) if c.at in places]
    # An edit in the last fifth of the layers has little left to act through (Arditi et al.).
    usable = [i for i in usable if swept.candidates[i].layer < int(0.8 * examples.model.n_layers)] or usable
    if not usable:
        return None
    # Editing the whole question leaves the random-position control nowhere to go, so it must win clearly.
    handicap = {"question": SMALLEST_EFFECT["auroc"]}
    fits = {swept.candidates[i]: swept.validation[i, TEST] for i in usable}
    if examples.target == "truth":  # a logistic probe reads truth well before the class means part
        fits = {c: fit for c, fit in fits.items() if c.method == "mass_mean"}
    best = max(fits, key=lambda c: fits[c] - handicap.get(str(c.at), 0))
    # A signal stays readable long after later tokens have read it, and then an edit comes too late. Along that plateau
    # the best fit is a matter of chance, so take the layer where it begins. A late start gets a second, looser look.
    for slack in _PLATEAU:
        chosen = min((c for c in fits if c.at == best.at and fits[c] >= fits[best] - slack), key=lambda c: c.layer)
        if chosen.layer < examples.model.n_layers / 2:
            break
    train = examples.folds.folds != TEST
    x, labels = examples.read(chosen.at, chosen.layer)[train], examples.labels[train]
    if not (vector := mean_difference(x, labels)).norm() > 1e-6 * x.norm(dim=1).mean():
        return None  # every item has the same activation there
    # Refused items count as seen too, or a later test on the same data would hold all of them and few answers.
    seen = fingerprints([*examples.set_aside, *(i for i, used in zip(examples.items, train, strict=True) if used)])
    about = (chosen.layer, chosen.at, examples.site, examples.model.name, examples.target)
    # Unless the winner's fit is far beyond what choosing among noise gives, its controls get as many tries as it had.
    groups, scores = examples.groups[train], swept.scores[swept.candidates.index(best), TEST, train]
    clear = (widen(auroc(labels, scores, groups), 2).low or 0) > 0.5
    tries = 1 if clear else len({(c.at, c.layer) for c in fits})
    return Direction(vector, *about, fitted_on=seen).measured(x, labels, examples.seed, groups, tries)
