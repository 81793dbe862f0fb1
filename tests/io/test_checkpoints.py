"""Training checkpoints load, and the choice among their weights is explicit and recorded."""

import argparse
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.models import load_checkpoint
from torch.optim.swa_utils import AveragedModel

import feint
from feint import FeintError, attacks, load_model
from feint.runs.verifying import verify_run

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def build_net():
    return timm.create_model("test_resnet", num_classes=3).eval()


def assert_same_weights(model, state):
    assert torch.equal(model.net.fc.weight, state["fc.weight"])


@pytest.fixture
def directory(tmp_path):
    config = {"architecture": "test_resnet", "pretrained_cfg": build_net().pretrained_cfg}
    (path := tmp_path / "run#2").mkdir()
    (path / "config.json").write_text(json.dumps({**config, "num_classes": 3}))
    return path


@pytest.fixture
def saved():
    torch.manual_seed(0)
    net = build_net()
    optimizer = torch.optim.Adam(net.parameters())
    net(IMAGES).sum().backward()
    optimizer.step()
    return {
        "state_dict": net.state_dict(),
        "state_dict_ema": build_net().state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=np.float32(0.1), epochs=np.int64(3)),
        "metric": np.float64(0.5),
    }


@pytest.fixture
def weights(tmp_path, saved):
    torch.save(saved, path := tmp_path / "best.pth.tar")
    return path


@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("model", "model_ema")])
def test_default_choice_matches_timm(directory, weights, saved, keys):
    torch.save({keys[0]: saved["state_dict"], keys[1]: saved["state_dict_ema"]}, weights)
    load_checkpoint(expected := build_net(), str(weights))
    model = load_model(directory, weights=weights, device="cpu")
    assert_same_weights(model, expected.state_dict())
    assert model.name.endswith(f"({keys[1]}, not {keys[0]})")


@pytest.mark.parametrize("key", [None, "state_dict"])
@pytest.mark.parametrize("is_in_directory", [False, True])
def test_choice_is_recorded_and_verified(tmp_path, directory, weights, saved, key, is_in_directory):
    if is_in_directory:
        weights.rename(directory / weights.name)
    options = {"weights": None if is_in_directory else weights, "weights_key": key}
    model, expected_key = load_model(directory, device="cpu", **options), key or "state_dict_ema"
    assert_same_weights(model, saved[expected_key])
    feint.run_attack(attacks.FGSM(0.1), model, IMAGES, out=tmp_path / "out")
    run = feint.load_run(tmp_path / "out")
    assert run.summary["model"]["keywords"]["weights_key"] == expected_key
    assert f"({expected_key}, not" in (run.path / "report.html").read_text()
    assert verify_run(run, device="cpu").passed


def test_run_without_a_recorded_choice_has_the_non_ema_weights(tmp_path, directory, weights):
    model = load_model(directory, weights=weights, weights_key="state_dict", device="cpu")
    feint.run_attack(attacks.FGSM(0.1), model, IMAGES, out=tmp_path / "out")
    summary = json.loads((path := tmp_path / "out/summary.json").read_text())
    del summary["model"]["keywords"]["weights_key"]
    path.write_text(json.dumps(summary))
    assert verify_run(path.parent, device="cpu").passed
    moved = weights.rename(tmp_path / "moved.pt")
    assert verify_run(path.parent, weights=moved, device="cpu").passed


def test_averaged_model_loads(directory, weights, saved):
    averaged = AveragedModel(build_net())
    torch.save({"model": saved["state_dict"], "model_ema": averaged.state_dict()}, weights)
    model = load_model(directory, weights=weights, device="cpu")
    assert_same_weights(model, averaged.module.state_dict())


@pytest.mark.parametrize("key", ["ema_state_dict", "swa/module", "ema/shadow_params"])
def test_other_sets_of_weights_need_a_choice(directory, weights, saved, key):
    other = saved["state_dict_ema"]
    content = list(other.values()) if "shadow" in key else other
    for name in reversed(key.split("/")):
        content = {name: content}
    torch.save({"state_dict": saved["state_dict"], **content}, weights)
    with pytest.raises(FeintError, match=f"state_dict, {key}.*weights_key"):
        load_model(directory, weights=weights)
    if "shadow" not in key:
        model = load_model(directory, weights=weights, weights_key=key, device="cpu")
        assert_same_weights(model, other)


def test_unusable_key_is_rejected(directory, weights, saved):
    with pytest.raises(FeintError, match="keys are state_dict, state_dict_ema"):
        load_model(directory, weights=weights, weights_key="ema")
    save_file(saved["state_dict"], directory / "model.safetensors")
    with pytest.raises(FeintError, match="has none"):
        load_model(directory, weights_key="state_dict")


def test_directory_with_several_weights_files(directory, saved):
    for name in ("checkpoint-0.pth.tar", "model_best.pth.tar"):
        torch.save(saved, directory / name)
    with pytest.raises(FeintError, match=r"checkpoint-0.pth.tar, model_best.pth.tar"):
        load_model(directory)
    save_file(saved["state_dict"], directory / "model.safetensors")
    model = load_model(directory, device="cpu")
    assert_same_weights(model, saved["state_dict"])
    assert "model.safetensors, not checkpoint-0.pth.tar" in model.name


def test_numpy_1_scalars_load(tmp_path, directory, weights, saved):
    with zipfile.ZipFile(weights) as source, zipfile.ZipFile(tmp_path / "old.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    model = load_model(directory, weights=tmp_path / "old.pt", device="cpu")
    assert_same_weights(model, saved["state_dict_ema"])


def test_other_objects_are_rejected_and_safe_globals_are_preserved(directory, weights, saved):
    torch.save({**saved, "output": Path("a")}, weights)
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        with pytest.raises(FeintError, match=r"\(pathlib\.[\w.]*Path\)"):
            load_model(directory, weights=weights)
        assert set(torch.serialization.get_safe_globals()) == before


def test_timm_multi_label_checkpoint_selects_the_goal(directory, weights, saved):
    torch.save({**saved, "args": argparse.Namespace(task="multilabel")}, weights)
    result = attacks.FGSM(0.1)(load_model(directory, weights=weights), IMAGES)
    assert result.config.goal == feint.MultiLabelGoal()
    with pytest.raises(FeintError, match="multi_label"):
        attacks.FGSM(0.1)(feint.Ensemble([load_model(directory, weights=weights)]), IMAGES)


def build_vit(problem_type, label_count):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
        image_size=32, num_labels=label_count, problem_type=problem_type,
    )  # fmt: skip
    return transformers.ViTForImageClassification(config).eval()


def test_problem_type_selects_the_multi_label_goal(tmp_path):
    (net := build_vit("multi_label_classification", 3)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    model = load_model(tmp_path, device="cpu")
    for wrapped in (model, net, feint.defences.JPEG().wrap(model)):
        result = attacks.FGSM(0.1)(wrapped, IMAGES)
        assert result.config.goal == feint.MultiLabelGoal()
        assert torch.equal(result.prediction, (feint.Model(wrapped)(result.images) > 0).long())
        with pytest.raises(FeintError, match="multi-label"):
            feint.evaluate(wrapped, IMAGES, [0, 1], eps=0.1)
        with pytest.raises(FeintError, match="multi-label"):
            attacks.FGSM(0.1)(wrapped, IMAGES, goal=feint.Goal(top_k=2))


@pytest.mark.parametrize("label_count", [3, 1])
def test_regression_model_is_rejected(tmp_path, label_count):
    problem_type = "regression"
    (net := build_vit(problem_type, label_count)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    model = load_model(tmp_path, device="cpu")
    for wrapped in (model, net, feint.Ensemble([model]), feint.defences.JPEG().wrap(model)):
        with pytest.raises(FeintError, match=problem_type):
            feint.evaluate(wrapped, IMAGES, [0, 1], eps=0.1)
        with pytest.raises(FeintError, match=problem_type):
            attacks.FGSM(0.1)(wrapped, IMAGES)
    assert len(attacks.FGSM(0.1)(lambda images: model(images)[:, 0], IMAGES, [0, 1])) == 2


def test_one_sigmoid_output_is_a_binary_classifier():
    assert len(attacks.FGSM(0.1)(build_vit("multi_label_classification", 1), IMAGES, [0, 1])) == 2


@pytest.mark.parametrize("prefix", ["ema.", "model_ema.module.", "ema_model."])
def test_ema_keys_in_a_flat_transformers_state_dict_are_rejected(tmp_path, prefix):
    (net := build_vit(None, 3)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    state = net.state_dict()
    state |= {prefix + key: value + 1 for key, value in state.items()}
    torch.save(state, path := tmp_path / "flat.pt")
    with pytest.raises(FeintError, match=f"second set of weights.*{prefix}"):
        load_model(tmp_path, weights=path)


def test_unused_transformers_weights_are_reported(tmp_path):
    (net := build_vit(None, 3)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    torch.save({**net.state_dict(), "aux.weight": torch.ones(2, 2)}, path := tmp_path / "aux.pt")
    with pytest.warns(UserWarning, match=r"does not use: aux\.weight"):
        load_model(tmp_path, weights=path)


def test_zip_archive_is_distinguished_from_a_checkpoint(tmp_path, directory, weights, saved):
    with zipfile.ZipFile(path := tmp_path / "weights.zip", "w") as archive:
        archive.write(weights, weights.name)
    with pytest.raises(FeintError, match=r"zip archive \(best\.pth\.tar\).*Extract it"):
        load_model(directory, weights=path)
    torch.save(saved, path)
    assert_same_weights(load_model(directory, weights=path, device="cpu"), saved["state_dict_ema"])
