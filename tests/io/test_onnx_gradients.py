"""ONNX files get gradients from a checked conversion, and onnxruntime verifies every result."""

import json
import pickle
import sys

import numpy as np
import onnx
import onnx2pytorch
import onnxruntime
import pytest
import torch
from contract import tiny
from torch import nn

import feint
from feint import attacks
from feint.io.models.onnx_conversion import OnnxModule

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES, LABELS = tiny.make_samples(8)
EPS = 0.03


class FixedBatch(nn.Module):
    """Its export has the batch size as a constant."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        return self.net(images).reshape(int(images.shape[0]), tiny.CLASS_COUNT)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, images):
        tokens = self.norm(self.embed(images.flatten(2)))
        return self.head(((tokens @ tokens.transpose(1, 2)).softmax(2) @ tokens)[:, 0])


def export_net(net, path, example=IMAGES[:2], is_dynamic=True):
    axes = {"x": {0: "n"}} if is_dynamic else None
    torch.onnx.export(
        net.cpu(), (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    return path


def save_graph(path, body, element="float", shape="N, 3, 8, 8"):
    header = f'<ir_version: 8, opset_import: ["": 13]> net ({element}[{shape}] x)'
    onnx.save(onnx.parser.parse_model(f"{header} => (float[N, 3] logits) {{ {body} }}"), path)
    return path


def run_onnxruntime(path, images):
    return torch.tensor(onnxruntime.InferenceSession(path).run(None, {"x": images.numpy()})[0])


def compute_gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 1].sum(), images)[0]


@pytest.fixture
def path(tmp_path):
    return export_net(tiny.build_cnn(), tmp_path / "net.onnx")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", ["cnn", "fixed_batch", "attention", "equal_biases"])
def test_gradient_equals_that_of_the_source(tmp_path, kind):
    torch.manual_seed(0)
    net = {"fixed_batch": FixedBatch(tiny.build_cnn()), "attention": Attention()}.get(kind)
    net = (net or tiny.build_cnn()).eval()
    if kind == "equal_biases":
        net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), net).eval()
        net[1].bias.data = net[0].bias.data.clone()
    path = export_net(net, tmp_path / "net.onnx", is_dynamic=kind != "fixed_batch")
    model = pickle.loads(pickle.dumps(feint.load_model(path, device="cpu")))
    assert model.access == "gradients"
    actual, expected = (compute_gradient(module, IMAGES[:5]) for module in (model, net))
    assert torch.allclose(actual, expected, atol=1e-4)
    report = feint.evaluate(model, IMAGES[:5], eps=EPS, effort="quick")
    assert report.conclusive
    assert not report.warnings


@pytest.mark.parametrize("has_softmax", [False, True])
def test_evaluation_agrees_with_the_source(tmp_path, has_softmax):
    net = nn.Sequential(tiny.build_cnn(), *[nn.Softmax(1)] * has_softmax).eval()
    model = feint.load_model(export_net(net, tmp_path / "net.onnx"))
    actual, expected = (feint.evaluate(module, IMAGES, LABELS, eps=EPS) for module in (model, net))
    assert 0 < expected.robust_accuracy < 1
    assert torch.equal(actual.result.robust, expected.result.robust)
    assert actual.findings == expected.findings


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: feint.Ensemble([model])])
def test_onnxruntime_verifies_even_if_the_conversion_is_wrong(path, wrap):
    model = feint.load_model(path, device="cpu")
    model.net.conversion.register_forward_hook(lambda _, inputs, scores: scores.roll(1, 1))
    result = attacks.PGD(eps=0.01, early_stop=True)(wrap(model), IMAGES, LABELS, seed=0)
    assert result.correct.all()
    assert not result.success.any()
    expected = run_onnxruntime(path, result.images).softmax(1).amax(1)
    assert torch.allclose(result.confidence, expected)
    assert torch.equal(model(IMAGES), run_onnxruntime(path, IMAGES))


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda scores: scores + 1, "scores differ from onnxruntime's by 1"),
        (lambda scores: 2 * scores.detach() - scores, "gradient differs"),
        (lambda scores: (scores.detach() + scores) / 2, "gradient differs"),
        (torch.Tensor.detach, "not differentiable"),
        (lambda scores: scores[9], "raised IndexError"),
    ],
)
def test_faulty_conversion_is_rejected(path, monkeypatch, corrupt, reason):
    forward = onnx2pytorch.ConvertModel.forward
    monkeypatch.setattr(
        onnx2pytorch.ConvertModel, "forward", lambda *inputs: corrupt(forward(*inputs))
    )
    with pytest.warns(UserWarning, match=reason):
        assert feint.load_model(path).access == "scores"


@pytest.mark.filterwarnings("ignore:net.onnx has no gradients")
def test_report_states_the_reason_for_queries(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx2pytorch", None)
    model = feint.load_model(path)
    report = feint.evaluate(model, IMAGES, LABELS, eps=0.2, max_queries=99, out=tmp_path / "run")
    assert report.stages[0].name == "Square"
    assert "onnx2pytorch is not installed" in report.warnings[0]
    assert "onnx2pytorch is not installed" in (tmp_path / "run/report.html").read_text()


def test_integer_graph_is_queried(tmp_path):
    body = """scale = Constant <value = float {255}> ()
        scaled = Mul (x, scale)
        integers = Cast <to = 6> (scaled)
        floats = Cast <to = 1> (integers)
        logits = ReduceMean <axes = [2, 3], keepdims = 0> (floats)"""
    with pytest.warns(UserWarning, match="not differentiable"):
        assert feint.load_model(save_graph(tmp_path / "net.onnx", body)).access == "scores"


@pytest.mark.parametrize("element", ["uint8", "float16", "double"])
def test_other_input_types_get_gradients(tmp_path, element):
    body = """floats = Cast <to = 1> (x)
        logits = ReduceMean <axes = [2, 3], keepdims = 0> (floats)"""
    model = feint.load_model(save_graph(tmp_path / "net.onnx", body, element, "N, 3, H, W"))
    result = attacks.PGD(eps=0.1, loss="margin")(model, IMAGES, seed=0)
    assert (result.images.mean((2, 3)).argmax(1) != IMAGES.mean((2, 3)).argmax(1)).all()


def test_float16_graph_is_verified_in_float16(tmp_path):
    path = export_net(tiny.build_cnn().half(), tmp_path / "net.onnx", IMAGES[:2].half())
    result = feint.evaluate(feint.load_model(path), IMAGES, LABELS, eps=0.1).result
    assert result.config.model.access == "gradients"
    assert (run_onnxruntime(path, result.images.half()).argmax(1) != LABELS).all()


@pytest.mark.parametrize("keywords", [{"black_box": True}, {"arrays": "numpy"}])
def test_black_box_is_not_converted(path, keywords):
    model = feint.load_model(path, **keywords)
    assert (model.access, model.load_warnings) == ("scores", ())
    assert not any(isinstance(module, OnnxModule) for module in model.modules())
    assert np.array_equal(model(IMAGES).cpu(), run_onnxruntime(path, IMAGES))


@pytest.mark.parametrize("black_box", [False, True])
def test_stored_run_keeps_its_access(path, tmp_path, black_box):
    """With a filter, the hash of the weights depends on whether the graph was converted."""

    def evaluate(black_box):
        model = feint.defences.Median().wrap(feint.load_model(path, black_box=black_box))
        return feint.evaluate(model, IMAGES, eps=0.2, max_queries=99, out=tmp_path / "run")

    evaluate(black_box)
    assert evaluate(black_box).stored_count == len(IMAGES)
    with pytest.raises(feint.FeintError, match="--black-box" if black_box else "access was"):
        evaluate(not black_box)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    summary["model"]["keywords"].pop("black_box", None)  # earlier runs do not have it
    (tmp_path / "run/summary.json").write_text(json.dumps(summary))
    assert feint.verify_run(tmp_path / "run").passed


def test_run_on_a_partly_converted_ensemble_is_verified(tmp_path):
    reduction = "logits = ReduceMean <axes = [2, 3], keepdims = 0>"
    converted = save_graph(tmp_path / "converted.onnx", f"{reduction} (x)")
    body = f"integers = Cast <to = 6> (x) floats = Cast <to = 1> (integers) {reduction} (floats)"
    queried = save_graph(tmp_path / "queried.onnx", body)
    with pytest.warns(UserWarning, match="queried.onnx has no gradients"):
        model = feint.load_model(f"{converted}+{queried}", outputs="logits")
    report = feint.evaluate(model, IMAGES, eps=0.1, max_queries=20, out=tmp_path / "run")
    assert "not differentiable" in report.warnings[0]
    assert feint.verify_run(tmp_path / "run").passed
