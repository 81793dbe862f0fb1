"""Benchmarks of `threat_space="source"`, checked with timm's own transform and model."""

import json
import resource
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image

import feint
from benchmarks import cases
from benchmarks.harness import DEVICE, measure_seconds, run_in_process, scale_count

MODEL = cases.HUB_MODELS["resnet18"]
IMAGE_COUNT = 32
BUDGET_LEVELS = 4
MIXED_SIZES = [  # (width, height), from the model's own size to 12 megapixels
    *((4000, 3000), (224, 224), (640, 480), (333, 500), (1024, 768), (160, 120), (500, 375)),
    *((1920, 1080), (480, 640), (800, 533), (299, 299), (1200, 1600), (612, 408), (720, 1280)),
    *((401, 267), (2048, 1536), (3000, 4000), (256, 341), (640, 427), (900, 300), (750, 1000)),
]
TIMED_SIZES = {
    "4 sizes": [(640, 480), (640, 427), (480, 640), (640, 360)],
    "32 sizes": [(640, 360 + 4 * index) for index in range(IMAGE_COUNT)],
}


def benchmark_source_space():
    """`evaluate` at 4/255 on ResNet-18, with the budget on JPEG files at their own size.

    The files are photos that were enlarged to these sizes, and the labels are the clean
    predictions. An example is confirmed if it is a PNG of its JPEG's size, within the budget, and
    changes the prediction of timm's own transform and model. Times are the process's CPU time, and
    the default is `threat_space="input"` on the same files. Only the source runs try a single step
    before the diagnostics, which is why they can be the faster ones.
    """
    with TemporaryDirectory() as name:
        root = Path(name)
        images_directory = write_jpegs(root / "mixed", MIXED_SIZES)
        if error := run_in_process(evaluate_files, images_directory, root):
            raise RuntimeError(error)
        row = {"files": "up to 12 megapixels", **check_examples(images_directory, root / "run")}
        yield row | json.loads((root / "usage.json").read_text())
        model = feint.load_model(MODEL, device=str(DEVICE))
        feint.evaluate(model, torch.rand(1, 3, 224, 224), eps=BUDGET_LEVELS / 255)  # warm-up
        for title, sizes in TIMED_SIZES.items():
            images = feint.load_images(write_jpegs(root / title, sizes), model)
            yield {"files": f"640 pixels, {title}", **compare_times(model, images)}


def write_jpegs(directory, sizes):
    directory.mkdir()
    photos = sorted((cases.DATA_DIRECTORY / "photos/eval").glob("*.png"))
    for path, size in zip(photos[: scale_count(IMAGE_COUNT)], cycle(sizes)):
        with Image.open(path) as photo:
            photo.convert("RGB").resize(size).save(directory / f"{path.stem}.jpg", quality=90)
    return directory


def evaluate_files(images_directory, output_directory):
    """Run in a new process, so that the peak memory is that of this evaluation."""
    model = feint.load_model(MODEL, device=str(DEVICE))
    start, out = time.process_time(), output_directory / "run"
    feint.evaluate(model, images_directory, eps=BUDGET_LEVELS / 255, threat_space="source", out=out)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    usage = {"source_seconds": time.process_time() - start, "peak_gigabytes": peak_bytes / 1e9}
    (output_directory / "usage.json").write_text(json.dumps(usage))


def check_examples(images_directory, run_directory):
    network = timm.create_model(f"hf_hub:{MODEL}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.no_grad()
    def is_confirmed(sample):
        with (
            Image.open(images_directory / sample["name"]) as original,
            Image.open(run_directory / sample["file"]) as example,
        ):
            if example.format != "PNG" or example.size != original.size:
                return False
            distance = np.abs(np.asarray(example, np.int16) - np.asarray(original)).max()
            logits = network(torch.stack([transform(original), transform(example)]))
        return bool(distance <= BUDGET_LEVELS and logits[0].argmax() != logits[1].argmax())

    samples = feint.load_run(run_directory).samples
    broken = [sample for sample in samples if sample["status"] == feint.Status.BROKEN]
    confirmed_count = sum(map(is_confirmed, broken))
    return {"images": len(samples), "broken": len(broken), "confirmed": confirmed_count}


def compare_times(model, images):
    def measure_space(space):
        def run():
            return feint.evaluate(model, images, eps=BUDGET_LEVELS / 255, threat_space=space)

        return measure_seconds(run, time.process_time)

    (default_seconds, _), (source_seconds, report) = map(measure_space, ("input", "source"))
    return {
        "images": len(images),
        "broken": report.result.count(feint.Status.BROKEN),
        "source_seconds": source_seconds,
        "default_seconds": default_seconds,
        "time_ratio": source_seconds / default_seconds,
    }
