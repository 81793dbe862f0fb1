"""BFA: an attack on a middle layer's features, weighted by their aggregate gradient."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from feint.attacks.transfer.parts import (
    GradientFunction,
    Part,
    PartChain,
    Position,
    compute_logit_loss,
    remove_constraints,
)
from feint.attacks.transfer.recipe import Recipe
from feint.core.batch import Batch
from feint.core.criteria import Criterion, Loss, resolve_loss
from feint.core.driver import SearchDriver
from feint.core.fields import Range
from feint.core.layer_access import Network, get_current_rows, hook_outputs, list_networks
from feint.core.search import Observation
from feint.core.task import Task
from feint.errors import FeintError
from feint.ops.norms import normalize_direction

Probes = Annotated[int, "The number of images whose feature gradients are summed.", Range(1)]
ProbeRadius = Annotated[
    float, "Their L2 distance from a clean 3x224x224 image. It scales with the root of the size."
]
Depth = Annotated[
    float, "The fraction of a network's layers at which the attacked block lies.", Range(0, 1)
]
LayerNames = Annotated[
    str | None,
    "The attacked module's name in `named_modules()`, in place of depth. For an ensemble, one for "
    "each member, separated by commas.",
]

_IMAGENET_VALUE_COUNT = 3 * 224 * 224
_CONTAINERS = (nn.Sequential, nn.ModuleList)


@dataclass(frozen=True, kw_only=True)
class FeatureObjective(Part):
    """The part `"bfa"`: weighted features replace the loss. `BFA` describes the fields."""

    name: ClassVar[str] = "bfa"
    position: ClassVar[Position] = Position.FEATURES

    probes: Probes = 30
    probe_radius: ProbeRadius = 28.0
    depth: Depth = 0.4
    layer: LayerNames = None

    @property
    def setup_passes(self) -> int:
        return self.probes + 1

    def bind_task(self, task: Task) -> Part:
        if task.soft_labels is not None or task.loss_data:
            raise FeintError(
                "BFA does not accept soft labels or loss_data, since features replace its loss."
            )
        return self

    def wrap(self, chain: PartChain, batch: Batch, inner: GradientFunction) -> GradientFunction:
        driver = chain.driver
        if not (blocks := self._select_blocks(list_networks(driver))):
            driver.add_finding(
                "BFA found no layer whose features it can read, and used the logits."
            )
            return inner
        recorder = _FeatureRecorder(driver, blocks)
        weights = self._compute_weights(chain, remove_constraints(batch), recorder)

        def compute_gradient(batch: Batch, images: Tensor, loss: Loss) -> Observation:
            def compute_loss(logits: Tensor, _: Criterion) -> Tensor:
                index = batch.index[get_current_rows(driver)]
                products = [
                    (weights[block][index] * features.to(logits.device)).flatten(1).sum(1)
                    for block, features in recorder.pop_features().items()
                ]
                return torch.stack(products).sum(0)

            with hook_outputs(blocks, recorder.record):
                return inner(batch, images, compute_loss)

        return compute_gradient

    def _select_blocks(self, networks: list[Network]) -> list[nn.Module]:
        if self.layer is None:
            return [find_block(network, self.depth) for network in networks]
        names = [name.strip() for name in self.layer.split(",")]
        if len(names) != len(networks):
            raise FeintError(
                f"layer={self.layer!r} needs {len(networks)} name(s), one for each network."
            )
        try:
            pairs = zip(networks, names, strict=True)
            return [network.root.get_submodule(name) for network, name in pairs]
        except AttributeError as error:
            raise FeintError(f"layer={self.layer!r} is not in the model: {error}.") from error

    def _compute_weights(
        self, chain: PartChain, batch: Batch, recorder: "_FeatureRecorder"
    ) -> dict[nn.Module, Tensor]:
        """Return each block's unit weights, indexed by `batch.index`.

        One forward pass over a probe gives both its feature gradient and the next probe.
        """
        driver, center = chain.driver, batch.feasible_set.center
        radius = self.probe_radius * math.sqrt(center[0].numel() / _IMAGENET_VALUE_COUNT)
        totals: dict[nn.Module, Tensor] = {}

        def accumulate(logits: Tensor, criterion: Criterion) -> Tensor:
            features, index = recorder.pop_features(), batch.index[get_current_rows(driver)]
            score = resolve_loss(compute_logit_loss)(logits, criterion).sum()
            for block, values in features.items():
                if block not in totals:
                    totals[block] = center.new_zeros(len(driver.clean_images), *values.shape[1:])
                if score.requires_grad and values.requires_grad:
                    (gradient,) = torch.autograd.grad(
                        score, values, retain_graph=True, materialize_grads=True
                    )
                    totals[block][index] += gradient.to(center).nan_to_num(0, 0, 0)
            loss = chain.loss(logits, criterion)
            return loss.detach() if is_last else loss

        gradient = driver.compute_gradient(batch, center, chain.loss).gradient
        with hook_outputs(recorder.blocks, recorder.record):
            for count in range(1, self.probes + 1):
                is_last = count == self.probes
                probe = center + radius * normalize_direction(gradient, "l2")
                gradient = driver.compute_gradient(batch, probe, accumulate).gradient
        return {block: normalize_direction(total, "l2") for block, total in totals.items()}


def find_block(network: Network, depth: float) -> nn.Module:
    """Return the innermost block around the layer at `depth`, or else that layer.

    A block is a composite module in a container, such as a residual or transformer block.
    """
    layers = list(network.layers.values())
    selected = layer = layers[min(int(depth * len(layers)), len(layers) - 1)]
    for container in network.root.modules():  # outer modules come first
        for child in container.children() if isinstance(container, _CONTAINERS) else ():
            descendants = set(child.modules()) - {child}
            is_block = not isinstance(child, _CONTAINERS) and layers[-1] not in descendants
            if is_block and layer in descendants:
                selected = child
    return selected


class _FeatureRecorder:
    """Keeps the outputs of `blocks` from one pass."""

    def __init__(self, driver: SearchDriver, blocks: list[nn.Module]) -> None:
        self.blocks, self._driver = blocks, driver
        self._features: dict[nn.Module, Tensor] = {}

    def record(self, block: nn.Module, output: Any) -> Any:
        is_tuple = type(output) is tuple  # as from a Hugging Face transformer block
        features, rows = output[0] if is_tuple else output, get_current_rows(self._driver)
        if not (isinstance(features, Tensor) and features.shape[:1] == (rows.stop - rows.start,)):
            return None
        self._features[block] = features
        copy = features.clone()  # the next layer may work in place
        return (copy, *output[1:]) if is_tuple else copy

    def pop_features(self) -> dict[nn.Module, Tensor]:
        features, self._features = self._features, {}
        for block in self.blocks:
            if block not in features:
                raise FeintError(
                    f"BFA cannot attack the module {type(block).__name__}, which is not called or "
                    "returns no tensor with one row per image. Set `layer` to another module."
                )
        return features


@dataclass(frozen=True, kw_only=True)
class BFA(Recipe):
    """MI-FGSM on the features of a middle block, weighted by their importance, for transfer.

    Wang, Wang, Ma and Luo, 2024
    (<https://www.sciencedirect.com/science/article/pii/S0925231224006349>). Each probe is the clean
    image moved by `probe_radius` along the loss gradient of the previous probe. The gradients of
    the label's logit with respect to the probes' features are summed to fixed weights, and the
    attack minimizes the weighted sum of the features. It takes `1 + probes + steps` passes, and the
    default `step_size` is `eps / steps`. A model without readable layers, such as a TorchScript
    one, is attacked through its logits.

    Departures from the paper:

    - `depth` selects a block in any architecture, and one in each member of an ensemble. In a
      ResNet-18 or ResNet-50 the default selects the last block of stage 2.
    - The logit is measured from the mean logit. With targets, the target's is maximized.

    Example:
        >>> attacks.BFA(eps=16 / 255, probes=3)(model, images, labels).images.shape
        torch.Size([8, 3, 8, 8])
    """

    probes: Probes = FeatureObjective.probes
    probe_radius: ProbeRadius = FeatureObjective.probe_radius
    depth: Depth = FeatureObjective.depth
    layer: LayerNames = None

    def build_parts(self) -> list[Part]:
        part = FeatureObjective(
            probes=self.probes, probe_radius=self.probe_radius, depth=self.depth, layer=self.layer
        )
        return [part]
