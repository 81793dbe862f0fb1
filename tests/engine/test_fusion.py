"""Fused kernels, compared with PyTorch's layers. Without CUDA, Triton's interpreter runs them."""

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from feint import Model
from feint.engine import fusion
from feint.engine.prepared_model import prepare_model

kernels = pytest.importorskip("feint.engine.triton_kernels")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _enable_fusion(monkeypatch):
    monkeypatch.setattr(fusion, "load_kernels", lambda _: kernels)
    monkeypatch.setattr("feint.engine.backends.has_bfloat16", lambda _: True)
    monkeypatch.setattr("feint.engine.prepared_model._MIN_BATCH_MACS", 0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def assert_same_function(actual, expected, inputs):
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("channel_count", [5, 48])
@pytest.mark.parametrize(
    ("activation", "has_residual"),
    [(None, False), ("relu", False), ("silu", False), (None, True), ("relu", True)],
)
def test_epilogue_matches_pytorch(activation, has_residual, channel_count):
    x, residual = (
        torch.randn(3, 7, 9, channel_count, device=DEVICE).permute(0, 3, 1, 2).requires_grad_()
        for _ in range(2)
    )
    scale, shift = torch.randn(2, channel_count, 1, 1, device=DEVICE)
    expected = x + shift + residual if has_residual else x * scale + shift
    expected = getattr(F, activation)(expected) if activation else expected
    operands = (None, shift, residual) if has_residual else (scale, shift, None)
    actual = kernels.Epilogue.apply(x, *operands, activation, False)
    assert_same_function(actual, expected, [x, residual] if has_residual else [x])


@pytest.mark.parametrize("width", [7, 96, 3000])
def test_layer_norm_matches_pytorch(width):
    x = (3 + torch.randn(5, 9, width, device=DEVICE)).requires_grad_()
    weight, bias = torch.randn(2, width, device=DEVICE)
    actual = kernels.LayerNorm.apply(x, weight, bias, 1e-3, torch.float32)
    assert_same_function(actual, F.layer_norm(x, [width], weight, bias, 1e-3), [x])


class Network(nn.Module):
    """Runs `block(self, x)` between a stem and a head."""

    def __init__(self, block):
        super().__init__()
        self.stem, self.first, self.second = (nn.Conv2d(size, 8, 3, 1, 1) for size in (3, 8, 8))
        self.depthwise, self.norm = nn.Conv2d(8, 8, 5, 1, 2, groups=8), nn.BatchNorm2d(8)
        self.position = nn.Parameter(torch.randn(1, 8, 6, 6))
        self.head, self.block = nn.Linear(8 * 6 * 6, 10), block
        for conv in (self.first, self.second, self.depthwise):
            nn.init.normal_(conv.bias)

    def forward(self, images):
        return self.head(self.block(self, self.stem(images - 0.5)).flatten(1))


def add_in_place(net, x):
    output = net.norm(net.first(x))
    output.add_(net.second(x))
    output.relu_()
    return output


def add_to_shortcut(net, x):
    shortcut = x.clone()
    shortcut += net.first(x)
    return shortcut.relu()


def reuse_preactivation(net, x):
    preactivation = net.first(x)
    return preactivation.relu() - 2 * preactivation


def assign_preactivation(net, x):
    preactivation, output = net.first(x), torch.zeros_like(x)
    output[:] = preactivation
    return output * preactivation.relu()


BLOCKS = {
    "residual": lambda net, x: F.relu(x + net.second(F.silu(net.first(x)))),
    "residual before SiLU": lambda net, x: F.silu(torch.add(net.first(x), x)),
    "preactivation": lambda net, x: x + net.first(F.silu(net.norm(x), inplace=True)),
    "in place": add_in_place,
    "in place on the shortcut": add_to_shortcut,
    "two consumers": reuse_preactivation,
    "assigned": assign_preactivation,
    "shared convolution": lambda net, x: net.first(net.first(x).relu()) + x,
    "shared norm": lambda net, x: net.norm(net.second(net.norm(x).relu())),
    "scaled addition": lambda net, x: torch.add(x, net.first(x), alpha=3),
    "broadcast": lambda net, x: (net.first(x) + net.position).relu(),
    "depthwise": lambda net, x: net.depthwise(x).relu(),
}


def compare_with_model(net, image_size, traced_count=4):
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.running_var, norm.weight.data):
            tensor.uniform_(0.5, 1.5)
        norm.running_mean.normal_(0, 0.3)
    net, images = net.eval().to(DEVICE), torch.rand(4, 3, image_size, image_size, device=DEVICE)
    logits = net(images.requires_grad_())
    (expected,) = torch.autograd.grad(logits[:, 0].sum(), images)
    index, images = torch.zeros(4, dtype=torch.long, device=DEVICE), images.detach()
    with prepare_model(Model(net), DEVICE, 0, "auto") as engine:
        engine.start_shard(images[:traced_count])
        search_logits, _, gradient = engine.compute_gradient(images, index, lambda z, _: z[:, 0])
    assert (search_logits - logits).abs().max() < 0.03 * (logits.max() - logits.min())
    assert F.cosine_similarity(gradient.flatten(), expected.flatten(), 0) > 0.95
    return engine.backend_description


@pytest.mark.parametrize("traced_count", [1, 4])
@pytest.mark.parametrize("name", BLOCKS)
def test_fused_blocks_reproduce_logits_and_gradient(name, traced_count):
    assert "fused kernels" in compare_with_model(Network(BLOCKS[name]), 6, traced_count)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_fused_architectures_reproduce_logits_and_gradient(name):
    options = {"img_size": 32} if name == "test_vit" else {}
    net = timm.create_model(name, num_classes=10, **options)
    assert "fused kernels" in compare_with_model(net, 32)


def test_residual_block_takes_one_kernel_per_chain(monkeypatch):
    activations, apply = [], kernels.Epilogue.apply
    monkeypatch.setattr(
        kernels.Epilogue, "apply", lambda *args: activations.append(args[4]) or apply(*args)
    )
    compare_with_model(Network(BLOCKS["residual"]), 6)
    assert activations[:3] == [None, "silu", "relu"]


def test_surrogate_gradient_is_not_bypassed():
    net, images = Network(BLOCKS["residual"]).to(DEVICE), torch.rand(4, 3, 6, 6, device=DEVICE)
    arguments = images, torch.arange(4, device=DEVICE), lambda z, _: z[:, 0]
    gradients = []
    for precision in ("auto", "full"):
        with prepare_model(Model(net), DEVICE, 0, precision) as engine:
            engine.start_shard(images)
            gradients.append(engine.compute_gradient(*arguments, images.new_full((4, 1), 9))[2])
    assert F.cosine_similarity(*(gradient.flatten() for gradient in gradients), 0) > 0.99


def test_model_with_a_hook_is_not_fused():
    net = Network(BLOCKS["residual"])
    net.first.register_forward_hook(lambda *_: None)
    assert "fused" not in compare_with_model(net, 6)
