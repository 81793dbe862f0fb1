"""TorchScript and torch.export files are attacked like their source, and only if named."""

import pickle

import pytest
import torch
from contract import tiny
from torch import nn

import feint
from feint import FeintError, attacks, load_model

IMAGES, LABELS = tiny.make_samples(7, 1)


class FixedBatch(nn.Module):
    """Its trace contains the batch size as a constant."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        return self.net(images.reshape(int(images.shape[0]), *images.shape[1:]))


def save_program(kind, path):
    net, example = tiny.build_cnn().eval(), IMAGES[:3].clone()
    if kind.startswith("export"):
        shapes = ({0: torch.export.Dim.DYNAMIC},) if kind == "export" else None
        torch.export.save(torch.export.export(net, (example,), dynamic_shapes=shapes), path)
    elif kind.startswith("trace"):
        torch.jit.trace(net if kind == "trace" else FixedBatch(net), example).save(path)
    else:
        program = torch.jit.script(net)
        (torch.jit.freeze(program) if kind == "frozen" else program).save(path)
    return path


@pytest.fixture(
    scope="module", params=["script", "frozen", "trace", "trace_fixed", "export", "export_fixed"]
)
def path(request, tmp_path_factory):
    suffix = ".pt2" if "export" in request.param else ".pt"
    return save_program(request.param, tmp_path_factory.mktemp("model") / (request.param + suffix))


def test_attack_matches_the_source_module(path):
    model, attack = load_model(path, device="cpu"), attacks.PGD(eps=0.2, steps=5)
    expected = attack(tiny.build_cnn(), IMAGES, LABELS, seed=0, precision="full")
    actual = attack(model, IMAGES, LABELS, seed=0, precision="full")
    assert expected.success.any()
    assert torch.equal(actual.success, expected.success)
    torch.testing.assert_close(actual.images, expected.images)
    assert model.batch_sizes == (range(3, 4) if "fixed" in path.name else None)
    if path.stem not in ("script", "frozen"):
        assert model.preprocessing.size == IMAGES.shape[2:]


def test_model_can_be_pickled_for_a_worker(path):
    model = pickle.loads(pickle.dumps(load_model(path, device="cpu")))
    torch.testing.assert_close(model.eval()(IMAGES), tiny.build_cnn()(IMAGES))


def test_stored_run_resumes_and_needs_the_file_named(path, tmp_path):
    for expected_count in (0, len(IMAGES)):
        model = load_model(path, device="cpu")
        report = feint.run_attack(attacks.FGSM(0.1), model, IMAGES, out=tmp_path, seed=0)
        assert report.stored_count == expected_count
    with pytest.raises(FeintError, match="never runs code"):
        feint.verify_run(tmp_path)
    assert feint.verify_run(tmp_path, path, device="cpu").passed


def test_stored_ensemble_does_not_load_a_program_with_another_suffix(tmp_path, monkeypatch):
    path = save_program("script", tmp_path / "model.data")
    model = load_model(f"{path} + {path}", device="cpu")
    feint.run_attack(attacks.FGSM(0.1), model, IMAGES, out=tmp_path / "run")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("The file was loaded."))
    with pytest.raises(FeintError, match="never runs code"):
        feint.verify_run(tmp_path / "run")


def test_program_is_not_read_as_weights_and_takes_none(path, tmp_path):
    with pytest.raises(FeintError, match="not a state dict"):
        load_model("torchvision:resnet18", weights=path)
    with pytest.raises(FeintError, match="contains its weights"):
        load_model(path, weights=tmp_path / "weights.pt")


def test_unusable_files_are_rejected(tmp_path):
    with pytest.raises(FeintError, match="is missing"):
        load_model(tmp_path / "model.pt2")
    program = torch.export.export(nn.Linear(4, 2), (torch.rand(2, 4),))
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(FeintError, match="4 dimensions"):
        load_model(tmp_path / "model.pt2")
    torch.jit.script(nn.Bilinear(2, 2, 2)).save(tmp_path / "model.pt")
    with pytest.raises(FeintError, match="must take one"):
        load_model(tmp_path / "model.pt")
