"""The options for deployed models work together, or are refused by name."""

import numpy as np
import pytest
import torch
from contract import tiny
from PIL import Image

import feint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def onnx_path(tmp_path):
    path, images = tmp_path / "model.onnx", tiny.make_samples(2)[0]
    axes = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(tiny.build_cnn(), (images,), path, dynamo=False, **axes)
    return path


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index, image in enumerate(tiny.make_samples(4)[0]):
        pixels = (image * 255).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).resize((16 + index, 16)).save(directory / f"{index}.png")
    return directory


def test_onnx_model_is_attacked_in_source_space(onnx_path, image_directory, tmp_path):
    model = feint.load_model(onnx_path, device="cpu")
    data = feint.load_images(image_directory, model)
    report = feint.evaluate(model, data, eps=0.2, threat_space="source", out=tmp_path / "run")
    assert model.access == "gradients"
    assert report.result.success.all()
    sizes = {np.array(Image.open(path)).shape[1] for path in (tmp_path / "run").rglob("*.png")}
    assert sizes >= {16, 17, 18, 19}


@pytest.mark.parametrize("goal", [None, feint.MultiLabelGoal()])
def test_bgr_onnx_model_is_as_robust_as_its_source(onnx_path, goal):
    model = feint.load_model(onnx_path, device="cpu", channel_order="bgr")
    images = tiny.make_samples(8)[0]
    expected = feint.evaluate(tiny.build_cnn(), images, eps=0.02, goal=goal).result
    actual = feint.evaluate(model, images.flip(1), eps=0.02, goal=goal).result
    assert model.access == "gradients"
    assert torch.equal(actual.clean_prediction, expected.clean_prediction)
    assert torch.equal(actual.robust, expected.robust)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("surrogate", "goal"), "surrogate does not support MultiLabelGoal"),
        (("surrogate", "threat_space"), "surrogate does not support threat_space"),
        (("goal", "threat_space"), "MultiLabelGoal does not support threat_space"),
    ],
)
def test_unsupported_combination_is_refused(onnx_path, image_directory, names, message):
    model = feint.load_model(onnx_path, device="cpu", black_box=True)
    values = {
        "surrogate": tiny.build_cnn(),
        "goal": feint.MultiLabelGoal(),
        "threat_space": "source",
    }
    data = feint.load_images(image_directory, model)
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(model, data, eps=0.1, **{name: values[name] for name in names})
