"""Draw figures with matplotlib, in one visual language: colour-blind safe, intervals drawn, controls in grey."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from metaprobe.report.codec import plain
from metaprobe.report.figure import Chart, Figure, Forest, Heatmap, Series
from metaprobe.report.text import MISSING, visible

# Okabe and Ito's palette, with two of Paul Tol's colours for its yellow and black. Markers differ too.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288")
_GREYS = ("#666666", "#999999", "#444444", "#808080")
_MARKERS = "osD^vPX*"
_DASHES = ("-", ":", "--", "-.")
_WIDTH = 4.8  # inches
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_PAGE_STYLE: dict[str, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",  # the browser then sets the text, in any script
    "svg.hashsalt": "metaprobe",  # the same run gives the same page
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}


def plot(figure: Figure, ax: Axes | None = None) -> Axes:
    """Draw `figure` with its title. New axes come from pyplot, so that notebooks and `plt.show()` display them."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(1.2 * _WIDTH, 1.2 * _height(figure)), layout="constrained").add_subplot()
    _draw(figure, ax)
    ax.set_title(_wrap(figure.title, 50), loc="left", **_LITERAL)
    return ax


def to_svg(figure: Figure) -> bytes:
    return to_bytes(figure, "svg")


def to_bytes(figure: Figure, kind: str) -> bytes:
    """`figure` as an SVG or PDF file, without its title, whatever style the user has set."""
    file = io.BytesIO()
    stamps = ("Date", "Creator", "Format", "Type") if kind == "svg" else ("CreationDate",)
    with matplotlib.style.context(["default", _PAGE_STYLE]), warnings.catch_warnings():
        if kind == "svg":  # its viewer sets the text; a PDF would lack the glyph, so there the warning stands
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        canvas = matplotlib.figure.Figure(figsize=(_WIDTH, _height(figure)), layout="constrained")
        _draw(figure, canvas.add_subplot())
        canvas.savefig(file, format=kind, metadata=dict.fromkeys(stamps))
    return file.getvalue()


def _draw(figure: Figure, ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.set_xlabel(_wrap(figure.xlabel, 44 if isinstance(figure, Forest) else 60), **_LITERAL)
    if isinstance(figure, Forest):
        _draw_forest(figure, ax)
        return
    ax.set_ylabel(_wrap(figure.ylabel, 36), **_LITERAL)
    if isinstance(figure, Chart):
        _draw_chart(figure, ax)
    else:
        _draw_heatmap(figure, ax)


def _height(figure: Figure) -> float:
    if isinstance(figure, Forest):
        return 0.9 + len(figure.rows) * (0.13 + 0.14 * _most_lines(_wrap(row, 28) for row in figure.rows))
    if isinstance(figure, Heatmap):
        return max(2.9, 1.2 + 0.18 * min(len(figure.rows), 24))
    labels = _legend_labels(figure)
    return 2.8 + 0.19 * math.ceil(sum(_wrap(label, 54).count("\n") + 1 for label in labels) / _legend_columns(labels))


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(visible(text), width, max_lines=4, placeholder="…")


def _most_lines(labels: Iterable[str]) -> int:
    return max((label.count("\n") + 1 for label in labels), default=1)


def _floats(numbers: Sequence[float | None], length: int) -> np.ndarray:
    """NaN marks a gap, and numbers that were left out are all gaps."""
    return np.array(plain(numbers), dtype=float) if len(numbers) else np.full(length, np.nan)


def _say_empty(ax: Axes) -> None:
    ax.set(xticks=[], yticks=[])
    ax.text(0.5, 0.5, "No data", transform=ax.transAxes, ha="center", va="center", color=_GREYS[0])


def _legend_labels(chart: Chart) -> list[str]:
    labels = [series.label for series in chart.series] + [label for _, _, label in chart.shaded]
    return [label for label in dict.fromkeys(labels) if label]


def _legend_columns(labels: Sequence[str]) -> int:
    longest = max((len(visible(label)) for label in labels), default=0)
    return max(1, min(len(labels), 4, 66 // (longest + 7)))


def _draw_chart(chart: Chart, ax: Axes) -> None:
    # Series that share a label share a style and one legend entry.
    handles: dict[str, list[Artist]] = {}
    for series in chart.series:
        peers = list(dict.fromkeys(other.label for other in chart.series if other.role == series.role))
        handles.setdefault(series.label, []).append(_draw_series(series, peers.index(series.label), len(peers) > 2, ax))
    for start, end, label in chart.shaded:
        index = list(dict.fromkeys(span[2] for span in chart.shaded)).index(label)
        hatch = ("////", "\\\\\\\\", "....")[index % 3]
        span = _floats([start, end], 2)
        handles[label] = [ax.axvspan(*span, facecolor="none", edgecolor="#cccccc", hatch=hatch, linewidth=0, zorder=0)]
    ax.grid(axis="y", color="#ebebeb", linewidth=0.6)

    xs = np.concatenate([[], *(_floats(series.x, 0) for series in chart.series)])
    if len(set(xs)) > 2 and np.all(xs == np.round(xs)) and np.ptp(xs) > 2:  # layers and counts have no halves
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if not any(np.isfinite(_floats(ys, 0)).any() for series in chart.series for ys in (series.y, series.low)):
        _say_empty(ax)

    if labels := _legend_labels(chart):
        drop = (2.4 + 1.2 * _most_lines([ax.get_xlabel()])) * matplotlib.rcParams["font.size"]
        legend = ax.legend(
            [tuple({type(handle): handle for handle in handles[label]}.values()) for label in labels],
            ["."] * len(labels),  # set below: older matplotlib drops labels that start with an underscore
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -drop / 72, ax.figure.dpi_scale_trans),
            ncols=_legend_columns(labels),
            frameon=False,
            fontsize=0.9 * matplotlib.rcParams["font.size"],
            borderaxespad=0,
            columnspacing=1.4,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=_wrap(label, 54), **_LITERAL)


def _draw_series(series: Series, index: int, crowded: bool, ax: Axes) -> Artist:
    """Draw the `index`th series of its role, and return its legend handle."""
    x, y, low, high = (_floats(numbers, len(series.x)) for numbers in (series.x, series.y, series.low, series.high))
    if series.role == "main":
        color, dash, width, zorder = _COLORS[index % 8], _DASHES[index // 8 % 4], 1.6, 4 - index / 100
    elif series.role == "control":
        color, dash, width, zorder = _GREYS[index % 4], _DASHES[index % 4], 1.2, 2.5
    else:
        color, dash, width, zorder = "black", ("--", ":", "-.")[index % 3], 0.8, 2.0

    bounded = np.isfinite(x + low + high)
    # A line or a fill needs two neighbours, so a lone point gets a marker and a bar.
    bars = bounded if series.kind == "points" else _alone(bounded)
    if bars.any():
        ax.vlines(x[bars], low[bars], high[bars], color=color, linewidth=1, zorder=zorder)
    if series.kind == "band":
        # The outline tells apart grey bands that overlap.
        outline: dict[str, Any] = {"edgecolor": color, "linestyle": dash, "linewidth": 0.7}
        return ax.fill_between(x, low, high, facecolor=(color, 0.16), zorder=1.5, **outline)
    if series.kind == "line" and bounded.any():
        ax.fill_between(x, low, high, color=color, alpha=0.14, linewidth=0, zorder=1)

    known = np.isfinite(x + y)
    marked = known if series.kind == "points" or (len(x) <= 12 and series.role != "reference") else _alone(known)
    if crowded and series.role == "main" and not marked.any() and len(x) > 12:
        marked = known & (np.arange(len(x)) % (len(x) // 5) == index % (len(x) // 5))  # so colour is not the only cue
    return ax.plot(
        x,
        y,
        color=color,
        linestyle="none" if series.kind == "points" else dash,
        linewidth=width,
        marker=_MARKERS[index % 8] if marked.any() else "",
        markevery=np.flatnonzero(marked).tolist(),
        markersize=3 if len(x) > 15 and series.kind == "points" else 4,
        zorder=zorder,
    )[0]


def _alone(present: np.ndarray) -> np.ndarray:
    padded = np.pad(present, 1)
    return present & ~padded[:-2] & ~padded[2:]


def _draw_heatmap(heatmap: Heatmap, ax: Axes) -> None:
    rows, columns = len(heatmap.rows), len(heatmap.columns)
    if not rows or not columns:
        _say_empty(ax)
        return
    values = np.array([_floats(row, columns) for row in heatmap.values])
    offsets = np.abs(values - heatmap.center)
    reach = float(np.nanmax(offsets, initial=0)) or 0.5
    mesh = ax.pcolormesh(
        np.arange(columns + 1) - 0.5,
        np.arange(rows + 1) - 0.5,
        values,
        cmap=matplotlib.colormaps["RdBu"].with_extremes(bad="none"),
        vmin=heatmap.center - reach,
        vmax=heatmap.center + reach,
        edgecolors="white",
        linewidth=0.3,
    )
    ax.set_ylim(rows - 0.5, -0.5)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    bar = ax.figure.colorbar(mesh, ax=ax, fraction=0.05, pad=0.03)
    bar.set_label(_wrap(heatmap.unit, 36), **_LITERAL)
    bar.ax.spines[:].set_visible(False)

    labels = [_wrap(label, 18) for label in heatmap.columns]
    longest = max(map(len, labels))
    tilted = longest > 3 and longest * columns > 36
    step = math.ceil(columns / (16 if tilted or columns <= 16 else 10))
    tilt: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if tilted else {}
    ax.set_xticks(range(0, columns, step), labels[::step], **tilt, **_LITERAL)
    step = math.ceil(rows / 24)
    ax.set_yticks(range(0, rows, step), [_wrap(label, 18) for label in heatmap.rows][::step], **_LITERAL)

    numbered = columns <= 8 and rows <= 12
    for (row, column), value in np.ndenumerate(values):
        # A missing cell is marked even in a large map, where it would pass for the scale's white centre.
        if math.isnan(value) or numbered:
            color = "white" if offsets[row, column] > 0.6 * reach else "black"
            text = MISSING if math.isnan(value) else f"{value:z.2f}"
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize="small", in_layout=False)


def _draw_forest(forest: Forest, ax: Axes) -> None:
    count = len(forest.rows)
    values, low, high = (_floats(numbers, count) for numbers in (forest.values, forest.low, forest.high))
    colors = [_GREYS[3] if row in list(forest.controls) else _COLORS[0] for row in forest.rows]
    if forest.reference is not None:
        ax.axvline(forest.reference, color="black", linestyle="--", linewidth=0.8)
    for row, color in enumerate(colors):
        # Drawn apart, since an interval need not hold its estimate, which errorbar would refuse.
        ax.plot([low[row], high[row]], [row, row], color=color, linewidth=1.6, solid_capstyle="butt")
        ax.plot([values[row]], [row], "o", color=color, markersize=5)
        if math.isnan(values[row]):
            note = ax.text(0.03, row, "undefined", transform=ax.get_yaxis_transform(), va="center", color=_GREYS[0])
            note.set_backgroundcolor(ax.get_facecolor())  # it may lie on the reference line
    ax.set_yticks(range(count), [_wrap(row, 28) for row in forest.rows], **_LITERAL)
    ax.set_ylim(max(count, 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.locator_params(axis="x", nbins=5)  # the rows' labels leave the axis narrow
    ax.grid(axis="x", color="#ebebeb", linewidth=0.6)
    if not count:
        _say_empty(ax)
