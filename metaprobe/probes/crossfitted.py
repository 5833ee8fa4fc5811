"""The one cross-fitted probe, over any estimator: its held-out scores beside baselines, and each fold's fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float

from metaprobe import stats
from metaprobe.answers import Place
from metaprobe.direction import Direction
from metaprobe.probes import select
from metaprobe.probes.calibrate import platt
from metaprobe.probes.contract import Classifier, estimator_scores
from metaprobe.probes.crossfit import Candidate, Folds, Nested, Sweep
from metaprobe.probes.examples import Examples, failures, inside
from metaprobe.probes.probe import Detector, Outputs, Probe, Scorer
from metaprobe.probes.select import some_layers
from metaprobe.probes.surface import Surface
from metaprobe.stats.estimate import Estimate, decide, decide_gain, inconclusive
from metaprobe.stats.splits import FOLDS, TEST

__all__ = ["CrossFittedProbe", "failures", "inside", "some_layers"]


@dataclass(frozen=True, eq=False)
class CrossFittedProbe:
    """A probe for each of five folds. No item's score depends on a label from its own fold.

    Attributes:
        examples: The items, their labels and folds, and the estimator.
        swept: The scores of every candidate position, layer and method, among which each fold chooses.
        baselines: Rival scores of the same items, by name.
        outputs: Token-probability scores that `chances` stacks the probe with, as a monitor does.
        surface: What the items' text shows, where the probe must add to that.
    """

    examples: Examples
    swept: Sweep
    baselines: Mapping[str, Nested] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)
    surface: Surface | None = None

    @classmethod
    def of(
        cls,
        examples: Examples,
        at: Place | Sequence[Place],
        outputs: Outputs | None = None,
        layers: Sequence[int] | None = None,
    ) -> "CrossFittedProbe":
        """Fit at one position or several, and at `layers`: by default, six that are spread over the model."""
        places = [at] if isinstance(at, str | int) else at
        (swept,) = select.sweep_examples(examples, places, layers or some_layers(examples.model))
        return cls(examples, swept, outputs=outputs or {})

    def beside(self, baselines: Mapping[str, Nested], surface: Surface | None = None) -> "CrossFittedProbe":
        """The same probe, with these baselines and this surface."""
        return replace(self, baselines=baselines, surface=surface)

    def among(self, allowed: Callable[[Candidate], bool]) -> "CrossFittedProbe":
        """The probe that chooses only among these candidates."""
        return replace(self, swept=self.swept.among(allowed))

    @property
    def folds(self) -> Folds:
        return self.examples.folds

    @property
    def groups(self) -> np.ndarray:
        return self.examples.groups

    @cached_property
    def built_in(self) -> "CrossFittedProbe":
        """The built-in linear probe on the same items, positions and layers."""
        if self.examples.estimator is None:
            return replace(self)  # caching `self` would keep its activations alive until the next collection
        return self.of(replace(self.examples, estimator=None), self.swept.places, layers=self.swept.layers)

    @cached_property
    def nested(self) -> dict[str, Nested]:
        """The scores of the "probe", of each baseline, of the "baselines" together, and of all "combined"."""
        probe, baselines = self.swept.nested(), [*self.baselines.values()]
        if not baselines:
            return {"probe": probe}
        together = {"baselines": self.folds.combine(baselines), "combined": self.folds.combine([*baselines, probe])}
        return {"probe": probe, **self.baselines, **together}

    def scores(self, name: str = "probe") -> Float[np.ndarray, " item"]:
        """Each item's held-out score, for a name in `nested`."""
        return self.folds.held_out(self.nested[name])

    @property
    def auroc(self) -> Estimate:
        return self.folds.auroc(self.groups, self.swept.nested())

    @property
    def inflation(self) -> float:
        """By how much to widen the interval of anything that is computed from its scores."""
        return self.folds.inflation(self.groups, self.swept.nested())

    def gain(self) -> Estimate:
        """The AUROC that the probe adds to the baselines together."""
        return self.folds.auroc(self.groups, self.nested["combined"], self.nested["baselines"])

    def rivals(self, score: Nested) -> list[Float[np.ndarray, " item"]]:
        """What to hold fixed in a test of `score`: each baseline, all together, and the text's imitation of it."""
        imitated = [self.surface.imitation(score)] if self.surface else []
        return [self.folds.held_out(x) for x in (*self.baselines.values(), self.nested["baselines"], *imitated)]

    def verdict(self) -> Estimate:
        """On the gain. A probe that only reads the text better than the text baseline does is not supported."""
        check = decide_gain(self.gain())
        if check.verdict != "supported":
            return check
        beyond = stats.rank_correlation(
            self.scores(), self.folds.labels, self.rivals(self.nested["probe"]), self.groups
        )
        otherwise = f"It may only read the text: given an imitation of it from that, its rank correlation is {beyond}."
        return stats.provided(check, (beyond.low or 0) > 0, otherwise)

    def findings(self, check: str = "predicts_errors") -> dict[str, Estimate]:
        """The gain as `check`, every AUROC, and the probe's paired difference from each rival."""
        nested, auroc = dict(self.nested), self.folds.auroc
        if self.examples.estimator is not None:
            nested["linear_probe"] = self.built_in.swept.nested()
        findings = {check: self.verdict()}
        findings |= {f"auroc.{name}": auroc(self.groups, scores) for name, scores in nested.items()}
        rivals = [name for name in nested if name not in ("probe", "combined")]
        findings |= stats.holm({f"probe_minus.{n}": auroc(self.groups, nested["probe"], nested[n]) for n in rivals})
        parts = self.swept.by(lambda c: c.at) | self.built_in.swept.by(lambda c: c.method)
        return findings | {f"auroc.probe.{name}": auroc(self.groups, part.nested()) for name, part in parts.items()}

    @cached_property
    def _estimators(self) -> list[Classifier]:
        return [select.fit_at(self.examples, c, self.folds.folds != k) for k, c in enumerate(self.swept.chosen)]

    def assess(self, others: Examples, folds: np.ndarray) -> tuple[np.ndarray, Estimate, Estimate]:
        """Score other items, each by the estimator of its entry in `folds`: the scores, AUROC and accuracy."""
        fits = zip(self._estimators, self.swept.chosen, strict=True)
        logits = np.stack([estimator_scores(fitted, others.read(c.at, c.layer).numpy()) for fitted, c in fits])
        # Estimators differ in scale, and on other data in offset. No label enters this standardisation.
        standardised = (logits - logits.mean(1, keepdims=True)) / np.maximum(logits.std(1, keepdims=True), 1e-12)
        rows = np.arange(len(folds))
        scores = standardised[folds, rows]
        accuracy = stats.rate((logits[folds, rows] > 0) == others.labels, others.groups)
        return scores, stats.auroc(others.labels, scores, others.groups), accuracy

    @cached_property
    def _detector_fits(self) -> list[tuple[Detector, np.ndarray]]:
        return [select.fit_detector(self.examples, self.swept, self.outputs, k) for k in range(FOLDS)]

    @property
    def detectors(self) -> list[Detector]:
        """For each fold, the calibrated probe that saw none of it, stacked with `outputs`."""
        return [detector for detector, _ in self._detector_fits]

    def chances(self, others: Examples | None = None, outputs: Outputs | None = None) -> Float[np.ndarray, " item"]:
        """The chance of error: of the items that it was fitted across, or of others that have the same folds."""
        examples = others or self.examples
        outputs = outputs or (self.outputs if others is None else {})
        return examples.folds.held_out(np.stack([detector.chances(examples, outputs) for detector in self.detectors]))

    def thresholds(self, share: float) -> Float[np.ndarray, " fold"]:
        """For each fold, the chance above which `share` of the other folds' items lie."""
        return np.array([np.quantile(seen, 1 - share) for _, seen in self._detector_fits])

    def fires(self, share: float) -> np.ndarray:
        """Whether each item's chance is above its fold's threshold."""
        return np.asarray(self.chances() > self.thresholds(share)[self.folds.folds])

    def moved(self, before: Examples, after: Examples, groups: np.ndarray) -> Estimate:
        """How far the chance of error rises from one context to another, on the same items.

        Any new context shifts activations, and every linear reading with them. So a clear change gets a verdict only if
        the error direction moves the same way, and further than shuffled-label directions do at their own length.
        """
        rise = decide(stats.mean(self.chances(after) - self.chances(before), groups), "rate")
        if rise.value is None or rise.low is None or rise.high is None or rise.low <= 0 <= rise.high:
            return rise
        if (d := self.direction) is not None and d.shuffled is not None:
            axes = torch.cat([d.vector[None], d.shuffled_controls(own_length=True)]).T
            shift = (after.read(d.at, d.layer) - before.read(d.at, d.layer)).mean(0)
            along_error, *controls = (shift @ axes).tolist()
            if (stats.rank_test(np.sign(rise.value) * along_error, np.abs(controls), rise.n).p or 1) <= 0.05:
                return rise
        return inconclusive(rise, "The new context moves shuffled-label directions as far as the error direction.")

    @cached_property
    def _scorer(self) -> Scorer:
        return select.fit_scorer(self.examples, self.swept.chosen[TEST], self.folds.folds != TEST)

    @cached_property
    def direction(self) -> Direction | None:
        """The difference of class means, fitted outside the test fold. A non-linear estimator has none."""
        return self.direction_at(self.swept.places)

    def direction_at(self, places: Sequence[Place]) -> Direction | None:
        """The same, at the best of these positions."""
        if self.examples.estimator is not None and self._scorer.non_linear_reason:
            return None
        return select.choose_direction(self.examples, self.built_in.swept, places)

    def final(self, edit_places: Sequence[Place]) -> Probe:
        """The probe to keep: the test fold's, calibrated, with a direction at one of `edit_places` in the prompt."""
        train = self.folds.folds != TEST
        slope, intercept = platt(self.swept.scores[self.swept.best()[TEST], TEST, train], self.examples.labels[train])
        return Probe(
            **vars(self._scorer.rescaled(slope, intercept)),
            method=self.swept.chosen[TEST].method,
            model=self.examples.model.name,
            target=self.examples.target,
            fingerprint=self.examples.fingerprint,
            direction=self.direction_at([at for at in edit_places if at not in select.REPLY_PLACES]),
        )
