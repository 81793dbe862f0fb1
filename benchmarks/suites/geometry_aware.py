"""Benchmarks of GeometryAware: the partition of the models, and the gain over fixed budgets."""

import math

import torch

import feint
from benchmarks import cases
from benchmarks.harness import DEVICE, scale_count
from feint import attacks
from feint.attacks.transfer.partition import split_pool
from feint.attacks.transfer.victims import Transfer

POOL = ("mobilenetv3", "resnet18", "efficientnet_b0", "deit_tiny", "resnet50", "convnext_tiny")
TRAINING = ("mobilenetv3", "resnet18", "resnet50")
"""The training group that the `geometry_partition` suite selects from `POOL`."""

HELD_OUT = ("vit_base", *(name for name in POOL if name not in TRAINING))
PARTITION_IMAGE_COUNT, IMAGE_COUNT, BATCH_SIZE = 8, 16, 4
MAX_EPS = 20 / 255
DEFAULTS = attacks.GeometryAware(eps=MAX_EPS, validation=[]).get_settings()
FIXED_STEPS = {4: 10, 8: 15, 12: 20, 16: 25}
"""The authors' step count for each fixed budget, in 8-bit levels."""


def benchmark_geometry_partition():
    """`split_pool` on six models, with the transfer rate from each (row) to each (column)."""
    pool = [cases.load_model(name) for name in POOL]
    image_set = feint.load_images(cases.DATA_DIRECTORY / "photos/train", pool[0])
    image_set = image_set.select(list(range(scale_count(PARTITION_IMAGE_COUNT))))
    images, labels = image_set.images.to(DEVICE), image_set.labels.to(DEVICE)
    split = split_pool(pool, images, labels, training=3)
    for name, model, rates in zip(POOL, pool, split.rates.tolist(), strict=True):
        group = "training" if model in split.training else "validation"
        row = {"model": name, "images": len(labels), "group": group}
        yield row | dict(zip(POOL, rates, strict=True))


def generate_levels(surrogate, case, ids):
    """Return the iterate of every default level, shape (levels, batch, channels, height, width)."""
    iterates = []

    class RecordingDTMIFGSM(attacks.DTMIFGSM):
        def run_level(self, *arguments):
            result = super().run_level(*arguments)
            iterates.append(result.images)
            return result

    attack = attacks.GeometryAware(
        inner=RecordingDTMIFGSM(MAX_EPS, steps=DEFAULTS["inner"]["steps"]),
        levels=DEFAULTS["levels"],
        validation=surrogate.members[:1],
        threshold=0,  # No image stops, so the validation model has no effect.
    )
    attack(surrogate, case.images, case.labels, ids=ids, seed=0)
    return torch.stack(iterates)


def generate_fixed_budgets(surrogate, case, ids):
    """Return the result of each fixed budget, with GeometryAware's ratio of step size to budget."""
    fixed_attacks = (
        attacks.DTMIFGSM(budget / 255, steps=steps, step_size=budget / 255 / 4)
        for budget, steps in FIXED_STEPS.items()
    )
    arguments = surrogate, case.images, case.labels
    return torch.stack([attack(*arguments, ids=ids, seed=0).images for attack in fixed_attacks])


def record_outputs(ids):
    """Attack the photos `ids`, and return the tensors that the comparison needs.

    Every tensor has the shape (iterates, batch, ...). The iterates are the clean image, then one
    for each fixed budget, then one for each level.
    """
    case = cases.load_indices("resnet18", ids.tolist())
    surrogate = feint.Ensemble([cases.load_model(name) for name in TRAINING])
    fixed, levels = (
        generate_fixed_budgets(surrogate, case, ids),
        generate_levels(surrogate, case, ids),
    )
    iterates = torch.cat([case.images[None], fixed, levels])
    models = {name: cases.load_model(name) for name in HELD_OUT} | {"surrogate": surrogate.eval()}
    with torch.no_grad():
        outputs = {name: torch.stack(list(map(model, iterates))) for name, model in models.items()}
    outputs["distances"] = 255 * (iterates - case.images).abs().amax((2, 3, 4))
    outputs["labels"] = case.labels.expand(len(iterates), -1)
    return outputs


def compare_on_victim(outputs, victim):
    """Yield a row for each fixed budget, and one for the default threshold."""
    labels, distances = outputs["labels"], outputs["distances"]
    is_fooled = outputs[victim].argmax(2) != labels
    correct, first_level = ~is_fooled[0], 1 + len(FIXED_STEPS)
    logits = torch.stack([outputs[name] for name in HELD_OUT if name != victim]).mean(0)
    probabilities = logits.double().softmax(2).gather(2, labels[..., None])[first_level:, :, 0]
    can_stop = (outputs["surrogate"].argmax(2) != labels)[first_level:]

    def measure_iterates(iterate_indices, prefix):
        selection = iterate_indices, torch.arange(len(correct), device=correct.device)
        outcome, distance = Transfer(correct, correct & is_fooled[selection]), distances[selection]
        return {
            f"{prefix}_fooled": int(outcome.success.sum()),
            f"{prefix}_mean_distance": round(float(distance[correct].mean()), 3),
            f"{prefix}_score": outcome.compute_score(distance),
        }

    def measure_threshold(threshold):
        stops = can_stop & (probabilities < threshold)
        stops[-1] = True
        columns = measure_iterates(first_level + stops.byte().argmax(0), "adaptive")
        return {"threshold": threshold, **columns}

    # These thresholds give every distinct outcome, in the order of increasing mean distance.
    thresholds = sorted({1.0, *probabilities.flatten().tolist()}, reverse=True)
    curve = [measure_threshold(threshold) for threshold in thresholds]
    description = {"victim": victim, "correct": int(correct.sum())}
    for iterate_index in range(1, first_level):
        fixed = measure_iterates(iterate_index, "fixed")
        matches = (point for point in curve if point["adaptive_fooled"] >= fixed["fixed_fooled"])
        yield description | fixed | next(matches, {"adaptive_mean_distance": math.inf})
    yield description | measure_threshold(DEFAULTS["threshold"])


def benchmark_geometry_aware():
    """GeometryAware (adaptive) at Linf 20/255, against DTMI-FGSM at fixed budgets.

    MobileNetV3, ResNet-18 and ResNet-50 give the gradients. Each of four other models is the victim
    in turn, and the remaining three validate. A row takes the highest threshold that fools the
    victim as often as the fixed budget, and a victim's last row takes the default threshold.
    Distances are in 8-bit levels, and their mean includes the failures. The score is the paper's.
    """
    ids = cases.get_held_out_start("resnet18") + torch.arange(scale_count(IMAGE_COUNT))
    batches = [record_outputs(batch_ids) for batch_ids in ids.split(BATCH_SIZE)]
    outputs = {key: torch.cat([batch[key] for batch in batches], 1) for key in batches[0]}
    for victim in HELD_OUT:
        yield from compare_on_victim(outputs, victim)
