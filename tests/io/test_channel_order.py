"""A network that takes BGR input gets it, and a run records that."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import feint
from feint import FeintError, attacks
from feint.cli import main


def test_input_equals_caffe_preprocessing():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
    mean = [103.939, 116.779, 123.68]
    model = feint.Model(
        nn.Flatten(), channel_order="bgr", mean=mean, input_range=(0, 255), layout="nhwc"
    )
    actual = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(actual, (pixels[..., ::-1] - mean).reshape(2, -1), atol=1e-4)


def test_run_records_the_order_and_verification_restores_it(tmp_path, write_image, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("photos/a.png")
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    torch.jit.script(net).save("net.pt")
    command = "attack fgsm net.pt photos --eps 0.1 --channel-order bgr --out run --device cpu"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(command.split())
    run = feint.load_run("run")
    expected = net(feint.load_images("photos").images.flip(1)).softmax(1).max().item()
    assert float(run.samples[0]["clean_confidence"]) == pytest.approx(expected, abs=1e-4)
    assert run.config.model.channel_order == "bgr"
    assert feint.verify_run(run, "net.pt", device="cpu").passed
    assert "channel_order" not in attacks.FGSM(0.1)(net, torch.rand(1, 3, 8, 8)).settings


def test_invalid_use_is_rejected(tmp_path):
    with pytest.raises(FeintError, match="channel_order"):
        feint.Model(nn.Flatten(), channel_order="gbr")
    with pytest.raises(FeintError, match="needs 3 channels"):
        feint.Model(nn.Flatten(), channel_order="bgr")(torch.rand(1, 1, 2, 2))
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(FeintError, match="already converts to BGR"):
        feint.load_model(tmp_path, channel_order="bgr")
