import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from rich.console import Console

from metaprobe.errors import InputError
from metaprobe.report import Chart, Forest, Heatmap, Result, Section, Series, Table
from metaprobe.report.page import render_page
from metaprobe.report.plots import plot, to_svg
from metaprobe.report.text import estimate_cells
from metaprobe.stats.estimate import Estimate

ODD = '_<script>"$x_1$ [red] :smile: 😀 \x1b[31m\u202e שלום'
SHOWN = '_<script>"$x_1$ [red] :smile: 😀 \\x1b[31m\\u202e שלום'
FINDINGS = {
    "helps_without_oracle": Estimate(-0.012, -0.031, -0.006, 1700, p=0.81, level=0.9, verdict="not_supported"),
    "self_report_agrees": Estimate(None, n=601, verdict="inconclusive", reason="It is constant."),
    "auroc.probe": Estimate(0.85, 0.8, 0.9, 601, p=1e-9),
}
ITEMS = pd.DataFrame({"reply": ["only in the items"]})
BASE = Result("audit", "Title", {}, FINDINGS, ["First.", "Second.", "Third."], [], ITEMS, ["Mind."], list(FINDINGS))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("style", "script"):
            self.texts.append(data.strip())


def svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def printed(result):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    result.print(console)
    return console.file.getvalue()


def drawn(figure):
    ax = plot(figure, matplotlib.figure.Figure(figsize=(4.8, 3.6), layout="constrained").add_subplot())
    ax.figure.draw_without_rendering()
    return ax


def test_the_page_opens_with_each_sentence_and_its_verdict():
    texts = Page(render_page(BASE)).texts
    assert texts[2:9] == ["First.", "not supported", "Second.", "inconclusive", "Third.", "Warning.", "Mind."]
    row = texts.index("helps_without_oracle")
    assert texts[row + 1 : row + 7] == ["-0.012", "[-0.031, -0.006]", "90%", "1,700", "0.81", "not supported"]
    assert "It is constant." in texts and "only in the items" not in texts
    assert Page(render_page(replace(BASE, summary=["Alone."]))).texts[2:4] == ["Alone.", "Warning."]


@pytest.mark.filterwarnings("error")
def test_text_stays_text_and_the_page_fetches_nothing():
    chart = Chart(ODD, ODD, ODD, "y", [Series(ODD, [0, 1], [0, 1])])
    table = Table(ODD, ODD, [ODD], [[ODD], ["two\nlines"]])
    findings = {ODD: Estimate(None, reason=ODD)}
    sections = [Section(ODD, ODD, [chart], [table])]
    result = Result("audit", ODD, {"command_line": ODD, ODD: ODD}, findings, [ODD], sections, ITEMS, [ODD], [ODD])
    html = render_page(result)
    page = Page(html)
    assert [text for text in page.texts if "<script" in text] == [SHOWN] * 18
    # A reason is shown, in both tables of findings, only where the summary does not give it.
    unsummarised = Page(render_page(replace(result, summary=[])))
    assert [text for text in unsummarised.texts if "<script" in text] == [SHOWN] * 19
    assert "two\nlines" in page.texts
    assert [tag for tag, _ in page.tags].count("script") == 2  # the items, and the code that shows them
    assert "url(" not in html and "@import" not in html
    assert all(
        attrs[key].startswith(("data:", "#")) for _, attrs in page.tags for key in ("src", "href") if key in attrs
    )
    image = dict(page.tags)["img"]
    assert image["alt"] == SHOWN
    assert svg_texts(base64.b64decode(image["src"].partition(",")[2])).count(SHOWN) == 2

    terminal = printed(replace(result, findings={"a": Estimate(None, reason=f"{ODD}!")}, headline=["a"]))
    assert terminal.count(SHOWN) == 4 and "\x1b" not in terminal + printed(result)


def test_no_label_of_any_figure_is_read_as_mathematics():
    bad = r"$\nope$"  # matplotlib raises if it parses this
    chart = Chart(bad, "", bad, bad, [Series(bad, [0], [0])], [(0, 1, bad + "2")])
    heatmap = Heatmap(bad, "", bad, bad, [bad], [bad], [[1]], unit=bad)
    forest = Forest(bad, "", bad, [bad], [1], [0], [2])
    assert [svg_texts(to_svg(figure)).count(bad) for figure in (chart, heatmap, forest)] == [3, 5, 2]
    assert drawn(heatmap).get_title("left") == bad


def test_a_notebooks_page_is_not_restyled():
    html = BASE._repr_html_()
    css = re.sub(r"(?s)/\*.*?\*/|@(container|media)[^{]*\{", "", re.search(r"(?s)<style>(.*)</style>", html)[1])
    selectors = re.findall(r"([^{}]+)\{", css)
    assert selectors and all(selector.strip().startswith(".metaprobe") for selector in selectors)
    assert "<body" not in html and "First." in html


def test_the_terminal_table_keeps_a_finding_on_one_line_of_80_columns():
    lines = [" ".join(line.split()) for line in printed(BASE).splitlines()]
    assert "helps_without_oracle -0.012 [-0.031, -0.006] 90% 1,700 0.81 not supported" in lines
    assert "auroc.probe 0.850 [0.800, 0.900] 95% 601 <0.001" in lines
    assert {"1. First.", "- self_report_agrees: It is constant.", "Warning: Mind."} <= set(lines)


def test_rounding_does_not_carry_a_figure_across_its_threshold():
    cells = estimate_cells(Estimate(-0.0, 0.0002, 0.1, p=0.0504, level=0.975))
    assert [cells[key] for key in ("estimate", "interval", "p", "level")] == [
        "0.000",
        "[2.0e-04, 0.100]",
        "0.0504",
        "97.5%",
    ]


def test_a_chart_has_distinct_colours_grey_controls_and_its_legend_clear_of_the_data():
    series = [Series(f"_series {i}", [0, 1, 2], [i, None, i + 1]) for i in range(7)]
    control = Series("control", [0], [3], [2], [5], kind="points", role="control")
    ax = drawn(Chart("", "", "x", "y", [*series, control]))
    colours = [to_rgb(line.get_color()) for line in ax.lines]
    assert len(set(colours)) == 8 and [len(set(rgb)) == 1 for rgb in colours] == [False] * 7 + [True]
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), [2, np.nan, 3])
    assert ax.collections[0].get_segments()[0].tolist() == [[0, 2], [0, 5]]
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [one.label for one in [*series, control]]
    assert 0 <= legend.get_window_extent().y0 < legend.get_window_extent().y1 <= ax.xaxis.label.get_window_extent().y0


def test_heatmap_and_forest_put_each_number_by_its_label():
    ax = drawn(Heatmap("", "", "", "", ["a", "b"], ["r", "s"], [[0.9, 0.4], [None, 0.5]]))
    rows, columns = (
        {t.get_position()[i]: t.get_text() for t in ts}
        for i, ts in ((1, ax.get_yticklabels()), (0, ax.get_xticklabels()))
    )
    cells = {rows[y] + columns[x]: text.get_text() for text in ax.texts for x, y in [text.get_position()]}
    assert cells == {"ra": "0.90", "rb": "0.40", "sa": "–", "sb": "0.50"}
    assert ax.collections[0].get_clim() == pytest.approx((0.1, 0.9))
    assert not drawn(Heatmap("", "", "", "", list(map(str, range(32))), list("abcd"), np.ones((4, 32)))).texts

    ax = drawn(Forest("", "", "", ["probe", "random"], [0.8, 0.3], [0.7, 0.4], [0.9, 0.6], controls=["random"]))
    assert ax.get_yticklabels()[1].get_text() == "random"
    assert [line.get_xydata().tolist() for line in ax.lines[2:]] == [[[0.4, 1], [0.6, 1]], [[0.3, 1]]]
    assert [len(set(to_rgb(line.get_color()))) == 1 for line in ax.lines] == [False, False, True, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("figure", "note"),
    [
        (Chart("", "", "", "", []), "No data"),
        (Chart("", "", "", "", [Series("a", []), Series("b", [1], [None]), Series("c", [1], kind="band")]), "No data"),
        (Chart("", "", "", "", [Series("a", [np.inf, 0], [0, 1])], [(0, np.inf, "past")]), "past"),
        (Heatmap("", "", "", "", [], [], []), "No data"),
        (Heatmap("", "", "", "", ["a"], ["b"], [[None]]), "–"),
        (Forest("", "", "", [], [], [], []), "No data"),
        (Forest("", "", "", ["a"], [None], [None], [None]), "undefined"),
    ],
)
def test_missing_numbers_are_drawn_as_missing(figure, note):
    assert note in svg_texts(to_svg(figure))


def test_the_users_style_and_the_pages_do_not_mix():
    forest = Forest("", "", "x", ["a"], [1], [0], [2])
    expected = to_svg(forest)
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "svg.fonttype": "path"}):
        before = matplotlib.rcParams.copy()
        assert to_svg(forest) == expected
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_figure_is_picked_by_index_or_title():
    from matplotlib import pyplot

    result = replace(BASE, sections=[Section("", figures=[Forest(t, "", "", ["a"], [1], [0], [2])]) for t in "AB"])
    ax = matplotlib.figure.Figure().add_subplot()
    assert result.plot("B", ax=ax) is ax and ax.get_title("left") == "B"
    ax = result.plot()
    assert ax.get_title("left") == "A" and ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)
    for which in ("C", 2):
        with pytest.raises(InputError, match="0 'A', 1 'B'"):
            result.plot(which)
