"""Loads Hugging Face transformers image encoders, whose pooled output is an embedding."""

from transformers import AutoModel

from feint.engine.model import Model
from feint.errors import FeintError
from feint.io.formatting import wrap_errors
from feint.io.models.checkpoints import Checkpoint
from feint.io.models.from_transformers import load_transformers

_ADVICE = (
    "With outputs='embeddings', the source is a transformers image encoder, an ONNX file or "
    "my_net.py:build."
)


def load_transformers_encoder(
    location: str, weights: Checkpoint | None, revision: str | None = None
) -> Model:
    with wrap_errors(f"Cannot load {location}", _ADVICE, is_download=True):
        model = load_transformers(location, weights, revision, None, AutoModel)
    network = next(module for module in model.modules() if hasattr(module, "main_input_name"))
    if network.main_input_name != "pixel_values" or hasattr(network, "text_model"):
        raise FeintError(f"{location} is a {type(network).__name__}. {_ADVICE}")
    return model
