"""The verdict of a controlled test: an edit's effect against random positions and control directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from metaprobe import stats
from metaprobe.causal.arms import Arm
from metaprobe.report.text import listed
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined

CONTROL_NAMES = {
    "random_position": "random positions",
    "random_direction": "random directions",
    "shuffled_label": "shuffled-label directions",
}
NO_LABELS = "The direction has no labels behind it."

Mean = Callable[[np.ndarray], Estimate]  # from a value for each item, of which some may be NaN


@dataclass(frozen=True, eq=False)
class Effects:
    """What an edit and its controls did to each item. NaN marks an item on which a control did not run."""

    real: Float[np.ndarray, " item"]
    elsewhere: Float[np.ndarray, " item"] | None
    directions: Mapping[str, Float[np.ndarray, "control item"]]

    @classmethod
    def of(cls, by_arm: Mapping[Arm, np.ndarray]) -> "Effects":
        """From the effects of the arms that `controlled_arms` gave."""
        rows: dict[str | None, list[np.ndarray]] = {}
        for arm, effects in by_arm.items():
            rows.setdefault(arm.control, []).append(np.where(arm.applies, effects, np.nan))
        (real,), (elsewhere,) = rows.pop(None), rows.pop("random_position", [None])
        return cls(real, elsewhere, {str(kind): np.array(effects) for kind, effects in rows.items()})


@dataclass(frozen=True, eq=False)
class Comparison:
    """An effect beside its controls. Every figure is turned by `sign`, so that the expected effect is positive."""

    sign: int
    effect: Estimate  # with the verdict on its size alone
    margins: dict[str, Estimate]  # the effect minus each kind of control's, with the verdict against that kind
    controls: dict[str, Estimate]  # their own effects: for directions, the median and range

    @property
    def specific(self) -> Estimate:
        """The verdict against all the controls, with the smallest margin."""
        return weakest(self.margins)

    @property
    def verdict(self) -> Estimate:
        """The effect, which is supported only if it is above zero and beats every control."""
        decisive = weakest({"effect": self.effect, **self.margins})
        if decisive.verdict == "not_supported" and self.effect.verdict != "not_supported":
            reason = "Its controls have as large an effect, or nearly."
            return replace(self.effect, verdict="not_supported", reason=reason, p=decisive.p)
        deciding = self.effect if self.effect.verdict == "not_supported" else decisive
        return replace(self.effect, verdict=deciding.verdict, reason=deciding.reason, p=decisive.p)


def compare(
    effects: Effects,
    sign: int,
    mean: Mean,
    scale: str = "log_odds",
    *,
    value: Callable[..., float] = np.nanmean,
    tries: int = 1,
) -> Comparison:
    """Test an effect against its controls: paired over items for positions, and by rank for directions.

    `sign` is the predicted sign. With 0 it is the observed one, and control directions count by their size. `mean`
    estimates a mean effect, and `value` is the same mean without its interval. `scale` sets the smallest effect.
    Where the real edit was the best of several `tries`, each control is the best of as many directions.
    """
    two_sided = not sign
    sign = sign or (-1 if value(effects.real) < 0 else 1)
    real, margins, controls = sign * effects.real, {}, {}
    if effects.elsewhere is not None:
        controls["random_position"] = mean(sign * effects.elsewhere)
        margins["random_position"] = _against_position(mean(real - sign * effects.elsewhere), scale)
    for kind, rows in effects.directions.items():
        ran = ~np.isnan(rows[0])
        means = np.array([value(sign * row) for row in rows])
        # The level is the chance that one more control would fall within the range of these.
        level = (len(means) - 1) / (len(means) + 1)
        controls[kind] = Estimate(np.median(means), means.min(), means.max(), ran.sum(), level=level)
        observed = value(np.where(ran, real, np.nan))
        rivals = (np.abs(means) if two_sided else means).reshape(-1, tries).max(1)
        margins[kind] = _against_directions(observed, rivals, ran.sum(), kind, scale)
    return Comparison(sign, decide(mean(real), scale, exact=True), margins, controls)


def grouped_mean(groups: np.ndarray) -> Mean:
    """The mean over the items that have a value, with an interval that allows for their groups."""
    return lambda values: stats.mean(values[~np.isnan(values)], groups[~np.isnan(values)])


def _against_position(margin: Estimate, scale: str) -> Estimate:
    if margin.value is None:
        margin = undefined("The edit leaves no token for a random position. Set another `at`.")
    elif margin.p is not None and margin.value <= 0:
        margin = replace(margin, p=1.0)  # its two-sided p would count a loss as evidence
    return decide(margin, scale, exact=True)


def _against_directions(observed: float, controls: np.ndarray, n: int, kind: str, scale: str) -> Estimate:
    test = decide(stats.rank_test(observed, controls, n), scale, exact=True)
    if test.verdict != "inconclusive" or test.p is None:
        return test
    return inconclusive(
        test,
        f"{(controls >= observed).sum()} of {len(controls)} {kind.replace('_', '-')} controls had as large an "
        "effect. More controls, or more items to fit the direction on, might settle that.",
    )


def weakest(tests: Mapping[str, Estimate]) -> Estimate:
    """The weakest of several tests that must all pass, with the largest p."""
    order = {"not_supported": 0, "inconclusive": 1, "supported": 2}
    test = min(tests.values(), key=lambda e: (order[e.verdict or "inconclusive"], np.inf if e.low is None else e.low))
    return replace(test, p=max((e.p for e in tests.values() if e.p is not None), default=None))


def margin_findings(name: str, comparison: Comparison) -> dict[str, Estimate]:
    """`NAME.CONTROL` for each control. One that does not apply is undefined, and has no verdict."""
    margins = {"random_position": undefined("The edit acts at every position.")} | comparison.margins
    margins.setdefault("shuffled_label", undefined(NO_LABELS))
    return {f"{name}.{kind}": margin for kind, margin in margins.items()}


def beaten_controls(name: str, findings: Mapping[str, Estimate], names: Mapping[str, str] = CONTROL_NAMES) -> str:
    """A clause that says which of the controls `NAME.CONTROL` were beaten, were not, or could not be tested."""
    margins = {label: findings[f"{name}.{kind}"] for kind, label in names.items()}
    beaten = [label for label, margin in margins.items() if margin.verdict == "supported"]
    untested = [label for label, margin in margins.items() if margin.verdict and margin.low is None]
    barely = [label for label, margin in margins.items() if margin.qualifier == "negligible"]
    unbeaten = [label for label, m in margins.items() if m.verdict and label not in beaten + barely + untested]
    clauses = {
        f"it beats {listed(beaten)}": beaten,
        f"its lead over {listed(barely)} is real but negligible": barely,
        f"it is not shown to beat {listed(unbeaten, 'or')}": unbeaten,
        f"it could not be tested against {listed(untested, 'or')}": untested,
    }
    return "; ".join(clause for clause, labels in clauses.items() if labels)
