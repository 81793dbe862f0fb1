"""Saves tiny CLIP and SigLIP checkpoints with random weights."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "[PAD] [UNK] [BOS] [EOS] This is a photo sketch of . cat dog fire truck espresso tripod"


def save_checkpoint(directory, family="Siglip", seed=0):
    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[BOS] $A [EOS]", special_tokens=[("[BOS]", 2), ("[EOS]", 3)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_input_names=["input_ids"] + ["attention_mask"] * (family == "CLIP"),
    ).save_pretrained(directory)

    sizes = {"hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = {"vocab_size": len(vocabulary), "max_position_embeddings": 64}
    text_config |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | text_config, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    torch.manual_seed(seed)
    net = getattr(transformers, f"{family}Model")(config).eval()
    net.logit_scale.data.fill_(4.0)
    if family == "CLIP":
        options = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    else:
        net.logit_bias.data.fill_(-3.0)
        options = {"size": {"height": 16, "width": 16}}
    net.save_pretrained(directory)
    getattr(transformers, f"{family}ImageProcessor")(**options).save_pretrained(directory)
    return net
