"""`feint attack FILE.py:NAME`, on the model whose images fail above a budget of 5/255."""

from pathlib import Path

import pytest
from tiny_run import read_samples, read_summary

SOURCE = '''
from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
from feint.extension import BoundedAttack

Path("imported").touch()


def darken_label(model, images, labels, eps):
    """Darkens the channel of the label, and brightens the others."""
    signs = 1 - 2 * torch.nn.functional.one_hot(labels, 3)
    return images + eps * signs[:, :, None, None]


@dataclass(frozen=True, kw_only=True)
class Darken(BoundedAttack):
    """The same, as a class."""

    SIGN = 1

    fraction: Annotated[float, "The fraction of eps to use."] = 1.0
    repeat_count: int = 1
    channels: tuple[int, ...] = field(default_factory=tuple)

    def search(self, driver, batch):
        box, eps = batch.feasible_set, self.SIGN * self.eps * self.fraction
        driver.submit(batch, box.clip(darken_label(None, box.center, batch.criterion.labels, eps)))


configured = Darken(eps=6 / 255)


@dataclass(frozen=True, kw_only=True)
class Seeded(Darken):
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Weighted(Darken):
    weights: list[float]
'''
INPUTS = "net.py:build data --out run"


@pytest.fixture(autouse=True)
def attack_file(feint, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (file := Path("MyAttack.py")).write_text(SOURCE)
    return file


@pytest.mark.parametrize(
    ("arguments", "name", "status"),
    [
        ("Darken --eps 6/255 --repeat-count 2", "darken", "broken"),
        ("Darken --eps 6/255 --fraction 1/2", "darken", "not broken"),
        ("configured", "darken", "broken"),
        ("darken_label --eps 6/255", "function darken_label", "broken"),
        ("darken_label --eps 4/255", "function darken_label", "not broken"),
    ],
)
def test_attack_finds_the_known_answer(feint, arguments, name, status):
    feint(f"attack MyAttack.py:{arguments} {INPUTS}")
    assert [sample["status"].replace("_", " ") for sample in read_samples("run")] == [status] * 6
    assert read_summary("run")["settings"]["attack"] == name


def test_help_shows_the_docstring_and_the_fields(feint):
    out = feint("attack MyAttack.py:Darken --help").out
    assert "The same, as a class." in out
    assert "The fraction of eps to use." in out
    assert "--channels" not in out


def test_stored_run_does_not_import_the_file(feint):
    feint(f"attack MyAttack.py:Darken --eps 6/255 {INPUTS}")
    Path("imported").unlink()
    feint("report run")
    feint("report run --verify --model net.py:build")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("Darken", "1 - 2 *", "1 - 3 *"),
        ("Darken", "SIGN = 1", "SIGN = -1"),
        ("darken_label", "1 - 2 *", "1 - 3 *"),
    ],
)
def test_code_is_part_of_the_run_key(feint, attack_file, name, old, new):
    command = f"attack MyAttack.py:{name} --eps 6/255 {INPUTS}"
    feint(command)
    attack_file.write_text(f"# A comment.\n{SOURCE}")
    assert "stored result" in feint(command).out
    attack_file.write_text(SOURCE.replace(old, new))
    assert "holds a different run" in feint(command, code=2).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.py:Darken", "There is no file missing.py"),
        ("MyAttack.py", "as in MyAttack.py:MyAttack"),
        ("MyAttack.py:darken", "has no class or function darken"),
        ("MyAttack.py:Path", "must be a subclass of an attack"),
        ("MyAttack.py:BoundedAttack", "does not implement search"),
        ("MyAttack.py:Seeded", "The field seed of MyAttack.py:Seeded"),
        ("MyAttack.py:Weighted", "no flag can express"),
        ("invalid.py:Darken", "invalid.py failed at line 1 with ZeroDivisionError"),
    ],
)
def test_invalid_source_is_refused(feint, source, message):
    Path("invalid.py").write_text("1 / 0")
    assert message in feint(f"attack {source} --eps 6/255 {INPUTS}", code=2).err
