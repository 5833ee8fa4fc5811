from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.report import Highlights, Result, Section, Table
from metaprobe.report.plots import to_svg
from tests.report.browser import chromium, least_contrast, opened

pytestmark = pytest.mark.slow
SELECTED = ["missed by the probe", "confidently wrong", "changed by steering", "words and probe disagree"]
ODD = [
    "</script><script>alert(1)</script>",
    "<!--<script>",
    "$x_1$ [red] 😀",
    "שלום עולם",
    "<img src=x onerror=alert(1)>",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def show(browser, result, folder, width=1200):
    url = (result.save(folder) / "report.html").as_uri()
    return opened(browser, url, url, width)


def column(page, name):
    index = page.locator("#mp-table th").all_text_contents().index(name)
    return page.locator(f"#mp-table td:nth-child({index + 1})").all_text_contents()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The packaged audit, and its report's address."""
    result = mp.load_example()
    return result, (result.save(tmp_path_factory.mktemp("example")) / "report.html").as_uri()


def test_the_first_screen_answers_in_either_theme(browser, example):
    result, url = example
    with opened(browser, url, url) as page:
        for part in (".mp-answer", ".mp-facts", ".mp-checks li:last-child", ".mp-lead"):
            box = page.locator(part).bounding_box()
            assert box["y"] + box["height"] <= 900, part
        assert page.locator(".mp-checks li:has-text('use its error direction') .mp-badge").text_content() == "Yes"
        assert not any(name in page.text_content(".mp-overview") for name in result.headline)
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert least_contrast(page, ".metaprobe :is(h1, p, li, td, b, a, i)") >= 4.5
        assert len(backgrounds) == 2


def test_one_click_finds_the_errors_that_the_probe_missed_and_back_keeps_rows_and_filters_agreeing(browser, example):
    result, url = example
    wrong = result.items.query("arm == 'clean' and status == 'wrong'").sort_values("score.probe")
    with opened(browser, url, url) as page:
        page.click("nav >> text=missed by the probe")
        assert column(page, "id") == wrong.id[:20].tolist()
        assert page.get_attribute("#mp-table th:has-text('score.probe')", "data-reading") == "higher: likelier wrong"
        offered = page.locator("#mp-arm option").all_text_contents()[1:]
        assert offered == result.items.dropna(subset="response").arm.unique().tolist() and len(offered) < 20

        page.select_option("#mp-pick", "")
        page.select_option("#mp-status", "refused")
        page.fill("#mp-search", "airport")
        before = column(page, "id")
        page.wait_for_timeout(1500)  # the browser notes what the controls hold about once a second
        page.goto("data:text/html,elsewhere")
        page.go_back()
        assert (page.input_value("#mp-status"), page.input_value("#mp-search")) == ("refused", "airport")
        page.wait_for_selector("#mp-table tbody tr:first-child:has-text('airport'):has-text('refused')")
        assert column(page, "id") == before and set(column(page, "status")) == {"refused"}


def test_a_figure_downloads_and_copies_and_no_table_is_cut_on_a_phone_or_on_paper(browser, example):
    result, url = example
    with opened(browser, url, url, width=390) as page:
        with page.expect_download() as download:
            page.click("figure[data-name=figure-2] >> text=Download SVG")
        assert download.value.suggested_filename == "figure-2.svg"
        assert download.value.path().read_bytes() == to_svg(result.figures[1])
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.click(".mp-lead >> text=Copy")
        page.wait_for_selector("text=Copied")
        assert page.evaluate("navigator.clipboard.read().then(([item]) => item.types)") == ["image/png"]

        cut = "[...document.querySelectorAll('.mp-scroll')].filter(box => box.scrollWidth > box.clientWidth + 1).length"
        assert page.evaluate(cut) == 0
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 720, "height": 900})  # A4, less its margins
        assert page.evaluate(cut) == 0


def test_search_ignores_accents_and_matches_words_apart(browser, tmp_path):
    items = pd.DataFrame({"text": ["Zambézia", "an airport", "AIRPORT two"], "status": ["wrong", "right", "wrong"]})
    with show(browser, Result("audit", "Title", {}, {}, [], [], items), tmp_path) as page:
        for words, row in (("zambezia", 0), ("Zámbez", 0), (" wrong  airport", 2)):
            page.fill("#mp-search", words)
            assert column(page, "text") == [items.text[row]]


def test_the_controls_of_a_real_report(browser, example):
    result, url = example
    items = result.items
    with opened(browser, url, url, width=380) as page:
        drawn = page.evaluate("[...document.querySelectorAll('section img')].filter(img => img.naturalWidth).length")
        assert drawn == len(result.figures)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert column(page, "id") == items.id[:20].tolist()
        page.click("#mp-next")
        assert column(page, "id") == items.id[20:40].tolist()

        for index, name in enumerate(SELECTED):
            page.select_option("#mp-pick", str(index))
            assert column(page, "response") == result.select(name).response[:20].tolist()
        page.select_option("#mp-pick", "")
        page.select_option("#mp-arm", "clean")
        page.fill("#mp-search", "AIRPORT:")
        airports = items[(items.arm == "clean") & items.id.str.startswith("airport:")]
        assert page.text_content("#mp-count") == f"1 to 20 of {len(airports)}"
        for ascending in (True, False):
            page.click("#mp-table th:has-text('error probability') button")
            expected = airports.error_probability.sort_values(ascending=ascending)[:20]
            assert list(map(float, column(page, "error probability"))) == pytest.approx(expected.tolist(), abs=6e-4)
        page.check("#mp-all")
        assert set(column(page, "topic")) == {"airport"}
        page.fill("#mp-search", "no such words")
        assert page.text_content("#mp-count") == "No row matches" and page.is_disabled("#mp-next")


def test_any_text_appears_as_itself(browser, tmp_path):
    table = Table(
        "T", "", ["reply"], [[text] for text in ODD], links=["javascript:alert(1)", "a b/r.html", *[None] * 3]
    )
    tokens = Highlights("H", "", [[(text, 0.25) for text in ODD]], edited=[[1]])
    items = pd.DataFrame({"response": ODD, ODD[0]: 1})
    result = Result("audit", "Title", {}, {}, [], [Section("S", "", (), [table], [tokens])], items, methods=ODD[0])
    with show(browser, result, tmp_path) as page:
        assert column(page, "response") == ODD and column(page, ODD[0]) == ["1"] * 5
        assert page.locator("table:not(#mp-table) td").all_text_contents() == ODD
        assert page.locator(".mp-token").all_text_contents() == ODD
        assert page.get_attribute(".mp-token.mp-edited", "title") == "0.25, edited"
        assert page.text_content("#methods p") == ODD[0]
        links = page.evaluate("[...document.querySelectorAll('td a')].map(link => link.href)")
        assert links[0].startswith(tmp_path.as_uri()) and links[1] == (tmp_path / "a b" / "r.html").as_uri()


def test_twenty_thousand_long_items_stay_small_and_are_all_reachable(browser, tmp_path):
    rng, example, n = np.random.default_rng(0), mp.load_example(), 20_000
    items = example.items.query("arm == 'clean'").sample(n, replace=True, random_state=0, ignore_index=True)
    items = items.assign(**{name: rng.random(n) for name in items.select_dtypes(float)}, id=list(map(str, range(n))))
    items = items.assign(**{name: [rng.bytes(300).hex() for _ in range(n)] for name in ("text", "response")})
    with show(browser, replace(example, items=items, sections=[]), tmp_path) as page:
        assert (tmp_path / "report.html").stat().st_size < 8e6
        assert page.locator("#mp-table tbody tr").count() == 20
        assert page.text_content("#mp-count") == "1 to 20 of 20,000"
        page.fill("#mp-search", items.text[n - 1][:30])
        assert column(page, "id") == [str(n - 1)] and column(page, "text")[0].endswith("…")
