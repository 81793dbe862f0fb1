import html
import math
import re
from base64 import b64decode
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import tiny_run
import torch
from PIL import Image
from tiny_run import MARGIN_LEVELS, read_png, read_summary

import feint
from feint import attacks
from feint.evaluation.report import Rate
from feint.io.run_reader import parse_report
from feint.report import BoxPlot, Table, write_page, write_study_page
from feint.report.charts import build_accuracy_curve, lay_out_boxes
from feint.report.gallery import amplify_perturbation

SECTION_IDS = ["threat", "results", "method", "classes", "gallery"]


def read_page(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def extract_text(markup):
    text = re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup, flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def extract_images(markup):
    matches = re.findall(r'src="data:image/\w+;base64,([^"]*)"', markup)
    return [BytesIO(b64decode(content)) for content in matches]


def repeat_samples(run, count, **cells):
    """Return `run` with `count` samples, each of a different class."""
    samples = [
        run.samples[row % len(run.samples)]
        | {"label": str(row), "distance": str((row + 1) / count)}
        | cells
        for row in range(count)
    ]
    return replace(run, samples=samples, report=parse_report(run.summary, samples))


def test_page_has_every_section_in_order(run):
    page, summary = read_page(run), read_summary(run)
    assert re.findall(r' id="(\w+)"', page) == [*SECTION_IDS, "provenance"]
    text = extract_text(page)
    assert text.index(summary["threat"]) < text.index("Results")
    assert "Robust accuracy (an upper bound) 33.3% 2 of 6 95% interval 4.3% to 77.7%" in text
    assert "red 100.0% 2 of 2 15.8% to 100.0% 0.0% 0 of 2" in text
    assert all(digest in text for digest in summary["hashes"].values())


def test_gallery_shows_saved_pixels_and_failed_attacks(run):
    page = read_page(run)
    original, image, difference = map(read_png, extract_images(page)[:3])
    assert torch.equal(original, read_png(run / "originals/0.png"))
    assert torch.equal(image, read_png(run / "images/0.png"))
    assert (difference - (0.5 + (image - original) * 255 / 16)).abs().max() < 1 / 255
    assert (page.count(">attack succeeded</em>"), page.count(">attack failed</em>")) == (4, 2)


def test_single_perturbed_pixel_stays_visible_after_downsampling():
    delta = torch.zeros(3, 1000, 700)
    delta[:, 999, 3] = -0.01
    amplified, gain = amplify_perturbation(delta)
    assert max(amplified.shape) <= 320
    assert (float(amplified.min()), gain) == pytest.approx((0, 50), abs=1e-4)


def test_curve_drops_at_the_known_distance(model, image_set, tmp_path):
    curve = build_accuracy_curve(
        feint.evaluate(model, image_set, effort="quick", out=tmp_path / "run")
    )
    points = [[float(value) for value in point.split(",")] for point in curve.line.split()]
    drop_position = next(x for x, y in points if y == 1)
    low, high = curve.axis.low, curve.axis.high
    assert low * (high / low) ** drop_position == pytest.approx(MARGIN_LEVELS / 2 / 255, rel=0.02)
    assert (points[0], points[-1]) == ([0, 0], [1, 1])
    assert low < 1 / 255
    assert "4/255 100.0% 6 of 6" in extract_text(read_page(tmp_path / "run"))


def test_fixed_budget_has_no_chart_and_lists_errors(model, image_set, tmp_path):
    (tmp_path / "data/0.png").write_text("damaged")
    feint.evaluate(model, image_set, eps=8 / 255, out=tmp_path / "run")
    assert "<svg" not in read_page(tmp_path / "run")
    text = extract_text(read_page(tmp_path / "run"))
    assert "Not conclusive" in text
    assert "0.png error unreadable" in text


RUN_KINDS = {
    "There were no labels": lambda model, x, y: attacks.FGSM(eps=0.1)(model, x),
    "Targeted": lambda model, x, y: attacks.FGSM(eps=0.1)(model, x, y, targets=(y + 1) % 3),
    "There were no images": lambda model, x, y: attacks.FGSM(eps=0.1)(model, x[:0]),
    "Linf budget 0,": lambda model, x, y: attacks.FGSM(eps=0)(model, x, y),
    "L0 budget": lambda model, x, y: attacks.SigmaZero(steps=20)(model, x, y),
    "at any distance": lambda model, x, y: attacks.DDN(steps=2)(model, x, (y + 1) % 3),
    "Query budget": lambda model, x, y: attacks.Square(eps=0.1)(
        feint.Model(model, black_box=True), x, y, max_queries=20
    ),
}


@pytest.mark.parametrize("phrase", RUN_KINDS)
def test_every_kind_of_run_has_a_page_and_a_notebook_view(phrase, model, image_set, tmp_path):
    result = RUN_KINDS[phrase](model, image_set.images, image_set.labels)
    result.save(tmp_path / "run")
    text = extract_text(read_page(tmp_path / "run"))
    assert phrase in text
    assert not re.search(r"\bnan\b", read_page(tmp_path / "run").split("base64")[0])
    assert read_summary(tmp_path / "run")["threat"] in extract_text(result._repr_html_())


def test_a_notebook_shows_pixels_only_where_the_result_has_them(run, model, image_set):
    report = feint.evaluate(model, image_set, eps=8 / 255, effort="quick")
    assert len(extract_images(report._repr_html_())) == 9
    stored = feint.load_run(run).report._repr_html_()
    assert not extract_images(stored)
    assert "2 of 6" in stored
    selectors = re.findall(r"([^{};/]+)\{", re.search(r"<style>(.*)</style>", stored, re.S)[1])
    assert all(selector.split()[0].startswith((".feint", "@media")) for selector in selectors)


def test_a_missing_page_is_written_when_the_run_is_repeated(model, image_set, tmp_path):
    feint.evaluate(model, image_set, eps=8 / 255, out=tmp_path / "run")
    before = read_page(tmp_path / "run")
    (tmp_path / "run/report.html").unlink()
    feint.evaluate(model, image_set, eps=8 / 255, out=tmp_path / "run")
    assert read_page(tmp_path / "run") == before


def test_writing_the_page_does_not_follow_symlinks(run, tmp_path):
    (tmp_path / "mine").write_text("mine")
    (run / "report.html").unlink()
    for name in ("report.html", ".report.html.part"):
        (run / name).symlink_to(tmp_path / "mine")
    write_page(feint.load_run(run))
    assert (tmp_path / "mine").read_text() == "mine"


def test_damaged_files_are_omitted_and_counted(run):
    (run / "images/0.png").unlink()
    Image.new("RGB", (3, 3)).save(run / "images/1.png")
    write_page(feint.load_run(run))
    assert "2 of the selected examples are missing or damaged" in extract_text(read_page(run))


def test_a_large_run_and_a_large_study_stay_under_5_mb(tmp_path):
    noise = torch.rand(8, 3, 330, 330, generator=torch.Generator().manual_seed(0))
    attacks.FGSM(eps=0.1)(lambda x: x[:, :, 0, 0] + 1e-9 * x.mean((2, 3)), noise).save(tmp_path)
    run = repeat_samples(feint.load_run(tmp_path), 1200, label_name="<" * 5000, name="&" * 5000)
    assert write_page(run).stat().st_size < 5_000_000
    assert "200 more rows are omitted" in read_page(tmp_path)
    assert len(extract_images(read_page(tmp_path))) >= 18
    table = Table("Wide", "", ["a"] * 4, [["<" * 300] * 4] * 1000)
    runs = dict.fromkeys("ab", feint.load_run(tmp_path))
    assert write_study_page(tmp_path / "study", "", runs, [table]).stat().st_size < 5_000_000


def test_subsampled_curve_remains_an_upper_bound(model, image_set, tmp_path):
    attacks.DDN(steps=10)(model, image_set).save(tmp_path / "run")
    curve = build_accuracy_curve(repeat_samples(feint.load_run(tmp_path / "run"), 2000).report)
    x, y = np.array([point.split(",") for point in curve.line.split()], float).T
    budgets = curve.axis.low * (curve.axis.high / curve.axis.low) ** x
    assert len(x) <= 400
    assert (1 - y >= 1 - budgets - 2e-3).all()
    assert (1 - y <= (1 - budgets).clip(0) + 0.01).all()


def test_a_study_page_shows_each_kind_of_cell(run, tmp_path):
    cells = ["x", Rate(1, 4), Rate(0, 0), 12345, np.float32(0.5), math.inf, None, math.nan]
    table = Table(
        "Measures", "A note.", list("abcdefgh"), [cells], BoxPlot("Trials", {"p": [1, 3]})
    )
    write_study_page(tmp_path, "A study", {"First": feint.load_run(run)}, [table])
    text = extract_text(read_page(tmp_path))
    assert "x 25.0% 1 of 4 0.6% to 80.6% 0 of 0 12,345 0.5 ∞ not measured not measured" in text
    order = ["budget per image", "Results per attack", "Measures", "median 2", "Gallery", "SHA-256"]
    assert sorted(order, key=text.index) == order
    assert 'href="./run/report.html"' in read_page(tmp_path)


@pytest.mark.parametrize("budgets", [(4, 4), (4, 8)])
def test_study_page_states_its_threat_model_once(budgets, model, image_set, tmp_path):
    runs = {}
    for name, levels in zip("ab", budgets, strict=True):
        attacks.FGSM(eps=levels / 255)(model, image_set).save(tmp_path / name)
        runs[f"run {name}"] = feint.load_run(tmp_path / name)
    write_study_page(tmp_path, "A study", runs, [])
    text = extract_text(read_page(tmp_path))
    assert text.count("3x8x8 image that the model sees") == 1
    assert (runs["run a"].report.threat in text) == (budgets == (4, 4))
    assert ("run b Linf 8/255 100.0%" in text) == (budgets == (4, 8))


def test_white_box_cells_are_marked_in_collapsed_rows_too(tmp_path):
    rows = [[f"row {index}", Rate(index, 50), Rate(0, 50)] for index in range(40)]
    table = Table("Transfer", "", ["", "a", "b"], rows, white_box_cells=[(1, 1), (35, 1)])
    write_study_page(tmp_path, "", {}, [table])
    assert re.findall(r"([\d.]+%)\*", extract_text(read_page(tmp_path))) == ["2.0%", "70.0%"]
    assert "* White-box" in read_page(tmp_path)


def test_title_omits_the_directories_of_a_loaded_model(image_set, tmp_path):
    model = feint.load_model(f"{tiny_run.__file__}:build")
    feint.evaluate(model, image_set, eps=8 / 255, effort="quick", out=tmp_path / "run")
    assert "<h1>tiny_run.py:build</h1>" in read_page(tmp_path / "run")
    assert tiny_run.__file__ in extract_text(read_page(tmp_path / "run"))


def test_boxes_use_a_common_axis():
    series = {"a": [0, 1, 2, 3, 4, math.inf], "b": [8], "c": []}
    first, second, empty = lay_out_boxes(BoxPlot("", series))
    assert first.positions == [0, 1 / 8, 2 / 8, 3 / 8, 4 / 8]
    assert (second.positions, empty.count) == ([1] * 5, 0)


def test_a_ragged_table_is_refused():
    with pytest.raises(feint.FeintError, match="2 columns"):
        Table("", "", ["a", "b"], [["x"]])
