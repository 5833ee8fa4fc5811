"""A probe stacked with the output baselines, and calibrated: from one activation and a few token scores to a chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression

from metaprobe.confidence.outputs import LABELS
from metaprobe.probes.crossfit import Sweep
from metaprobe.probes.examples import Examples
from metaprobe.probes.probe import Scorer
from metaprobe.probes.select import fit_scorer

Outputs = Mapping[str, np.ndarray]  # some of `LABELS`, for each item


@dataclass(frozen=True, eq=False)
class Detector(Scorer):
    """The log-odds of error are the activation's score, plus each output score times its entry in `stack`."""

    stack: Mapping[str, float] = field(repr=False)

    def chance(self, reading: float, outputs: Sequence[float]) -> float:
        """For one item, in plain Python: this runs for every row at every token."""
        logit = reading + sum(self.stack.get(name, 0.0) * x for name, x in zip(LABELS, outputs, strict=True))
        return 0.5 + 0.5 * math.tanh(logit / 2) if logit > -30 else math.exp(logit)

    def chances(self, examples: Examples, outputs: Outputs) -> Float[np.ndarray, " item"]:
        readings = self.read(examples.read(self.at, self.layer))
        columns = [outputs[name] if name in self.stack else np.zeros(len(readings)) for name in LABELS]
        return np.array([self.chance(reading, row) for reading, *row in zip(readings, *columns, strict=True)])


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
