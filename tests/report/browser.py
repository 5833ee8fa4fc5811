"""Headless Chromium, with a record of what each page fetched and complained of."""

import shutil
from contextlib import contextmanager

import pytest

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("There is no chromium on PATH.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, url, home, width=1200, expected=None):
    """The page. It fails on leaving if anything went wrong, or was asked for, outside the address prefix `home`.

    A complaint that holds the text `expected` is let through.
    """
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}), []

    def stay_home(route):
        trouble.append(route.request.url)
        route.abort()

    page.route(lambda address: not address.startswith((home, "data:", "blob:")), stay_home)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.goto(url)
    yield page
    page.close()
    assert [complaint for complaint in trouble if not (expected and expected in complaint)] == []


# Paints each element's backgrounds, and then its text's colour, on a canvas, which blends them as the page does.
_CONTRASTS = """elements => elements.filter(element => element.checkVisibility()).map(element => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true}), layers = [];
  for (let node = element; node; node = node.parentElement) layers.unshift(getComputedStyle(node).backgroundColor);
  const paint = colour => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = ["white", ...layers].map(paint).at(-1), text = paint(getComputedStyle(element).color);
  return Math.max(ground / text, text / ground);
})"""


def least_contrast(page, selector):
    """The lowest WCAG contrast between text and background among the visible elements that match."""
    return min(page.locator(selector).evaluate_all(_CONTRASTS))
