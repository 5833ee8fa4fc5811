"""What the scripts behind docs/results.md share."""

import argparse
from pathlib import Path

import metaprobe as mp
from metaprobe.report.text import qualified_label


def folders(description: str | None) -> tuple[Path, Path]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default="benchmarks", help="The public files, as docs/results.md lists them."
    )
    parser.add_argument("--runs", type=Path, default="runs", help="Runs are saved here, and finished ones reused.")
    flags = parser.parse_args()
    return flags.data, flags.runs


def finished(folder: Path) -> mp.Result | None:
    return mp.load_result(folder) if (folder / "results.json").exists() else None


def cell(result: mp.Result, name: str) -> str:
    found = result.findings.get(name)
    if found is None or found.value is None:
        return "–"
    digits = 3 if abs(found.value) < 0.1 else 2
    interval = "" if found.low is None else f" [{found.low:z.{digits}f}, {found.high:z.{digits}f}]"
    verdict = f" {qualified_label(found).lower()}" if found.verdict else ""
    return f"{found.value:z.{digits}f}{interval}{verdict}"


def print_table(results: dict[str, mp.Result], rows: dict[str, str]) -> None:
    """In Markdown: a column for each result, and a row for each finding."""
    print("| |", " | ".join(results), "|\n" + "|---" * (1 + len(results)) + "|")
    for label, name in rows.items():
        print("|", label, "|", " | ".join(cell(result, name) for result in results.values()), "|")


def print_findings(result: mp.Result) -> None:
    """Its headline findings, one a row."""
    print(f"\n{result.title}\n")
    print_table({"estimate": result}, {f"`{name}`": name for name in result.headline})
