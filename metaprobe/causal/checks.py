"""The causal tests' questions, with the units and comparators of their answers."""

from collections.abc import Mapping
from dataclasses import replace

from metaprobe.report import Check
from metaprobe.stats.estimate import Estimate

SWAP_FIGURE = "What the swap moves"


def swapping(question: str, claim: str = "", unit: str = "log-odds", swapped: str = "the error direction") -> Check:
    """For a `used_by_model` that an interchange decides."""
    against = "a swap of the whole activation, and controls"
    return Check(question, f"change in {unit} from a swap of {swapped}", against, claim)


def best_control(findings: Mapping[str, Estimate]) -> float | None:
    """The largest effect among an interchange's controls, if its `findings` hold any."""
    kinds = [name.removeprefix("beats_random.") for name in findings if name.startswith("beats_random.")]
    # The ends of a set of controls are its least and greatest effects. A random position has one effect.
    controls = {kind: findings[f"swap.{kind}"] for kind in kinds if f"swap.{kind}" in findings}
    effects = [control.value if kind == "random_position" else control.high for kind, control in controls.items()]
    return max((effect for effect in effects if effect is not None), default=None)


def swapping_beside(findings: Mapping[str, Estimate], question: str, claim: str, unit: str, swapped: str) -> Check:
    """As `swapping`, with what the whole activation and the strongest control moved, where `findings` hold them."""
    check, whole = swapping(question, claim, unit, swapped), findings["swap.full"].value
    if whole is None or (best := best_control(findings)) is None:
        return check
    return replace(check, against=f"{whole:z.2f} for the whole activation and {best:z.2f} for the best of the controls")


def steering(question: str, claim: str = "", unit: str = "log-odds") -> Check:
    """For a check whose estimate is the steering effect itself."""
    return Check(question, f"change in {unit} from negative to positive steering", "the controls", claim)


def margin(question: str, unit: str = "log-odds") -> Check:
    """For a check whose estimate is an edit's lead over the kind of control that it beats least clearly."""
    return Check(question, f"lead in {unit}", "the kind of control that comes closest")
