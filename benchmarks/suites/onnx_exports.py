"""Benchmarks of `feint.evaluate` on ONNX exports."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import feint
from benchmarks import cases
from benchmarks.harness import DEVICE, measure_seconds, scale_count

EXPORTS = [  # (model, Linf budget, images, timed images)
    ("cifar10_resnet4b_adv", 2 / 255, 200, 10),
    ("mobilenetv3", 0.1 / 255, 50, 3),
    ("deit_tiny", 0.32 / 255, 12, 1),
]
CLOCK = time.process_time if DEVICE.type == "cpu" else time.perf_counter


def export_model(case, path):
    axes = {"images": {0: "batch"}}
    arguments = case.model, (case.images[:2],), path
    torch.onnx.export(*arguments, input_names=["images"], dynamic_axes=axes, dynamo=False)


def evaluate_export(path, case, eps, black_box=False):
    model = feint.load_model(path, device=DEVICE, black_box=black_box)
    assert black_box or model.access == "gradients", model.load_warnings
    return feint.evaluate(model, case.images, case.labels, eps=eps)


def benchmark_onnx():
    """`evaluate` on an ONNX export and on its PyTorch source. The first correctly classified images
    are timed with gradients and with `black_box=True`, loading included. On a CPU, in CPU seconds.
    """
    for name, eps, image_count, timed_count in EXPORTS:
        case = cases.load_case(name, image_count)
        timed_case = case.select_correct().select_rows(slice(scale_count(timed_count)))
        with TemporaryDirectory() as directory:
            export_model(case, path := Path(directory, "model.onnx"))
            source_result = feint.evaluate(*case.arguments, eps=eps).result
            onnx_result = evaluate_export(path, case, eps).result
            evaluate_timed = partial(evaluate_export, path, timed_case, eps)
            gradient_seconds, by_gradients = measure_seconds(evaluate_timed, CLOCK)
            query_seconds, by_queries = measure_seconds(partial(evaluate_timed, True), CLOCK)
        yield case.describe() | {
            "budget": cases.format_budget("linf", eps),
            "source_robust": case.count_robust(source_result.images, eps),
            "onnx_robust": case.count_robust(onnx_result.images, eps),
            "timed_images": len(timed_case.labels),
            "gradient_unbroken": timed_case.count_robust(by_gradients.result.images, eps),
            "query_unbroken": timed_case.count_robust(by_queries.result.images, eps),
            "gradient_seconds": gradient_seconds,
            "query_seconds": query_seconds,
            "speedup": query_seconds / gradient_seconds,
        }
