"""ATA: a sparse attack whose pixels are selected by a vision transformer's attention."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from feint.attacks.relevance import RelevanceGraph
from feint.core import rules
from feint.core.attack import GradientAttack
from feint.core.batch import Batch, select_rows
from feint.core.criteria import Criterion, resolve_loss
from feint.core.descent import ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import BudgetNorm, Steps
from feint.errors import FeintError
from feint.ops.norms import broadcast_per_sample

Positions = Literal["attention", "even", "random"]

_IMAGENET_MEAN, _IMAGENET_STD = 0.45, 0.225  # the paper works in normalized units
_DECAY_MILESTONES = (0.2, 0.6)  # fractions of `steps`
_DECAY_DIVISOR = 3
_MAX_PREFIX_TOKENS = 16  # class, distillation and register tokens
_TIE_BREAK_NOISE = 1e-3  # relative to a patch's quota
_SOFTMAX_FUNCTIONS = (torch.softmax, Tensor.softmax, F.softmax)


@dataclass(frozen=True, kw_only=True)
class ATA(GradientAttack):
    """Optimizes `eps` pixels, selected by the uncertainty of a vision transformer's attention.

    ACM Multimedia 2022 (<https://doi.org/10.1145/3503161.3547989>). `eps` is an L0 budget in
    pixels, whose values are unbounded; the paper uses 1,024 at 224x224. The examples are meant to
    transfer between ViTs, for which `early_stop` should stay off.

    1. One query of the clean image gives the gradient of the label's logit for each attention map,
       and the map's layer-wise relevance ([Chefer et al., 2021](https://arxiv.org/abs/2012.09838)).
    2. The positive part of their product is averaged over the heads, and added to the identity.
       The attention rollout is the product of those matrices over the blocks.
    3. Patches share `eps` in proportion to the entropy of their column of the rollout.
    4. Within a patch, the pixels whose removal would most change its embedding are selected.
    5. Adam optimizes those pixels from random values. Its learning rate is divided by 3 after 20%
       and after 60% of the steps. Restarts keep the pixels and draw new values.

    It supports ViTs and DeiTs from timm and Hugging Face, with fused or eager attention and any
    class, distillation or register tokens before the patches. The model is not modified. It is
    rejected, with the cause, unless:

    - its first convolution splits the image, at the given size, into non-overlapping patches;
    - every block attends over all patches, which excludes CNNs, Swin and PiT;
    - it calls `scaled_dot_product_attention` or `softmax` directly, which excludes torchvision's
      ViTs and other users of `nn.MultiheadAttention`;
    - gradient checkpointing is off.

    With `eight_bit`, the input must already be quantized, or rounding would use up the budget. The
    changed pixels are visible. To find the minimum number of pixels, use `SigmaZero`.

    Departures from the paper:

    - The relevance rules attach to PyTorch's functions instead of to a rewritten model. Layers that
      the paper's ViTs lack, such as inner convolutions, pass relevance as they pass a gradient.
    - Pixels left after rounding the quotas down go to the largest remainders instead of random
      patches, and a patch may be filled completely.
    - Rollout entries of 0 or above 1 contribute no entropy. Without any relevance, the quotas are
      equal.
    - The loss is the log-odds, which has the direction of `-log(1 - p)` but does not saturate.
      Gradients are normalized before Adam.
    - It accepts targets. The pixels are still selected by the label's relevance.

    Example:
        >>> from timm.models import VisionTransformer
        >>> vit = VisionTransformer(8, 2, num_classes=4, embed_dim=8, depth=1, num_heads=1)
        >>> result = attacks.ATA(eps=10, steps=5)(vit, images, seed=0)
        >>> int(result.distance.max())
        10
    """

    supports_source_space = False  # it selects pixels by the model's patches
    accepts_vector_goals = False

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    norm: BudgetNorm = field(default="l0", kw_only=True)
    steps: Steps = 250
    step_size: Annotated[
        float, "Adam's initial learning rate in pixel units: the paper's 1 in normalized units."
    ] = _IMAGENET_STD
    positions: Annotated[
        Positions,
        "How to select the pixels. Of the baselines, 'even' gives all patches the same quota, and "
        "'random' works on any model.",
    ] = "attention"

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        if (is_active := driver.enforce_query_budget(batch, batch.feasible_set.center)) is not None:
            batch = select_rows(batch, is_active)
        if not batch:
            return
        feasible_set, center = batch.feasible_set, batch.feasible_set.center
        is_free = feasible_set.high > feasible_set.low
        is_free_pixel = is_free.any(1, keepdim=True)
        if self.positions == "random":
            scores = batch.random_keys.fork("positions").uniform(is_free_pixel.shape[1:])
            mask = _select_top(scores, is_free_pixel, feasible_set.eps) & is_free
        else:
            mask = _select_by_patch(driver, batch, is_free_pixel, self.positions) & is_free
        low, high = feasible_set.low.where(mask, center), feasible_set.high.where(mask, center)
        feasible_set = replace(feasible_set, low=low, high=high, mask=mask)
        super().search(driver, replace(batch, feasible_set=feasible_set))

    def run(self, driver: SearchDriver, batch: Batch, restart: int) -> None:
        feasible_set = batch.feasible_set
        noise = batch.random_keys.normal(feasible_set.center.shape[1:]).to(feasible_set.center)
        search = ProjectedGradient(
            rule=rules.chain(rules.normalise("l2"), rules.adam(), self._decay_learning_rate),
            loss=resolve_loss(self.loss),
            steps=self.steps,
            step_size=torch.full_like(feasible_set.eps, self.step_size),
            start=feasible_set.clip(_IMAGENET_MEAN + _IMAGENET_STD * noise),
        )
        driver.run(search, batch, early_stop=self.early_stop)

    def _decay_learning_rate(self, direction: Tensor, step: Tensor | None) -> tuple[Tensor, Tensor]:
        """An update rule for the step decay schedule. Its state is each row's step count."""
        step = direction.new_zeros(len(direction), dtype=torch.long) if step is None else step
        first, second = (math.ceil(fraction * self.steps) for fraction in _DECAY_MILESTONES)
        divisor = _DECAY_DIVISOR ** ((step >= first).long() + (step >= second))
        return direction / broadcast_per_sample(divisor.to(direction), direction), step + 1


def _select_by_patch(
    driver: SearchDriver, batch: Batch, is_free: Tensor, positions: Positions
) -> Tensor:
    """Return a mask of `eps` free pixels, shape (batch, 1, height, width), for one query a row."""
    recorder, masks = _AttentionRecorder(), list[Tensor]()
    height, width = is_free.shape[2:]

    def select_for_microbatch(logits: Tensor, criterion: Criterion) -> Tensor:
        if logits.shape[1] == 2:  # one column is constant if the model has a single logit
            logits = logits - logits.flip(1)
        score = logits.gather(1, criterion.labels[:, None])[:, 0]
        inputs, embedding, rollout = recorder.read_pass(score, is_free.shape[2:])
        start, patch_size = sum(map(len, masks)), tuple(embedding.shape[2:])
        rows = slice(start, start + len(score))
        if positions == "even":  # the noise only decides which patches get the remainder
            noise = batch.random_keys.fork("positions").uniform(rollout.shape[1:2])[rows]
            weights = (_TIE_BREAK_NOISE * noise).softmax(1)
        else:
            weights = compute_patch_weights(rollout)
        mask = allocate_pixels(
            # A function may run its layers on another device than that of its input.
            weights.to(is_free.device),
            _compute_sensitivity(inputs, embedding).to(is_free.device),
            _split_patches(is_free[rows], patch_size)[:, 0],
            batch.feasible_set.eps[rows],
        )
        masks.append(F.fold(mask.mT.float(), (height, width), patch_size, stride=patch_size) > 0)
        return score.detach()  # `read_pass` has already run the backward pass

    try:
        with driver.use_float32(), recorder:
            driver.compute_gradient(batch, batch.feasible_set.center, select_for_microbatch)
    except CheckpointError as error:
        raise FeintError(
            "ATA cannot read attention inside checkpointed blocks. Turn checkpointing off."
        ) from error
    return torch.cat(masks)


def compute_patch_weights(rollout: Tensor) -> Tensor:
    """Return each patch's fraction of the budget: the entropy of its influence on the others."""
    # An entry above 1 would have negative entropy.
    terms: Tensor = torch.special.entr(rollout.nan_to_num(0).clamp_(0, 1))
    terms.diagonal(dim1=1, dim2=2).zero_()
    weights = terms.sum(1).clamp_min_(1e-30)  # equal weights if there is no relevance
    return weights / weights.sum(1, keepdim=True)


def _compute_sensitivity(inputs: Tensor, embedding: Tensor) -> Tensor:
    """Return the L1 change of a patch's embedding if a pixel is zeroed: (batch, patches, pixels).

    The embedding is linear, so that is the norm of the pixel's own term.
    """
    patches = _split_patches(inputs, embedding.shape[2:]).permute(0, 3, 2, 1)
    weights = embedding.flatten(2).permute(2, 1, 0)
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    # One image at a time, since each has pixels times features terms.
    return torch.stack([(image @ weights).abs_().sum(2, dtype=dtype).T for image in patches])


def allocate_pixels(
    weights: Tensor, sensitivity: Tensor, is_free: Tensor, counts: Tensor
) -> Tensor:
    """Return a mask of `counts` free pixels, apportioned to the patches by largest remainder.

    A pixel's priority is its patch's quota minus its sensitivity rank within the patch.
    """
    ranks = _compute_ranks(sensitivity.masked_fill(~is_free, -math.inf))
    return _select_top((weights * counts[:, None])[..., None] - ranks, is_free, counts)


def _select_top(scores: Tensor, is_free: Tensor, counts: Tensor) -> Tensor:
    """Return a mask of each row's `counts` highest free scores, or of all that are free."""
    ranks = _compute_ranks(scores.masked_fill(~is_free, -math.inf).flatten(1))
    return (ranks < counts[:, None]).view_as(scores) & is_free


def _compute_ranks(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)


def _split_patches(images: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """Return shape (batch, channels, patches, pixels), without any incomplete patches."""
    height, width = patch_size
    return images.unfold(2, height, height).unfold(3, width, width).flatten(4).flatten(2, 3)


class _AttentionRecorder(TorchFunctionMode):
    """Records the convolutions and the attention maps of a forward pass."""

    def __init__(self) -> None:
        self._convolutions: list[tuple[Tensor, Tensor, bool]] = []
        self._attention_maps: list[Tensor] = []
        self._graph = RelevanceGraph()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._compute_attention(*args, **kwargs)
        if func is F.conv2d:
            self._record_convolution(*args, **kwargs)
        output = self._graph.call_function(func, args, kwargs)
        return self._record_attention(output) if func in _SOFTMAX_FUNCTIONS else output

    def read_pass(self, score: Tensor, image_size: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
        """Differentiate the pass that gave `score`, and clear the record.

        Returns:
            The input of the patch embedding; its weight, shape (features, channels, patch height,
            patch width); and the attention rollout, shape (batch, patches, patches).
        """
        if not self._attention_maps:
            raise _build_model_error("it has no softmax self-attention that can be recorded")
        # Other batch sizes come from windowed attention, or a microbatch that ran out of memory.
        stem = next((call for call in self._convolutions if len(call[0]) == len(score)), None)
        maps = [attention for attention in self._attention_maps if len(attention) == len(score)]
        self._convolutions, self._attention_maps = [], []
        if stem is None or not stem[2]:
            raise _build_model_error("its first convolution has no non-overlapping patches")
        inputs, embedding, _ = stem
        if inputs.shape[2:] != image_size:
            raise _build_model_error(
                "it resizes, crops or pads the image before the patch embedding"
            )
        patch_count = (image_size[0] // embedding.shape[2]) * (image_size[1] // embedding.shape[3])
        token_counts = {attention.shape[3] for attention in maps}
        if len(token_counts) != 1 or not 0 <= min(token_counts) - patch_count <= _MAX_PREFIX_TOKENS:
            raise _build_model_error(
                f"not every block attends over all of its {patch_count} patches"
            )
        rollout = _compute_rollout(self._graph, score, maps)[:, -patch_count:, -patch_count:]
        return inputs.detach(), embedding.detach(), rollout

    def _record_convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        strides = (stride, stride) if isinstance(stride, int) else (stride[0], stride[-1])
        is_dense = padding in (0, (0, 0), "valid") and dilation in (1, (1, 1)) and groups == 1
        self._convolutions.append((input, weight, is_dense and strides == weight.shape[2:]))

    def _compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        # With the identity as the value, the output is the attention map, for any mask and scale.
        identity = value.new_ones(key.shape[-2]).diag().expand(*value.shape[:-1], -1)
        attention = F.scaled_dot_product_attention(query, key, identity, *args, **kwargs)
        attention = self._record_attention(self._graph.attach_attention(attention, query, key))
        output: Tensor = self._graph.call_function(torch.matmul, (attention, value), {})
        return output

    def _record_attention(self, attention: Tensor) -> Tensor:
        if attention.ndim == 4 and attention.shape[2] == attention.shape[3]:
            self._attention_maps.append(attention)
        return attention


def _compute_rollout(graph: RelevanceGraph, score: Tensor, maps: list[Tensor]) -> Tensor:
    """Return the product of each block's I + weighted relevance, later blocks on the left."""
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    rollout = torch.eye(maps[0].shape[3], dtype=dtype, device=maps[0].device)
    rollout = rollout.expand(len(score), -1, -1)
    maps = [attention for attention in maps if attention.requires_grad]
    if not (maps and score.requires_grad):
        return rollout  # the driver reports the zero gradients
    for gradient, relevance in zip(*graph.differentiate(score, maps), strict=True):
        weighted = (gradient.to(dtype) * relevance).clamp_min_(0).mean(1)
        rollout = rollout.baddbmm(weighted, rollout)
    return rollout


def _build_model_error(cause: str) -> FeintError:
    return FeintError(
        "ATA needs a standard vision transformer, such as a ViT or DeiT from timm or Hugging Face, "
        f"and cannot use this model: {cause}. For a sparse attack on any model, use SigmaZero."
    )
