"""Evaluation of black-box models, with query counts checked independently of Feint."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from contract import tiny
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

import feint
from feint import FeintError, Status, attacks

IMAGES, LABELS = tiny.make_samples(8)
EPS = 0.12
CLASS_NAMES = ["ant", "bee", "cat", "dog"]


class MockService:
    """Accepts batches of up to 5 NHWC images in [0, 255], and counts the images."""

    def __init__(self, format_output=lambda logits: logits.softmax(1).numpy()):
        self.net, self.format_output, self.query_count = tiny.build_cnn(), format_output, 0

    def __call__(self, batch):
        assert isinstance(batch, np.ndarray)
        assert len(batch) <= 5
        self.query_count += len(batch)
        return self.format_output(
            tiny.compute_logits(self.net, torch.tensor(batch).permute(0, 3, 1, 2) / 255)
        )

    def build_model(self, **settings):
        input_settings = {
            "arrays": "numpy",
            "layout": "nhwc",
            "input_range": (0, 255),
            "max_batch": 5,
        }
        return feint.Model(self, **input_settings, **settings)


OUTPUT_FORMATS = {
    "probabilities": (lambda logits: logits.softmax(1).numpy(), {}),
    "json": (lambda logits: logits.tolist(), {}),
    "indices": (lambda logits: logits.argmax(1).numpy(), {"outputs": "labels"}),
    "names": (
        lambda logits: [CLASS_NAMES[index] for index in logits.argmax(1)],
        {"outputs": "labels", "class_names": CLASS_NAMES},
    ),
}


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_evaluate_selects_an_attack_and_respects_max_queries(output_format):
    service = MockService(OUTPUT_FORMATS[output_format][0])
    report = feint.evaluate(
        service.build_model(**OUTPUT_FORMATS[output_format][1]),
        IMAGES,
        LABELS,
        eps=EPS,
        max_queries=600,
    )
    result = report.result
    assert result.queries.sum() == service.query_count
    assert result.queries.max() <= 600
    assert torch.equal(result.success, tiny.predict(service.net, result.images) != LABELS)
    assert result.success.sum() >= 6
    assert tiny.is_within_budget(result, IMAGES, EPS, "linf")
    assert [stage.name for stage in report.stages] == [
        "RayS" if OUTPUT_FORMATS[output_format][1] else "Square"
    ]
    counts = [rate.count for rate in report.success_by_queries.values()]
    assert counts == sorted(counts)
    assert counts[-1] == result.success.sum()


@pytest.mark.parametrize("output_format", ["probabilities", "indices"])
@pytest.mark.parametrize(
    ("max_queries", "status"), [(20, Status.UNDECIDED), (120, Status.NOT_BROKEN)]
)
def test_failed_search_is_undecided_if_max_queries_is_too_low(output_format, max_queries, status):
    model = MockService(OUTPUT_FORMATS[output_format][0]).build_model(
        **OUTPUT_FORMATS[output_format][1]
    )
    result = feint.evaluate(model, IMAGES, LABELS, eps=0.003, max_queries=max_queries).result
    assert set(result.status) == {status}
    assert result.queries.max() <= max_queries


@pytest.mark.parametrize(
    ("outputs", "ratio", "max_queries"), [("logits", 1.03, 150), ("labels", 1.05, 400)]
)
def test_unconverged_search_is_inconclusive(outputs, ratio, max_queries):
    net, images = tiny.build_linear(3), tiny.make_gray_images(12)
    predict = net if outputs == "logits" else lambda batch: net(batch).argmax(1)
    model = feint.Model(predict, outputs=outputs, black_box=True)
    distances = tiny.compute_linear_distance(net, images, "linf")
    report = feint.evaluate(model, images, eps=ratio * distances, max_queries=max_queries)
    assert report.result.count(Status.UNDECIDED) >= 8
    assert report.result.robust.sum() <= 2  # every image has an adversarial example
    assert feint.evaluate(model, images, eps=0.05 * distances, max_queries=3000).conclusive


def test_plateau_of_rays_near_the_budget_is_undecided():
    net, images = tiny.build_linear(2), tiny.make_gray_images(4)
    model = feint.Model(lambda batch: net(batch).argmax(1), outputs="labels")
    distances = tiny.compute_linear_distance(net, images, "linf")
    near, far = (feint.evaluate(model, images, eps=ratio * distances) for ratio in (0.95, 0.6))
    assert near.result.count(Status.UNDECIDED) == 4
    assert far.conclusive


def test_label_only_model_gets_distances_without_eps():
    model = MockService(OUTPUT_FORMATS["indices"][0]).build_model(outputs="labels")
    report = feint.evaluate(model, IMAGES[:3], LABELS[:3], norm="l2", max_queries=1500)
    white_box = feint.evaluate(tiny.build_cnn(), IMAGES[:3], LABELS[:3], norm="l2", effort="quick")
    assert 1 <= report.median_distance / white_box.median_distance < 2.5


def test_linf_distances_are_nearer_than_those_of_hop_skip_jump():
    net, images = tiny.build_linear(2), tiny.make_gray_images(6)
    model = feint.Model(lambda batch: net(batch).argmax(1), outputs="labels")
    report = feint.evaluate(model, images, effort="quick")
    baseline = attacks.HopSkipJump(norm="linf", queries=500)(model, images, seed=0).distance
    assert report.stages[0].name == "RayS"
    assert (report.result.distance >= tiny.compute_linear_distance(net, images, "linf")).all()
    assert (report.result.distance / baseline).median() < 1


def test_insufficient_access_raises_before_any_query():
    score_model, label_model = (
        feint.Model(pytest.fail, arrays="numpy", outputs=outputs) for outputs in (None, "labels")
    )
    with pytest.raises(FeintError, match=r"needs gradients.*Square"):
        attacks.PGD(EPS)(score_model, IMAGES)
    with pytest.raises(FeintError, match=r"needs scores.*HopSkipJump"):
        attacks.Square(EPS)(label_model, IMAGES)
    with pytest.raises(FeintError, match="linf, l2"):
        feint.evaluate(label_model, IMAGES, eps=1, norm="l1")
    with pytest.raises(FeintError, match="top-k"):
        feint.evaluate(label_model, IMAGES, eps=EPS, goal=feint.Goal(top_k=2))


def raise_connection_error(_):
    raise ConnectionError("connection reset")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (raise_connection_error, "connection reset"),
        (lambda logits: logits[:, :3].numpy(), "3 scores per image"),
    ],
)
def test_model_failure_preserves_finished_images(monkeypatch, tmp_path, failure, message):
    monkeypatch.setattr(
        "feint.core.task.Task.split_indices", lambda *_: list(torch.arange(8).split(3))
    )
    service = MockService(
        lambda logits: logits.numpy() if service.query_count < 900 else failure(logits)
    )
    eps = torch.tensor([0.5, 0.5, 0.5, 0.5, 0.002, 0.002, 0.5, 0.5])
    with pytest.warns(UserWarning, match=message):
        report = feint.evaluate(service.build_model(), IMAGES, LABELS, eps=eps, out=tmp_path)
    assert list(report.result.status) == [Status.BROKEN] * 4 + [Status.ERROR] * 4
    assert all(message in reason for reason in report.result.reason[4:])
    assert not report.conclusive
    assert len(list((tmp_path / "images").glob("[0-3].*"))) == 4


@pytest.mark.parametrize(
    ("estimator", "access"),
    [
        (RandomForestClassifier(10, random_state=0), "scores"),
        (SVC(kernel="poly"), "labels"),
        (SVC(), "gradients"),
    ],
)
def test_scikit_learn_classifiers_are_supported(estimator, access):
    images, labels = tiny.make_samples(200, seed=7)
    estimator.fit(images.flatten(1).numpy(), labels.numpy() + 2)  # classes 0 and 1 never occur
    report = feint.evaluate(estimator, IMAGES, LABELS + 2, eps=0.2, max_queries=300)
    assert report.result.settings["access"] == access
    predicted = estimator.predict(report.result.images.flatten(1).numpy())
    assert report.result.prediction.tolist() == predicted.tolist()
    assert report.result.count(Status.BROKEN) >= 6


class ChannelsLast(torch.nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("input_format", ["dynamic_batch", "static_batch", "nhwc"])
def test_onnx_files_are_supported(tmp_path, input_format):
    net, example, path = tiny.build_cnn(), IMAGES[:3], tmp_path / "net.onnx"
    if input_format == "nhwc":
        net, example = torch.nn.Sequential(ChannelsLast(), net), example.permute(0, 2, 3, 1)
    axes = None if input_format == "static_batch" else {"x": {0: "images"}}
    torch.onnx.export(net, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    assert isinstance(onnxruntime.InferenceSession(path).get_inputs()[0].shape[0], int) != bool(
        axes
    )
    assert feint.load_model(path).access == "gradients"
    model = feint.load_model(path, black_box=True)
    assert model.preprocessing.size == (8, 8)
    report = feint.evaluate(model, IMAGES, LABELS, eps=EPS, max_queries=500, out=tmp_path / "run")
    assert report.clean_accuracy == 1
    assert (tiny.predict(tiny.build_cnn(), report.result.images) != LABELS).all()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert max(summary["broken_by_queries"].values()) == 8


def test_corrupt_onnx_file_raises(tmp_path):
    (tmp_path / "net.onnx").write_text("not a model")
    with pytest.raises(FeintError, match="cannot load"):
        feint.load_model(tmp_path / "net.onnx")
