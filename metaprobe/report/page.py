"""Results as HTML that needs no script and no network: a whole page, or a fragment for a notebook."""

from __future__ import annotations

import base64
import functools
import json
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from metaprobe.report.codec import plain
from metaprobe.report.figure import Figure
from metaprobe.report.plots import to_svg
from metaprobe.report.section import Table
from metaprobe.report.text import MISSING, estimate_cells, number, summary_verdicts, verdict_label, visible

if TYPE_CHECKING:
    from metaprobe.report.result import Result


def render_page(result: Result) -> str:
    provenance = plain(result.provenance)
    command_line = provenance.pop("command_line", None)
    template = _environment().get_template("page.html")
    return template.render(result=result, command_line=command_line, provenance=_flatten(provenance))


def render_fragment(result: Result) -> str:
    return _environment().get_template("result.html").render(result=result)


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
    for function in (estimate_cells, summary_verdicts, verdict_label, data_uri, cell_text, column_classes):
        environment.filters[function.__name__] = function
    return environment


def data_uri(figure: Figure) -> str:
    # An image keeps matplotlib's ids and its global style rule out of the page, and can be saved from the browser.
    return "data:image/svg+xml;base64," + base64.b64encode(to_svg(figure)).decode()


def cell_text(cell: Any) -> str:
    cell = plain(cell)
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return number(cell) if isinstance(cell, float) or cell is None else str(cell)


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
