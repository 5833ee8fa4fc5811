"""Fitted probes, as small frozen values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from metaprobe.confidence.outputs import LABELS
from metaprobe.direction import Direction, load_direction
from metaprobe.engine.fingerprint import Fingerprint, compare, fingerprint, from_fields, to_fields
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import PromptLike
from metaprobe.errors import InputError
from metaprobe.probes.contract import Classifier, estimator_name, estimator_scores
from metaprobe.probes.examples import Examples
from metaprobe.report import Result, load_result
from metaprobe.stats.inputs import on_host
from metaprobe.store.artifacts import load_artifact, save_artifact
from metaprobe.store.runs import RESULTS

Outputs = Mapping[str, np.ndarray]  # some of `LABELS`, for each item


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores the raw activation `x` at one layer and position as `x @ weights + bias`.

    A non-linear estimator has no weights. Its own score, times `slope`, takes the place of the product.
    """

    weights: Float[Tensor, " width"] | None = field(repr=False)
    bias: float = field(repr=False)
    layer: int
    at: str | int
    site: str
    _: KW_ONLY
    width: int = field(repr=False)
    estimator: Classifier = field(default=None, repr=False)
    slope: float = field(default=1.0, repr=False)

    def read(self, activations: Float[Tensor, "item width"] | np.ndarray) -> Float[np.ndarray, " item"]:
        """The score of each row of `activations`. Once calibrated, it is a log-odds."""
        x = torch.as_tensor(on_host(activations)).double()
        if self.weights is not None:
            return (x @ self.weights.double() + self.bias).numpy()
        return self.slope * estimator_scores(self.estimator, x.numpy()) + self.bias if len(x) else np.empty(0)

    @property
    def non_linear_reason(self) -> str | None:
        """Why it can be neither saved nor steered along, or None if it is linear."""
        if self.weights is not None:
            return None
        return (
            f"{estimator_name(self.estimator)} is not linear in the activations. It has no direction to steer along, "
            "and cannot be saved without a pickle, which metaprobe never writes."
        )

    def rescaled(self, slope: float, intercept: float) -> Self:
        weights = None if self.weights is None else slope * self.weights
        return replace(self, weights=weights, slope=slope * self.slope, bias=slope * self.bias + intercept)

    def stored_fields(self, *more: str) -> dict[str, Any]:
        if self.non_linear_reason:
            raise InputError(f"{self.non_linear_reason} Its report can be: call .result.save(folder).")
        return {name: getattr(self, name) for name in ("weights", "bias", "layer", "at", "site", *more)}


@dataclass(frozen=True, eq=False)
class Detector(Scorer):
    """A monitor's probe. The log-odds of error are its score, plus each output score times its entry in `stack`."""

    stack: Mapping[str, float] = field(repr=False)

    def chance(self, reading: float, outputs: Sequence[float]) -> float:
        """For one item, in plain Python: this runs for every row at every token."""
        logit = reading + sum(self.stack.get(name, 0.0) * x for name, x in zip(LABELS, outputs, strict=True))
        return 0.5 + 0.5 * math.tanh(logit / 2) if logit > -30 else math.exp(logit)

    def chances(self, examples: Examples, outputs: Outputs) -> Float[np.ndarray, " item"]:
        readings = self.read(examples.read(self.at, self.layer))
        columns = [outputs[name] if name in self.stack else np.zeros(len(readings)) for name in LABELS]
        return np.array([self.chance(reading, row) for reading, *row in zip(readings, *columns, strict=True)])


@dataclass(frozen=True, eq=False)
class Probe(Scorer):
    """A calibrated probe, from `mp.fit_probe` or `mp.load_probe`.

    Attributes:
        weights: With `bias`, they give the chance of `target` as `sigmoid(x @ weights + bias)`. None if non-linear.
        layer: With `at` and `site`, where it reads.
        method: "logistic", "mass_mean", or the class of your estimator.
        estimator: The fitted copy of your estimator, if you gave one. It is not saved.
        model: The name of the model that it was fitted on, or carried to.
        target: "error" or "truth".
        direction: For interventions: the difference of class means, at the best layer that later ones can still
            read. None if the estimator is non-linear, or only the reply was probed.
        result: The held-out figures and baselines. A saved probe leaves them to its run.
        fingerprint: Of the model that it may read. None if it was saved without one.
    """

    method: str
    model: str
    target: str
    direction: Direction | None = field(default=None, repr=False)
    result: Result | None = field(default=None, repr=False)
    fingerprint: Fingerprint | None = field(default=None, repr=False)

    def predict(self, activations: Float[Tensor, "item width"] | np.ndarray) -> Float[np.ndarray, " item"]:
        """The chance of `target` for each row of `activations`, from the probe's layer, position and site."""
        return np.asarray(expit(self.read(activations)))

    def score(self, model: Model, prompts: Sequence[PromptLike]) -> Float[np.ndarray, " item"]:
        """The chance of `target` for `prompts` worded like those it was fitted on, by running its own `model`."""
        check_probe(self, model)
        recorded = model.record(prompts, [self.at], layers=self.layer, site=self.site, scores=False)[1]
        return self.predict(recorded.layer(self.layer))

    def carried_to(self, model: Model) -> "Probe":
        """The same probe for another `model`, such as a fine-tune. Its calibration and figures do not carry over."""
        _check_shape(self, model)
        asks = self.fingerprint is None or self.fingerprint.template is not None
        return replace(self, model=model.name, fingerprint=fingerprint(model, asks), result=None)

    def save(self, folder: str | Path) -> Path:
        """Write the probe and its direction to a `folder` that holds none yet. A non-linear one raises InputError."""
        fields = self.stored_fields("method", "model", "target") | to_fields(self.fingerprint)
        return save_artifact(folder, "probe", fields, None if self.direction is None else self.direction.save)

    def plot(self, which: int | str = 0, ax: Any = None) -> Any:
        """Draw a figure of its `result`, `which` by index or title, on the Matplotlib axes `ax` or on new ones."""
        return self._assessed().plot(which, ax)

    def to_frame(self, figure: int | str | None = None) -> pd.DataFrame:
        """The findings of its `result`, one a row. Or the numbers that a `figure` draws, by its index or title."""
        return self._assessed().to_frame(figure)

    def _assessed(self) -> Result:
        if self.result is None:
            raise InputError("This probe was saved without its figures. Save probe.result, and load that folder.")
        return self.result

    def _repr_html_(self) -> str | None:
        return None if self.result is None else self.result._repr_html_()


def check_probe(probe: Probe, model: Model) -> None:
    """Refuse a model that is not the probe's own, and warn of any lesser difference."""
    _check_shape(probe, model)
    found = compare("This probe", probe.model, probe.fingerprint, model)
    found.require_same("To use it there on purpose, call probe.carried_to(model).")


def _check_shape(probe: Probe, model: Model) -> None:
    if model.width != probe.width or model.n_layers <= probe.layer:
        raise InputError(f"This probe was fitted on {probe.model}, and {model.name} has another shape.")


def load_probe(source: str | Path) -> Probe:
    """Open a saved probe. `source` is its folder, or its run's, in which case that run becomes its `result`."""

    def make(**fields: Any) -> Probe:
        folder = Path(source).expanduser()
        beside = [p for p in (folder, folder / "probe") if (p / "direction.json").is_file()]
        direction = load_direction(beside[0]) if beside else None
        result = load_result(folder) if (folder / RESULTS).is_file() else None
        return Probe(**from_fields(fields), width=len(fields["weights"]), direction=direction, result=result)

    return load_artifact(source, "probe", make)
