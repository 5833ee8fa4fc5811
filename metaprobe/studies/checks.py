"""The kinds of question that several studies ask, with the units and comparators of their answers."""

from metaprobe.causal.checks import margin, swapping
from metaprobe.report import Check

__all__ = ["accuracy_gain", "beyond_text", "probe_lead", "steers", "swapping"]


def beyond_text(question: str, claim: str = "") -> Check:
    """For `claim_readable` and `claim_follows`."""
    return Check(question, "AUROC that it adds", "baselines that see only the text", claim)


def steers(question: str) -> Check:
    """For `Study.test`."""
    return margin(question, "log-odds moved by steering")


def probe_lead(question: str) -> Check:
    """For `probe_beats_words`."""
    return Check(question, "lead in AUROC", "verbalised confidence on the same items")


def accuracy_gain(question: str, against: str, claim: str = "") -> Check:
    """For a difference in the share of items that are right."""
    return Check(question, "gain in accuracy (0.01 is one point)", against, claim)
