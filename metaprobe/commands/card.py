"""The scorecard's page, from finished runs."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from metaprobe.causal.checks import best_control
from metaprobe.commands.mechanisms import COLUMNS, MECHANISMS, Cell, Mechanism
from metaprobe.errors import InputError
from metaprobe.report import Result, Table, forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.text import answer_word, by_run, qualified_label
from metaprobe.stats.estimate import Estimate, not_tested, undefined
from metaprobe.store.runs import REPORT

_METHODS = "Each cell and each verdict is one check, fixed beforehand, in one run. None is adjusted for the others."
_IN_BRIEF = "The answers"
_BY_CHANCE = 0.05  # the most that a check's impostor may pass
_AXES = {"read": "AUROC that the probe adds to the text", "use": "Log-odds that the error direction moves"}


@dataclass(frozen=True, eq=False)
class Run:
    """A result, and its folder if it was saved."""

    result: Result
    folder: Path | None

    @property
    def name(self) -> str:
        return str(self.folder or self.result.command)

    def link(self, out: Path | None) -> str | None:
        """Its report, from the folder `out`."""
        return Path(os.path.relpath(self.folder / REPORT, out or ".")).as_posix() if self.folder else None

    def sentence(self, check: str) -> str:
        """What its summary says of a check, or else the check's own reason."""
        said = dict(zip(self.result.headline, self.result.summary, strict=False))
        return said[check] if len(said) == len(self.result.headline) else self.result[check].reason or ""


def draw(runs: Sequence[Run], out: Path | None) -> Result:
    """The grid and a verdict for each mechanism, from one model's `runs`. Links are relative to `out`."""
    models = {str(run.result.provenance.get("model")) for run in runs}
    if len(models) != 1:
        raise InputError(f"A scorecard is of one model's runs, and these are of {', '.join(sorted(models)) or 'none'}.")
    model, card = models.pop(), ResultBuilder(methods=[_METHODS])
    for name, row in MECHANISMS.items():
        run, card.findings[name] = _deciding(runs, row, row.verdict)
        if run:
            card.sentences[name] = f"{row.title}. {run.sentence(row.verdict)}"
        elif card.findings[name].verdict:
            card.sentences[name] = f"{row.title}: its {card.findings[name].reason}"
        else:
            card.sentences[name] = f"{row.title}: not tested. Run: metaprobe {row.command} --model {model}"
    _grid(card, runs, out)
    for name, row in MECHANISMS.items():
        _evidence(card, name, row, runs, out, model)
    card.warnings += by_run({run.name: run.result.warnings for run in runs})
    card.notes += by_run({run.name: run.result.notes for run in runs})
    card.provenance = {"model": model} | {key: runs[0].result.provenance.get(key) for key in ("revision", "dtype")}
    if all(run.folder for run in runs):
        card.provenance["command_line"] = shlex.join(["metaprobe", "report", "--scorecard", *(r.name for r in runs)])
    card.lead_figure = COLUMNS["use"]
    return replace(card.result("scorecard", f"Scorecard of {model}"), answer=_answer(card), lead_table=_IN_BRIEF)


def _answer(card: ResultBuilder) -> str:
    """For how many mechanisms each of the three questions has the answer yes."""
    read, use, say = (
        sum(card.findings[f"{name}.{column}"].verdict == "supported" for name in MECHANISMS) for column in COLUMNS
    )
    return (
        f"Of {len(MECHANISMS)} mechanisms, a probe is shown to read the model's failures in {read}, the model to use "
        f"that signal in {use}, and its behaviour to follow its failures in {say}."
    )


def _deciding(runs: Sequence[Run], row: Mechanism, check: str) -> tuple[Run | None, Estimate]:
    """The largest run of the row's command that has the check, and its finding. Runs that disagree decide nothing."""
    having = [run for run in runs if run.result.command == row.command and check in run.result.findings]
    if not having:
        return None, undefined("Not tested.")
    if len({run.result[check].verdict for run in having}) > 1:
        return None, not_tested(f"{len(having)} runs give different verdicts.")
    largest = max(having, key=lambda run: run.result[check].n)
    return largest, largest.result[check]


def _grid(card: ResultBuilder, runs: Sequence[Run], out: Path | None) -> None:
    """The table of cells, each also a finding `MECHANISM.COLUMN`."""
    rows, links, checks = [], [], []
    for name, row in MECHANISMS.items():
        cells = {column: _deciding(runs, row, cell.check) for column, cell in row.cells.items()}
        card.add({f"{name}.{column}": check for column, (_, check) in cells.items()})
        checks += [check for _, check in cells.values()]
        rows.append([row.title, *(_text(row.cells[column], *cells[column]) for column in COLUMNS)])
        links.append(next((run.link(out) for run, _ in cells.values() if run), None))
    tests, unable = sum(check.low is not None for check in checks), sum(c.qualifier == "unable" for c in checks)
    decided = sum(check.verdict in ("supported", "not_supported") for check in checks)
    count = (
        f"Cells decided: {decided} of {len(checks)}. Cells that name a missing ability: {unable}. There are {tests} "
        f"tests, and none is adjusted for the others: with nothing to find, up to {tests * _BY_CHANCE:.1f} would be "
        "supported by chance."
    )
    card.notes.append(count)
    meanings = (
        "Read: a probe of its activations predicts failure beyond what the text shows. Use: swapping one error "
        "direction between a success and a failure moves the behaviour, beyond random controls. Say: the behaviour "
        "itself follows failure. For self-report, the behaviour that is swapped is refusal."
    )
    caption = "Brackets are 95% intervals. Each mechanism links to the run that fills its row."
    columns = ["Mechanism", *COLUMNS.values()]
    words = [
        [row.title, *(answer_word(card.findings[f"{name}.{c}"]) for c in COLUMNS)] for name, row in MECHANISMS.items()
    ]
    card.section("Read, use, say", f"{meanings}\n\n{count}", Table("The grid", caption, columns, rows, links))
    figures = []
    for column, axis in _AXES.items():
        estimates = {row.title: card.findings[f"{name}.{column}"] for name, row in MECHANISMS.items()}
        if drawn := {title: estimate for title, estimate in estimates.items() if estimate.low is not None}:
            figures.append(forest(COLUMNS[column], "With 95% intervals.", axis, drawn, reference=0))
    card.section("Side by side", "", *figures, Table(_IN_BRIEF, meanings, columns, words, links))


def _text(cell: Cell, run: Run | None, check: Estimate) -> str:
    """A cell's verdict, its estimate and its comparators; or why it has none."""
    if run is None or check.value is None or check.qualifier == "unable":
        return f"{qualified_label(check)}\n{check.reason}".strip()
    findings = run.result.findings
    beside = [f"{label}: {findings[name]}" for label, name in cell.beside.items() if name in findings]
    if cell.check == "used_by_model" and (best := best_control(findings)) is not None:
        beside.insert(0, f"best control: {best:.3f}")
    return "\n".join([qualified_label(check), f"{check} {cell.unit}", *beside])


def _evidence(
    card: ResultBuilder, name: str, row: Mechanism, runs: Sequence[Run], out: Path | None, model: str
) -> None:
    """A section and item rows with every check of these runs that bears on the mechanism."""
    checks = {command: list(names) for command, names in row.evidence.items()}
    own = [row.verdict, *(cell.check for cell in row.cells.values()), *checks.get(row.command, ())]
    checks[row.command] = list(dict.fromkeys(own))
    entries = [
        (run, check) for run in runs for check in checks.get(run.result.command, ()) if check in run.result.headline
    ]
    ran = {run.result.command for run, _ in entries}
    missing = [f"metaprobe {command} --model {model}" for command in checks if command not in ran]
    cells = [
        [
            f"{r.result.command} on {r.result.provenance.get('data')}",
            r.sentence(check),
            qualified_label(r.result[check]),
        ]
        for r, check in entries
    ]
    links = [run.link(out) for run, _ in entries]
    tables = [Table("Evidence", "Each run links to its report.", ["Run", "Finding", "Verdict"], cells, links)]
    card.section(row.title, "\n".join(["Not tested:", *missing]) if missing else "", *(tables if entries else []))
    rows = [{"mechanism": name, "run": run.name, "finding": check} | vars(run.result[check]) for run, check in entries]
    card.rows.append(pd.DataFrame(rows))
