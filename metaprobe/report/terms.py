"""The field's terms as a report uses them, so that each can be defined where it first appears."""

import re
from collections.abc import Iterable

from metaprobe.report.record import Section

TERMS = {
    "probe": "a classifier that predicts a label, such as a wrong answer, from the model's activations",
    "AUROC": "the chance that a score ranks two items of different labels correctly; 0.5 is chance and 1 is perfect",
    "baselines": "predictors that need no activations, such as token probability or a classifier of the text",
    "log-odds": "log(p / (1 − p)); a rise of 0.7 doubles the odds",
    "error direction": "the mean activation on items that the model fails minus that on items that it gets right",
    "swap": "giving one item another's activation, or only its component along one direction",
    "controls": "the same edit along random directions, along ones fitted to permuted labels, or at a random token",
    "verbalised confidence": "the confidence that the model states when it is asked",
    "monitor": "a probe combined with baselines, and a rule that acts on their score while the model writes",
    "selective prediction": "answering only where a score is confident, and abstaining elsewhere",
    "mediated share": "the effect of swapping one direction, as a share of that of swapping the whole activation",
    "donor": "the item whose activation another item takes in a swap",
    "shuffled-label": "fitted in the same way to permuted labels, which shows what noise alone can do",
    "steering": "adding a multiple of a direction to the activations as the model runs",
    "steering strength": "the length of the added vector, as a multiple of the mean activation norm there",
    "KL budget": "the most that steering may change the next-token distribution on neutral text",
    "ablation": "setting an activation's component along a direction to its mean",
    "patching": "replacing an activation's component along a direction with that of another item",
    "arm": "one edit applied to every tested item: the real one, or a control",
    "cross-fitted": "scored on each fold of the data by a probe that was fitted on the other folds",
    "coverage": "the share of answers that are kept",
    "latent": "one feature of a sparse autoencoder (SAE)",
    "macro-F1": "the mean of the F1 scores of the two decisions; 1 is perfect",
    "Brier": "the mean squared error of a stated probability; lower is better",
    "ECE": "expected calibration error, the mean gap between stated and observed rates; lower is better",
    "GRPO": "reinforcement learning that favours the better of several replies to one prompt",
    "oracle": "a rule that sees the right answers, which no real method can, and so shows what there is to gain",
    "Holm": "a correction of p-values for the number of tests",
    "relative depth": "the share of a model's layers that have run, so that models of different depth line up",
}
_PATTERNS = {term: re.compile(rf"\b{re.escape(term)}(s|ped|ping)?\b", re.IGNORECASE) for term in TERMS}


def first_uses(parts: Iterable[str]) -> list[dict[str, str]]:
    """For each part of a page, in order, the definitions of the terms that no earlier part has used."""
    remaining, defined = dict(TERMS), []
    for text in parts:
        defined.append({term: remaining.pop(term) for term in list(remaining) if _PATTERNS[term].search(text)})
    return defined


def words_of(section: Section) -> str:
    """What we wrote in a section. Cells and tokens are left out, since they hold the user's and the model's text."""
    words = [section.title, section.text, *(column for table in section.tables for column in table.columns)]
    words += [f"{part.title} {part.caption}" for part in (*section.figures, *section.tables, *section.highlights)]
    return " ".join(map(str, [*words, *(figure.xlabel for figure in section.figures)]))
