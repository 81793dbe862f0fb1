"""`evaluate(surrogate=)`: transfer first, and queries only for the remaining images."""

import json

import numpy as np
import pytest
import torch
from contract import tiny
from torch import nn

import feint
from feint import FeintError
from feint.cli import main

IMAGES, LABELS = tiny.make_samples(8)
EPS = 0.04


def build_black_box(net, **keywords):
    return feint.Model(net, black_box=True, **keywords)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_exact_surrogate_reaches_the_linear_optimum(norm):
    net, images = tiny.build_linear(), tiny.make_gray_images(4)
    eps = 1.3 * tiny.compute_linear_distance(net, images, norm).float()
    counter = tiny.QueryCounter(net)
    report = feint.evaluate(build_black_box(counter), images, eps=eps, norm=norm, surrogate=net)
    assert (tiny.predict(net, report.result.images) != tiny.predict(net, images)).all()
    assert tiny.is_within_budget(report.result, images, eps, norm)
    assert counter.query_count == report.result.queries.sum() <= 5 * len(images)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_only_the_remaining_images_are_searched(access):
    net = tiny.build_cnn()
    counter = tiny.QueryCounter(net if access == "scores" else lambda batch: net(batch).argmax(1))
    model = build_black_box(counter, outputs="labels" if access == "labels" else None)
    report = feint.evaluate(
        model, IMAGES, LABELS, eps=EPS, max_queries=100, surrogate=tiny.build_cnn(width=16)
    )
    transfers = [stage for stage in report.stages if stage.name.startswith("Transfer")]
    transferred_count, queries = sum(stage.broken for stage in transfers), report.result.queries
    assert 0 < transferred_count < len(IMAGES)
    assert report.stages[len(transfers)].attacked == len(IMAGES) - transferred_count
    assert (queries <= 6).sum() == transferred_count
    assert queries.max() <= 100
    assert counter.query_count == queries.sum()
    assert torch.equal(tiny.predict(net, report.result.images) != LABELS, report.result.success)


def test_useless_surrogate_leaves_the_query_search_unchanged():
    model, surrogate = build_black_box(tiny.build_cnn()), tiny.build_linear(tiny.CLASS_COUNT)
    expected, actual = (
        feint.evaluate(model, IMAGES, LABELS, eps=EPS, effort="quick", surrogate=value).result
        for value in (None, surrogate)
    )
    assert expected.success.any()
    assert torch.equal(actual.images, expected.images)


def test_targets_and_mask_apply_to_a_surrogate_of_another_size():
    net, mask, targets = tiny.build_cnn(), torch.arange(8) > 0, tiny.shift_labels(LABELS)
    surrogate = feint.Model(
        nn.Sequential(nn.AvgPool2d(2), net), preprocessing=feint.Preprocessing(size=(16, 16))
    )
    options = {"eps": 0.3, "targets": targets, "mask": mask, "max_queries": 12}
    result = feint.evaluate(
        build_black_box(net), IMAGES, LABELS, surrogate=surrogate, **options
    ).result
    assert (tiny.predict(net, result.images) == targets).float().mean() > 0.5
    assert torch.equal(result.images[..., 0], IMAGES[..., 0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"eps": None}, "needs an eps"),
        ({"model": tiny.build_linear(4)}, "is for a black box"),
        ({"surrogate": "timm/resnet18"}, "use feint.load_model"),
        ({"surrogate": build_black_box(tiny.build_linear(4))}, "must give gradients"),
        ({"surrogate": tiny.build_linear(5)}, "has 5 classes, and the model has 4"),
        ({"surrogate": tiny.build_linear(4, (3, 4, 4))}, "surrogate Sequential: .* fails"),
    ],
)
def test_invalid_use_is_rejected(keywords, message):
    net = tiny.build_cnn()
    keywords = {"model": build_black_box(net), "surrogate": net, "eps": EPS} | keywords
    with pytest.raises(FeintError, match=message):
        feint.evaluate(images=IMAGES, labels=LABELS, **keywords)


def test_stored_run_is_only_returned_for_the_same_surrogate(tmp_path):
    def evaluate(surrogate):
        model = build_black_box(tiny.build_cnn())
        return feint.evaluate(model, IMAGES, LABELS, eps=0.2, surrogate=surrogate, out=tmp_path)

    evaluate(tiny.build_cnn())
    assert evaluate(tiny.build_cnn()).stored_count == len(IMAGES)
    for other in (None, tiny.build_cnn(width=16), feint.Model(tiny.build_cnn(), std=2)):
        with pytest.raises(FeintError, match="different run"):
            evaluate(other)


def test_command_takes_a_surrogate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "from torch import nn; net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    (tmp_path / "net.py").write_text(code)
    labels = IMAGES.mean((2, 3)).argmax(1)
    np.savez("data.npz", images=IMAGES.numpy(), labels=labels.numpy())
    command = "evaluate net.py:net data.npz --eps 0.1 --black-box --surrogate net.py:net --out run"
    with pytest.raises(SystemExit) as exit_info:
        main([*command.split(), "--outputs", "logits"])
    assert not exit_info.value.code
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["settings"]["access"] == "scores"
    assert sum(stage["broken"] for stage in summary["stages"] if "Transfer" in stage["name"]) == 8
    assert feint.verify_run("run", "net.py:net").passed
