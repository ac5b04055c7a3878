"""Each kind of page in Chromium: first screen, phone width, dark mode, print and downloads."""

import base64
import csv
import io
import re

import numpy as np
import pytest

from tests.report.results import BUILDERS, UNSAFE_NAMES, get_result

pytestmark = pytest.mark.slow

# A4 in CSS pixels, less the margins.
PRINT_WIDTH = 718
NUMBER_PATTERN = re.compile(r"−?\d[\d,]*(?<!,)(?:\.\d+)?")
READ_TABLES = """[...document.querySelectorAll('.table:has(.download)')].map(table => [
    table.querySelector('.download').href,
    [...table.querySelectorAll('td.number')].map(cell => cell.textContent)])"""


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page()


def open_report(page, result, path):
    result.write_html(path)
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(media="screen", color_scheme="light")
    page.goto(path.as_uri())


def get_max_edge(page, selector, edge):
    return page.evaluate(
        f"Math.max(0, ...[...document.querySelectorAll('{selector}')].map(e => e.getBoundingClientRect().{edge}))"
    )


def parse_numbers(data_url):
    text = base64.b64decode(data_url.partition(",")[2]).decode("utf-8-sig")
    fields = [field for row in csv.reader(io.StringIO(text)) for field in row]
    assert not any(field.startswith("=") for field in fields)
    return np.array([float(field) for field in fields if re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", field)])


def assert_downloads_have_every_number(page):
    tables = page.evaluate(READ_TABLES)
    assert tables
    for data_url, cells in tables:
        stored = parse_numbers(data_url)
        # A cell shows a stored number as it is, in per cent, or as a change in per cent.
        candidates = np.r_[stored, 100 * stored, 100 * (stored - 1)]
        for text in (text for cell in cells if not cell.startswith("<") for text in NUMBER_PATTERN.findall(cell)):
            rounding = 0.5001 * 10.0 ** -len(text.partition(".")[2])
            assert np.abs(candidates - float(text.replace("−", "-").replace(",", ""))).min() <= rounding, text


@pytest.mark.parametrize("name", BUILDERS)
def test_page_layout_and_downloads(page, tmp_path, name):
    open_report(page, get_result(name), tmp_path / "a.html")
    assert page.locator("h1 .status").inner_text() in ("FAIL", "INCONCLUSIVE", "PASS")
    assert page.locator("header .forest svg").first.bounding_box()["y"] < 600
    assert get_max_edge(page, "h1, header .next, header .forest .exceeds", "bottom") <= 800
    assert page.evaluate("[...document.querySelectorAll('a[href^=\"#\"]')].every(a => document.querySelector(a.hash))")
    assert_downloads_have_every_number(page)

    page.emulate_media(media="print")
    page.set_viewport_size({"width": PRINT_WIDTH, "height": 1000})
    assert page.locator("#method table").is_visible()
    assert get_max_edge(page, "table, figure", "right") <= PRINT_WIDTH
    styles = "[...document.querySelectorAll('h2, h3, .caption, tr.heading')].map(e => getComputedStyle(e).breakAfter)"
    assert set(page.evaluate(styles)) == {"avoid"}

    page.emulate_media(media="screen", color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 800})
    page.evaluate("document.getElementById('open-all').click()")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert get_max_edge(page, ".forest svg", "right") <= 360
    colours = page.evaluate("['backgroundColor', 'color'].map(name => getComputedStyle(document.body)[name])")
    background, text = (list(map(int, re.findall(r"\d+", colour))) for colour in colours)
    assert max(background) < 50
    assert min(text) > 200


def test_names_stay_text_and_nothing_is_fetched(page, tmp_path):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    open_report(page, get_result("unsafe names"), tmp_path / "a.html")
    assert (requests, errors) == ([(tmp_path / "a.html").as_uri()], [])
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert all(name in page.inner_text("header") for name in UNSAFE_NAMES[:3])
    assert "<script>" not in get_result("unsafe names")._repr_html_()


def test_folds_open_without_script(browser, tmp_path):
    page = browser.new_context(java_script_enabled=False).new_page()
    open_report(page, get_result("audit"), tmp_path / "a.html")
    assert not page.locator("#method table").is_visible()
    page.locator("#method summary").last.click()
    assert page.locator("#method table").is_visible()
