"""Sweeps over eps, on a linear model whose robustness is known in closed form."""

import csv
import json
import shutil
import subprocess
from dataclasses import replace
from io import StringIO

import pytest
import tiny_run
import torch
from PIL import Image
from torch import nn

import feint
from feint import FeintError, attacks
from feint.cli import main
from feint.evaluation.report import Rate
from feint.studies.config import read_study
from feint.studies.sweep_report import SweepReport

# The label's channel leads by this many levels. The last image is misclassified.
LEADS = torch.tensor([1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, -3])
LABELS = torch.arange(len(LEADS)) % 3
BUDGETS = [1 / 255, 2 / 255, 4 / 255]
L2_RADIUS_PER_LEVEL = tiny_run.IMAGE_SIZE / 2**0.5 / 255

STUDY = """
data = "data"

[[models]]
source = "net.py:build"
weights = "0.pt"
name = "a_b & 50%"

[[models]]
source = "net.py:build"
weights = "1.pt"
name = "second"

[[models]]
source = "net.py:build"
weights = "2.pt"
name = "third"

[[attacks]]
attack = "evaluate"
effort = "quick"
eps = { Linf = ["1/255", "2/255", "4/255"], L2 = [0.05, 0.1, 0.3] }
"""


def make_images():
    levels = torch.full((len(LEADS), 3, tiny_run.IMAGE_SIZE, tiny_run.IMAGE_SIZE), 100)
    levels[torch.arange(len(LEADS)), LABELS] += LEADS.view(-1, 1, 1)
    return levels / 255


def get_expected_mask(eps, norm="linf"):
    return eps < LEADS * (0.5 / 255 if norm == "linf" else L2_RADIUS_PER_LEVEL)


def get_expected_rate(eps, norm="linf"):
    return Rate(int(get_expected_mask(eps, norm).sum()), len(LEADS))


def run_command(capsys, *arguments, code=0):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    output = capsys.readouterr()
    assert (exit_info.value.code or 0) == code, output
    return output


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A working directory with `net.py`, `data/`, three checkpoints and `study.toml`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_run.__file__, "net.py")
    for index, (image, label) in enumerate(zip(make_images(), LABELS, strict=True)):
        (path := tmp_path / "data" / str(int(label))).mkdir(parents=True, exist_ok=True)
        pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(path / f"{index}.png")
    weights = tiny_run.build().state_dict()["1.weight"]
    for index, checkpoint in enumerate([weights, 2 * weights, weights[[0, 2, 1]]]):
        torch.save({"1.weight": checkpoint}, f"{index}.pt")
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path


@pytest.mark.parametrize(("norm", "budgets"), [("Linf", BUDGETS), ("L2", [0.3, 0.05, 0.1])])
def test_each_budget_has_the_exact_answer_at_fewer_passes(norm, budgets):
    arguments = tiny_run.build(), make_images(), LABELS
    sweep = feint.evaluate_sweep(*arguments, eps=budgets, norm=norm)
    separate = [feint.evaluate(*arguments, eps=eps, norm=norm) for eps in budgets]
    assert list(sweep.reports) == sorted(budgets)
    for eps, report in sweep.reports.items():
        assert torch.equal(report.result.robust, get_expected_mask(eps, norm.lower()))
        assert report.result.config.threat_model.eps == eps
        assert (report.result.distance <= eps + 1e-6).all()
    is_skipped = get_expected_mask(max(budgets), norm.lower())
    assert sweep.reports[min(budgets)].result.queries[is_skipped].max() <= 4  # the clean checks
    separate_passes = sum(report.result.queries.sum() for report in separate)
    assert sum(row[-1] for row in sweep.table.rows) < separate_passes


def test_each_budget_is_a_verified_run_and_the_sweep_resumes(tmp_path):
    model, images = tiny_run.build(), make_images()
    first = feint.evaluate_sweep(model, images, LABELS, eps=BUDGETS, out=tmp_path, unit_size=5)
    for path in (tmp_path / "runs").iterdir():
        assert feint.verify_run(path, model).passed
    shutil.rmtree(tmp_path / "runs/Linf-1_255")
    budgets = [*BUDGETS, 8 / 255]
    second = feint.evaluate_sweep(model, images, LABELS, eps=budgets, out=tmp_path, unit_size=5)
    assert [report.stored_count for report in second.reports.values()] == [0, 12, 12, 0]
    assert second.table.rows[:3] == first.table.rows
    assert [row[2] for row in second.table.rows] == list(map(get_expected_rate, budgets))
    with pytest.raises(FeintError, match="holds a different run"):
        feint.evaluate_sweep(model, images.flip(0), LABELS.flip(0), eps=BUDGETS, out=tmp_path)


def test_images_that_share_an_id_are_all_attacked():
    ids = torch.zeros_like(LABELS)
    sweep = feint.evaluate_sweep(tiny_run.build(), make_images(), LABELS, eps=BUDGETS, ids=ids)
    assert [row[2] for row in sweep.table.rows] == list(map(get_expected_rate, BUDGETS))


def test_no_image_is_skipped_after_gradient_masking():
    class Rounding(nn.Module):
        def forward(self, images):
            return (images * 255).round() / 255

    arguments = nn.Sequential(Rounding(), tiny_run.build()), make_images()[:4], LABELS[:4]
    sweep = feint.evaluate_sweep(*arguments, eps=BUDGETS[:2], effort="quick")
    separate = feint.evaluate(*arguments, eps=BUDGETS[0], effort="quick")
    assert sweep.reports[BUDGETS[1]].result.robust.any()
    assert torch.equal(sweep.reports[BUDGETS[0]].result.queries, separate.result.queries)


def test_undecided_images_are_neither_skipped_nor_robust():
    arguments = tiny_run.build(), make_images(), LABELS
    sweep = feint.evaluate_sweep(*arguments, eps=BUDGETS, max_queries=6)
    for eps in BUDGETS:
        lower, upper = sweep.get_robust_range(eps)
        assert lower.count == 0
        assert upper.count >= get_expected_rate(eps).count
    assert "Linf 1/255 is not conclusive" in sweep.table.note


def test_an_example_at_a_smaller_budget_counts_at_a_larger_one():
    arguments = tiny_run.build(), make_images(), LABELS
    strong, weak = (feint.evaluate(*arguments, eps=eps) for eps in (2 / 255, 0))
    sweep = SweepReport({2 / 255: strong, 4 / 255: weak})
    assert sweep.get_robust_range(4 / 255) == (get_expected_rate(2 / 255),) * 2
    assert "Linf 4/255 excludes 2 image(s)" in sweep.table.note


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"eps": []}, "list of budgets"),
        ({"eps": None}, "list of budgets"),
        ({"eps": [[0.1, 0.2]]}, "list of budgets"),
        ({"eps": [0.1, 0.1]}, "0.1 twice"),
        ({"eps": [2, 8]}, "8/255"),
        ({"eps": [0.1], "norm": "L3"}, "norm must be one of"),
    ],
)
def test_invalid_budgets_are_refused(keywords, message):
    with pytest.raises(FeintError, match=message):
        feint.evaluate_sweep(tiny_run.build(), make_images(), LABELS, **keywords)


def test_a_norm_is_accepted_in_any_case():
    assert attacks.PGD(eps=0.5, norm="L2") == attacks.PGD(eps=0.5, norm="l2")
    images = make_images()
    assert feint.metrics.distance(images, images + 0.25, "LINF")[0] == pytest.approx(0.25)


def test_the_command_prints_a_row_for_each_budget(files, capsys):
    command = "evaluate net.py:build data --eps 4/255,1/255,2/255 --norm Linf --out sweep"
    output = run_command(capsys, *command.split(), "--format", "csv")
    rows = list(csv.DictReader(StringIO(output.out)))
    assert [row["Budget"] for row in rows] == ["Linf 1/255", "Linf 2/255", "Linf 4/255"]
    assert [int(row["Robust accuracy count"]) for row in rows] == [10, 9, 7]
    assert "7 / 12" in output.err
    verification = "report sweep/runs/Linf-1_255 --verify --model net.py:build"
    assert "Verified" in run_command(capsys, *verification.split()).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eps 0,5 --norm l2", "decimal comma"),
        ("--eps 0.1,", "not a number"),
        ("--eps 0.1,0.2 --fail-under 0.4", "one budget"),
        ("--eps 0.1,0.2 --eight-bit", "only without an eps"),
        ("--format csv", "needs --eps"),
    ],
)
def test_the_command_refuses_invalid_options(files, capsys, options, message):
    arguments = f"evaluate net.py:build data {options}".split()
    assert message in run_command(capsys, *arguments, code=2).err


def test_a_study_file_gives_a_latex_table_of_three_checkpoints(files, capsys):
    command = "study", "study.toml", "--out", "out", "--format"
    tables = json.loads(run_command(capsys, *command, "json").out)
    robustness, _, transfer = tables
    assert robustness["columns"][2:] == [
        *("Linf 1/255", "Linf 2/255", "Linf 4/255"),
        *("L2 0.05", "L2 0.1", "L2 0.3"),
    ]
    masks = [LEADS > 0, *map(get_expected_mask, BUDGETS)]
    masks += [get_expected_mask(eps, "l2") for eps in (0.05, 0.1, 0.3)]
    counts = {name: [cell["count"] for cell in cells] for name, *cells in robustness["rows"]}
    assert counts["a_b & 50%"] == counts["second"] == [int(mask.sum()) for mask in masks]
    assert counts["third"] == [int(mask[LABELS == 0].sum()) for mask in masks]
    # The run saves only 4 of its 10 robust images, and all of them count.
    cells = {title: cell for title, cell, *_ in transfer["rows"]}["Linf 1/255 on a_b & 50%"]
    assert (cells["count"], cells["total"]) == (1, 11)

    latex = run_command(capsys, *command, "latex", "--table", "robust accuracy").out
    assert latex.count(r"\begin{table}") == 1
    assert r"a\_b \& 50\% & 91.7\% & 83.3\%" in latex
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (files / "paper.tex").write_text(f"{preamble}\n{latex}\\end{{document}}\n")
    compiler = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    subprocess.run(compiler, check=True, capture_output=True)


@pytest.mark.parametrize(
    "entry",
    [
        'attack = "Evaluate"\nnorm = "L2"\neps = [0.5, "1/4"]',
        'attack = "evaluate"\nNorm = "l2"\neps = "0.25, 1/2"',
        'attack = "evaluate"\neps.L2 = [0.25, 0.5]',
    ],
)
def test_a_study_file_lists_budgets_in_several_ways(files, entry):
    (files / "study.toml").write_text(STUDY.partition('attack = "')[0] + entry)
    assert read_study(files / "study.toml").attacks == {
        "L2": feint.Sweep(eps=[0.25, 0.5], norm="l2")
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('attack = "evaluate"', "evaluate needs a value for eps"),
        ('attack = "evalute"', "Did you mean 'evaluate'"),
        ('attack = "evaluate"\nnorm = "l2"\neps.linf = [0.1]', "either norm"),
        ('attack = "evaluate"\neps = [0.1]\nsteps = 5', "Unknown name 'steps'"),
        ('attack = "evaluate"\neps = ["small"]', "eps must be a number"),
        (
            'attack = "evaluate"\neps = 0.5\n[[attacks]]\nattack = "fgsm"\neps = 0.5\n'
            'name = "Linf 0.5"',
            "Two runs are called Linf 0.5",
        ),
    ],
)
def test_an_invalid_entry_is_refused(files, entry, message):
    (files / "study.toml").write_text(STUDY.partition('attack = "')[0] + entry)
    with pytest.raises(FeintError, match=message):
        read_study(files / "study.toml")


def test_a_sweep_runs_through_a_function_as_a_defense(tmp_path):
    def swap_channels(images):
        return images[:, [0, 2, 1]]

    plan = feint.Study(
        models={"base": tiny_run.build()},
        attacks={"quick": feint.Sweep(eps=[4 / 255], effort="quick")},
        defences=[swap_channels],
        data=make_images(),
        labels=LABELS,
    )
    table = feint.study(plan, tmp_path).tables["Robust accuracy"]
    assert table.columns == ["Model", "Clean", "quick Linf 4/255"]
    assert table.rows[1] == ["base behind swap_channels", Rate(4, 12), Rate(2, 12)]
    with pytest.raises(FeintError, match="repeated takes single attacks"):
        replace(plan, repeated=["quick"])
