"""The probes' questions, with the units and comparators of their answers."""

from collections.abc import Mapping

from metaprobe.report import Check
from metaprobe.stats.estimate import Estimate

BASELINES_FIGURE = "Probe and baselines"
ALONE = Check("How well does the probe do alone?", "AUROC on held-out items", "0.5 for chance")
_ADDS = {
    "supported": "and adds",
    "not_supported": "and adds little or nothing",
    "inconclusive": "but is not shown to add",
}
_SIGNALS = {
    "error": ("predict its errors", "reveal more of its errors to a probe than its output shows"),
    "external": ("predict the errors in these replies", "reveal more of these errors to a probe than its output shows"),
    "truth": ("tell true statements from false", "reveal more of a statement's truth to a probe than its output shows"),
}


def signal(findings: Mapping[str, Estimate], target: str = "error") -> Check:
    """For `predicts_errors` or `predicts_truth`. The `target` "external" is the errors of another model."""
    does, claim = _SIGNALS[target]
    question = f"Do the model's activations {does}, beyond what its output shows?"
    return Check(question, "AUROC that a probe adds", _baselines(findings, "auroc.baselines", "auroc.probe"), claim)


def answer(findings: Mapping[str, Estimate], name: str) -> str:
    """The opening sentence of a probe's report, whose main check has this `name`; empty if none was fitted."""
    if (auroc := findings["auroc.probe"].value) is None or findings[name].value is None:
        return ""
    classes = "true statements from false" if name == "predicts_truth" else "wrong answers from right"
    adds = _ADDS[findings[name].verdict or "inconclusive"]
    return f"A probe tells {classes} with AUROC {auroc:.2f}, {adds} to what the model's output shows."


def tokens(findings: Mapping[str, Estimate]) -> dict[str, Check]:
    """For the two checks of a token probe."""
    overall, within = (
        _baselines(findings, f"auroc.token_baselines{scope}", f"auroc.token_probe{scope}") for scope in ("", ".within")
    )
    return {
        "predicts_token_errors": Check(
            "Do the model's activations show which tokens are wrong, beyond what its output shows?",
            "AUROC over tokens that a probe adds",
            overall,
            "reveal more of the wrong tokens to a probe than its output shows",
        ),
        "locates_errors": Check(
            "Do they also locate the error within a reply?", "AUROC within replies that a probe adds", within
        ),
    }


def transfer(name: str) -> Check:
    """For a probe's AUROC on the data of this `name`."""
    return Check(
        f"How well does the probe transfer to {name}?",
        "AUROC there",
        "0.5 for chance, below which the probe is reversed",
    )


def _baselines(findings: Mapping[str, Estimate], *names: str) -> str:
    baselines, probe = (findings[name].value if name in findings else None for name in names)
    if baselines is None or probe is None:
        return "the baselines together"
    return f"the baselines together, which score {baselines:.2f} (the probe alone scores {probe:.2f})"
