"""Compares ATA's pixel selection on real ViT classes with a reference implementation."""

from functools import partial

import pytest
import timm
import torch
from contract import tiny
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

import feint
from feint import FeintError
from feint.attacks.ata import ATA, allocate_pixels, compute_patch_weights

SHAPE, PATCH_SIZE, PIXEL_COUNT = (3, 12, 16), 4, 40
IMAGES = (tiny.make_gray_images(3, SHAPE) * 255).round() / 255
SIZES = {"patch_size": PATCH_SIZE, "embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 5}


def randomize_weights(net):
    """Add noise to the weights: uniform attention would hide an incorrect rollout."""
    generator = tiny.make_generator(0)
    for weight in net.parameters():
        weight.data.add_(0.2 * torch.randn(weight.shape, generator=generator))
    return net.eval()


@pytest.fixture(autouse=True)
def _seed_rng():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def build_timm_vit(**settings):
    return randomize_weights(VisionTransformer(img_size=SHAPE[1:], **SIZES | settings))


def wrap_model(net):
    return feint.Model(net, mean=(0.4, 0.5, 0.6), std=0.25)


def get_changed_pixels(model, images=IMAGES, eps=PIXEL_COUNT, positions="attention", **options):
    result = ATA(eps, steps=2, positions=positions)(model, images, seed=0, **options)
    return (result.images != images).any(1)


def share_by_terms(terms, relevance):
    """Split each output's `relevance` among its `terms`, which lie on the last axis."""
    return (terms / terms.sum(-1, keepdim=True)).nan_to_num(0) * relevance[..., None]


def propagate_linear(layer, inputs, relevance):
    return share_by_terms((inputs[..., None, :] * layer.weight).relu(), relevance).sum(-2)


def propagate_product(left, right, relevance):
    shares = share_by_terms(left[:, :, None] * right.mT[:, None], relevance) / 2
    return shares.sum(2), shares.sum(1).mT


def propagate_residual(skip, branch, relevance):
    shares = share_by_terms(torch.stack([skip, branch], -1), relevance)
    totals = shares.sum((0, 1))
    return (shares * totals.abs() / totals.abs().sum() * relevance.sum() / totals).unbind(-1)


def compute_relevance_maps(net, tokens):
    """Return each block's attention gradient and relevance, by explicit sums over all terms."""
    activations = []
    for block in net.blocks:
        heads = block.attn.qkv(block.norm1(tokens)).unflatten(1, (3, block.attn.num_heads, -1))
        query, key, value = heads.permute(1, 2, 0, 3)
        attention = (query @ key.mT / query.shape[2] ** 0.5).softmax(2)
        mixed = (attention @ value).transpose(0, 1).flatten(1)
        middle = tokens + block.attn.proj(mixed)
        activations.append((attention, block, tokens, query, key, value, mixed, middle))
        tokens = middle + block.mlp(block.norm2(middle))
    features = net.forward_head(net.norm(tokens)[None], pre_logits=True)[0]
    logits = net.head(features)
    gradients = torch.autograd.grad(logits.max(), [attention for attention, *_ in activations])

    relevance, maps = torch.zeros_like(tokens), []
    pooled = propagate_linear(net.head, features, logits == logits.max())
    relevance[: 1 if net.global_pool == "token" else None] = pooled
    relevance = relevance / relevance.sum()
    for attention, block, tokens, query, key, value, mixed, middle in reversed(activations):
        mlp, normalized = block.mlp, block.norm2(middle)
        skip, branch = propagate_residual(middle, mlp(normalized), relevance)
        branch = propagate_linear(mlp.fc2, mlp.act(mlp.fc1(normalized)), branch)
        relevance = skip + propagate_linear(mlp.fc1, normalized, branch)
        skip, branch = propagate_residual(tokens, block.attn.proj(mixed), relevance)
        branch = propagate_linear(block.attn.proj, mixed, branch).unflatten(1, (len(value), -1))
        for_attention, for_value = propagate_product(attention, value, branch.transpose(0, 1))
        for_query, for_key = propagate_product(query, key.mT, for_attention)
        branch = torch.stack([for_query, for_key.mT, for_value]).permute(2, 0, 1, 3).flatten(1)
        relevance = skip + propagate_linear(block.attn.qkv, block.norm1(tokens), branch)
        maps.insert(0, for_attention)
    return gradients, maps


def compute_expected_pixels(net, image):
    """The reference implementation, for one image."""
    model, inputs = wrap_model(net), []
    with net.blocks.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model(image[None])
    gradients, maps = compute_relevance_maps(net, inputs[0][0])
    rollout = identity = torch.eye(maps[0].shape[2]).to(image)
    for gradient, relevance in zip(gradients, maps, strict=True):
        rollout = (identity + (gradient * relevance).relu().mean(0)) @ rollout
    rollout = rollout.detach()[net.num_prefix_tokens :, net.num_prefix_tokens :].fill_diagonal_(0)
    weights = -(rollout * rollout.log2()).nan_to_num().sum(0)
    quotas = PIXEL_COUNT * weights / weights.sum()
    counts = quotas.floor().long()
    counts[(quotas - counts).topk(PIXEL_COUNT - counts.sum()).indices] += 1
    assert counts.min() < counts.max() <= PATCH_SIZE**2

    normalized = (image - torch.tensor(model.mean).view(3, 1, 1)) / 0.25
    erased = normalized * (1 - torch.eye(image[0].numel()).view(-1, 1, *SHAPE[1:]))
    changes = (net.patch_embed(erased) - net.patch_embed(normalized[None])).abs().sum(2)
    is_selected = torch.zeros(image[0].numel(), dtype=torch.bool)
    for patch, count in enumerate(counts):
        is_selected[changes[:, patch].topk(count).indices] = True
    return is_selected.view(SHAPE[1:])


@pytest.mark.parametrize(
    "tokens", [{}, {"reg_tokens": 2}, {"class_token": False, "global_pool": "avg"}], ids=str
)
def test_selection_matches_reference_with_fused_and_eager_attention(tokens):
    net, images = build_timm_vit(**tokens).double(), IMAGES.double()
    assert timm.layers.use_fused_attn()
    fused, microbatched = (
        get_changed_pixels(wrap_model(net), images),
        get_changed_pixels(feint.Model(wrap_model(net), max_batch=2), images),
    )
    for block in net.blocks:
        block.attn.fused_attn = False
    expected = torch.stack([compute_expected_pixels(net, image) for image in images])
    for actual in (fused, microbatched, get_changed_pixels(wrap_model(net), images)):
        assert torch.equal(actual, expected)


def test_hugging_face_vits_give_the_same_pixels_with_either_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=SHAPE[1:], patch_size=PATCH_SIZE, num_hidden_layers=2, num_labels=5, **sizes
    )
    net, actual = randomize_weights(transformers.ViTForImageClassification(config)), []
    for attention in ("sdpa", "eager"):
        net.set_attn_implementation(attention)
        actual.append(get_changed_pixels(wrap_model(net)))
    assert torch.equal(*actual)
    patch_counts = F.avg_pool2d(actual[0].float(), PATCH_SIZE, divisor_override=1).flatten(1)
    assert patch_counts.sum(1).tolist() == [PIXEL_COUNT] * 3
    assert (patch_counts.amax(1) > patch_counts.amin(1) + 1).any()  # the allocation is not uniform


@pytest.mark.parametrize("positions", ["attention", "even", "random"])
def test_quantized_result_uses_exactly_its_budget_inside_the_mask(positions):
    model, mask = wrap_model(build_timm_vit()), torch.zeros(SHAPE[1:], dtype=torch.bool)
    mask[1:7, 3:12] = True
    attack = ATA([1, 50, 500], steps=3, positions=positions)
    result = attack(model, IMAGES, mask=mask, eight_bit=True, seed=0)
    assert tiny.compute_norm(result.images - IMAGES, "l0").tolist() == [1, 50, mask.sum()]
    assert torch.equal(result.images * ~mask, IMAGES * ~mask)
    assert tiny.is_quantized(result.images)
    assert torch.equal(result.prediction, tiny.predict(model, result.images))


def test_even_quotas_differ_by_at_most_one_pixel():
    is_changed = get_changed_pixels(wrap_model(build_timm_vit()), positions="even")
    patch_counts = F.avg_pool2d(is_changed.float(), PATCH_SIZE, divisor_override=1).flatten(1)
    assert patch_counts.sum(1).tolist() == [PIXEL_COUNT] * 3
    assert patch_counts.unique().tolist() == [3, 4]


def test_in_place_residual_additions_give_the_same_pixels():
    def run_block(block, tokens, **_):
        for layer, norm in ((block.attn, block.norm1), (block.mlp, block.norm2)):
            branch = layer(norm(tokens))
            tokens = tokens.clone()
            tokens.add_(branch)
        return tokens

    net = build_timm_vit()
    expected = get_changed_pixels(wrap_model(net))
    for block in net.blocks:
        block.forward = partial(run_block, block)
    assert torch.equal(get_changed_pixels(wrap_model(net)), expected)


def test_quota_beyond_patch_capacity_is_reallocated():
    sensitivities = torch.arange(12.0).view(1, 3, 4)
    weights, is_free = torch.tensor([[0.9, 0.1, 0.0]]), sensitivities >= 0
    is_selected = allocate_pixels(weights, sensitivities, is_free, torch.tensor([7]))
    assert is_selected[0].tolist() == [[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]]


def test_zeros_and_entries_above_one_leave_the_weights_valid():
    rollout = torch.eye(3).repeat(2, 1, 1)
    rollout[1, 0, 1], rollout[1, 0, 2] = 5, 0.5
    expected = torch.tensor([[1 / 3] * 3, [0, 0, 1]])
    assert torch.allclose(compute_patch_weights(rollout), expected)


def test_recording_attention_costs_one_query():
    model = wrap_model(build_timm_vit())
    attention_queries, random_queries = (
        ATA(PIXEL_COUNT, steps=2, positions=positions)(model, IMAGES).queries
        for positions in ("attention", "random")
    )
    assert torch.equal(attention_queries, random_queries + 1)


def build_swin():
    return SwinTransformer(
        SHAPE[1:], 2, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=3
    )


def build_resizing_vit():
    net = build_timm_vit()
    return lambda images: net(F.interpolate(images, SHAPE[1:]))


def build_overlapping_vit():
    net = build_timm_vit()
    net.patch_embed.proj = torch.nn.Conv2d(3, 16, 6, stride=PATCH_SIZE, padding=1)
    return net


def build_checkpointed_vit():
    net = build_timm_vit()
    net.set_grad_checkpointing()
    return net


@pytest.mark.parametrize(
    ("build_model", "images", "cause"),
    [
        (
            tiny.build_cnn,
            tiny.make_samples(2)[0],
            "vision transformer.*no softmax self-attention.*SigmaZero",
        ),
        (build_swin, IMAGES, "not every block attends over all of its 48 patches"),
        (build_resizing_vit, IMAGES[..., :8], "resizes"),
        (build_overlapping_vit, IMAGES, "non-overlapping patches"),
        (build_checkpointed_vit, IMAGES, "Turn checkpointing off"),
    ],
    ids=["cnn", "swin", "resizing", "overlapping", "checkpointing"],
)
def test_unsupported_model_raises_with_the_cause(build_model, images, cause):
    with pytest.raises(FeintError, match=cause):
        ATA(4)(build_model(), images)


def test_unknown_positions_value_raises():
    with pytest.raises(FeintError, match="'attention', 'even', 'random'"):
        ATA(4, positions="saliency")
