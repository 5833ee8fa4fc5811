"""A cross-fitted probe beside its baselines, on the same items."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from metaprobe import stats
from metaprobe.probes.crossfit import Folds, Nested, Sweep
from metaprobe.stats.estimate import Estimate, decide


@dataclass(frozen=True, eq=False)
class Signal:
    """Nested scores of the probe, each baseline, the baselines together, and all of them combined."""

    sweep: Sweep
    groups: np.ndarray
    nested: Mapping[str, Nested]

    @classmethod
    def of(cls, swept: Sweep, groups: np.ndarray, baselines: Mapping[str, Nested]) -> "Signal":
        probe, combine = swept.nested(), swept.folds.combine
        together = {"baselines": combine([*baselines.values()]), "combined": combine([*baselines.values(), probe])}
        return cls(swept, groups, {"probe": probe, **baselines, **together})

    @property
    def folds(self) -> Folds:
        return self.sweep.folds

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.nested if name not in ("probe", "baselines", "combined")]

    def scores(self, name: str) -> np.ndarray:
        return self.folds.held_out(self.nested[name])

    def auroc(self, scores: np.ndarray) -> Estimate:
        return stats.auroc(self.folds.labels, scores, self.groups)

    def compare(self, a: np.ndarray, b: np.ndarray) -> Estimate:
        return stats.compare_auroc(self.folds.labels, a, b, self.groups)

    def gain(self) -> Estimate:
        return self.folds.auroc(self.groups, self.nested["combined"], self.nested["baselines"])

    def findings(self, check: str = "predicts_errors") -> dict[str, Estimate]:
        found = {check: decide(self.gain(), "auroc")}
        found |= {f"auroc.{name}": self.folds.auroc(self.groups, own) for name, own in self.nested.items()}
        probe, against = self.nested["probe"], [*self.baselines, "baselines"]
        found |= stats.holm({f"probe_minus.{n}": self.folds.auroc(self.groups, probe, self.nested[n]) for n in against})
        for field in ("at", "method"):
            for value in dict.fromkeys(getattr(c, field) for c in self.sweep.candidates):
                chosen = self.sweep.nested(lambda c: getattr(c, field) == value)  # noqa: B023
                found[f"auroc.probe.{value}"] = self.folds.auroc(self.groups, chosen)
        return found
