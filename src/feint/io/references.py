"""Builds an `EmbeddingGoal` from reference images."""

from os import PathLike
from pathlib import Path, PurePosixPath

import torch

from feint.core.embedding import EmbeddingGoal
from feint.core.task import Classifier
from feint.engine.model import Model
from feint.engine.prepared_model import prepare_model
from feint.io.images.load import list_path, load_images

_BATCH_SIZE = 64


def load_embedding_goal(
    source: str | PathLike[str], model: Classifier, *, threshold: float, margin: float = 0.0
) -> EmbeddingGoal:
    """Embed reference images, and return the goal of dodging or impersonating them.

    Args:
        source: An image file, or a directory of them. Each subdirectory, or each label of a label
            table, is one reference: the mean of its images' unit embeddings. Without labels, each
            file is a reference that is named after it.
        model: The embedding model.
        threshold: The cosine similarity that a match must exceed.
        margin: The required distance from `threshold`.

    Returns:
        A goal whose references are in the sorted order of their names.

    Raises:
        FeintError: An image is unreadable, or the model does not return embeddings.

    Example:
        >>> import numpy as np
        >>> np.savez("references.npz", images=images[:2].numpy())
        >>> feint.load_embedding_goal("references.npz", model, threshold=0.9).names
        ('0', '1')
    """
    listing = list_path(Path(source).expanduser(), None, None, None)
    stems = [PurePosixPath(name).stem for name in listing.names]
    identities = listing.labels.values if listing.labels else stems
    names = tuple(sorted(set(identities)))
    wrapped = model if isinstance(model, Model) else Model(model)
    wrapped = EmbeddingGoal.declare_embeddings(wrapped, names)
    images = load_images(source, wrapped)
    with prepare_model(wrapped, torch.device("cpu"), 0, "full", allows_validation=False) as engine:
        embeddings = torch.cat(
            [
                engine.start_shard(images.select(rows).images.to(engine.device)).cpu()
                for rows in torch.arange(len(images)).split(_BATCH_SIZE)
            ]
        )
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = torch.tensor([index_by_name[identities[row]] for row in images.ids.tolist()])
    sums = embeddings.new_zeros(len(names), embeddings.shape[1]).index_add_(0, indices, embeddings)
    return EmbeddingGoal(sums / indices.bincount()[:, None], threshold, names, margin=margin)
