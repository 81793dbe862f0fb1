"""A network's weights are found under any prefix, and no other entry is dropped silently."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint import FeintError, attacks, load_model

IMAGES = torch.rand(4, 3, 2, 2, generator=torch.Generator().manual_seed(0))


class AttributeDict(dict):
    """Like Lightning's container of hyperparameters."""


class CreatesFile:
    def __reduce__(self):
        return open, ("created", "w")


def build_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3))


@pytest.fixture(autouse=True)
def _write_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "from torch import nn; build = lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 3))"
    Path("net.py").write_text(code)


def load_checkpoint(modules, entries=(), **keywords):
    content = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": {
            prefix + key: value
            for prefix, module in modules.items()
            for key, value in module.state_dict().items()
        },
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3, 12)}}, "param_groups": []}],
    }
    torch.save(content | dict(entries), "last.ckpt")
    return load_model("net.py:build", weights="last.ckpt", device="cpu", **keywords)


@pytest.mark.parametrize("prefix", ["", "model.", "backbone.", "task.encoder._orig_mod."])
def test_any_prefix_loads_and_other_entries_are_named(prefix):
    modules = {prefix: build_net(), "criterion.": nn.CrossEntropyLoss(torch.ones(3))}
    with pytest.warns(UserWarning, match=r"does not use: criterion\.weight"):
        model = load_checkpoint(modules)
    assert torch.equal(model(IMAGES), modules[prefix](IMAGES))


def test_objects_among_the_hyperparameters_are_skipped_without_running():
    values = AttributeDict(root=Path("data"), counts=np.ones(3), hook=CreatesFile())
    with pytest.warns(UserWarning, match="are not loaded"):
        model = load_checkpoint({"net.": (net := build_net())}, {"hyper_parameters": values})
    assert torch.equal(model(IMAGES), net(IMAGES))
    assert not Path("created").exists()


def test_second_network_needs_a_choice_that_the_run_records():
    modules = {"student.": build_net(), "teacher.": build_net()}
    with pytest.raises(FeintError, match="state_dict/student, state_dict/teacher"):
        load_checkpoint(modules)
    model = load_checkpoint(modules, weights_key="state_dict/teacher")
    assert torch.equal(model(IMAGES), modules["teacher."](IMAGES))
    feint.run_attack(attacks.FGSM(0.1), model, IMAGES, out="run")
    assert feint.verify_run("run", "net.py:build", device="cpu").passed


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_head_outside_the_network_is_rejected(prefix):
    with pytest.raises(FeintError, match=r"outside this network: head\.weight"):
        load_checkpoint({prefix: build_net(), "head.": nn.Linear(3, 2)})
