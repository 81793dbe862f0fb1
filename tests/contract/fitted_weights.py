"""Supplies the `weights` of an attack that is trained against one model."""

from dataclasses import replace

import torch
from contract import tiny


def patch_weights_per_model(monkeypatch, attack_class, get_cnn_weights, get_linear_weights):
    """Make each call use the weights for its goal and for the most recently built model.

    Both functions take whether the call is targeted, and then the arguments of the model's builder.
    """
    latest, call = [get_linear_weights, ()], attack_class.__call__

    def record_calls(build, get_weights):
        def build_and_record(*arguments):
            latest[:] = get_weights, arguments
            return build(*arguments)

        return build_and_record

    def call_with_weights(attack, *arguments, **options):
        get_weights, model_arguments = latest
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            weights = get_weights("targets" in options, *model_arguments)
        return call(replace(attack, weights=weights), *arguments, **options)

    monkeypatch.setattr(tiny, "build_cnn", record_calls(tiny.build_cnn, get_cnn_weights))
    monkeypatch.setattr(tiny, "build_linear", record_calls(tiny.build_linear, get_linear_weights))
    monkeypatch.setattr(attack_class, "__call__", call_with_weights)
