"""A probe stacked with the output baselines, and calibrated: from one activation and a few token scores to a chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from metaprobe.answers import Place
from metaprobe.confidence.outputs import LABELS
from metaprobe.probes.crossfit import Sweep
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import centred_fit

Outputs = Mapping[str, np.ndarray]  # some of `LABELS`, for each item


@dataclass(frozen=True, eq=False)
class Detector:
    """The log-odds of error are `activation @ weights + bias`, plus each output score times its entry in `stack`."""

    weights: Float[Tensor, " width"] = field(repr=False)
    bias: float = field(repr=False)
    stack: Mapping[str, float] = field(repr=False)
    layer: int
    at: Place
    site: str

    def read(self, activations: Float[Tensor, "item width"]) -> Float[np.ndarray, " item"]:
        return (activations.double() @ self.weights + self.bias).numpy()

    def chance(self, reading: float, outputs: Sequence[float]) -> float:
        """For one item, in plain Python: this runs for every row at every token."""
        logit = reading + sum(self.stack.get(name, 0.0) * x for name, x in zip(LABELS, outputs, strict=True))
        return 0.5 + 0.5 * math.tanh(logit / 2) if logit > -30 else math.exp(logit)

    def chances(self, examples: Examples, outputs: Outputs) -> Float[np.ndarray, " item"]:
        readings = self.read(examples.read(self.at, self.layer))
        columns = [outputs[name] if name in self.stack else np.zeros(len(readings)) for name in LABELS]
        return np.array([self.chance(reading, own) for reading, *own in zip(readings, *columns, strict=True)])


def fit_detector(
    examples: Examples, swept: Sweep, outputs: Outputs, places: Sequence[Place], left_out: int | None
) -> tuple[Detector, np.ndarray]:
    """Chosen, fitted and calibrated without the fold `left_out`. Also the out-of-fold chances of the items it saw."""
    folds, allowed = examples.folds, np.array([c.at in places for c in swept.candidates])
    train = folds.folds != left_out
    if left_out is None:
        best = int(np.where(allowed, swept.validation.mean(1), -1).argmax())
        scores = folds.held_out(swept.scores[best])
    else:
        best = swept.best(lambda c: c.at in places)[left_out]
        scores = swept.scores[best, left_out]
    chosen = swept.candidates[best]
    weights, offset = centred_fit(examples, chosen, train)
    x = np.stack([scores, *outputs.values()], axis=1)[train].astype(float)
    centre, scale = x.mean(0), np.where(np.ptp(x, axis=0) > 1e-6, x.std(0), np.inf)
    fitted = LogisticRegression().fit((x - centre) / scale, examples.labels[train])
    slopes = fitted.coef_[0] / scale
    bias = float(fitted.intercept_[0] - slopes @ centre + slopes[0] * offset)
    stack = dict(zip(outputs, slopes[1:].tolist(), strict=True))
    detector = Detector(torch.from_numpy(slopes[0] * weights), bias, stack, chosen.layer, chosen.at, examples.site)
    return detector, fitted.predict_proba((x - centre) / scale)[:, 1]


@dataclass(frozen=True, eq=False)
class CrossFit:
    """A detector for each fold, which saw none of it."""

    detectors: Sequence[Detector]
    seen: Sequence[np.ndarray]  # each one's out-of-fold chances on the other folds, from which to take a threshold

    @classmethod
    def of(cls, examples: Examples, swept: Sweep, outputs: Outputs, places: Sequence[Place]) -> "CrossFit":
        fits = [fit_detector(examples, swept, outputs, places, k) for k in range(swept.validation.shape[1])]
        return cls([detector for detector, _ in fits], [seen for _, seen in fits])

    def nested(self, examples: Examples, outputs: Outputs) -> Float[np.ndarray, "fold item"]:
        return np.stack([detector.chances(examples, outputs) for detector in self.detectors])

    def chances(self, examples: Examples, outputs: Outputs) -> Float[np.ndarray, " item"]:
        """Each item's chance, from its own fold's detector. The items may be others, if they have the same folds."""
        return examples.folds.held_out(self.nested(examples, outputs))

    def thresholds(self, share: float) -> Float[np.ndarray, " fold"]:
        """Above which about this share of items lies."""
        return np.array([np.quantile(seen, 1 - share) for seen in self.seen])
