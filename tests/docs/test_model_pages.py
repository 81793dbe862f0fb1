"""Runs the commands and Python examples of the pages on loading, with the real `load_model`."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from contract import tiny
from PIL import Image
from tiny_zero_shot import save_checkpoint

import feint
from feint import attacks
from feint.cli import main

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _write_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index, image in enumerate(tiny.make_samples(2, 1)[0]):
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(f"photos/{index}.png")


def run_page(name, **namespace):
    """A directory with the name of a hub id substitutes for that model."""
    namespace |= {"feint": feint, "attacks": attacks}
    markdown = (DOCS / name).read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", markdown, re.M | re.S):
        if language == "python":
            exec(compile(code, name, "exec"), namespace)
            continue
        for command in code.splitlines():
            with pytest.raises(SystemExit, match=r"^0$"):
                main(shlex.split(command)[1:])
    return namespace


def test_zero_shot_page():
    save_checkpoint("google/siglip-base-patch16-224")
    assert run_page("zero-shot.md")["result"].images.shape == (2, 3, 16, 16)


def test_saved_models_page():
    net, (images, labels) = tiny.build_cnn(), tiny.make_samples(3, 1)
    Path("my_net.py").write_text("from contract.tiny import build_cnn as build")
    state = {f"backbone.{key}": value for key, value in net.state_dict().items()}
    torch.save({"pytorch-lightning_version": "2.5.0", "state_dict": state}, "last.ckpt")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    for part in (
        transformers.ResNetForImageClassification(config),
        transformers.ViTImageProcessor(),
    ):
        part.save_pretrained("timm/resnet18.a1_in1k@main")
    namespace = run_page("saved-models.md", net=net, images=images, labels=labels)
    torch.testing.assert_close(namespace["caffe_model"].cpu().net(images), net(images))
    assert feint.verify_run("lightning-run", net).passed
