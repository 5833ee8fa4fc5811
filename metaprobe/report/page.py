"""Results as HTML that needs no network: a whole page, or a fragment for a notebook, which has no script."""

import base64
import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from metaprobe.report.codec import plain
from metaprobe.report.figure import Figure, Heatmap
from metaprobe.report.items import previews, selections_of, table_data, with_unsteered
from metaprobe.report.methods import paragraph, reproduction
from metaprobe.report.overview import overview
from metaprobe.report.plots import to_svg
from metaprobe.report.record import Highlights, Record, Table, summary_findings, unsaid_reason
from metaprobe.report.terms import first_uses, words_of
from metaprobe.report.text import MISSING, cell_text, column_kinds, estimate_cells, verdict_label, visible


def render_page(result: Record) -> str:
    provenance = {k: v for k, v in plain(result.provenance).items() if k not in ("command_line", "python_call")}
    selections = selections_of(with_unsteered(result.items.reset_index(drop=True)))
    values = {"provenance": _flatten(provenance), "selections": selections, **_scripted(result)}
    return _render("report.html", result, **values)


def render_fragment(result: Record) -> str:
    tables = [] if result.items.empty else previews(result.items)
    return _render("notebook.html", result, provenance=(), previews=tables)


@dataclass(frozen=True, repr=False)
class ItemBrowser:
    """A result's item table in a notebook. An untrusted notebook, which runs no script, shows its first rows."""

    result: Record

    def __repr__(self) -> str:
        return f"<{len(self.result.items):,} item rows>"

    def _repr_html_(self) -> str:
        page = _environment().get_template("item_page.html").render(result=self.result, **_scripted(self.result))
        return _environment().get_template("browser.html").render(page=page, previews=previews(self.result.items))


def _scripted(result: Record) -> dict[str, Any]:
    """A page's one script, the hash that lets it run, and the data that it reads."""
    names = ["figures.js"] if result.items.empty else ["figures.js", "items.js"]
    script = "".join((Path(__file__).parent / "templates" / name).read_text(encoding="utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    item_data = None if result.items.empty else Markup(table_data(result.items))
    return {"script": Markup(script), "script_hash": Markup(digest), "item_data": item_data}


def render_parts(tables: Sequence[Table] = (), shown: Sequence[Highlights] = ()) -> str:
    """A fragment with no report around it."""
    return _environment().get_template("parts.html").render(tables=tables, shown=shown)


def render_cards(cards: Sequence[tuple[Highlights, Sequence[str], bool]], note: str) -> str:
    """Replies side by side: each as the caption of its tokens, with its labels and whether it is a control."""
    return _environment().get_template("cards.html").render(cards=cards, note=note)


def render_map(heatmap: Heatmap, cells: Sequence[Sequence[Table]]) -> str:
    """A heatmap in which each cell opens its own table, with no script."""
    values = [abs(value - heatmap.center) for row in heatmap.values for value in row if value is not None]
    name = hashlib.sha256(repr(heatmap).encode()).hexdigest()[:12]  # so that two maps on a page open apart
    template = _environment().get_template("map.html")
    return template.render(heatmap=heatmap, cells=cells, peak=max(values, default=0), name=name)


def _render(template: str, result: Record, **values: Any) -> str:
    first = overview(result)
    lead = f"{first.figure.title} {first.figure.caption} {first.figure.xlabel}" if first.figure else ""
    summary = " ".join(map(str, result.summary))
    opening = f"{first.words} {lead} {'' if first.replaces_summary else summary}"
    first_terms, summary_terms, *section_terms = first_uses([opening, summary, *map(words_of, result.sections)])
    values["lead_image"] = data_uri(first.figure) if first.figure else None  # shown twice, and drawn once
    values |= {"first": first, "first_terms": first_terms, "summary_terms": summary_terms}
    values |= {"section_terms": section_terms, "methods": paragraph(result), "reproduction": reproduction(result)}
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
    wording = (cell_text, estimate_cells, hover_text, summary_findings, unsaid_reason, verdict_label)
    for function in (*wording, column_kinds, data_uri, shade):
        environment.filters[function.__name__] = function
    return environment


def data_uri(figure: Figure) -> str:
    # An image keeps matplotlib's ids and its global style rule out of the page, and can be saved from the browser.
    return "data:image/svg+xml;base64," + base64.b64encode(to_svg(figure)).decode()


def shade(value: float | None, peak: float) -> str:
    """A background that stays faint enough for both dark and light text."""
    opacity = 0.05 + 0.55 * min(abs(value) / peak, 1) if value else 0
    return f"rgba({'86, 180, 233' if (value or 0) < 0 else '230, 159, 0'}, {opacity:.2f})"


def hover_text(value: float | None) -> str:
    return "no value" if value is None else f"{value + 0.0:.3g}"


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
