"""A study takes a function from images to images as a defense."""

import shutil

import numpy as np
import pytest
import tiny_run
import torch

import feint
from feint import FeintError, attacks
from feint.defences import FunctionDefence
from feint.evaluation.report import Rate

STUDY = """
data = "data"
models = ["net.py:build"]
attacks = [{ attack = "pgd", eps = "8/255", steps = 5 }]
defences = [{ defence = "filters.py:scale", factor = 0.5 }]
"""
FILTERS = "def scale(images, factor):\n    return images.numpy() * factor\n"


@pytest.mark.parametrize(
    ("function", "expected_gradient"),
    [
        (lambda images: images / 2, 0.5),
        (lambda images: images.mul_(0.5), 0.5),
        (lambda images: (images * 4).round() / 4, 1.0),
        (lambda images: np.flip(images.numpy(), 3), 1.0),
        (lambda images: images.detach() / 2, 1.0),
    ],
)
def test_the_gradient_is_the_functions_own_or_the_identity(function, expected_gradient):
    images = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    inputs = images.clone().requires_grad_()
    with torch.no_grad():
        defense = FunctionDefence.from_function(function, inputs)
    defense.wrap(torch.nn.Flatten())(inputs).sum().backward()
    assert torch.equal(inputs, images)
    assert torch.equal(inputs.grad, torch.full_like(images, expected_gradient))


def test_a_study_file_names_a_function_and_detects_its_change(tmp_path):
    tiny_run.write_dataset(tmp_path / "data")
    shutil.copy(tiny_run.__file__, tmp_path / "net.py")
    (tmp_path / "filters.py").write_text(FILTERS)
    (study_file := tmp_path / "study.toml").write_text(STUDY)
    ((title, *rates),) = feint.study(study_file, tmp_path / "out").tables["Defences"].rows
    assert title.endswith(", scale(factor=0.5)")
    assert rates == [Rate(6, 6)] * 4
    runs = feint.study(study_file, tmp_path / "out").runs.values()
    assert [run.report.stored_count for run in runs] == [6, 6]
    # The outputs stay the same, so only the hash of the code can show this change.
    (tmp_path / "filters.py").write_text(FILTERS.replace("* factor", "* abs(factor)"))
    with pytest.raises(FeintError, match="the model's code differs"):
        feint.study(study_file, tmp_path / "out")


@pytest.mark.parametrize(
    ("defenses", "message"),
    [
        ([lambda images: images[:, :1]], r"must return floats of shape \(2, 3, 8, 8\)"),
        ([lambda images: None], "not NoneType"),
        ([lambda images: images * 255], r"values in \[0, 1\]"),
        ([lambda: None], "failed with TypeError"),
        ([lambda images: images, lambda images: images / 2], "two functions called <lambda>"),
        ([feint.defences.JPEG], "Expected a defence"),
    ],
)
def test_an_invalid_function_is_refused_before_any_run(tmp_path, defenses, message):
    def run_study():
        plan = feint.Study(
            models={"base": tiny_run.build()},
            attacks={"FGSM": attacks.FGSM(eps=0.1)},
            defences=defenses,
            data=torch.full((2, 3, 8, 8), 0.5),
            labels=[0, 1],
        )
        feint.study(plan, tmp_path / "out")

    with pytest.raises(FeintError, match=message):
        run_study()
    assert not (tmp_path / "out").exists()
