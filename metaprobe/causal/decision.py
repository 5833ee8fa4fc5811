"""From an interchange to its findings, and the rule that decides whether the model uses the direction."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from metaprobe.causal.controls import NO_LABELS, compare, margin_findings
from metaprobe.causal.interchange import Interchange
from metaprobe.causal.pairs import Pairs
from metaprobe.stats.estimate import (
    SMALLEST_EFFECT,
    Estimate,
    Verdict,
    inconclusive,
    items_needed,
    not_tested,
    shortfall,
    undefined,
)

# Recorded with every result. In version 1, which provenance does not name, steering gave the verdict.
METHOD_VERSION = 2
CHECKS = ("used_by_model", "beats_random")
SMALLEST_SHARE = 0.1
CARRIES = 1 / 3  # a position carries the gap if swapping its whole state moves this much of it
SMALLEST_GAP = 0.5  # standard deviations of the log-odds; a gap that may be zero and is below this counts as none

Outcome = Literal[
    "used",
    "not_mediated",
    "no_gap",
    "reversed_gap",
    "unclear_gap",
    "wrong_position",
    "controls_not_beaten",
    "unclear_share",
    "untested",
]
_VERDICTS: dict[Outcome, Verdict] = {
    "used": "supported",
    "not_mediated": "not_supported",
    "no_gap": "not_supported",
    "reversed_gap": "not_supported",
}


@dataclass(frozen=True)
class Gap:
    """How the unedited behaviour differs between the labels: the log-odds of positive items minus negative ones'."""

    estimate: Estimate
    spread: float  # the standard deviation of the items' log-odds


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    findings: dict[str, Estimate]


def measure_gap(pairs: Pairs, log_odds: np.ndarray) -> Gap:
    """From the unedited log-odds of every item that the pairs number. One that is in no pair may have NaN."""
    differences = pairs.toward_donor * (log_odds[pairs.donors] - log_odds[pairs.targets])
    return Gap(pairs.mean(differences), float(np.nanstd(log_odds)))


def not_run(reason: str) -> dict[str, Estimate]:
    """The two checks, where they could not run."""
    return dict.fromkeys(CHECKS, not_tested(reason))


def untested(reason: str) -> Decision:
    """The decision where no interchange could run."""
    effects = dict.fromkeys(("swap.full", "swap.direction", "mediated_share"), undefined(reason))
    return Decision("untested", not_run(reason) | effects)


def expected_sign(gap: Gap, sign: int) -> int:
    """The predicted `sign` or, where that is 0, the gap's."""
    return sign or (-1 if (gap.estimate.value or 0) < 0 else 1)


def decide_use(
    run: Interchange, gap: Gap, sign: int, void_reason: str | None = None, scale: str = "log_odds"
) -> Decision:
    """The findings and the verdict.

    `sign` is +1 if the positive label should raise the log-odds, -1 if it should lower them, and 0 if either may
    happen; effects are then turned the way that the gap goes. With a `void_reason` there are figures and no verdict.
    """
    sign = expected_sign(gap, sign)
    pairs, full, direction = run.pairs, sign * run.effect("full"), sign * run.effect("direction")
    comparison = compare(run.effects, sign, pairs.mean, scale)
    findings = {
        "swap.gap": gap.estimate,
        "swap.full": pairs.mean(full),
        "swap.direction": pairs.mean(direction),
        "mediated_share": pairs.ratio(direction, full),
        # Above zero exactly when the share is above the smallest of interest, and defined where the share is not.
        "swap.excess": pairs.mean(direction - SMALLEST_SHARE * full),
        "swap.shuffled_label": undefined(NO_LABELS),
    }
    findings |= {f"swap.{kind}": estimate for kind, estimate in comparison.controls.items()}
    findings |= margin_findings("beats_random", comparison)
    specific, used = comparison.specific, findings["swap.direction"]

    if void_reason := void_reason or (used.reason if used.low is None else gap.estimate.reason):
        checks = {"used_by_model": inconclusive(used, void_reason), "beats_random": inconclusive(specific, void_reason)}
        return Decision("untested", checks | findings)
    outcome, reason = _outcome(_turned(gap.estimate, sign), gap.spread, findings, specific, scale)
    used = replace(used, verdict=_VERDICTS.get(outcome, "inconclusive"), reason=reason)
    if used.verdict == "not_supported":
        kind = shortfall(used if outcome == "not_mediated" else _turned(gap.estimate, sign))
        # A small gap that is real does not make the swap's effect real.
        used = replace(used, qualifier="absent" if kind == "negligible" and shortfall(used) != kind else kind)
    return Decision(outcome, {"used_by_model": used, "beats_random": specific} | findings)


def _outcome(
    gap: Estimate, spread: float, findings: dict[str, Estimate], specific: Estimate, scale: str
) -> tuple[Outcome, str | None]:
    """The rule, step by step. Every estimate has an interval, and is turned so that use is positive."""
    (gap_value, gap_low, gap_high), beaten = _numbers(gap), specific.verdict == "supported"
    if gap_high < 0:
        return "reversed_gap", "The behaviour differs between the labels in the opposite way to that predicted."
    # A weak use beside a louder cause hides in the gap and not in the swap, so beaten controls keep the question open.
    if gap_high < SMALLEST_EFFECT[scale] or (gap_low <= 0 and gap_high < SMALLEST_GAP * spread and not beaten):
        return "no_gap", "Unedited, the behaviour hardly differs between the labels, so there is no use to explain."
    if gap_low <= 0:
        distance = gap_value if beaten and gap_value > 0 else max(gap_value, SMALLEST_GAP * spread - gap_value)
        return "unclear_gap", (
            f"It is unclear whether the behaviour differs between the labels at all ({gap}). About "
            f"{items_needed(gap, distance):,} items would settle that if the estimate holds, against {gap.n:,} now."
        )

    _, full_low, full_high = _numbers(findings["swap.full"])
    if full_high < gap_value * (SMALLEST_SHARE if full_low > 0 else CARRIES):
        return "wrong_position", "The whole state here carries little or none of the difference between the labels."
    excess, excess_low, excess_high = _numbers(findings["swap.excess"])
    if beaten and excess_low > 0 and _numbers(findings["swap.direction"])[1] > 0:
        return "used", None
    if excess_high < 0:
        return "not_mediated", None
    if excess_low > 0 and not beaten:
        why = "Some have as large an effect, or nearly." if specific.verdict == "not_supported" else specific.reason
        return "controls_not_beaten", f"The swap does not beat every control. {why or ''}".strip()
    if full_low <= 0:
        return "unclear_share", (
            "The whole state here is not shown to move the behaviour, so no share of it can be measured. Give more "
            "items, or try another position or layer."
        )
    needed = items_needed(findings["swap.excess"], abs(excess))
    return "unclear_share", (
        f"Its share of the whole activation's effect may be above or below {SMALLEST_SHARE:.0%}, the least that counts "
        f"as use. About {needed:,} held-out items would settle it if the estimate holds, "
        f"against {findings['swap.excess'].n:,} now."
    )


def _numbers(estimate: Estimate) -> tuple[float, float, float]:
    assert estimate.value is not None and estimate.low is not None and estimate.high is not None
    return estimate.value, estimate.low, estimate.high


def _turned(estimate: Estimate, sign: int) -> Estimate:
    value, low, high = _numbers(estimate)
    return estimate if sign > 0 else replace(estimate, value=-value, low=-high, high=-low)
