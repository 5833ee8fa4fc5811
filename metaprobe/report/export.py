"""A run as files for a paper: figures, tables for LaTeX and for a spreadsheet, and the methods paragraph."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from metaprobe.errors import InputError
from metaprobe.report import latex
from metaprobe.report.methods import paragraph, reproduction
from metaprobe.report.plots import to_bytes
from metaprobe.report.record import Record, Table
from metaprobe.report.sheets import SHEET_ROWS, write_csv, write_workbook
from metaprobe.report.text import answer_word, captioned, estimate_cells, estimate_text, visible
from metaprobe.store.runs import writing_to
from metaprobe.store.staging import leftovers, locked, staged

_TABLE, _WORKBOOK = "items.csv", "items.xlsx"


def check_export_folder(folder: Path) -> None:
    """Raise InputError unless `folder` is new, or empty but for what an interrupted export left."""
    with writing_to(folder):
        if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - leftovers(folder)):
            raise InputError(f"{folder} is not empty. Export to a new folder.")


def export(result: Record, findings: pd.DataFrame, folder: Path) -> None:
    """Write all of the files to `folder`, or none."""
    check_export_folder(folder)
    with writing_to(folder), locked(folder), staged(folder) as stage:
        for number, figure in enumerate(result.figures, 1):
            for kind in ("svg", "pdf"):
                (stage / f"figure-{number}.{kind}").write_bytes(to_bytes(figure, kind))
        captions = [f"Figure {i}. {captioned(f.title, f.caption)}" for i, f in enumerate(result.figures, 1)]
        remarks = [*(f"Warning: {one}" for one in result.warnings), *(f"Note: {one}" for one in result.notes)]
        text = "\n\n".join(filter(None, [paragraph(result), reproduction(result), *remarks, *captions]))
        (stage / "methods.txt").write_text(visible(text) + "\n", encoding="utf-8")
        write_csv(findings, stage / "findings.csv")
        _write_tables(result, stage)
        items = result.items.iloc[np.argsort(~_doubtful(result.items), kind="stable")]
        write_csv(items, stage / _TABLE)
        if len(items) < SHEET_ROWS:
            write_workbook(items, stage / _WORKBOOK)


def _write_tables(result: Record, folder: Path) -> None:
    """Each table as LaTeX and CSV, numbered as in the report; the main findings; and a document of them all."""
    tables = {f"table-{number}": table for number, table in enumerate(result.tables, 1)}
    for name, table in tables.items():
        write_csv(pd.DataFrame(table.rows, columns=list(table.columns), dtype=object), folder / f"{name}.csv")
    if result.headline:
        tables = {"findings": _main_findings(result)} | tables
    for name, table in tables.items():
        (folder / f"{name}.tex").write_text(latex.table(table), encoding="utf-8")
    if tables:
        (folder / "tables.tex").write_text(latex.document(list(tables)), encoding="utf-8")


def _main_findings(result: Record) -> Table:
    rows = []
    for name in result.headline:
        finding, check = result[name], result.checks.get(name)
        question, unit = (check.question, check.unit) if check else (name, "")
        rows.append([question, answer_word(finding), estimate_text(finding), unit, estimate_cells(finding)["n"]])
    caption = "Brackets are 95% intervals unless marked otherwise."
    return Table(result.title, caption, ["Question", "Answer", "Estimate", "Unit", "n"], rows)


def relabelling_advice(result: Record, folder: Path) -> str | None:
    """How many replies exported to `folder` the rules could not grade, and how to label them; None if none."""
    if not (count := int(_doubtful(result.items).sum())):
        return None
    # A spreadsheet that opens a CSV file rewrites replies such as 007 and 1/2.
    path = folder / (_WORKBOOK if len(result.items) < SHEET_ROWS else _TABLE)
    command = ["metaprobe", "probe", "--data", str(path)]
    for option in ("model", "seed"):  # another seed would give another split
        if option in result.provenance:
            command += [f"--{option}", str(result.provenance[option])]
    replies = "1 reply is doubtful, and comes" if count == 1 else f"{count:,} replies are doubtful, and come"
    return (
        f"{replies} first in {path}. In the column 'label', write 1 for a right reply and 0 for a wrong one. Then "
        f"save the file, and probe it, adding any other options that the run had: {shlex.join(command)}"
    )


def _doubtful(items: pd.DataFrame) -> np.ndarray:
    """Which rows are unedited replies that the rules could not grade."""
    marks = items.reindex(columns=["arm", "status"])
    return np.asarray(marks["arm"].isin(["clean"]) & marks["status"].isin(["doubtful"]))
