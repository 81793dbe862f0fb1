import pytest
from browser import CHROMIUM, open_browser
from tiny_run import build, write_image

import feint
from feint.evaluation.report import Rate
from feint.report import BoxPlot, Table, export_sheet, write_study_page

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")

FILE_NAME = "<img src=x onerror=alert(1)>.png"
MARKUP = '"></title></style><script>alert(1)</script>{{ 7 * 7 }}'
CLASSES = ["=1+1", MARKUP, "w" * 90]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def page_directory(tmp_path_factory):
    """Every kind of page, with markup wherever a user can put text."""
    page_directory = tmp_path_factory.mktemp("site")
    for label, name in enumerate([FILE_NAME, "b.png", "c.png"]):
        write_image(page_directory / "data" / str(label) / name, label)
    model = feint.Model(build(), class_names=CLASSES, name=MARKUP)
    image_set = feint.load_images(page_directory / "data", model)
    feint.evaluate(model, image_set, eps=8 / 255, out=page_directory / "run #1")
    feint.evaluate(model, image_set, effort="quick", out=page_directory / "curve")
    report = feint.evaluate(model, image_set, effort="quick")
    row, boxes = [MARKUP, *[Rate(1, 3)] * 8], BoxPlot(MARKUP, {MARKUP: [1, 2]})
    table = Table(MARKUP, MARKUP, [MARKUP] * 9, [row], boxes)
    write_study_page(
        page_directory, MARKUP, {MARKUP: feint.load_run(page_directory / "run #1")}, [table]
    )
    export_sheet(page_directory / "run #1", page_directory / "sheet")
    (page_directory / "cell.html").write_text(
        f'<meta charset="utf-8">{report._repr_html_()}', "utf-8"
    )
    return page_directory


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("page", ["run #1/report.html", "curve/report.html", "report.html"])
def test_page_has_no_console_output_requests_or_overflow(browser, page_directory, page, width):
    browser.load_page(page_directory / page, width)
    assert (browser.console_messages, browser.requests) == ([], [])
    assert browser.evaluate_script("document.documentElement.scrollWidth") <= width
    assert (
        browser.evaluate_script("[...document.images].map(image => image.naturalWidth)") == [8] * 9
    )
    text = browser.evaluate_script("document.body.innerText")
    assert all(name in text for name in [FILE_NAME, *CLASSES])
    assert MARKUP in browser.evaluate_script("document.title")
    assert browser.evaluate_script("document.querySelectorAll('script, [onerror]').length") == 0


@pytest.mark.parametrize(
    "heading", ["ResNet-18", "WideResNet-70-16", "vit_base_patch16_224.augreg"]
)
def test_study_page_clips_no_column_at_1100_pixels(browser, page_directory, tmp_path, heading):
    title, rate = "DTMI-FGSM 16/255 on MobileNetV3", Rate(10_000, 10_000)
    rates = Table("Rates", "", ["Attack", *[heading] * 12], [[title, *[rate] * 12]])
    numbers = Table("Numbers", "", ["Attack", *[heading] * 20], [[title, *[0.0001234] * 20]])
    runs = {title: feint.load_run(page_directory / "run #1")}
    browser.load_page(write_study_page(tmp_path, "Wide", runs, [rates, numbers]), 1100)
    browser.evaluate_script("document.querySelectorAll('details').forEach(x => x.open = true)")
    overflows = "[...document.querySelectorAll('.scroll')].map(x => x.scrollWidth - x.clientWidth)"
    assert set(browser.evaluate_script(overflows)) == {0}
    assert browser.evaluate_script("document.querySelectorAll('#tables td').length") == 12 + 20


def test_study_page_links_to_its_runs(browser, page_directory):
    browser.load_page(page_directory / "report.html")
    assert (
        browser.evaluate_script("document.links[0].href")
        == (page_directory / "run #1/report.html").as_uri()
    )


@pytest.mark.parametrize("page", ["sheet/sheet.html", "cell.html"])
def test_names_are_escaped_in_sheet_and_notebook(browser, page_directory, page):
    browser.load_page(page_directory / page)
    assert browser.console_messages == []
    assert all(url.startswith((page_directory / "sheet").as_uri()) for url in browser.requests)
    assert set(
        browser.evaluate_script("[...document.images].map(image => image.naturalWidth)")
    ) == {8}
    assert MARKUP in browser.evaluate_script("document.body.innerText")


def test_browser_records_requests_and_console_output(browser, tmp_path):
    (tmp_path / "bad.html").write_text("<img src=missing.png><script>console.error(1)</script>")
    browser.load_page(tmp_path / "bad.html")
    assert browser.requests == [(tmp_path / "missing.png").as_uri()]
    assert browser.console_messages
