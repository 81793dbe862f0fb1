"""The transfer recipes, against plain PyTorch implementations of their definitions."""

import copy
import itertools
import json
import math
import pickle

import numpy as np
import pytest
import torch
import torchvision
from contract import tiny
from scipy import ndimage
from timm.models import VisionTransformer
from torch import nn
from torch.nn import functional as F

from feint import Ensemble, FeintError, Model
from feint.attacks import BFA, BPA, BSR, CFM, DEM, MEF, MIFGSM, AutoTransfer, GeometryAware
from feint.attacks.transfer import dem
from feint.attacks.transfer.bfa import FeatureObjective, find_block
from feint.attacks.transfer.bpa import SmoothBackward
from feint.attacks.transfer.bsr import BlockShuffle
from feint.attacks.transfer.cfm import FeatureMixup
from feint.attacks.transfer.dem import ScaleEnsemble, resize_through_padding
from feint.attacks.transfer.mef import NeighborhoodSampling
from feint.attacks.transfer.pna import ConstantAttention
from feint.core.layer_access import Network
from feint.core.random_keys import RandomKeys

EPS = 0.02
ONE_L2_STEP = {"eps": EPS, "norm": "l2", "steps": 1, "fallback_steps": 0}
CHEAP_PARTS = [
    NeighborhoodSampling(samples=2),
    BlockShuffle(copies=2),
    ScaleEnsemble(views=2),
    FeatureObjective(probes=2),
    FeatureMixup(pool=tiny.make_samples(4, seed=2)[0], mix_probability=0.5),
    ConstantAttention(),
    SmoothBackward(),
]


class GradientInputs(nn.Module):
    """Records the inputs of the passes that compute a gradient."""

    def __init__(self, net):
        super().__init__()
        self.net, self.inputs = net, []

    def forward(self, images):
        if images.requires_grad:
            self.inputs.append(images.detach().clone())
        return self.net(images)


def build_seeded(build_network):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build_network().double().eval()


def build_small_cnn():
    def build_network():
        return nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            *(nn.Conv2d(4, 5, 3, 2, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(20, 4)),
        )

    return build_seeded(build_network)


def build_small_vit():
    return build_seeded(
        lambda: VisionTransformer(8, 2, num_classes=4, embed_dim=8, depth=2, num_heads=2)
    )


def make_inputs(net, count=3):
    images = tiny.make_gray_images(count).double()
    return images, net(images).argmax(1)


def make_keys(count):
    return RandomKeys.from_ids(0, torch.arange(count))


def compute_log_odds(logits, labels):
    probability = logits.softmax(1)[range(len(labels)), labels]
    return ((1 - probability) / probability).log().sum()


def compute_gradient(function, inputs):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(function(inputs), inputs)[0]


def normalize_rows(values):
    return F.normalize(values.flatten(1), eps=1e-300).view_as(values)


def assert_step_follows(result, images, gradient, atol=1e-9):
    step = normalize_rows(result.images - images)
    torch.testing.assert_close(step, normalize_rows(gradient), rtol=0, atol=atol)


def record_transforms(monkeypatch, owner, name):
    """Return a list that receives each differentiated call's arguments, without the images."""
    calls, transform = [], getattr(owner, name)

    def record(*arguments):
        if arguments[-1].requires_grad:
            calls.append(arguments[:-1])
        return transform(*arguments)

    monkeypatch.setattr(owner, name, record)
    return calls


def test_block_shuffle_without_rotation_permutes_nine_rectangles():
    height, width = 18, 30
    image = torch.arange(height * width).double().view(1, 1, height, width)
    views = BlockShuffle(max_angle=0).transform(make_keys(60), image.expand(60, -1, -1, -1))
    torch.testing.assert_close(views.flatten(1).sort().values, image.view(1, -1).expand(60, -1))
    strip_axes = set()
    for view in views[:, 0].round().long():
        source_rows, source_columns = view // width, view % width
        if (source_rows == source_rows[:, :1]).all():
            strip_axes.add(0)
            assert ((source_columns.diff(dim=1) != 1).sum(1) <= 2).all()
        else:
            strip_axes.add(1)
            assert (source_columns == source_columns[:1]).all()
            assert ((source_rows.diff(dim=0) != 1).sum(0) <= 2).all()
    assert strip_axes == {0, 1}
    assert len(views.unique(dim=0)) == 60


def test_block_shuffle_matches_slicing_and_scipy_rotation():
    images, keys = tiny.make_gray_images(6, (1, 15, 22)).double(), make_keys(6)

    def split(array, size_draws, order_draws):
        """Return the parts of axis 0, in their output order."""
        edges = np.round(np.cumsum([0, *(1 + size_draws)]) / (1 + size_draws).sum() * len(array))
        sizes, ranks = np.diff(edges).astype(int), order_draws.argsort()
        parts = np.split(array, np.cumsum(sizes[ranks.argsort()])[:-1])
        return [parts[rank] for rank in ranks]

    views = BlockShuffle().transform(keys, images)
    for image, view, draws in zip(
        images, views, keys.uniform([10, 3]).double().numpy(), strict=True
    ):
        image, view = (array[0].T if draws[0, 0] < 0.5 else array[0] for array in (image, view))
        strips = []
        for index, strip in enumerate(split(image.numpy(), draws[2], draws[3])):
            angle = 24 * (1 - 2 * draws[1, index])
            rotated = ndimage.rotate(strip, angle, reshape=False, order=1, mode="grid-constant")
            strips.append(np.concatenate(split(rotated.T, draws[4 + index], draws[7 + index])).T)
        np.testing.assert_allclose(view, np.concatenate(strips), atol=1e-9)


def test_block_shuffle_has_the_same_gradient_on_an_accelerator(monkeypatch):
    images = tiny.make_gray_images(5, (3, 11, 7))
    weights = (images.flip(0) - 0.5) * torch.logspace(-20, 10, 5).view(-1, 1, 1, 1)

    def compute_score(inputs):
        return (BlockShuffle().transform(make_keys(5), inputs) * weights).sum()

    expected = compute_gradient(compute_score, images)
    monkeypatch.setattr("feint.ops.tensors.SYNCHRONOUS_DEVICE_TYPES", set())
    scale = expected.abs().amax((1, 2, 3), keepdim=True)
    torch.testing.assert_close(compute_gradient(compute_score, images) / scale, expected / scale)


def test_bsr_averages_the_gradients_of_distinct_copies(monkeypatch):
    net, transform = build_small_cnn(), BlockShuffle.transform
    images, labels = make_inputs(net)
    calls = record_transforms(monkeypatch, BlockShuffle, "transform")
    result = BSR(**ONE_L2_STEP, copies=4)(net, images, seed=0)
    ((part, keys),) = calls
    assert len(keys.keys.unique()) == 12

    def compute_loss(inputs):
        views = transform(part, keys, inputs.repeat(4, 1, 1, 1))
        return compute_log_odds(net(views), labels.repeat(4))

    assert_step_follows(result, images, compute_gradient(compute_loss, images))


def test_bpa_matches_silu_and_softmax_derivatives():
    net = build_small_cnn()
    images, labels = make_inputs(net)

    def compute_loss(inputs):
        hidden = net[0](inputs).relu()  # before `min_depth`, so its derivative is exact
        windows = F.unfold(F.pad(hidden, [1] * 4, value=-1e3), 3, stride=2).view(-1, 4, 9, 4, 4)
        smooth = (windows * 10).logsumexp(2) / 10
        hidden = net[3](smooth + (windows.amax(2) - smooth).detach())
        hidden = F.silu(hidden) + (hidden.relu() - F.silu(hidden)).detach()
        return compute_log_odds(net[6](hidden.flatten(1)), labels)

    expected = compute_gradient(compute_loss, images)
    assert_step_follows(BPA(**ONE_L2_STEP)(net, images), images, expected, atol=1e-4)
    # In an ensemble, the depth is measured within each member.
    ensemble = Ensemble([net, copy.deepcopy(net)])
    assert_step_follows(BPA(**ONE_L2_STEP)(ensemble, images), images, expected, atol=1e-4)


def test_resize_through_padding_matches_interpolate():
    images, keys = tiny.make_gray_images(5, (3, 20, 30)).double(), make_keys(5)
    views = resize_through_padding(keys, 1.5, images)
    for image, view, (growth, top, left) in zip(images, views, keys.uniform([3]), strict=True):
        height, width = 20 + int(growth * 10), 30 + int(growth * 15)
        top, left = int(top * (31 - height)), int(left * (46 - width))
        enlarged = F.interpolate(image[None], (height, width), mode="bilinear")
        padded = F.pad(enlarged, (left, 45 - width - left, top, 30 - height - top))
        torch.testing.assert_close(view, F.interpolate(padded, (20, 30), mode="bilinear")[0])


@pytest.mark.parametrize("max_batch", [None, 2])
def test_dem_differentiates_the_loss_of_the_mean_logits(monkeypatch, max_batch):
    net = build_small_cnn()
    images, labels = make_inputs(net)
    calls = record_transforms(monkeypatch, dem, "resize_through_padding")
    result = DEM(**ONE_L2_STEP)(Model(net, max_batch=max_batch), images, seed=0)
    assert [ratio for _, ratio in calls] == pytest.approx([1.14, 1.27, 1.40, 1.53, 1.66])

    def compute_loss(inputs):
        logits = [net(resize_through_padding(*arguments, inputs)) for arguments in calls]
        return compute_log_odds(torch.stack(logits).mean(0), labels)

    assert_step_follows(result, images, compute_gradient(compute_loss, images))


@pytest.mark.parametrize("max_batch", [None, 2])
@pytest.mark.parametrize("selection", [{}, {"layer": "3"}])
def test_bfa_matches_separate_passes_for_probes_and_weights(selection, max_batch):
    net = build_small_cnn()
    images, labels = make_inputs(net)

    def compute_label_logit(features):
        logits = net[4:](features.clone())
        return (logits - logits.mean(1, keepdim=True))[range(3), labels].sum()

    probe, weights = images, 0
    for _ in range(4):
        gradient = compute_gradient(lambda inputs: compute_log_odds(net(inputs), labels), probe)
        probe = images + 28 * math.sqrt(8 * 8 / 224**2) * normalize_rows(gradient)
        weights += compute_gradient(compute_label_logit, net[:4](probe))
    expected = compute_gradient(lambda inputs: -(weights * net[:4](inputs)).sum(), images)
    result = BFA(**ONE_L2_STEP, probes=4, **selection)(Model(net, max_batch=max_batch), images)
    assert_step_follows(result, images, expected)


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("resnet18", "layer2.1"), ("resnet50", "layer2.3"), ("vgg16", "features.14")],
)
def test_default_depth_selects_a_middle_block(architecture, expected):
    with torch.device("meta"):
        net = torchvision.models.get_model(architecture)
    layers = [module for module in net.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    block = find_block(Network(net, dict(enumerate(layers))), BFA.depth)
    assert block is net.get_submodule(expected)


@pytest.mark.parametrize("layer", ["missing", "0,3"])
def test_bfa_rejects_a_layer_that_the_model_lacks(layer):
    with pytest.raises(FeintError, match=f"layer='{layer}'"):
        BFA(EPS, layer=layer)(tiny.build_cnn(), *tiny.make_samples())


def test_mef_offsets_each_sample_by_its_memory():
    net = build_small_cnn()
    (images, labels), recorder = make_inputs(net), GradientInputs(net)
    attack = MEF(EPS, steps=3, samples=1, noise_radius=0, step_size=EPS / 10, fallback_steps=0)
    result = attack(recorder, images, seed=0)
    iterate, memory, velocity = images, 0, 0
    for inputs in recorder.inputs:
        torch.testing.assert_close(inputs, iterate + 0.15 * EPS * memory)
        gradient = compute_gradient(lambda inputs: compute_log_odds(net(inputs), labels), inputs)
        gradient /= gradient.abs().mean((1, 2, 3), keepdim=True)
        memory, velocity = gradient - 0.9 * memory, gradient + 0.5 * velocity
        iterate = iterate + EPS / 10 * velocity.sign()
    assert len(recorder.inputs) == 3
    torch.testing.assert_close(result.images, iterate)


def test_mef_noise_is_uniform_within_two_eps_and_unclipped():
    recorder, images = GradientInputs(tiny.build_cnn()), torch.zeros(2, *tiny.SHAPE)
    MEF(EPS, steps=1, fallback_steps=0)(recorder, images, seed=0)
    noise = torch.cat(recorder.inputs) / EPS
    assert len(noise.unique(dim=0)) == 40
    quantiles = noise.quantile(torch.linspace(0, 1, 5))
    assert quantiles.tolist() == pytest.approx([-2, -1, 0, 1, 2], abs=0.06)


def test_cfm_mixes_small_layers_toward_the_pool_image_per_channel():
    net, outputs = build_small_cnn(), {1: [], 4: []}
    images, pool = make_inputs(net, 300)[0], tiny.make_samples(1)[0].double()
    clean, pool_features = net[:4](images), net[:4](pool)
    for index, record in outputs.items():
        net[index].register_forward_pre_hook(
            lambda _, inputs, record=record: record.append(inputs[0].detach().clone())
        )
    CFM(EPS, steps=1, diversity=0, pool=pool, fallback_steps=0)(net, images, seed=0)
    # The last pass is the verifier's.
    assert torch.equal(outputs[1][-2], net[0](images))
    weights = ((outputs[4][-2] - clean) / (pool_features - clean)).flatten(2)
    assert weights.std(2).max() < 1e-6
    mixed = weights[weights.abs().amax((1, 2)) > 1e-6][..., 0]
    assert len(mixed) == pytest.approx(30, abs=14)
    assert (mixed.min().item(), mixed.max().item()) == pytest.approx((0, 0.75), abs=0.03)
    assert mixed.std(1).min() > 0.01


def test_cfm_without_mixing_maximizes_the_target_logit():
    net = build_small_cnn()
    images, labels = make_inputs(net)
    targets = tiny.shift_labels(labels)
    result = CFM(**ONE_L2_STEP, diversity=0, mix_probability=0)(net, images, targets=targets)
    weights = F.one_hot(targets, 4) - 0.25
    assert_step_follows(
        result, images, compute_gradient(lambda x: (net(x) * weights).sum(), images)
    )


def test_cfm_rejects_an_empty_pool():
    with pytest.raises(FeintError, match="pool has no"):
        CFM(EPS, pool=torch.zeros(0, 3, 8, 8))(pytest.fail, *tiny.make_samples())


@pytest.mark.parametrize("is_fused", [False, True])
def test_pna_treats_attention_as_constant(is_fused):
    vit = build_small_vit()
    for weight in vit.blocks.parameters():
        weight.data *= 10 if weight.ndim == 2 else 1
    (images, labels), reference = make_inputs(vit), copy.deepcopy(vit)
    for block, reference_block in zip(vit.blocks, reference.blocks, strict=True):
        block.attn.fused_attn, reference_block.attn.fused_attn = is_fused, False
        reference_block.attn.attn_drop.register_forward_hook(lambda *args: args[-1].detach())
    expected = compute_gradient(lambda inputs: compute_log_odds(reference(inputs), labels), images)
    assert_step_follows(BPA(**ONE_L2_STEP, parts="pna")(vit, images), images, expected)


@pytest.mark.parametrize(
    "attack",
    [
        BSR(EPS, copies=2, blocks=1, max_angle=0, fallback_steps=0),
        DEM(EPS, first_ratio=1, last_ratio=1, views=2, step_size=EPS / 10, fallback_steps=0),
        MEF(
            EPS,
            steps=10,
            step_size=EPS / 10,
            decay=1,
            samples=2,
            noise_radius=0,
            lookahead=0,
            fallback_steps=0,
        ),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_neutral_settings_give_mifgsm(attack):
    net, images = tiny.build_cnn().double(), tiny.make_samples(4)[0].double()
    torch.testing.assert_close(attack(net, images).images, MIFGSM(EPS)(net, images).images)


@pytest.mark.parametrize(
    "parts",
    [*itertools.combinations(CHEAP_PARTS[:-1], 2), CHEAP_PARTS[:-1]],
    ids=lambda parts: "+".join(part.name for part in parts),
)
def test_parts_compose_on_an_ensemble_independently_of_the_batch(parts):
    counter = tiny.QueryCounter(build_small_cnn())
    ensemble = Ensemble([tiny.build_cnn().double(), counter])
    images, attack = (
        tiny.make_samples(3)[0].double(),
        BPA(EPS, steps=2, parts=parts, fallback_steps=0),
    )
    result = attack(ensemble, images, seed=0)
    assert result.queries.sum() == counter.query_count
    assert result.queries.max() <= attack.max_passes + 3
    assert tiny.is_within_budget(result, images, EPS, "linf")
    assert not torch.equal(
        result.images, BPA(EPS, steps=2, fallback_steps=0)(ensemble, images).images
    )
    single = attack(ensemble, images[2:], ids=[2], seed=0)
    torch.testing.assert_close(single.images, result.images[2:])


def test_composition_is_independent_of_the_attack_that_hosts_it():
    arguments = tiny.build_cnn(), *tiny.make_samples()
    first = BSR(EPS, copies=2, parts="bpa")(*arguments, seed=0)
    second = BPA(EPS, parts=[BlockShuffle(copies=2)])(*arguments, seed=0)
    assert torch.equal(first.images, second.images)


@pytest.mark.parametrize("part", CHEAP_PARTS[:-1], ids=lambda part: part.name)
def test_parts_run_inside_geometry_aware(part):
    images, labels = tiny.make_samples()
    inner = BPA(0.3, steps=3, parts=[part])
    attack = GeometryAware(inner=inner, validation=[tiny.build_cnn(4)], levels=3)
    result = attack(tiny.build_cnn(), images, labels, seed=0)
    assert result.success.sum() >= 4
    assert tiny.is_within_budget(result, images, 0.3, "linf")
    assert result.queries.max() <= inner.max_passes * 3


def test_fallback_continues_only_the_images_that_do_not_fool_the_surrogate():
    arguments = tiny.build_cnn(), *tiny.make_samples(16)
    without, result = (
        BSR(0.08, copies=2, fallback_steps=count)(*arguments, seed=0) for count in (0, 10)
    )
    assert 0 < without.success.sum() < result.success.sum() == 16
    assert torch.equal(result.images[without.success], without.images[without.success])
    assert torch.equal(result.queries[without.success], without.queries[without.success])


@pytest.mark.parametrize("passes", [1, 2, 7, 50, 130])
def test_auto_transfer_stays_within_its_passes(passes):
    counter, samples = tiny.QueryCounter(tiny.build_cnn()), tiny.make_samples(1)
    overhead = int(MIFGSM(1e-3, steps=1)(tiny.build_cnn(), *samples).queries) - 1
    result = AutoTransfer(1e-3, passes=passes)(counter, *samples, seed=0)
    assert not result.success.any()
    has_fallback = passes >= 12  # whose iterate is verified too
    assert counter.query_count == passes + overhead + has_fallback


def test_auto_transfer_attacks_a_vit_through_its_logits_with_constant_attention():
    vit = build_small_vit()
    images, _ = make_inputs(vit)
    settings = {"diversity": 1, "min_scale": 0.7, "step_size": EPS / 4, "fallback_steps": 1}
    expected = BPA(EPS, steps=11, parts="pna", **settings)(vit, images, seed=0)
    assert torch.equal(AutoTransfer(EPS, passes=12)(vit, images, seed=0).images, expected.images)


def test_auto_transfer_runs_inside_geometry_aware_on_a_mixed_ensemble():
    ensemble = Ensemble([tiny.build_cnn(), build_small_vit().float()])
    attack = GeometryAware(inner=AutoTransfer(0.3, passes=12), validation=[], levels=3)
    result = attack(ensemble, *tiny.make_samples(), seed=0)
    assert result.success.sum() >= 6
    assert result.distance.min() < 0.21


def test_settings_identify_the_parts_and_survive_pickling():
    attacks = [BPA(EPS, parts=[part]) for part in (*CHEAP_PARTS[:-1], BlockShuffle(copies=3))]
    settings = [json.dumps(attack.get_settings()) for attack in attacks]
    assert len(set(settings)) == len(attacks)
    assert [
        json.dumps(item.get_settings()) for item in pickle.loads(pickle.dumps(attacks))
    ] == settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parts": "bpa,sgm"}, "bfa, bpa, bsr, cfm, dem, mef, pna, not 'sgm'"),
        ({"parts": [MIFGSM(EPS)]}, "parts takes"),
        ({"parts": SmoothBackward()}, "a string or a list"),
        ({"parts": "bsr"}, "already has"),
        ({"copies": 0}, "copies"),
        ({"fallback_steps": -1}, "fallback_steps"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(FeintError, match=message):
        BSR(EPS, **settings)
