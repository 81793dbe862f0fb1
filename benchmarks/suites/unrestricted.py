"""Benchmarks of the attacks that no peer implements. Outputs are quantized to uint8."""

from dataclasses import fields, replace
from functools import partial

from torch.nn import functional as F

import feint
from benchmarks import cases
from benchmarks.harness import DEVICE, measure_seconds, scale_count
from feint import attacks, metrics, nets

UNRESTRICTED_ATTACKS = [  # (model, attack constructor)
    ("resnet18", attacks.AdvDrop),
    ("resnet18", attacks.FSA),
    ("resnet18", attacks.HSVShift),
    ("resnet18", partial(attacks.ColorFool, regions="none")),
    ("resnet18", attacks.ACE),
    ("resnet18", partial(attacks.Spatial, early_stop=True)),
    ("resnet18", attacks.CAdv),
    ("resnet18", attacks.TAdv),
    ("deit_tiny", partial(attacks.ATA, 1024, steps=50)),
]
ATA_VICTIMS = [
    "timm/deit_small_patch16_224.fb_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
]
MIN_TRAINING_STEPS = {"acgan": 400}  # An untrained AC-GAN cannot generate a requested class.


def scale_steps(config, minimum=2):
    """Return a copy of an attack or a trainer, with its `steps` field scaled."""
    if "steps" not in {field.name for field in fields(config) if field.init}:
        return config
    return replace(config, steps=scale_count(config.steps, minimum))


def measure_attack(case, attack, targets=None):
    run_attack = partial(attack, *case.arguments, targets=targets, eight_bit=True, seed=0)
    seconds, result = measure_seconds(run_attack)
    predictions = case.predict_classes((result.images * 255).round() / 255)
    successful_mask = predictions != case.labels if targets is None else predictions == targets
    row = {"attack": type(attack).__name__, **case.describe()}
    return result, row | {
        "successful": int((successful_mask & result.success.to(DEVICE)).sum()),
        "median_queries": int(result.queries.median()),
        "seconds": seconds,
    }


def benchmark_unrestricted():
    """Unrestricted attacks on correctly classified ImageNet images."""
    for name, build_attack in UNRESTRICTED_ATTACKS:
        case = cases.load_case(name, 64).select_correct()
        result, row = measure_attack(case, scale_steps(build_attack()))
        yield row | {"median_psnr": float(metrics.psnr(case.images, result.images).median())}


def benchmark_ata():
    """Transfer of ATA's 1,024 pixels from DeiT-tiny to three ViTs, for each pixel selection."""
    case = cases.load_case("deit_tiny", 64, cases.get_held_out_start("deit_tiny")).select_correct()
    victims = [replace(case, model=feint.load_model(name, device=DEVICE)) for name in ATA_VICTIMS]
    correct_masks = [victim.compute_correct_mask(case.images) for victim in victims]
    for positions in ("attention", "even", "random"):
        attack = scale_steps(attacks.ATA(1024, steps=50, positions=positions))
        result, row = measure_attack(case, attack)
        is_changed = (result.images != case.images).any(1).float()
        patch_counts = F.avg_pool2d(is_changed, 16, divisor_override=1).flatten(1)
        yield row | {
            "positions": positions,
            "max_pixels_per_patch": int(patch_counts.amax(1).median()),
            "correct_predictions": sum(int(mask.sum()) for mask in correct_masks),
            "transferred": sum(
                int((mask & ~victim.compute_correct_mask(result.images)).sum())
                for victim, mask in zip(victims, correct_masks, strict=True)
            ),
        }


def benchmark_generative():
    """Generative attacks on MNIST, trained at their defaults. EGM targets the next class."""
    case = cases.load_case("mnist_convsmall_std", 300).select_correct()
    training_set = feint.load_images(cases.DATA_DIRECTORY / "mnist_train.npz")

    def train_network(kind, images=training_set, model=None, **settings):
        trainer = scale_steps(nets.trainer(kind)(**settings), MIN_TRAINING_STEPS.get(kind, 2))
        return measure_seconds(partial(trainer, images, model=model, device=DEVICE))

    seconds, generator = train_network("advgan", model=case.model, eps=0.3)
    _, row = measure_attack(case, attacks.AdvGAN(0.3, weights=generator))
    yield row | {"training_seconds": seconds}

    seconds, acgan = train_network("acgan")
    _, row = measure_attack(case, scale_steps(attacks.ACGAN(weights=acgan)))
    yield row | {"training_seconds": seconds}

    seconds, egm = train_network("egm", training_set.select(range(32)), case.model, generator=acgan)
    _, row = measure_attack(case, attacks.EGM(weights=egm), targets=(case.labels + 1) % 10)
    yield row | {"training_seconds": seconds}
