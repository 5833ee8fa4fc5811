"""What every study returns, and its way to and from a run folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from metaprobe.errors import InputError
from metaprobe.report.codec import FORMAT, decode, encode, plain
from metaprobe.report.figure import Figure, tidy
from metaprobe.report.record import Record
from metaprobe.report.text import visible
from metaprobe.store.runs import ITEMS, REPORT, RESULTS, staged_run

if TYPE_CHECKING:  # each view's library loads when the view is first used
    import pandas
    from matplotlib.axes import Axes
    from rich.console import Console

    from metaprobe.report.page import ItemBrowser


class Result(Record):
    """A study's findings, with the text, figures and items behind them. `result[name]` is one finding.

    Args:
        command, title: What made the run, such as "audit", and the report's heading.
        provenance: The model, data and options of the run, as JSON values.
        findings: Estimates by name.
        headline, summary: The names of the main findings, and a sentence for each.
        sections: The body of the report.
        warnings, notes: Why a number may mislead, and what only informs, such as how the data was read.
        items: A row for each item in each arm.
        artifacts: What is saved beside the report, by subfolder.
        methods: The study's sentences for the methods paragraph. The rest is written from `provenance`.
        checks: For each main finding, its question, unit and comparator, which make the report's first screen.
        answer: One sentence for the whole run. By default it is made from the checks' claims and verdicts.
        lead_figure: The title of the figure on the first screen. By default the first, if there is an answer.
        lead_table: The title of a table that takes the place of the checks there.
    """

    def __repr__(self) -> str:
        counts = f"{len(self.findings)} findings, {len(self.figures)} figures, {len(self.items):,} item rows"
        return f"<Result of {visible(self.command)}, {self.title!r}: {counts}>"

    def _repr_html_(self) -> str:
        from metaprobe.report.page import render_fragment

        return render_fragment(self)

    def to_frame(self, figure: int | str | None = None) -> pandas.DataFrame:
        """The findings, one a row; or the numbers that one `figure` draws, given its index or title."""
        import pandas

        if figure is not None:
            return pandas.DataFrame(plain(tidy(self._figure(figure))))
        rows = [{"name": name} | asdict(estimate) for name, estimate in self.findings.items()]
        frame = pandas.DataFrame(rows, columns=["name", "value", "low", "high", "level", "n", "p", "verdict", "reason"])
        return frame.astype(dict.fromkeys(("value", "low", "high", "level", "p"), float))

    def select(self, which: str) -> pandas.DataFrame:
        """The rows of `items` that are worth reading for one reason.

        `which` is "missed by the probe", "confidently wrong", "grade in doubt", "changed by steering", or "words and
        probe disagree" (verbalised confidence).
        """
        from metaprobe.report.items import SELECTIONS, with_unsteered

        if which not in SELECTIONS:
            raise InputError(f"There is no selection {which!r}. Use one of: {', '.join(map(repr, SELECTIONS))}.")
        items = with_unsteered(self.items.reset_index(drop=True))
        if (selection := SELECTIONS[which](items)) is None:
            raise InputError(f"This run's items lack the columns that {which!r} needs.")
        return items.iloc[selection.rows]

    def browse(self) -> ItemBrowser:
        """The report's item table for a notebook, to search, filter and sort. It needs no running kernel."""
        from metaprobe.report.page import ItemBrowser

        return ItemBrowser(self)

    def plot(self, which: int | str = 0, ax: Axes | None = None) -> Axes:
        """Draw one of `figures` on `ax`, or else in a new pyplot figure. `which` is its index or title."""
        from metaprobe.report.plots import plot

        return plot(self._figure(which), ax)

    def _figure(self, which: int | str) -> Figure:
        titles = [figure.title for figure in self.figures]
        if not (which in titles if isinstance(which, str) else -len(titles) <= which < len(titles)):
            listed = ", ".join(f"{index} {title!r}" for index, title in enumerate(titles)) or "none"
            raise InputError(f"There is no figure {which!r}. This result's figures: {listed}.")
        return self.figures[titles.index(which) if isinstance(which, str) else which]

    def export(self, folder: str | Path) -> Path:
        """Fill a new or empty `folder` with figures (SVG, PDF), tables (CSV, LaTeX), items and methods."""
        from metaprobe.report.export import export

        folder = Path(folder).expanduser()
        export(self, self.to_frame(), folder)
        return folder

    def print(self, console: Console | None = None) -> None:
        """Show the answer, the checks, warnings and notes on standard output, or on a rich `console`."""
        from metaprobe.report.terminal import print_result

        print_result(self, console)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, findings, items and artifacts to `folder`, and return it. Another run there is refused."""
        from metaprobe.report.page import render_page

        with staged_run(folder, list(self.artifacts)) as stage:
            with (stage / ITEMS).open("wb") as file:  # Arrow refuses a path that is not UTF-8
                self.items.to_parquet(file)
            for name, artifact in self.artifacts.items():
                artifact.save(stage / name)
            (stage / REPORT).write_text(render_page(self), encoding="utf-8")
            (stage / RESULTS).write_text(json.dumps(encode(self), indent=1, allow_nan=False) + "\n", encoding="utf-8")
        return Path(folder).expanduser()


def load_result(folder: str | Path) -> Result:
    """Open the run that `Result.save` or `--out` wrote to `folder`, with no model. Artifacts stay in subfolders."""
    folder = Path(folder).expanduser()
    path = folder / RESULTS
    with _reading(path):
        if not path.is_file():
            cause = f"it holds no {RESULTS}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a finished run: {cause}. Give the output folder of a run.")
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            raise InputError(f"{path} has no format number, so it is not metaprobe's. Give the output folder of a run.")
        if stored["format"] > FORMAT:
            raise InputError(
                f"{path} has format {stored['format']}, and this version reads up to {FORMAT}. Upgrade metaprobe."
            )
        return Result(**decode(stored), items=_read_items(folder / ITEMS))


def _read_items(path: Path) -> pandas.DataFrame:
    import pandas
    import pyarrow.parquet

    with _reading(path), path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
        items = table.to_pandas()
    # Arrow hands lists back as numpy arrays, which neither compare nor print as the lists that were saved.
    for column in table.schema:
        if pyarrow.types.is_list(column.type) and column.name in items:
            items[column.name] = pandas.Series(table[column.name].to_pylist(), index=items.index, dtype=object)
    return items


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise InputError(
            f"{path} is damaged or unreadable ({visible(cause)}). Restore it from a copy, or repeat the run."
        ) from error
