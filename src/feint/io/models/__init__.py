"""Loads classifiers from timm, transformers, torchvision, and model or Python files."""

from feint.io.models.load import load_model

__all__ = ["load_model"]
