"""`mp.scorecard`: one page over a model's runs, with a verdict for each of six mechanisms."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from metaprobe.errors import InputError
from metaprobe.report import Result, Section, Table, load_result
from metaprobe.report.text import verdict_label
from metaprobe.stats.estimate import inconclusive, undefined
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


def scorecard(runs: Sequence[str | Path], out: str | Path | None = None) -> Result:
    """From the run folders of one model, loading none. With `out` it is saved there, with links to their reports.

    Where several runs hold a mechanism's check and their verdicts differ, it is inconclusive.
    """
    results = {Path(folder).expanduser(): load_result(folder) for folder in runs}
    if len(models := {str(result.provenance.get("model")) for result in results.values()}) != 1:
        raise InputError(f"A scorecard is of one model's runs, and these are of {', '.join(sorted(models)) or 'none'}.")
    (model,), findings, summary, sections, rows = models, {}, [], [], []
    for mechanism, checks in MECHANISMS.items():
        title, (command, (check, *_)) = (
            mechanism.replace("self_", "self-").replace("_", " ").capitalize(),
            next(iter(checks.items())),
        )
        evidence = [
            (folder, result, name)
            for own, names in checks.items()
            for folder, result in results.items()
            for name in names
            if result.command == own and name in result.headline
        ]
        main = [result for _, result, name in evidence if (result.command, name) == (command, check)]
        missing = [
            f"metaprobe {own} --model {model}" for own in checks if all(r.command != own for _, r, _ in evidence)
        ]
        if not main:
            findings[mechanism] = undefined("Not tested.")
            summary.append(f"{title}: not tested. Run: metaprobe {command} --model {model}")
        elif len({result[check].verdict for result in main}) > 1:
            findings[mechanism] = inconclusive(undefined(""), f"{len(main)} runs give different verdicts.")
            summary.append(f"{title}: its {len(main)} runs give different verdicts.")
        else:
            largest = max(main, key=lambda result: result[check].n)
            findings[mechanism] = largest[check]
            summary.append(f"{title}. {_sentence(largest, check)}")
        cells = [
            [f"{r.command} on {r.provenance.get('data')}", _sentence(r, n), verdict_label(r[n].verdict)]
            for _, r, n in evidence
        ]
        links = [
            Path(os.path.relpath(folder / REPORT, Path(out or ".").expanduser())).as_posix()
            for folder, _, _ in evidence
        ]
        tables = (
            [Table("Evidence", "Each run links to its report.", ["Run", "Finding", "Verdict"], cells, links)]
            if cells
            else []
        )
        sections.append(Section(title, "\n".join(["Not tested:", *missing]) if missing else "", tables=tables))
        rows += [{"mechanism": mechanism, "run": str(folder), "finding": n} | vars(r[n]) for folder, r, n in evidence]
    methods = "Each verdict is that of one check, fixed beforehand, in the runs given. None is adjusted for the others."
    about = {"model": model, "command_line": shlex.join(["metaprobe", "report", "--scorecard", *map(str, results)])}
    result = Result(
        "scorecard",
        f"Scorecard of {model}",
        about,
        findings,
        summary,
        sections,
        pd.DataFrame(rows),
        (),
        [*findings],
        methods=methods,
    )
    if out is not None:
        result.save(out)
    return result


def _sentence(result: Result, name: str) -> str:
    return result.summary[list(result.headline).index(name)]
