"""cAdv: adversarial colorization."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from feint.core import rules
from feint.core.attack import UnrestrictedAttack
from feint.core.auxiliary import allows_bfloat16, freeze_like, get_microbatch_size
from feint.core.batch import Batch, select_rows
from feint.core.criteria import resolve_loss
from feint.core.descent import ProjectedGradient
from feint.core.driver import SearchDriver
from feint.core.fields import EarlyStop, FromFile, LossChoice, Range, Steps, describe_value
from feint.core.random_keys import RandomKeys
from feint.errors import FeintError
from feint.nets.registry import shipped
from feint.nets.trainers.colouriser import Colouriser, recolor_images, split_lab
from feint.ops.color import rgb_to_lab
from feint.ops.transforms import build_gaussian_matrix

TunedVariables = Literal["hints", "weights"]

_DEFAULT_STEP_SIZES = {"hints": 0.02, "weights": 5e-4}
_MAX_TUNED_WEIGHTS = 2**24  # summed over the copies that are optimized at once
_BLUR_SIGMA = 0.75  # in cells, which is 3 pixels at 224 x 224
_KMEANS_ITERATIONS = 10
_MAX_SQUARED_DISTANCE = 8  # between two chroma values in [-1, 1] x [-1, 1]


@dataclass(frozen=True, kw_only=True)
class CAdv(UnrestrictedAttack):
    """Recolors an image with a colorization network, whose hints or weights it optimizes.

    [Bhattad et al., 2020](https://arxiv.org/abs/1904.06347). The attack preserves the lightness (L
    in CIELAB) and may change any color. It needs gradients and RGB images, and has no Lp budget.

    1. k-means groups the image's colors into `clusters`.
    2. The colorizer, given no hints, predicts a distribution of colors for each cell.
    3. `hints` random cells in the `anchored` clusters of lowest mean entropy get their true color.
    4. Adam optimizes the hints and their mask over the whole image, with no distance term. With
       `tune="weights"` it optimizes a copy of the colorizer's weights for each image instead.

    The initial image is already recolored, and counts as a success if it is misclassified. Set
    `early_stop=False` for transfer. The default colorizer ships with Feint and was trained on 700
    images under CC BY 2.0, credited in `feint/nets/weights/decoder-credits.csv`. For another
    domain, train one with `feint train colouriser`.

    cAdv cannot succeed against a model that ignores color. Colors outside the sRGB gamut are
    clipped, which changes their lightness. A person may no longer see the original class.

    Departures from the paper:

    - A U-Net with 0.4 million parameters, small enough to ship, replaces the ImageNet colorizer of
      Zhang et al. (2017) with 34 million. It follows hints and edges but barely recognizes objects:
      regions without hints are dull, and its entropy mostly reflects lightness and texture.
    - Hints and colors are on a grid of about 56 x 56 cells, upsampled bilinearly. Small images have
      one cell per pixel.
    - A hint is weighted by its mask value in [0, 1]. The network reads weighted means of the hints
      at four scales, and blends them with its own prediction.
    - The distribution over 529 color bins is trained jointly with the colors, not before them.
    - The learning rate is far above 0.0001, and an image stops at its first success, not at a
      probability margin of 0.05. To require a margin, pass `goal=feint.Goal(margin=...)`.

    Example:
        >>> result = attacks.CAdv(steps=10)(model, images, labels, seed=0)
        >>> result.images.shape
        torch.Size([8, 3, 8, 8])
    """

    requires_rgb: ClassVar[bool] = True

    tune: Annotated[
        TunedVariables, "Optimize the colorizer's hints and mask, or a copy of its weights."
    ] = "hints"
    steps: Steps = 500
    step_size: Annotated[
        float | None,
        "Adam's learning rate. By default 0.02 for hints, where 1 is 110 CIELAB units, and 0.0005 "
        "for weights.",
    ] = None
    hints: Annotated[int, "The number of cells that are given their true color.", Range(1)] = 50
    clusters: Annotated[int, "The number of k-means clusters of an image's colors.", Range(1)] = 8
    anchored: Annotated[
        int,
        "The paper's k: the number of lowest-entropy clusters that get hints. More keep the result "
        "closer to the original.",
        Range(1),
    ] = 4
    loss: LossChoice = "ce"
    early_stop: EarlyStop = True
    weights: Annotated[
        Colouriser | None,
        "A network from `feint train colouriser`. By default, the one that ships with Feint.",
        FromFile.NETWORK,
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchored > self.clusters:
            raise FeintError(
                f"anchored must be at most the {self.clusters} clusters, not {self.anchored}."
            )

    @property
    def colorizer(self) -> Colouriser:
        """`weights`, or the network that ships with Feint."""
        return cast(Colouriser, shipped("colouriser")) if self.weights is None else self.weights

    @property
    def perturbs_every_image(self) -> bool:
        return not self.early_stop

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"weights": describe_value(self.colorizer)}

    def search(self, driver: SearchDriver, batch: Batch) -> None:
        variables, size = (_Hints if self.tune == "hints" else _Weights), len(batch)
        if self.tune == "weights":
            size = max(1, _MAX_TUNED_WEIGHTS // sum(map(torch.numel, self.colorizer.parameters())))
        step_size = self.step_size or _DEFAULT_STEP_SIZES[self.tune]
        for start in range(0, len(batch), size):
            microbatch = select_rows(batch, slice(start, start + size))
            search = ProjectedGradient(
                rule=rules.adam(),
                loss=resolve_loss(self.loss),
                steps=self.steps,
                step_size=batch.feasible_set.center.new_full([len(microbatch)], step_size),
                parameterization=variables(self, driver, microbatch),
            )
            driver.run(search, microbatch, early_stop=self.early_stop)


class _Colorization(ABC):
    """A `Parameterization` that combines the clean lightness with the colorizer's chroma.

    `render` keeps its autograd graphs for `pull_back`, so that a step runs the colorizer once.
    """

    def __init__(self, attack: CAdv, driver: SearchDriver, batch: Batch) -> None:
        clean = batch.feasible_set.center
        self._index, self._size = batch.index, get_microbatch_size(clean)
        self._colorizer = freeze_like(attack.colorizer, clean)
        use_bfloat16 = allows_bfloat16(driver, clean)
        self._autocast = torch.autocast(
            clean.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False
        )
        lab = torch.cat([rgb_to_lab(images) for images in clean.split(self._size)])
        self._lightness = lab[:, :1].clone()
        self._gray, self._true_chroma = split_lab(lab)
        with self._autocast:
            entropy = [*map(self._colorizer.compute_entropy, self._gray.split(self._size))]
        cluster_keys = batch.random_keys.fork("clusters")
        clusters = cluster_colors(self._true_chroma, attack.clusters, cluster_keys)
        self._mask = sample_hint_mask(
            clusters, torch.cat(entropy), attack.anchored, attack.hints, batch.random_keys
        )

    @abstractmethod
    def init_parameters(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _predict_chroma(self, rows: Tensor, parameters: Tensor) -> Tensor:
        """Run the colorizer for `rows`, which are positions in the initial batch."""

    def project(self, batch: Batch, parameters: Tensor) -> Tensor:
        return parameters

    def render(self, batch: Batch, parameters: Tensor) -> Tensor:
        self._rendered_index, self._outputs = batch.index, list[Tensor]()
        self._inputs = [part.detach().requires_grad_() for part in parameters.split(self._size)]
        positions = torch.searchsorted(self._index, batch.index)  # an index is in ascending order
        with torch.enable_grad():
            for rows, inputs in zip(positions.split(self._size), self._inputs, strict=True):
                with self._autocast:
                    chroma = self._predict_chroma(rows, inputs)
                self._outputs.append(recolor_images(self._lightness[rows], chroma))
        return batch.feasible_set.clip(torch.cat([images.detach() for images in self._outputs]))

    def pull_back(self, batch: Batch, parameters: Tensor, image_gradient: Tensor) -> Tensor:
        rows: Tensor | slice = slice(None)
        if len(batch) < len(self._rendered_index):  # the driver has dropped rows since `render`
            rows = torch.searchsorted(self._rendered_index, batch.index)
            zeros = image_gradient.new_zeros(len(self._rendered_index), *image_gradient.shape[1:])
            image_gradient = zeros.index_copy_(0, rows, image_gradient)
        parts = torch.autograd.grad(self._outputs, self._inputs, image_gradient.split(self._size))
        gradient = parts[0] if len(parts) == 1 else torch.cat(parts)
        return select_rows(gradient, rows).nan_to_num_(0, 0, 0)


class _Hints(_Colorization):
    """The parameters have three channels for each cell: the hint's a and b, and its mask."""

    def init_parameters(self, batch: Batch) -> Tensor:
        parameters = torch.cat([self._true_chroma, self._mask], 1)
        rows = torch.arange(len(batch), device=parameters.device).split(self._size)
        with self._autocast:
            predicted = torch.cat([*map(self._predict_chroma, rows, parameters.split(self._size))])
        # A cell without a hint starts at its predicted color, so raising its mask changes little.
        parameters[:, :2] = self._true_chroma.where(self._mask > 0, predicted)
        return parameters

    def project(self, batch: Batch, parameters: Tensor) -> Tensor:
        parameters[:, :2].clamp_(-1, 1)
        parameters[:, 2:].clamp_(0, 1)
        return parameters

    def _predict_chroma(self, rows: Tensor, parameters: Tensor) -> Tensor:
        chroma: Tensor = self._colorizer(self._gray[rows], *parameters.split([2, 1], 1))
        return chroma


class _Weights(_Colorization):
    """The parameters are a flat copy of the colorizer's weights for each row. Hints are fixed."""

    @cached_property
    def _network(self) -> Colouriser:
        # `functional_call` swaps a module's weights, and other threads may share the colorizer.
        return copy.deepcopy(self._colorizer)

    def init_parameters(self, batch: Batch) -> Tensor:
        weights = torch.cat([weight.flatten() for weight in self._network.parameters()])
        return weights.repeat(len(batch), 1)

    def _predict_chroma(self, rows: Tensor, parameters: Tensor) -> Tensor:
        shapes = {name: weight.shape for name, weight in self._network.named_parameters()}
        sizes, outputs = [shape.numel() for shape in shapes.values()], []
        for row, flat_weights in zip(rows.split(1), parameters.unbind(), strict=True):
            parts = zip(shapes, flat_weights.split(sizes), strict=True)
            weights = {name: part.view(shapes[name]) for name, part in parts}
            inputs = self._gray[row], self._true_chroma[row], self._mask[row]
            chroma = torch.func.functional_call(self._network, weights, inputs, tie_weights=False)
            outputs.append(chroma)
        return torch.cat(outputs)


def sample_hint_mask(
    clusters: Tensor, entropy: Tensor, anchored: int, hint_count: int, random_keys: RandomKeys
) -> Tensor:
    """Return a mask of `hint_count` random cells in the `anchored` clusters of lowest entropy."""
    means, sizes = _compute_cluster_means(entropy.flatten(2), clusters, int(clusters.max()) + 1)
    ranks = means.where(sizes > 0, torch.inf)[:, 0].argsort(dim=1, stable=True).argsort(1)
    is_allowed = ranks.gather(1, clusters) < anchored
    priorities = random_keys.uniform(clusters.shape[1:]) * is_allowed
    cells = priorities.topk(min(hint_count, priorities.shape[1])).indices
    mask = torch.zeros_like(is_allowed).scatter_(1, cells, True) & is_allowed
    return mask.view(entropy.shape).to(entropy.dtype)


def cluster_colors(chroma: Tensor, cluster_count: int, random_keys: RandomKeys) -> Tensor:
    """Return each cell's cluster, shape (batch, cells), from k-means on the blurred `chroma`."""
    blur_y, blur_x = (build_gaussian_matrix(side, _BLUR_SIGMA, chroma) for side in chroma.shape[2:])
    colors = (blur_y @ chroma @ blur_x / (blur_y.sum(1)[:, None] * blur_x.sum(0))).flatten(2)
    centers = _init_centers(colors, cluster_count, random_keys)
    for _ in range(_KMEANS_ITERATIONS):
        clusters = _assign_clusters(colors, centers)
        means, sizes = _compute_cluster_means(colors, clusters, cluster_count)
        centers = means.where(sizes > 0, centers)
    return _assign_clusters(colors, centers)


def _init_centers(colors: Tensor, cluster_count: int, random_keys: RandomKeys) -> Tensor:
    """k-means++: sample cells in proportion to their squared distance from the earlier centers."""
    centers: list[Tensor] = []
    distances = torch.full_like(colors[:, 0], _MAX_SQUARED_DISTANCE)
    for index in range(cluster_count):
        exponentials = -random_keys.fork(index).uniform(distances.shape[1:]).log()
        cells = (distances / exponentials).argmax(1)
        centers.append(colors.take_along_dim(cells[:, None, None], 2))
        distances = distances.minimum((colors - centers[-1]).square().sum(1))
    return torch.cat(centers, 2)


def _assign_clusters(colors: Tensor, centers: Tensor) -> Tensor:
    return torch.baddbmm(centers.square().sum(1)[:, None], colors.mT, centers, alpha=-2).argmin(2)


def _compute_cluster_means(values: Tensor, clusters: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Reduce (batch, channels, cells) to means (batch, channels, count) and cluster sizes."""
    one_hot = values.new_zeros(*clusters.shape, count).scatter_(2, clusters[..., None], 1)
    sizes = one_hot.sum(1, keepdim=True)
    return values @ one_hot / sizes.clamp_min(1), sizes
