from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.report import Highlights, Result, Section, Table
from tests.report.browser import chromium, opened

pytestmark = pytest.mark.slow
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


def test_the_controls_of_a_real_report(browser, tmp_path):
    result = mp.load_example()
    items = result.items
    with show(browser, result, tmp_path, width=380) as page:
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == len(result.figures)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert column(page, "id") == items.id[:20].tolist()
        page.click("#mp-next")
        assert column(page, "id") == items.id[20:40].tolist()

        for index, name in enumerate(["confidently wrong", "changed by steering", "words and probe disagree"]):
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
        assert page.locator("mark").all_text_contents() == ODD
        assert page.get_attribute("mark.mp-edited", "title") == "0.25, edited"
        assert page.text_content("#methods p") == ODD[0]
        links = page.evaluate("[...document.links].map(link => link.href)")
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
