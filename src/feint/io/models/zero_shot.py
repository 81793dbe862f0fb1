"""Builds a classifier from a CLIP or SigLIP model and one text prompt per class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.errors import FeintError
from feint.io.formatting import wrap_errors
from feint.io.models.checkpoints import Checkpoint

DEFAULT_PROMPT_TEMPLATE = "This is a photo of {}."  # as in transformers' zero-shot pipeline

_MODEL_TYPES = ("clip", "siglip")
_TEXT_BATCH_SIZE = 64


@dataclass(frozen=True)
class ClassPrompts:
    """The class names of a zero-shot model, and the prompt of each."""

    class_names: tuple[str, ...]
    texts: tuple[str, ...]


class ZeroShotClassifier(nn.Module):
    """Returns transformers' `logits_per_image`. The weights of `head` are the text embeddings."""

    def __init__(self, encoder: nn.Module, projection: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.projection, self.head = encoder, projection, head

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.projection(self.encoder(pixel_values=images).pooler_output)
        logits: Tensor = self.head(F.normalize(embeddings, dim=1))
        return logits


def is_zero_shot(config: Mapping[str, Any], weights: Checkpoint | None) -> bool:
    """Return whether `config` is CLIP's or SigLIP's, and the weights have no classifier head."""
    if config.get("model_type") not in _MODEL_TYPES:
        return False
    if weights is not None:
        return any(key.endswith("logit_scale") for key in weights.state)
    return not any("ImageClassification" in name for name in config.get("architectures") or ())


def build_prompts(
    location: object, class_names: Sequence[str] | None, template: str | None
) -> ClassPrompts:
    """Substitute each class name for "{}" in `template`."""
    if class_names is None or isinstance(class_names, str) or len(class_names) < 2:
        raise FeintError(
            f"{location} is a zero-shot model with no classifier head, so class_names= "
            f"(--class-names) must be a list of at least 2 names, not {class_names!r}."
        )
    if not all(isinstance(name, str) and name.strip() for name in class_names):
        raise FeintError(f"class_names must be non-empty strings, not {class_names!r}.")
    template = DEFAULT_PROMPT_TEMPLATE if template is None else template
    if not isinstance(template, str) or "{}" not in template:
        raise FeintError(
            "prompt_template (--prompt-template) must be a string with {} for the class name, "
            f"such as {DEFAULT_PROMPT_TEMPLATE!r}, not {template!r}."
        )
    texts = tuple(template.replace("{}", name) for name in class_names)
    return ClassPrompts(tuple(class_names), texts)


@torch.no_grad()
def build_zero_shot_classifier(
    net: Any, prompts: ClassPrompts, location: str, revision: str | None
) -> ZeroShotClassifier:
    """Embed the prompts once. The classifier does not keep the text encoder of `net`."""
    is_clip = net.config.model_type == "clip"
    tokens = _tokenize_prompts(prompts, net.config, location, revision)
    # The embeddings are part of the hash of the weights. In float32, their round-off would
    # depend on the machine and on the thread count.
    encoder = net.text_model.double()
    projection = net.text_projection.double() if is_clip else nn.Identity()
    batches = (
        {name: values[start : start + _TEXT_BATCH_SIZE] for name, values in tokens.items()}
        for start in range(0, len(prompts.texts), _TEXT_BATCH_SIZE)
    )
    embeddings = torch.cat([projection(encoder(**batch).pooler_output) for batch in batches])
    head = nn.Linear(embeddings.shape[1], len(embeddings), bias=not is_clip)
    head.weight.copy_(F.normalize(embeddings, dim=1) * net.logit_scale.double().exp())
    if is_clip:
        return ZeroShotClassifier(net.vision_model, net.visual_projection, head)
    head.bias.copy_(net.logit_bias)
    return ZeroShotClassifier(net.vision_model, nn.Identity(), head)


def _tokenize_prompts(
    prompts: ClassPrompts, config: Any, location: str, revision: str | None
) -> dict[str, Tensor]:
    from transformers import AutoTokenizer

    advice = "It needs the tokenizer's files, and pip install 'feint[transformers]'."
    with wrap_errors(f"Cannot load the tokenizer of {location}", advice, is_download=True):
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=False
        )
    texts, max_length = list(prompts.texts), config.text_config.max_position_embeddings
    texts_by_tokens: dict[tuple[int, ...], str] = {}
    for text, token_ids in zip(texts, map(tuple, tokenizer(texts)["input_ids"]), strict=True):
        if len(token_ids) > max_length:
            raise FeintError(
                f"The prompt {text!r} has {len(token_ids)} tokens, and {location} accepts "
                f"{max_length}. Shorten the class name or prompt_template."
            )
        if token_ids in texts_by_tokens:
            raise FeintError(
                f"The tokenizer of {location} gives the prompts {texts_by_tokens[token_ids]!r} and "
                f"{text!r} the same tokens, so their logits would be equal. Change class_names."
            )
        texts_by_tokens[token_ids] = text
    # SigLIP pools the last position, and was trained with padding to the maximum length.
    padding = "longest" if config.model_type == "clip" else "max_length"
    tokens = tokenizer(texts, padding=padding, max_length=max_length, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}
