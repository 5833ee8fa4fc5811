"""Results in a terminal. Rich gets only `Text` objects, so it reads no markup or emoji codes in anyone's words."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from metaprobe.report import record
from metaprobe.report.overview import Line, overview
from metaprobe.report.record import Record, unsaid_reason
from metaprobe.report.terms import first_uses
from metaprobe.report.text import cell_text, estimate_cells, verdict_label, visible
from metaprobe.stats.estimate import Estimate

_STYLES = {"supported": "bold blue", "not_supported": "bold red", "inconclusive": "bold yellow"}
_COLUMN, _LEAST = 32, 18  # characters; longer cells wrap


def print_result(result: Record, console: Console | None = None) -> None:
    console = console or Console()
    console.print(_text(result.title, "bold"))
    first = overview(result)
    if first.sentence:
        console.print()
        console.print(_text(first.sentence, "bold"))
    _print_list(console, [(f"{label}:", _text(fact)) for label, fact in first.facts.items()], "dim")
    if first.table and first.table.rows:
        print_table(first.table, console)
    answers = [_answered(line) for line in first.lines] or [_text(sentence) for sentence in result.summary]
    _print_list(console, [(f"{index}.", answer) for index, answer in enumerate(answers, 1)])
    if first.lines:
        (terms,) = first_uses([first.words])
        _print_list(console, [("-", _text(f"{term}: {meaning}", "dim")) for term, meaning in terms.items()], "dim")
    if result.headline:
        console.print()
        table = _verdict_table({name: result[name] for name in result.headline})
        if console.measure(table).maximum >= console.width:
            table.padding = 0  # close the gaps before folding any cell
        console.print(table)
    if not first.lines:
        reasons = {name: unsaid_reason(result, name) for name in result.headline}
        _print_list(console, [("-", _text(f"{name}: {reason}")) for name, reason in reasons.items() if reason])
    _print_list(console, [("Warning:", _text(warning)) for warning in result.warnings], "bold yellow")
    _print_list(console, [("Note:", _text(note)) for note in result.notes], "dim")


def _answered(line: Line) -> Text:
    answer = _text(f" {line.answer}." if line.answer else "", _STYLES.get(line.verdict or "", ""))
    measured = f"{line.estimate} {line.unit}".strip() + (f"; compared with {line.against}" if line.against else "")
    below = [_text(f"\n{part}") for part in (measured and f"{measured}.", line.reason) if part]
    return Text.assemble(_text(line.question), answer, *below)


def print_table(shown: record.Table, console: Console) -> None:
    """Columns that do not fit go in another table below, beside the first again: a folded number is misread."""
    rows = [list(shown.columns), *([cell_text(cell) for cell in row] for row in shown.rows)]
    widths = _widths(rows, console.width)
    parts = [[0]]
    for index in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[i] + 2 for i in (*parts[-1], index)) > console.width:
            parts.append([0])
        parts[-1].append(index)
    console.print()
    console.print(_text(shown.title, "bold"))
    for part in parts:
        table = _table(show_lines=any("\n" in cell for row in rows for cell in row))
        for index in part:
            table.add_column(_text(rows[0][index]), overflow="fold", max_width=widths[index] or None)
        for row in rows[1:]:
            table.add_row(*(_text(row[index]) for index in part))
        console.print(table)


def _widths(rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """For each column. Where they do not fit in the `room`, headings wrap, and so does a first column of long text."""

    def longest(lines: Iterable[str]) -> int:
        return min(max(map(len, lines), default=0), _COLUMN)

    columns = list(zip(*rows, strict=True))
    widths = [longest(line for cell in column for line in cell.split("\n")) for column in columns]
    if sum(width + 2 for width in widths) > room:
        widths = [longest([*head.split(), *"\n".join(cells).split("\n")]) for head, *cells in columns]
        if widths[0] == _COLUMN:
            widths[0] = min(max(room - sum(width + 2 for width in widths[1:]) - 2, _LEAST), _COLUMN)
    return widths


def _text(text: object, style: str = "") -> Text:
    return Text(visible(text), style)


def _table(show_lines: bool = False) -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), show_lines=show_lines)


def _verdict_table(findings: Mapping[str, Estimate]) -> Table:
    table = _table()
    # Folding, because rich's default cuts a cell short, and a number cut short is another number.
    for heading in ("finding", "estimate", "interval", "n", "p", "verdict"):
        table.add_column(heading, justify="right" if heading in ("estimate", "n", "p") else "left", overflow="fold")
    for name, estimate in findings.items():
        cells = estimate_cells(estimate)
        row = (name, cells["estimate"], f"{cells['interval']} {cells['level']}", cells["n"], cells["p"])
        verdict = _text(verdict_label(estimate.verdict), _STYLES.get(estimate.verdict or "", ""))
        table.add_row(*map(_text, row), verdict)
    return table


def _print_list(console: Console, entries: list[tuple[str, Text]], marker_style: str = "") -> None:
    if not entries:
        return
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style=marker_style, no_wrap=True)
    grid.add_column(overflow="fold")
    for marker, text in entries:
        grid.add_row(Text(marker), text)
    console.print()
    console.print(grid)
