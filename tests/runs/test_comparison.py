"""The tiny model is robust on an image exactly if 2 * eps is under its margin in levels."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from tiny_run import build, read_summary, write_dataset

import feint
from feint import FeintError, attacks
from feint.evaluation.report import Rate
from feint.runs.comparison import McNemarTest

MARGINS = torch.tensor([1, 3, 5, 7, 9, 11, 13, 15, 17, 19])
LABELS = torch.arange(10) % 3
IMAGES = (100 + MARGINS[:, None] * torch.eye(3)[LABELS])[..., None, None].repeat(1, 1, 8, 8) / 255


def run_fgsm(levels, images=IMAGES, labels=LABELS, **options):
    return attacks.FGSM(eps=torch.as_tensor(levels) / 255)(build(), images, labels, **options)


def evaluate(source, out, model=None, **options):
    feint.evaluate(model or build(), source, eps=1 / 255, effort="quick", out=out, **options)
    return out


def get_column(table, heading):
    return [row[table.columns.index(heading)] for row in table.rows]


def test_p_value_agrees_with_the_exact_binomial_test():
    counts = [0, 1, 2, 3, 5, 6, 17, 40, 41, 480, 520, 25_000, 25_400]
    for first, second in ((first, second) for first in counts for second in counts):
        expected = binomtest(first, first + second).pvalue if first + second else 1
        assert McNemarTest(first, second).p_value == pytest.approx(expected, rel=1e-9, abs=1e-250)


def test_counts_and_differences_follow_from_the_margins():
    mixed = run_fgsm([0] + [10] * 8 + [0])
    comparison = feint.compare({"weak": run_fgsm(1), "strong": run_fgsm(4), "mixed": mixed})
    table = comparison.table
    assert get_column(table, "Accuracy under attack") == [Rate(9, 10), Rate(6, 10), Rate(2, 10)]
    assert get_column(table, "Lost") == ["", 3, 8]
    assert get_column(table, "Gained") == ["", 0, 1]
    assert comparison.to_dataframe()["McNemar p"][1:].tolist() == pytest.approx(
        [binomtest(0, 3).pvalue, binomtest(1, 9).pvalue]
    )
    assert get_column(table, "Threat model")[1] == "Untargeted, Linf budget 4/255"
    assert comparison.tests["mixed", "strong"] == McNemarTest(1, 5)
    assert get_column(comparison.differences, "Id") == list(range(9))
    assert comparison.differences.rows[1] == ["1", 1, "robust", "broken", "broken"]


def test_images_are_paired_by_id(tmp_path):
    order = torch.arange(10).flip(0)
    run_fgsm(4, IMAGES[order], LABELS[order], ids=order).save(tmp_path / "reversed")
    comparison = feint.compare(run_fgsm(1), tmp_path / "reversed")
    assert comparison.tests["Run 1", "reversed"] == McNemarTest(3, 0)
    assert "pixel by pixel" not in comparison.table.note


def test_undecided_images_are_shown_and_excluded_from_the_test():
    result = run_fgsm(1)
    status = np.where(np.arange(10) >= 7, "undecided", result.status)
    undecided = replace(result, status=status, robust=result.robust & (torch.arange(10) < 7))
    comparison = feint.compare({"a": result, "b": undecided})
    assert comparison.tests["a", "b"] == McNemarTest(0, 0, excluded_count=3)
    assert get_column(comparison.table, "Accuracy under attack") == [Rate(9, 10), Rate(6, 10)]
    assert get_column(comparison.table, "Undecided or error") == [0, 3]
    assert "Not conclusive" in comparison.export("latex")
    assert get_column(comparison.differences, "b") == ["undecided"] * 3


def test_minimum_norm_run_is_compared_at_eps():
    minimal = feint.evaluate(build(), IMAGES, LABELS, effort="quick")
    comparison = feint.compare([run_fgsm(1), minimal], eps=4 / 255)
    assert comparison.tests["Run 1", "Run 2"] == McNemarTest(3, 0)
    with pytest.raises(FeintError, match=r"Run 2 searched for minimum-norm.*--eps"):
        feint.compare(run_fgsm(1), minimal)
    with pytest.raises(FeintError, match="Did you mean 4/255"):
        feint.compare(run_fgsm(1), minimal, eps=4)
    with pytest.raises(FeintError, match="each run has a budget"):
        feint.compare(run_fgsm(1), run_fgsm(4), eps=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": IMAGES[:5], "labels": LABELS[:5]}, "10 and 5 images, and 5 ids in common"),
        ({"images": IMAGES + (torch.arange(10) == 8).view(-1, 1, 1, 1) / 255}, "pixels .* id 8"),
        ({"labels": torch.cat([LABELS[:9], LABELS[1:2]])}, r"labels differ for the id\(s\) 9"),
        ({"labels": None}, "Only one of"),
    ],
)
def test_different_images_are_refused(changes, message):
    with pytest.raises(FeintError, match=message):
        feint.compare(run_fgsm(1), run_fgsm(1, **changes))


def test_change_to_an_unsaved_image_is_refused(tmp_path):
    data = write_dataset(tmp_path / "data")
    before = evaluate(data, tmp_path / "before")
    assert not feint.load_run(before).samples[5]["original_file"]
    (data / "5.png").write_bytes((data / "4.png").read_bytes())
    with pytest.raises(FeintError, match="hashes of their images differ"):
        feint.compare(before, evaluate(data, tmp_path / "after"))


def test_same_files_are_accepted_with_other_preprocessing_and_path(tmp_path):
    upsampled = feint.Model(
        torch.nn.Sequential(torch.nn.AvgPool2d(2), build()),
        preprocessing=feint.Preprocessing(size=(16, 16)),
    )
    runs = [
        evaluate(write_dataset(tmp_path / "data"), tmp_path / "a/run"),
        evaluate(write_dataset(tmp_path / "copy"), tmp_path / "b/run", upsampled),
    ]
    table = feint.compare(runs).table
    assert get_column(table, "Run") == list(map(str, runs))
    assert get_column(table, "Robust accuracy") == [Rate(6, 6)] * 2
    assert "resize or crop the images differently" in table.note

    summary = read_summary(runs[0])
    del summary["hashes"]["image set"]  # as in a run of 0.1.0
    (runs[0] / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(FeintError, match="Run both on one source"):
        feint.compare(runs)
    same_source = evaluate(tmp_path / "data", tmp_path / "c", upsampled)
    assert "only 0 of 6 images" in feint.compare(runs[0], same_source).table.note


def test_released_run_keeps_its_ids_and_is_compared(tmp_path):
    released = Path(__file__).parents[1] / "formats/v1/run"
    data = write_dataset(tmp_path / "data")
    images = feint.load_images(data, ids=released)
    assert images.names == ["0.png", "1.png", "2.png"]
    comparison = feint.compare(released, evaluate(images, tmp_path / "new"))
    assert comparison.tests["run", "new"] == McNemarTest(0, 3)
    Image.new("RGB", (8, 8), (0, 200, 0)).save(data / "1.png")
    with pytest.raises(FeintError, match="pixels differ for the id 1"):
        feint.compare(released, evaluate(images, tmp_path / "changed"))


def test_result_and_stored_run_convert_to_data_frames(tmp_path):
    result = run_fgsm(4)
    frame = result.to_dataframe()
    assert frame["robust"].tolist() == (MARGINS > 8).tolist()
    assert frame["label"].tolist() == LABELS.tolist()
    assert frame.equals(feint.Report(result).to_dataframe())
    result.save(tmp_path / "run")
    stored = feint.load_run(tmp_path / "run").to_dataframe()
    assert stored[["id", "status", "queries"]].equals(frame[["id", "status", "queries"]])
    assert stored["file"][3] == "images/3.png"
