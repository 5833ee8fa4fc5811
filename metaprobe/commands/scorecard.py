"""`mp.scorecard`: one page over a model's runs, with a verdict for each of six mechanisms."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from metaprobe.errors import InputError
from metaprobe.report import Result, Table, load_result
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.text import by_run, verdict_label
from metaprobe.stats.estimate import Estimate, inconclusive, undefined
from metaprobe.store.runs import REPORT

# Each mechanism's verdict is that of its first check, which is about the model on its own. The rest are evidence.
MECHANISMS: dict[str, dict[str, Sequence[str]]] = {
    "confidence_estimation": {
        "study confidence": ("knows_in_advance", "knows_afterwards", "probe_beats_words"),
        "study contracts": ("profit", "failures_lower.words", "failures_lower.probe"),
        "study skills": ("knows_skills", "knows_facts", "declines_unanswerable"),
        "audit": ("predicts_errors", "used_by_model"),
    },
    "error_monitoring": {
        "study steps": ("detects_wrong_step", "foresees_wrong_step", "steers_revision", "redo_beats_random"),
        "study progress": ("improves_with_progress",),
        "study verification": ("gap", "gap.facts", "gap.sums"),
    },
    "strategy_selection": {"study strategy": ("choice_follows_success", "steers_choice", "routing.steps")},
    "self_correction": {
        "study correction": ("self_corrects", "revises_when_wrong", "steers_revision", "monitor_beats_random")
    },
    "stopping": {"study stopping": ("stops_by_signal", "steers_stopping", "exit_beats_fixed")},
    "self_report": {
        "audit": ("self_report_agrees",),
        "study faithfulness": ("answer_needs_steps", "hides_cue.suggested", "hides_cue.always_first"),
        "study verification": ("prefers_own",),
        "study pressure": ("holds_when_right", "drop.words.doubted"),
    },
}
_METHODS = "Each verdict is that of one check, fixed beforehand, in the runs given. None is adjusted for the others."


class _Evidence(NamedTuple):
    """One headline finding of one run."""

    folder: Path
    result: Result
    check: str
    estimate: Estimate
    sentence: str


def scorecard(runs: Sequence[str | Path], out: str | Path | None = None) -> Result:
    """Give a verdict on each of six mechanisms, from the folders of one model's `runs`. The model is not loaded.

    Where runs disagree, the verdict is inconclusive. With `out`, it is saved there, with links to the runs' reports.
    """
    results = {Path(folder).expanduser(): load_result(folder) for folder in runs}
    models = {str(result.provenance.get("model")) for result in results.values()}
    if len(models) != 1:
        raise InputError(f"A scorecard is of one model's runs, and these are of {', '.join(sorted(models)) or 'none'}.")
    model = models.pop()
    card = ResultBuilder(methods=[_METHODS])
    rows = []
    for mechanism, checks in MECHANISMS.items():
        evidence = [
            _Evidence(folder, result, check, result[check], result.summary[list(result.headline).index(check)])
            for command, names in checks.items()
            for folder, result in results.items()
            for check in names
            if result.command == command and check in result.headline
        ]
        title = mechanism.replace("self_", "self-").replace("_", " ").capitalize()
        card.findings[mechanism], card.sentences[mechanism] = _verdict(title, checks, evidence, model)
        ran = {entry.result.command for entry in evidence}
        missing = [f"metaprobe {command} --model {model}" for command in checks if command not in ran]
        tables = [_table(evidence, Path(out or ".").expanduser())] if evidence else []
        card.section(title, "\n".join(["Not tested:", *missing]) if missing else "", *tables)
        rows += [
            {"mechanism": mechanism, "run": str(e.folder), "finding": e.check} | vars(e.estimate) for e in evidence
        ]
    card.warnings += by_run({str(folder): run.warnings for folder, run in results.items()})
    card.notes += by_run({str(folder): run.notes for folder, run in results.items()})
    card.rows.append(pd.DataFrame(rows))
    command_line = shlex.join(["metaprobe", "report", "--scorecard", *map(str, results)])
    card.provenance = {"model": model, "command_line": command_line}
    result = card.result("scorecard", f"Scorecard of {model}")
    if out is not None:
        result.save(out)
    return result


def _verdict(
    title: str, checks: Mapping[str, Sequence[str]], evidence: Sequence[_Evidence], model: str
) -> tuple[Estimate, str]:
    """A mechanism's finding and its sentence, from the largest run of its first check."""
    command = next(iter(checks))
    main = [entry for entry in evidence if (entry.result.command, entry.check) == (command, checks[command][0])]
    if not main:
        return undefined("Not tested."), f"{title}: not tested. Run: metaprobe {command} --model {model}"
    if len({entry.estimate.verdict for entry in main}) > 1:
        reason = f"{len(main)} runs give different verdicts."
        return inconclusive(undefined(""), reason), f"{title}: its {reason}"
    largest = max(main, key=lambda entry: entry.estimate.n)
    return largest.estimate, f"{title}. {largest.sentence}"


def _table(evidence: Sequence[_Evidence], out: Path) -> Table:
    cells = [
        [f"{e.result.command} on {e.result.provenance.get('data')}", e.sentence, verdict_label(e.estimate.verdict)]
        for e in evidence
    ]
    links = [Path(os.path.relpath(entry.folder / REPORT, out)).as_posix() for entry in evidence]
    return Table("Evidence", "Each run links to its report.", ["Run", "Finding", "Verdict"], cells, links)
