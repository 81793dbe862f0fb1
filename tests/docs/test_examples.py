"""Runs the Python examples of the documentation, with tiny substitutes for models and files."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from contract import tiny
from contract.test_strength import (
    assert_reaches_linear_optimum,
    assert_succeeds_on_undefended_model,
)
from PIL import Image
from torch import nn
from torch.nn import functional as F

import feint
from feint import attacks, nets
from feint.cli import main

ROOT = Path(__file__).parents[2]
CLASSES = torch.tensor([3, 6, 7, 8])  # of 10; the examples name some of them
SKIP_MARKERS = ("SLURMCluster", "download=True")  # such examples need a cluster or a data set

MODEL_PAGES = ("saved-models.md", "zero-shot.md")  # test_model_pages.py runs them


def read_examples(page):
    if page.name in MODEL_PAGES:
        return []
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [block for block in blocks if not any(marker in block for marker in SKIP_MARKERS)]


def run_examples(page, namespace):
    for example in read_examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def make_samples(count, seed=1):
    images, labels = tiny.make_samples(count, seed)
    return images, CLASSES[labels]


def build_model():
    """Return the tiny CNN, with its outputs mapped to `CLASSES`."""
    head, weight = nn.Linear(tiny.CLASS_COUNT, 10), torch.eye(10)[:, CLASSES]
    head.load_state_dict({"weight": weight, "bias": 30 * (weight.sum(1) - 1)})
    return nn.Sequential(tiny.build_cnn(), head)


def write_images(directory):
    for index, (image, label) in enumerate(zip(*make_samples(8), strict=True)):
        (class_directory := Path(directory, str(int(label)))).mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(class_directory / f"{index}.png")


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The names that the examples use without defining them."""
    load_images, get_trainer = feint.load_images, nets.trainer

    def load_tiny_images(source, *arguments, **keywords):
        source = "photos" if source.endswith("demo_photos") else source
        return load_images(source, *arguments, **keywords)

    def get_short_trainer(kind):
        return lambda **settings: get_trainer(kind)(**settings | {"steps": 2})

    def load_tiny_model(source, load_model=feint.load_model, **keywords):
        if not source.endswith(".onnx"):
            return feint.Model(build_model(), **keywords)
        torch.onnx.export(build_model(), (make_samples(2)[0],), source, dynamo=False)
        return load_model(source, **keywords)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feint, "load_model", load_tiny_model)
    monkeypatch.setattr(feint, "load_images", load_tiny_images)
    monkeypatch.setattr(nets, "trainer", get_short_trainer)
    write_images("photos")
    model, (images, labels) = build_model(), (values[1:3] for values in make_samples(4))
    return {
        "feint": feint,
        "attacks": attacks,
        "defences": feint.defences,
        "F": F,
        **dict.fromkeys(["model", "other", "net", "victim"], model),
        "predict": lambda pixels: tiny.compute_logits(
            model, torch.tensor(pixels).movedim(3, 1) / 255
        ),
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "loader": [(images, labels)],
        "images": images,
        "labels": labels,
        "targets": labels + 1,
        "other_clean_images": make_samples(32, seed=7)[0],
        "MEAN": 0.5,
        "STD": 0.25,
    }


@pytest.mark.parametrize(
    "page",
    list(filter(read_examples, [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))])),
    ids=lambda page: page.name,
)
def test_examples_run(page, namespace):
    run_examples(page, namespace)


def test_custom_attack_gets_flags_and_documentation(namespace, monkeypatch, capsys):
    run_examples(ROOT / "docs/extending.md", namespace)
    monkeypatch.setitem(attacks.REGISTRY, "adamfgsm", namespace["AdamFGSM"])
    with pytest.raises(SystemExit):
        main(["attack", "adamfgsm", "--help"])
    assert "--decay" in capsys.readouterr().out
    attack_table = runpy.run_path(str(ROOT / "docs/generate_pages.py"))["format_attack_table"]()
    assert "Adam's direction" in attack_table
    extension = runpy.run_path(str(ROOT / "docs/docstring_extension.py"))
    settings_table = extension["format_settings_table"](namespace["AdamFGSM"])
    assert "| `decay` | `0.9` | The decay of the first moment. |" in settings_table
    assert "| `eps` | required |" in settings_table


@pytest.mark.parametrize("name", ["AdamFGSM", "HalvingPGD"])
def test_custom_attack_passes_the_strength_checks(name, namespace):
    run_examples(ROOT / "docs/extending.md", namespace)
    assert_succeeds_on_undefended_model(namespace[name], "linf", eps_scale=3)
    assert_reaches_linear_optimum(namespace[name], "linf")


def test_custom_criterion_decides_success(namespace):
    run_examples(ROOT / "docs/extending.md", namespace)
    images, labels = tiny.make_samples(8)
    goal = namespace["DistantClassGoal"]()
    result = attacks.PGD(eps=0.2)(tiny.build_cnn(), images, labels, goal=goal, seed=0)
    assert result.success.any()
    assert torch.equal(result.success, (result.prediction - labels).abs() >= 2)
