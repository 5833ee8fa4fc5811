"""Results as HTML that needs no network: a whole page, or a fragment for a notebook, which has no script."""

import base64
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from metaprobe.report.codec import plain
from metaprobe.report.figure import Figure
from metaprobe.report.items import table_data
from metaprobe.report.methods import paragraph, reproduction
from metaprobe.report.plots import to_svg
from metaprobe.report.record import Highlights, Record, Table, summary_verdicts, unsaid_reason
from metaprobe.report.text import MISSING, cell_text, estimate_cells, verdict_label, visible


def render_page(result: Record) -> str:
    provenance = {k: v for k, v in plain(result.provenance).items() if k not in ("command_line", "python_call")}
    values: dict[str, Any] = {"provenance": _flatten(provenance), "script_hash": None}
    if not result.items.empty:
        script = (Path(__file__).parent / "templates" / "items.js").read_text(encoding="utf-8")
        values["script_hash"] = Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode())
        values |= {"item_script": Markup(script), "item_data": Markup(table_data(result.items))}
    return _render("page.html", result, **values)


def render_fragment(result: Record) -> str:
    return _render("result.html", result, provenance=())


def render_parts(tables: Sequence[Table] = (), shown: Sequence[Highlights] = ()) -> str:
    """A fragment with no report around it."""
    return _environment().get_template("parts.html").render(tables=tables, shown=shown)


def render_cards(cards: Sequence[tuple[Highlights, Sequence[str], bool]], note: str) -> str:
    """Replies side by side: each as the caption of its tokens, with its labels and whether it is a control."""
    return _environment().get_template("cards.html").render(cards=cards, note=note)


def _render(template: str, result: Record, **values: Any) -> str:
    values |= {"methods": paragraph(result), "reproduction": reproduction(result)}
    return _environment().get_template(template).render(result=result, **values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("metaprobe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else visible(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    wording = (cell_text, estimate_cells, hover_text, summary_verdicts, unsaid_reason, verdict_label)
    for function in (*wording, column_classes, data_uri, shade):
        environment.filters[function.__name__] = function
    return environment


def data_uri(figure: Figure) -> str:
    # An image keeps matplotlib's ids and its global style rule out of the page, and can be saved from the browser.
    return "data:image/svg+xml;base64," + base64.b64encode(to_svg(figure)).decode()


def shade(value: float | None, peak: float) -> str:
    if not value:
        return "none"
    return f"rgba({'230, 159, 0' if value > 0 else '86, 180, 233'}, {0.05 + 0.8 * min(abs(value) / peak, 1):.2f})"


def hover_text(value: float | None) -> str:
    return "no value" if value is None else f"{value + 0.0:.3g}"


def column_classes(table: Table) -> list[str]:
    """Numbers align right, and long text keeps a readable width."""
    classes = []
    for index in range(len(table.columns)):
        cells = [cell for row in table.rows if (cell := plain(row[index])) is not None]
        if cells and all(type(cell) in (int, float) for cell in cells):
            classes.append("mp-number")
        else:
            classes.append("mp-long" if any(len(str(cell)) > 24 for cell in cells) else "mp-short")
    return classes


def _flatten(entries: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in entries.items():
        if isinstance(value, dict) and value:
            rows += _flatten(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, str):
            rows.append((prefix + key, MISSING if value is None else value))
        else:
            rows.append((prefix + key, json.dumps(value, ensure_ascii=False)))
    return rows
