"""`owner/model@revision` reads every file at that revision, here from an offline hub cache."""

import json

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from tiny_zero_shot import save_checkpoint

from feint import FeintError, load_model

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def save_timm_checkpoint(directory, seed):
    torch.manual_seed(seed)
    net = timm.create_model("test_resnet", num_classes=2)
    config = {"architecture": "test_resnet", "pretrained_cfg": net.pretrained_cfg, "num_classes": 2}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), directory / "model.safetensors")


@pytest.mark.parametrize("save", [save_timm_checkpoint, save_checkpoint])
def test_revision_selects_the_files(save, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (references := tmp_path / "models--owner--model/refs").mkdir(parents=True)
    options = {"class_names": ["cat", "dog"], "device": "cpu"}
    # The cache has no main branch, so a request without the revision fails.
    for seed, tag in enumerate(["v1.0", "v2.0"]):
        (references / tag).write_text(commit := str(seed) * 40)
        (directory := references.parent / "snapshots" / commit).mkdir(parents=True)
        save(directory, seed=seed)
        expected = load_model(directory, **options)(IMAGES)
        for source in (f"owner/model@{tag}", f"owner/model@{commit}"):
            model = load_model(source, **options)
            assert torch.equal(model(IMAGES), expected)
            assert model.origin.source == source
    with pytest.raises(FeintError, match="owner/model@v3"):
        load_model("owner/model@v3", **options)
