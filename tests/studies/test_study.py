"""A study on models whose answers are known."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny_run
import torch
from contract import tiny

import feint
from feint import FeintError, attacks, defences
from feint.cli import main
from feint.evaluation.report import Rate
from feint.report.tables import build_comparison_table
from feint.studies.config import read_study

STUDY = """
data = "data"
sources = ["base"]
adaptive = ["strong"]
nima = "missing.pth"

[[models]]
source = "net.py:build"
name = "base"

[[models]]
source = "net.py:build"
name = "=red"
mean = [-0.05, 0, 0]

[[attacks]]
attack = "pgd"
name = "strong"
eps = "8/255"
steps = 5

[[attacks]]
attack = "fgsm"
eps = "2/255"

[[defences]]
defence = "requantise"
bits = 8
"""


@pytest.fixture
def study_file(tmp_path):
    tiny_run.write_dataset(tmp_path / "data")
    shutil.copy(tiny_run.__file__, tmp_path / "net.py")
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


def index_rows(table):
    return {title: cells for title, *cells in table.rows}


def test_the_tables_hold_the_known_answers_and_runs_are_reused(study_file, tmp_path, capsys):
    with pytest.warns(UserWarning, match="NIMA is not measured"):
        report = feint.study(study_file, tmp_path / "out")
    strong = dict(
        zip(report.tables["Measures"].columns, report.tables["Measures"].rows[0], strict=True)
    )
    assert (strong["Success"], strong["NIMA change"]) == (Rate(6, 6), None)
    assert strong["Linf"] == pytest.approx(8 / 255, abs=1e-6)
    # The second model's red leads by 12.75 more levels, so it is correct only on red images.
    transfer = index_rows(report.tables["Transfer"])
    assert transfer["Clean error, on the images of base"] == [Rate(0, 6), Rate(4, 6)]
    assert transfer["strong on base"] == [Rate(6, 6), Rate(0, 2)]
    assert transfer["FGSM on base"] == [Rate(0, 6), Rate(0, 2)]
    assert list(index_rows(report.tables["Defences"]).values()) == [
        [Rate(6, 6)] * 4,
        [Rate(6, 6), Rate(6, 6), Rate(0, 6), None],
    ]
    assert "not measured" in (tmp_path / "out/report.html").read_text()
    assert len(json.loads((tmp_path / "out/study.json").read_text())["tables"]) == 3

    modification_times = {
        path: path.stat().st_mtime_ns for path in (tmp_path / "out/runs").rglob("*.png")
    }
    with pytest.raises(SystemExit, match="0"):
        main(["study", str(study_file), "--out", str(tmp_path / "out")])
    assert "strong on base 100.0% (6/6)* 0.0% (0/2)" in " ".join(capsys.readouterr().out.split())
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    with pytest.raises(FeintError, match="other files"), pytest.warns(UserWarning, match="NIMA"):
        feint.study(study_file, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stepz", "Did you mean 'steps'"),
        ("[[defences]]", "[[defenses]]", "Did you mean 'defences'"),
        ('"pgd"', '"pdg"', "Did you mean 'pgd'"),
        ('["base"]', '["bas"]', "Did you mean 'base'"),
        ('"8/255"', "8/255", "goes in quotes"),
        ('"8/255"', "8", "8/255"),
        ('eps = "2/255"', "", "needs a value for eps"),
        ("steps = 5", "steps = 2.5", "an integer"),
        ("bits = 8", "bits = 8\nlimit = 3", "above the first table"),
        ('name = "strong"', 'name = "FGSM"', "called FGSM"),
    ],
)
def test_invalid_study_file_is_rejected(study_file, old, new, message):
    study_file.write_text(STUDY.replace(old, new))
    with pytest.raises(FeintError, match=message):
        read_study(study_file)


def test_study_file_tolerates_case_bom_and_crlf(study_file):
    content = (
        STUDY.replace("steps = 5", 'Steps = "5"').replace('"pgd"', '"PGD"').replace("\n", "\r\n")
    )
    study_file.write_bytes(f"\ufeff{content}".encode())
    plan = read_study(study_file)
    assert plan.attacks["strong"](plan.models["base"]) == attacks.PGD(8 / 255, steps=5)


def test_from_python_with_a_detector_and_repeats(tmp_path):
    images, labels = tiny.make_samples(8)
    settings = {
        "models": {"net": tiny.build_cnn()},
        "attacks": {"square": attacks.Square(0.06, queries=60)},
        "data": images,
        "labels": labels,
    }
    plan = feint.Study(
        **settings, detector_data=tiny.make_samples(40, 9)[0], repeated=["square"], repeats=5
    )
    result = feint.study(plan, tmp_path / "out").tables
    assert (
        index_rows(result["Detection"])["square on net"][1].total
        == result["Measures"].rows[0][1].count
        > 0
    )
    assert [row[1].total for row in result["Randomness of square on net"].rows] == [5] * 8
    with pytest.raises(FeintError, match="shares images"):
        feint.study(
            feint.Study(**settings, detector_data=images.repeat(3, 1, 1, 1)), tmp_path / "b"
        )


def test_each_repeat_is_a_call_with_its_own_id():
    net, (images, labels), attack = (
        tiny.build_cnn(),
        tiny.make_samples(2),
        attacks.Square(0.06, queries=60),
    )
    result = feint.randomness_study(attack, net, images, labels, repeats=6)
    expected = attack(net, images[1:].repeat(6, 1, 1, 1), [1] * 6, ids=range(6, 12), seed=0)
    assert torch.equal(result.prediction[1], expected.prediction)
    assert result.get_success_rate(1) == Rate(int(expected.success.sum()), 6)
    assert result.list_adversarial_classes(1) == sorted(set(expected.prediction.tolist()) - {1})
    assert len(set(result.trials[1].tolist())) > 2


def build_study(**changes):
    images, labels = tiny.make_samples(4)
    defaults = {"models": {"net": tiny.build_cnn()}, "attacks": {"FGSM": attacks.FGSM(8 / 255)}}
    return feint.Study(**defaults | {"data": images, "labels": labels} | changes)


def test_incompatible_models_are_rejected_before_any_attack(tmp_path):
    net, names = (
        tiny.build_cnn(),
        [f"class {n}" for n in range(tiny.build_cnn()(tiny.make_samples(1)[0]).shape[1])],
    )
    for other, message in [
        (feint.Model(net, class_names=names[::-1]), "a and b must have the same classes"),
        (lambda images: net(images).repeat(1, 2), f"b has {2 * len(names)}"),
        (torch.nn.Linear(1234, 2), "b: The model fails"),
    ]:
        models = {"a": feint.Model(net, class_names=names), "b": other}
        with pytest.raises(FeintError, match=message):
            feint.study(build_study(models=models, sources=["a"]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_foreign_study_json_is_not_overwritten(tmp_path):
    (tmp_path / "study.json").write_text('{"my": "notes"}')
    with pytest.raises(FeintError, match="not Feint's"):
        feint.study(build_study(), tmp_path)
    assert (tmp_path / "study.json").read_text() == '{"my": "notes"}'


def test_image_set_accepts_other_labels_and_is_compared_by_pixels(study_file, tmp_path):
    model = feint.load_model(f"{tmp_path}/net.py:build")
    image_set = feint.load_images(tmp_path / "data", model)
    plan = build_study(models={"net": model}, data=image_set, labels=image_set.labels.roll(1))
    (run,) = feint.study(plan, tmp_path / "a").runs.values()
    assert torch.equal(run.report.result.labels, image_set.labels.roll(1))
    plan = replace(plan, detector_data=image_set.images.repeat(4, 1, 1, 1))
    with pytest.raises(FeintError, match="shares images"):
        feint.study(plan, tmp_path / "b")


def test_arrays_are_accepted_and_the_directory_is_not_a_run(tmp_path):
    images, labels = tiny.make_samples(4)
    feint.study(build_study(data=images.numpy(), labels=labels.numpy()), tmp_path)
    with pytest.raises(FeintError, match="holds a study"):
        feint.load_run(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attacks": [attacks.FGSM(0.1)]}, "by name"),
        ({"defences": [defences.JPEG]}, r"JPEG\(75\)"),
        ({"data": torch.zeros(0, 3, 8, 8), "labels": []}, "at least one image"),
    ],
)
def test_invalid_study_is_rejected(changes, message, tmp_path):
    with pytest.raises(FeintError, match=message):
        feint.study(build_study(**changes), tmp_path)


def test_no_images_to_repeat():
    with pytest.raises(FeintError, match="no images"):
        feint.randomness_study(attacks.FGSM(0.1), tiny.build_cnn(), torch.zeros(0, 3, 8, 8))


def test_a_models_keywords_may_be_spelt_as_on_the_command_line(study_file):
    (study_file.parent / "names.txt").write_text("r\ng\nb\n")
    content = 'mean = "-0.05, 0, 0"\nclass_names = "names.txt"'
    study_file.write_text(STUDY.replace("mean = [-0.05, 0, 0]", content))
    model = read_study(study_file).models["=red"]
    assert (model.mean, model.class_names) == ((-0.05, 0, 0), ("r", "g", "b"))
    study_file.write_text(STUDY.replace("mean = [-0.05, 0, 0]", "input_range = 255"))
    with pytest.raises(FeintError, match="min, max"):
        read_study(study_file)


def test_comparison_table_interpolates_the_median_distance(tmp_path):
    images, labels = tiny.make_samples(2)
    plan = build_study(attacks={"PGD": attacks.PGD(3, norm="l2")}, data=images, labels=labels)
    report = feint.study(plan, tmp_path)
    run = report.runs["PGD on net"]
    assert run.report.rates["success_rate"] == Rate(2, 2)
    run.report.result.distance[:] = torch.tensor([1.0, 2.0])
    assert (
        build_comparison_table({"PGD": run.report}).rows[0][-1] == "L2 1.5"
    )  # not the lower of the two
