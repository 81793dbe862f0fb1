"""Benchmarks of the patch, the universal perturbation and the label-only Linf attacks."""

from functools import partial
from unittest import mock

import feint
from benchmarks import cases
from benchmarks.harness import REPOSITORY, measure_seconds, scale_count
from feint import attacks, nets

CHECKPOINT_DIRECTORY = REPOSITORY / "build/benchmarks"
TOASTER = 859
UNIVERSAL_EPS = 10 / 255
LABEL_ONLY_CASES = [  # (model, image count, eps, queries)
    ("mnist_convsmall_std", 60, 0.15, 500),
    ("mnist_cnn_a_adv", 60, 0.3, 500),
    ("cifar10_resnet2b_adv", 60, 8 / 255, 500),
    ("cifar10_cnn_a_adv", 60, 8 / 255, 500),
    ("cifar10_resnet20_std", 16, 8 / 255, 500),
    ("mnist_convsmall_std", 30, 0.12, 5000),
    ("cifar10_resnet2b_adv", 30, 4 / 255, 5000),
]


def fit_pattern(kind, model, **settings):
    """Fit on the training photos. The checkpoint and its sample grid are kept for inspection."""
    trainer_class, path = nets.trainer(kind), CHECKPOINT_DIRECTORY / f"{kind}.safetensors"
    train = trainer_class(steps=scale_count(trainer_class.steps), **settings)
    images = feint.load_images(cases.DATA_DIRECTORY / "photos/train", model)
    path.unlink(missing_ok=True)
    return train(images, model=model, out=path)


def score_pattern(attack, case, target=None):
    """Yield a row for `attack` and one for its control, from the plain model's predictions."""
    clean_predictions = case.predict_classes(case.images)
    for pattern, variant in (("fitted", attack), ("random", attack.create_control())):
        result = variant(*case.arguments, targets=target, seed=0, eight_bit=True)
        predictions = case.predict_classes(result.images)
        row = {"pattern": pattern, **case.describe()}
        row["changed"] = int((predictions != clean_predictions).sum())
        yield row if target is None else row | {"at_target": int((predictions == target).sum())}


def benchmark_patch():
    """A patch fitted at its defaults on 700 photos, and scored on others as 8-bit images.

    Its target is "toaster". It covers 6.4% to 10% of a photo, at one random placement.
    """
    case = cases.load_case("resnet18", 200)
    weights = fit_pattern("patch", case.model, target=TOASTER)
    yield from score_pattern(attacks.AdversarialPatch(weights=weights), case, TOASTER)


def benchmark_universal():
    """A perturbation of Linf 10/255 fitted at its defaults on 700 photos, and scored on others."""
    case = cases.load_case("resnet18", 200)
    weights = fit_pattern("universal", case.model, eps=UNIVERSAL_EPS)
    yield from score_pattern(attacks.UniversalPerturbation(UNIVERSAL_EPS, weights=weights), case)


def benchmark_label_only():
    """`evaluate` in Linf on a model that returns labels, with RayS and with HopSkipJump alone."""
    for name, image_count, eps, queries in LABEL_ONLY_CASES:
        case = cases.load_case(name, image_count).select_correct()
        model = feint.Model(case.predict_classes, outputs="labels")
        max_queries = scale_count(queries, minimum=100)
        evaluate = partial(
            feint.evaluate, model, case.images, case.labels, eps=eps, max_queries=max_queries
        )
        for attack_name in ("HopSkipJump", "RayS"):
            with mock.patch("feint.evaluation.black_box.prefers_rays") as prefers_rays:
                prefers_rays.return_value = attack_name == "RayS"
                seconds, report = measure_seconds(evaluate)
            yield case.describe() | {
                "budget": cases.format_budget("linf", eps),
                "max_queries": max_queries,
                "attack": attack_name,
                "successful": len(case.labels) - case.count_robust(report.result.images, eps),
                "undecided": report.result.count(feint.Status.UNDECIDED),
                "mean_queries": round(float(report.result.queries.float().mean())),
                "seconds": seconds,
            }
