import html
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from tiny_run import build, read_summary
from torch import nn

import feint
from feint import attacks
from feint.cli.terminal import print_result_table
from feint.core.progress import AttackRecord, merge_diagnostics
from feint.evaluation.report import Rate
from feint.report import Table, write_page
from feint.report.method import DIAGNOSTICS, build_attack_table
from feint.report.references import format_bibtex, list_citation_keys
from feint.runs.runner import run_attack

STORED_RUN = Path(__file__).parents[1] / "formats/v1/run"


class Rounded(nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


def read_block(directory, name):
    page = (directory / "report.html").read_text("utf-8")
    return html.unescape(re.search(f'<pre class="{name}">(.*?)</pre>', page, re.DOTALL)[1])


def read_rows(report):
    table = build_attack_table(report)
    return {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}


def test_only_stages_that_ran_are_recorded_and_cited(model, image_set, tmp_path):
    report = feint.evaluate(model, image_set, eps=8 / 255, out=tmp_path / "run")
    assert {stage.name for stage in report.stages if stage.attacks} == {
        "Untargeted PGD",  # one step breaks a linear model
        "8-bit rounding",
    }
    assert report.diagnostics["gradient_check"] == "skipped"
    assert report.diagnostics["black_box_comparison"] == "skipped"
    assert "Square" not in read_block(tmp_path / "run", "paragraph")
    assert "andriushchenko" not in read_block(tmp_path / "run", "bibtex")


def test_stored_run_has_the_recorded_method(model, image_set, tmp_path):
    report = feint.evaluate(model, image_set, eps=4.9 / 255, out=tmp_path / "run")
    stored = feint.load_run(tmp_path / "run").report
    assert (stored.stages, stored.diagnostics) == (report.stages, report.diagnostics)
    assert set(report.diagnostics.values()) == {"passed"}
    assert report.diagnostics.keys() <= DIAGNOSTICS.keys()
    rows = read_rows(stored)
    assert rows["Target screening"]["Targets"] == 2  # the model has three classes
    assert rows["Black-box probe"]["Attack"] == "Square"
    assert sum(row["Passes"] for row in rows.values()) == sum(s.queries for s in report.stages)
    assert "Robust accuracy was 100.0\\% (6 of 6;" in read_block(tmp_path / "run", "paragraph")


def test_masked_gradient_is_a_failed_diagnostic(image_set, tmp_path):
    model = nn.Sequential(Rounded(), build())
    feint.evaluate(model, image_set, eps=8 / 255, effort="quick", out=tmp_path / "run")
    diagnostics = read_summary(tmp_path / "run")["diagnostics"]
    assert (diagnostics["gradient_masking"], diagnostics["determinism"]) == ("failed", "passed")
    paragraph = read_block(tmp_path / "run", "paragraph")
    assert "diagnostics failed: gradient masking" in paragraph
    assert "athalye2018obfuscated" in paragraph


def test_failure_in_one_shard_takes_precedence():
    shards = [{"a": "passed", "b": "skipped"}, {"a": "failed", "b": "passed"}, {"a": "passed"}]
    assert merge_diagnostics(shards) == {"a": "failed", "b": "passed"}


def test_single_attack_row_matches_an_independent_pass_count(image_set, tmp_path):
    net, gradient_counts = build(), []

    def predict(images):
        gradient_counts.append(len(images) * images.requires_grad)
        return net(images)

    attack = attacks.PGD(eps=1 / 255, steps=7, restarts=3, loss="margin")
    attack(predict, image_set.images, image_set.labels).save(tmp_path / "run")
    row = read_rows(feint.load_run(tmp_path / "run").report)["PGD"]
    assert (row["Loss"], row["Steps"], row["Restarts"]) == ("margin", 7, 3)
    assert row["Steps"] * row["Restarts"] * 6 == sum(gradient_counts) <= row["Passes"]
    assert r"PGD~\cite{madry2018towards}" in read_block(tmp_path / "run", "paragraph")


def test_autoattack_records_each_of_its_attacks(model, image_set):
    report = run_attack(attacks.AutoAttack(eps=1 / 255, steps=3, queries=9), model, image_set)
    assert {stage.name: stage.attacks for stage in report.stages} == {
        "APGD-CE": (AttackRecord("apgd", "ce", 3),),
        "APGD-T": (AttackRecord("apgd", "dlr", 3, targets=2),),
        "FAB-T": (AttackRecord("fab", "target margin", 3, targets=2),),
        "Square": (AttackRecord("square", "margin", 9),),
    }


def test_extra_ensemble_is_one_stage_that_cites_its_attacks(model, image_set, tmp_path):
    extra = attacks.AutoAttack(eps=1 / 255, steps=3, queries=9)
    report = feint.evaluate(
        model, image_set, eps=1 / 255, effort="quick", extra_attacks=[extra], out=tmp_path / "run"
    )
    stage = report.stages[-1]
    assert [item.attack for item in stage.attacks] == [
        "autoattack",
        "apgd",
        "apgd",
        "fab",
        "square",
    ]
    assert sum(stage.queries for stage in report.stages) <= report.result.queries.sum()
    assert "Fast Adaptive Boundary" in read_block(tmp_path / "run", "bibtex")


def test_sweep_paragraph_states_that_robust_images_were_skipped(model, image_set, tmp_path):
    sweep = feint.Sweep(eps=[1 / 255, 2 / 255], effort="quick")
    plan = feint.Study(models={"net": model}, attacks={"Linf": sweep}, data=image_set)
    run = feint.study(plan, tmp_path / "study").runs["Linf 1/255 on net"]
    assert "robust at a larger budget" in read_block(run.path, "paragraph")
    page = (tmp_path / "study/report.html").read_text("utf-8")
    assert page.index("<h2>Robust accuracy") < page.index("<h2>Results per attack")
    assert 'class="warning"' not in page


def test_released_run_shows_only_what_it_recorded(tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "run")
    run = feint.load_run(tmp_path / "run")
    page = write_page(run).read_text("utf-8")
    assert list(read_rows(run.report)["Opening"])[1:] == [
        "Images",
        "Successful",
        "Passes",
        "Seconds",
    ]
    assert "did not record the settings" in page
    assert 'class="passed"' not in page
    assert re.findall(r"@\w+\{(\w+)", read_block(tmp_path / "run", "bibtex")) == ["feint"]


@pytest.mark.parametrize("name", sorted(set(attacks.REGISTRY) - {"autotransfer"}))
def test_each_attack_cites_the_papers_in_its_docstring(name):
    keys = list_citation_keys(name, "l1")
    urls = re.findall(r"url = \{(.*?)(?:v1)?\}", "\n".join(format_bibtex(keys, ["1"])))
    assert urls
    assert all(url in attacks.REGISTRY[name].__doc__ for url in urls)


@pytest.mark.skipif(not shutil.which("bibtex"), reason="LaTeX is not installed")
def test_paragraph_and_every_reference_compile(model, image_set, tmp_path):
    def compute_loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    compute_loss.__name__ = r"a_b & 50% \undefined{"
    attacks.PGD(eps=0.1, loss=compute_loss)(model, image_set).save(tmp_path / "pgd")
    feint.evaluate(model, image_set, eps=4.9 / 255, effort="quick", out=tmp_path / "run")
    paragraphs = [read_block(tmp_path / name, "paragraph") for name in ("pgd", "run")]
    for name, paragraph in zip(("pgd", "run"), paragraphs, strict=True):
        cited = ",".join(re.findall(r"\\cite\{(.*?)\}", paragraph)).split(",")
        assert set(cited) == set(re.findall(r"@\w+\{(\w+)", read_block(tmp_path / name, "bibtex")))
    keys = [key for name in [*attacks.REGISTRY, "bpda"] for key in list_citation_keys(name, "l1")]
    (tmp_path / "paper.bib").write_text("\n".join(format_bibtex(keys, ["1.0"])))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}"
        + "\n\n".join(paragraphs)
        + r"\nocite{*}\bibliographystyle{plain}\bibliography{paper}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "-draftmode", "paper"]
    for command in (latex, ["bibtex", "paper"], latex):
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input="")
        assert process.returncode == 0, process.stdout
    assert "Warning" not in (tmp_path / "paper.blg").read_text()
    assert (tmp_path / "paper.bbl").read_text().count(r"\bibitem") == len(set(keys)) + 1


def test_terminal_prints_every_cell_of_a_wide_matrix(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    names = [f"[b]model{index}" for index in range(7)]
    rows = [["PGD", *(Rate(index, 10) for index in range(7))]]
    print_result_table(Table("Transfer", "", ["Examples", *names], rows, white_box_cells=[(0, 6)]))
    output = capsys.readouterr().out
    assert re.findall(r"\[b\]model\d", output) == names
    assert re.findall(r"\((\d)/10\)", output) == list("0123456")
    assert re.findall(r"\S+\*", output) == ["(5/10)*"]
    assert max(len(line) for line in output.splitlines() if "White-box" not in line) <= 60
