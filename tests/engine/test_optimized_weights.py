"""Optimized weights and microbatching, compared with the unmodified model and autograd."""

from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from feint import Model, attacks
from feint.engine.frozen_layers import PolyphaseConv2d, build_phase_kernels
from feint.engine.prepared_model import prepare_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed_rng():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(7, 2, 3), (3, 1, 1), (4, 2, 1), (4, 4, 0), (5, 3, 0)]
)
def test_polyphase_gradient_matches_autograd(size, stride, padding):
    x, weight = torch.randn(2, 3, 17, 22, requires_grad=True), torch.randn(8, 3, size, size)
    reference = F.conv2d(x, weight, None, stride, padding)
    polyphase = PolyphaseConv2d.apply(
        x, weight, None, build_phase_kernels(weight, stride), stride, (padding,) * 2
    )
    upstream = torch.randn_like(reference)
    expected, actual = (
        torch.autograd.grad(output, x, upstream)[0] for output in (reference, polyphase)
    )
    assert torch.allclose(polyphase, reference, atol=1e-4)
    assert torch.allclose(actual, expected, atol=1e-4)


def randomize_batch_norms(net):
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.running_var, norm.weight.data):
            tensor.uniform_(0.5, 1.5)
        norm.running_mean.normal_(0, 0.1)
    return net.eval()


@pytest.mark.parametrize("uses_bfloat16", [False, True])
@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext", "densenet121"]
)
def test_optimized_weights_reproduce_logits_and_gradient(name, uses_bfloat16, monkeypatch):
    if uses_bfloat16:
        monkeypatch.setattr("feint.engine.backends.has_bfloat16", lambda _: True)
    sizes = {"block_config": (2, 2), "growth_rate": 8} if name == "densenet121" else {}
    net = randomize_batch_norms(timm.create_model(name, num_classes=10, **sizes))
    images, index = torch.rand(4, 3, 160, 160), torch.arange(4)
    logits = net(images.requires_grad_())
    (expected,) = torch.autograd.grad(logits[:, 0].sum(), images)
    with prepare_model(Model(net), CPU, 0, "auto") as engine:
        engine.start_shard(images.detach())
        assert engine.is_low_precision if uses_bfloat16 else engine.weight_dtype is not None
        _, _, low_precision = engine.compute_gradient(images.detach(), index, lambda z, _: z[:, 0])
        with engine.use_float32():
            search_logits, _, float32 = engine.compute_gradient(
                images.detach(), index, lambda z, _: z[:, 0]
            )
    assert torch.allclose(search_logits, logits, atol=1e-4)
    assert F.cosine_similarity(float32.flatten(), expected.flatten(), 0) > 0.999
    assert F.cosine_similarity(low_precision.flatten(), expected.flatten(), 0) > 0.9


def build_small_cnn(channels=32):
    first = nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels), nn.ReLU()
    second = nn.Conv2d(channels, 32, 3), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 12 * 12, 5)).eval()


@pytest.mark.parametrize(("channels", "is_eager"), [(32, True), (128, False)])
def test_only_a_large_model_uses_float32_weights_for_forward_passes(channels, is_eager):
    net, images = randomize_batch_norms(build_small_cnn(channels)), torch.rand(16, 3, 16, 16)
    with prepare_model(Model(net), CPU, 0, "auto") as engine:
        engine.start_shard(images)
        with engine.use_float32():
            search_logits = engine.compute_logits(images, torch.arange(16))
            assert engine.weight_dtype is not None
    assert torch.allclose(search_logits, net(images), atol=1e-4)
    assert torch.equal(search_logits, net(images)) == is_eager  # folding changes the last bits


def test_microbatch_size_halves_on_out_of_memory():
    net, images = build_small_cnn(), torch.rand(16, 3, 16, 16)

    def predict_with_memory_limit(batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return net(batch)

    attack = attacks.BIM(0.1, steps=3)
    unlimited, limited = (
        attack(model, images, precision="full") for model in (net, predict_with_memory_limit)
    )
    assert (unlimited.images == limited.images).float().mean() > 0.999


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [torch.jit.script, partial(torch.compile, backend="aot_eager")],
    ids=["script", "compile"],
)
def test_scripted_and_compiled_models_are_attacked(wrap):
    net, images = build_small_cnn(), torch.rand(16, 3, 16, 16)
    result = attacks.PGD(0.2)(wrap(net), images, seed=0)
    assert result.success.all()
    assert (net(result.images).argmax(1) != net(images).argmax(1)).all()
