"""What a task needs for a budget on the source files: validation, and shards of one size each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from feint.engine.model import Model
from feint.engine.preprocessor import Preprocessor
from feint.errors import FeintError

Shape = tuple[int, int, int]

SOURCE_OPTION = "threat_space='source' (--threat-space source)"


class SourceFiles(Protocol):
    """Images at the sizes of their files. `read` takes positions of one shape.

    Attributes:
        shapes: The channels, height and width of each image.
        input_shape: Those of the model's input.
    """

    @property
    def shapes(self) -> Sequence[Shape]: ...
    @property
    def input_shape(self) -> Shape: ...
    def read(self, positions: Sequence[int]) -> tuple[Tensor, dict[int, str]]: ...
    def build_preprocessor(self, shape: Sequence[int]) -> Preprocessor: ...
    def describe(self, input_description: str) -> str: ...


def open_source_files(images: Any, model: Model, **unsupported_options: bool) -> SourceFiles:
    """Return the files behind `images`. Raise `FeintError` if an unsupported option is True."""
    if not hasattr(images, "open_source_files"):
        raise FeintError(
            f"{SOURCE_OPTION} needs the images before preprocessing, and images is a "
            f"{type(images).__name__}. Pass the return value of feint.load_images."
        )
    for name, is_given in unsupported_options.items():
        if is_given:
            raise FeintError(
                f"{SOURCE_OPTION} does not support {name}. It perturbs whole 8-bit files, each at "
                "its own size."
            )
    files: SourceFiles = images.open_source_files(model)
    return files


def split_by_shape(shapes: Sequence[Shape], shard_size: int, max_values: int) -> list[Tensor]:
    """Return the image indices of shards that have one shape each.

    The order is a fixed shuffle, so that the first shards are a representative sample even if the
    classes are sorted.

    Args:
        shapes: The shape of each image.
        shard_size: The maximum number of images per shard.
        max_values: The maximum number of pixel values in a shard of several images.
    """
    generator = torch.Generator().manual_seed(0)
    groups: dict[Shape, list[int]] = defaultdict(list)
    for index in torch.randperm(len(shapes), generator=generator, device="cpu").tolist():
        groups[shapes[index]].append(index)
    shards: list[Tensor] = []
    for (channels, height, width), indices in groups.items():
        max_size = min(shard_size, max(max_values // (channels * height * width), 1))
        shards += torch.tensor(indices).tensor_split(-(-len(indices) // max_size))
    return [shard.sort().values for shard in shards]
