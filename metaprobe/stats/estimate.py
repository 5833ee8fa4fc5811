"""A figure with its interval, and the rule that turns one into a verdict."""

import math
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist
from typing import Any, Literal

Verdict = Literal["supported", "not_supported", "inconclusive"]
Qualifier = Literal["absent", "negligible", "reversed", "unable"]

# The smallest effects of interest, by scale.
SMALLEST_EFFECT = {"auroc": 0.02, "log_odds": 0.2, "rate": 0.02, "correlation": 0.1}
_SHORTFALLS = {
    "absent": "The effect is absent, or smaller than the smallest of interest ({:g}).",
    "negligible": "The effect is real but negligible: it is smaller than the smallest of interest ({:g}).",
    "reversed": "The effect is reversed.",
}


@dataclass(frozen=True)
class Estimate:
    """A number with its interval. An undefined one has `value=None` and a `reason`; it is never NaN or 0.

    Args:
        value, low, high, level: The estimate, the ends of its interval, and the interval's coverage.
        n, p: The number of items, and the p-value if there is a test.
        verdict, reason: What a check concluded, and why a value, an interval or a conclusion is missing.
        qualifier: Which kind of "not_supported" it is: the effect is "absent", real but "negligible", or "reversed".
            Or "unable", where a check is "inconclusive" because the model cannot do the task.
    """

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int = 0
    p: float | None = None
    level: float = 0.95
    verdict: Verdict | None = None
    reason: str | None = None
    qualifier: Qualifier | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", int(self.n))
        for name in ("value", "low", "high", "p"):
            number = getattr(self, name)
            if number is not None:
                if not math.isfinite(number):
                    raise ArithmeticError(f"An estimate's {name} is {number}.")
                object.__setattr__(self, name, float(number))

    def __str__(self) -> str:
        if self.value is None:
            return "undefined"
        if self.low is None or self.high is None:
            return f"{self.value:.3f}"
        level = "" if self.level == 0.95 else f" ({self.level:.0%})"
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]{level}"

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. An unset `p`, `verdict`, `reason` or `qualifier` is left out."""
        return {k: v for k, v in asdict(self).items() if v is not None or k in ("value", "low", "high")}


def undefined(reason: str, n: int = 0) -> Estimate:
    """An estimate on `n` items that has no value. `reason` says why, as a sentence."""
    return Estimate(None, n=n, reason=reason)


def inconclusive(estimate: Estimate, reason: str) -> Estimate:
    """A copy of `estimate` with the verdict "inconclusive". `reason` says why it settles nothing, as a sentence."""
    return replace(estimate, verdict="inconclusive", reason=reason, qualifier=None)


def not_tested(reason: str, n: int = 0) -> Estimate:
    """A check on `n` items that could not run. `reason` says why, as a sentence."""
    return inconclusive(undefined(reason, n), reason)


def widen(estimate: Estimate, factor: float, least: float = -1.0, most: float = 1.0) -> Estimate:
    """A copy of an estimate with the interval and p-value of a larger standard error.

    Args:
        estimate, factor: The finding, and what to multiply its standard error by.
        least, most: Bounds on the interval's ends.
    """
    value, low, high, p = estimate.value, estimate.low, estimate.high, estimate.p
    if value is None or low is None or high is None or factor == 1:
        return estimate
    if p:
        p = math.erfc(-NormalDist().inv_cdf(p / 2) / factor / math.sqrt(2))
    low, high = max(value + factor * (low - value), least), min(value + factor * (high - value), most)
    return replace(estimate, low=low, high=high, p=p)


def independent_difference(a: Estimate, b: Estimate) -> Estimate:
    """a − b for independent samples, with an interval recovered from theirs (Newcombe; Zou and Donner)."""
    if a.value is None or a.low is None or a.high is None or b.value is None or b.low is None or b.high is None:
        return undefined("One of the two sets has no items.", a.n + b.n)
    value = a.value - b.value
    below, above = math.hypot(a.value - a.low, b.high - b.value), math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above, a.n + b.n)


def with_p(difference: Estimate) -> Estimate:
    """A copy of `difference` with the two-sided p-value against zero that its interval implies, if it has one."""
    value, low, high = difference.value, difference.low, difference.high
    if value is None or low is None or high is None:
        return difference
    error = (value - low if value > 0 else high - value) / NormalDist().inv_cdf((1 + difference.level) / 2)
    return replace(difference, p=math.erfc(abs(value) / error / math.sqrt(2)) if error else float(value == 0))


def decide(estimate: Estimate, scale: str, exact: bool = False) -> Estimate:
    """A verdict on `estimate`: not supported below the smallest effect, else supported above zero, else inconclusive.

    `scale` sets the smallest effect of interest: "auroc" or "rate" (0.02), "correlation" (0.1) or "log_odds" (0.2).
    An interval of no width gets no verdict unless it is `exact`, as that of an edit which changes nothing is.
    """
    value, low, high = estimate.value, estimate.low, estimate.high
    smallest = SMALLEST_EFFECT[scale]
    if value is None or low is None or high is None:
        return inconclusive(estimate, estimate.reason or "There is no interval.")
    if low == high and not exact:
        return inconclusive(estimate, "Nothing varies among these items, so the interval has no width.")
    if high < smallest:
        qualifier = shortfall(estimate)
        reason = _SHORTFALLS[qualifier].format(smallest)
        return replace(estimate, verdict="not_supported", reason=reason, qualifier=qualifier)
    if low > 0:
        return replace(estimate, verdict="supported", qualifier=None)
    # The nearer of the two verdicts sets the need.
    return inconclusive(
        estimate,
        f"The interval holds both zero and the smallest effect of interest ({smallest:g}). "
        f"About {items_needed(estimate, max(value, smallest - value)):,} items would settle it if the estimate holds.",
    )


def decide_gain(gain: Estimate) -> Estimate:
    """A verdict on the AUROC that a score adds to others. A useless score can cost a little, which reverses nothing."""
    check = decide(gain, "auroc")
    if check.qualifier != "reversed":
        return check
    return replace(check, qualifier="absent", reason=_SHORTFALLS["absent"].format(SMALLEST_EFFECT["auroc"]))


def shortfall(estimate: Estimate) -> Qualifier:
    """How an effect falls short, given that it does."""
    return "negligible" if (estimate.low or 0) > 0 else "reversed" if (estimate.high or 0) < 0 else "absent"


def provided(check: Estimate, condition: Estimate | bool, otherwise: str) -> Estimate:
    """`check`, which stays supported only if its `condition` is supported or true. `otherwise` says what is lacking.

    A condition rules out a cheaper way to pass. Where it is itself not supported, neither is the check.
    """
    verdict = condition.verdict if isinstance(condition, Estimate) else "supported" if condition else "inconclusive"
    if check.verdict != "supported" or verdict == "supported":
        return check
    return replace(check, verdict=verdict or "inconclusive", reason=otherwise)


def items_needed(estimate: Estimate, distance: float) -> int:
    """How many items give an 80% chance that the interval clears a bound at this distance from the estimate."""
    assert estimate.low is not None and estimate.high is not None, "the estimate has an interval"
    quantile = NormalDist().inv_cdf
    for_power = 1 + quantile(0.8) / quantile((1 + estimate.level) / 2)
    # Widths shrink with the root of n.
    needed = estimate.n * max((for_power * (estimate.high - estimate.low) / 2 / max(distance, 1e-6)) ** 2, 1.2)
    return int(round(needed, 1 - int(math.log10(max(needed, 10)))))


def above_chance(auroc: Estimate) -> Estimate:
    """`auroc` − 0.5, with its interval and verdict."""
    if auroc.value is None or auroc.low is None or auroc.high is None:
        return not_tested(auroc.reason or "There is no interval.", auroc.n)
    return decide(replace(auroc, value=auroc.value - 0.5, low=auroc.low - 0.5, high=auroc.high - 0.5), "auroc")
