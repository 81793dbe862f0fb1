"""Multi-label and embedding runs: label tables, the command line and the run directory."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import feint
from feint import FeintError, MultiLabelGoal, attacks
from feint.cli import main
from feint.io.run_writer import RunWriter

MODEL_CODE = """
import torch, feint

def build():
    weight = torch.randn(3, 192, generator=torch.Generator().manual_seed(0)) / 4
    layer = torch.nn.Linear(192, 3)
    layer.load_state_dict({"weight": weight, "bias": -0.5 * weight.sum(1)})
    net = torch.nn.Sequential(torch.nn.Flatten(), layer)
    return feint.Model(net, class_names=["cat", "hot dog", "tree"])
"""
STATES = [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1]]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODEL_CODE)
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(60, 200, (4, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{index}.png")
    return feint.load_model("net.py:build", device="cpu")


def run_command(command):
    try:
        return main([*command.split(), "--device", "cpu"]) or 0
    except SystemExit as error:
        return error.code or 0


def write_table(header, cells):
    rows = [f"{index}.png,{cell}" for index, cell in enumerate(cells)]
    Path("photos/labels.csv").write_text("\n".join([f"file,{header}", *rows]))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("labels", ["cat;tree", "", "hot dog", "Cat | hot dog | tree"]),
        ("label", ["0 2", "", "1.0", '"0, 1, 2"']),
        ("labels", ["\"['cat', 'tree']\"", "[]", "['hot dog']", '"cat, hot dog, tree"']),
        ("Tree,cat,Hot_Dog", ["1,1,0", "0,0,0", "0.0,0.0,1.0", "TRUE,TRUE,TRUE"]),
    ],
)
def test_label_table_gives_label_sets(model, header, cells):
    write_table(header, cells)
    assert feint.load_images("photos", model, goal=MultiLabelGoal()).labels.tolist() == STATES


@pytest.mark.parametrize(
    ("header", "cell", "message"),
    [
        ("labels", "cat;bird", "no class 'bird'"),
        ("labels", "", "is empty"),
        ("labels", "1 0 1", "repeats a label"),
        ("cat,tree", "1,0", "no column for the labels hotdog"),
        ("cat,hot dog,tree", "1,-1,0", "'-1' in the column hotdog"),
    ],
)
def test_invalid_label_table_is_refused(model, header, cell, message):
    write_table(header, [cell] * 4)
    with pytest.raises(FeintError, match=message):
        feint.load_images("photos", model, goal=MultiLabelGoal())


def test_target_column_gives_label_sets(model):
    write_table("labels,target", ["cat,cat;tree", "cat,", "cat,hot dog", "cat,0;1;2"])
    assert feint.load_images("photos", model, goal=MultiLabelGoal()).targets.tolist() == STATES


EMBEDDING_FLAGS = "--reference-images photos --cosine-threshold 0.9"


@pytest.mark.parametrize("command", ["evaluate --effort quick", "attack pgd"])
@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--multi-label", "any label flips"),
        ("--flip tree --label-thresholds 0.4,0.5,0.6", "[2] flip while the others hold"),
        (EMBEDDING_FLAGS, "dodging a reference"),
        (f"{EMBEDDING_FLAGS} --impersonate 1", "impersonating a reference"),
    ],
)
def test_run_is_stored_verified_and_rendered(model, capsys, command, flags, text):
    command = f"{command} net.py:build photos --eps 0.2 {flags} --out run"
    assert run_command(command) == 0
    run = feint.load_run("run")
    assert run.summary["format_version"] == 2
    assert run.report.result.count("broken") >= 2
    assert text in Path("run/report.html").read_text()
    assert run_command("report run --verify --model net.py:build") == 0
    capsys.readouterr()
    assert run_command(command) == 0
    assert "stored result" in "".join(capsys.readouterr())

    sample = next(row for row in run.samples if row["status"] == "broken")
    Path("run", sample["file"]).write_bytes(Path("run", sample["original_file"]).read_bytes())
    assert any("does not fool" in text for text in feint.verify_run("run", model).mismatches)


def test_interrupted_run_resumes_with_its_labels(model, monkeypatch):
    labels = (model(feint.load_images("photos", model).images) > 0).long()
    write_table("cat,hot dog,tree", [",".join(map(str, row)) for row in labels.tolist()])
    arguments, options = (attacks.PGD(0.2), model, "photos"), {"goal": MultiLabelGoal()}
    options |= {"unit_size": 2, "eight_bit": True}
    expected = feint.run_attack(*arguments, **options).result
    write_shard = RunWriter.write_shard

    def write_first_shard(writer, index, *rest):
        if index:
            raise KeyboardInterrupt
        return write_shard(writer, index, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunWriter, "write_shard", write_first_shard)
        feint.run_attack(*arguments, out="run", **options)
    report = feint.run_attack(*arguments, out="run", **options)
    assert (report.stored_count, report.clean_accuracy) == (2, 1)
    assert torch.equal(report.result.prediction, expected.prediction)
    assert torch.equal(feint.load_images("run/images", model, goal=MultiLabelGoal()).labels, labels)
    assert report.to_dataframe()["label"].tolist() == labels.tolist()
    with pytest.raises(FeintError, match="different run"):
        feint.run_attack(*arguments, out="run", **options | {"goal": MultiLabelGoal(0.6)})


def test_directories_name_the_references(model):
    for index, name in enumerate(["bob", "ann", "bob", "ann"]):
        Path("people", name).mkdir(parents=True, exist_ok=True)
        Path(f"people/{name}/{index}.png").write_bytes(Path(f"photos/{index}.png").read_bytes())
    goal = feint.load_embedding_goal("people", model, threshold=0.5)
    embeddings = F.normalize(model(feint.load_images("photos", model).images))
    expected = torch.stack([embeddings[1::2].mean(0), embeddings[::2].mean(0)])
    assert goal.names == ("ann", "bob")
    assert torch.allclose(torch.tensor(goal.references), expected, atol=1e-6)
    assert feint.load_images("people", model, goal=goal).labels.tolist() == [0, 0, 1, 1]
    attacks.FGSM(0.1)(model, feint.load_images("people", model, goal=goal), goal=goal).save("run")
    assert json.loads(Path("run/summary.json").read_text())["settings"]["labelled"]
    assert feint.verify_run("run", model).passed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--multi-label --top-k 2", "--multi-label or --top-k"),
        ("--multi-label --target 0", "use --flip"),
        ("--impersonate 1", "needs both"),
        (f"{EMBEDDING_FLAGS} --impersonate ann", "none of the references"),
        ("--flip cat --fail-under 0.5", "a target"),
    ],
)
def test_conflicting_flags_are_refused(model, capsys, flags, message):
    assert run_command(f"evaluate net.py:build photos --eps 0.1 {flags}") != 0
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.hub
def test_impersonation_fools_dinov2():
    transformers = pytest.importorskip("transformers")
    source, photos = "facebook/dinov2-small", Path(str(files("feint") / "demo_photos"))
    model = feint.load_model(source, outputs="embeddings", device="cpu")
    goal = feint.load_embedding_goal(photos / "tripod.png", model, threshold=0.6)
    images = feint.load_images(photos / "espresso.png", model)
    attack = attacks.PGD(8 / 255, steps=20, early_stop=True)
    result = attack(model, images, targets=0, goal=goal, eight_bit=True, seed=0)

    processor = transformers.AutoImageProcessor.from_pretrained(source)
    example = Image.fromarray((255 * result.images[0]).round().byte().permute(1, 2, 0).numpy())
    batch = [Image.open(photos / "tripod.png"), example]
    # The bundled photos have the model's input size, so they are not resized.
    inputs = processor(batch, do_resize=False, return_tensors="pt")
    with torch.no_grad():
        reference, embedding = transformers.AutoModel.from_pretrained(source)(
            **inputs
        ).pooler_output
    assert result.clean_confidence < 0.3
    assert result.success.all()
    assert F.cosine_similarity(reference, embedding, dim=0) > 0.6
