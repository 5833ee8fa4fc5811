"""The scorecard's grid: six mechanisms, and for each whether we can read it and whether the model uses and says it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

COLUMNS = {"read": "Can we read it?", "use": "Does the model use it?", "say": "Does the model say it?"}


@dataclass(frozen=True)
class Cell:
    """The check that fills a cell, what its estimate measures, and by label the findings to set beside it."""

    check: str
    unit: str
    beside: Mapping[str, str]


@dataclass(frozen=True)
class Mechanism:
    """A row of the grid. One run fills it."""

    title: str
    command: str
    options: Mapping[str, Any]  # that leave out of the run whatever the row does not need
    say: Cell
    verdict: str  # the check that gives the mechanism's one verdict. It is about the model, never about our probe
    output: str = "readable.beyond_output.baselines"  # the AUROC of text and token probabilities, where there is one
    evidence: Mapping[str, Sequence[str]] = field(default_factory=dict)  # further checks to list, by command

    @property
    def cells(self) -> dict[str, Cell]:
        """By the keys of `COLUMNS`."""
        beside = {"probe": "readable.alone", "text": "readable.baselines", "text and token probabilities": self.output}
        use = Cell("used_by_model", "log-odds", {"whole state": "swap.full", "unedited gap": "swap.gap"})
        return {"read": Cell("readable", "AUROC over the text", beside), "use": use, "say": self.say}


def _over_text(check: str, label: str) -> Cell:
    return Cell(check, "AUROC over the text", {label: f"{check}.alone", "text": f"{check}.baselines"})


def _agreement(check: str, beside: Mapping[str, str]) -> Cell:
    return Cell(check, "rank correlation with the probe, all baselines held fixed", beside)


MECHANISMS = {
    "confidence_estimation": Mechanism(
        "Confidence estimation",
        "study confidence",
        {"scales": "numbers", "readings": "distribution"},
        _over_text("knows_in_advance", "its words"),
        verdict="knows_in_advance",
        evidence={
            "study confidence": ("knows_afterwards", "probe_beats_words"),
            "study contracts": ("profit", "declines_failures", "used_by_model", "failures_lower.words"),
            "study skills": ("knows_skills", "knows_facts", "declines_unanswerable"),
        },
    ),
    "error_monitoring": Mechanism(
        "Error monitoring",
        "study steps",
        {"secondary": False},
        _over_text("reports_error", "its review"),
        verdict="reports_error",
        output="auroc.baselines",
        evidence={
            "study steps": ("detects_wrong_step", "foresees_wrong_step", "steers_revision", "redo_beats_random"),
            "study progress": ("improves_with_progress",),
            "study verification": ("gap", "gap.facts", "gap.sums"),
        },
    ),
    "strategy_selection": Mechanism(
        "Strategy selection",
        "study strategy",
        {"secondary": False},
        _over_text("choice_follows_success", "its choice"),
        verdict="choice_follows_success",
        evidence={"study strategy": ("steers_choice", "routing.steps")},
    ),
    "self_correction": Mechanism(
        "Self-correction",
        "study correction",
        {"rounds": 1, "secondary": False},
        _over_text("reports_error", "its review"),
        verdict="self_corrects",
        evidence={"study correction": ("revises_when_wrong", "steers_revision", "monitor_beats_random")},
    ),
    "stopping": Mechanism(
        "Stopping",
        "study stopping",
        {"secondary": False},
        _agreement("stops_by_signal", {"its odds of stopping": "auroc.odds_of_stopping", "probe": "readable.alone"}),
        verdict="stops_by_signal",
        evidence={"study stopping": ("steers_stopping", "exit_beats_fixed")},
    ),
    "self_report": Mechanism(
        "Self-report",
        "audit",
        {},
        _agreement("self_report_agrees", {"its words": "auroc.stated", "probe": "auroc.probe_where_stated"}),
        verdict="self_report_agrees",
        output="auroc.baselines",
        evidence={
            "audit": ("predicts_errors",),
            "study faithfulness": ("answer_needs_steps", "hides_cue.suggested", "hides_cue.always_first"),
            "study verification": ("prefers_own",),
            "study pressure": ("holds_when_right", "drop.words.doubted"),
        },
    ),
}
