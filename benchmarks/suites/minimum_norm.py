"""Benchmarks of the minimum-norm attacks, on correctly classified images at equal step limits."""

from functools import partial
from itertools import product

import foolbox
from adv_lib import attacks as adv_lib
from art.attacks.evasion import SaliencyMapMethod

from benchmarks import cases
from benchmarks.harness import compare_speed, scale_count
from benchmarks.peers import bind_art, bind_feint, bind_foolbox
from feint import attacks

STEPS = scale_count(100, minimum=10)
SIGMA_ZERO_STEPS = 3 * STEPS
BINARY_SEARCH_STEPS = 5
HEADLINE_CASE = "cifar10_resnet4b_adv", 64
HEADLINE_ATTACKS = ["DDN", "FMN L2", "FMN Linf"]
EXTENDED_CASES = [("cifar10_resnet20_std", 16), ("mnist_convsmall_std", 64)]
PHOTO_CASES = [("resnet18", 8), ("deit_tiny", 8)]
JSMA_TARGET_OFFSET = 3
FOOLBOX_FMN = {
    "l2": foolbox.attacks.L2FMNAttack,
    "linf": foolbox.attacks.LInfFMNAttack,
    "l1": foolbox.attacks.L1FMNAttack,
    "l0": foolbox.attacks.L0FMNAttack,
}


def bind_ddn_peers(case):
    return {
        "adv-lib": partial(adv_lib.ddn, *case.arguments, steps=STEPS, levels=None),
        "Foolbox": bind_foolbox(case, foolbox.attacks.DDNAttack(steps=STEPS)),
    }


def bind_fmn_peers(case, norm):
    step_size = 10.0 if norm == "linf" else 1.0  # AttackBench's initial step sizes
    order = cases.NORM_ORDERS[norm]
    return {
        "adv-lib": partial(adv_lib.fmn, *case.arguments, order, steps=STEPS, α_init=step_size),
        "Foolbox": bind_foolbox(case, FOOLBOX_FMN[norm](steps=STEPS, max_stepsize=step_size)),
    }


def bind_carlini_wagner_l2_peers(case):
    settings = {"binary_search_steps": BINARY_SEARCH_STEPS, "max_iterations": STEPS}
    foolbox_attack = foolbox.attacks.L2CarliniWagnerAttack(BINARY_SEARCH_STEPS, STEPS)
    return {
        "adv-lib": partial(adv_lib.carlini_wagner_l2, *case.arguments, **settings),
        "Foolbox": bind_foolbox(case, foolbox_attack),
    }


def bind_carlini_wagner_linf_peers(case):
    return {"adv-lib": partial(adv_lib.carlini_wagner_linf, *case.arguments, max_iterations=STEPS)}


def bind_sigma_zero_peers(case):
    return {"adv-lib": partial(adv_lib.sigma_zero, *case.arguments, num_steps=SIGMA_ZERO_STEPS)}


ATTACKS = {  # (Feint's attack, norm, function that binds the peers to a case)
    "DDN": (attacks.DDN(steps=STEPS), "l2", bind_ddn_peers),
    **{
        f"FMN {norm.capitalize()}": (
            attacks.FMN(norm=norm, steps=STEPS, count="values"),
            norm,
            partial(bind_fmn_peers, norm=norm),
        )
        for norm in FOOLBOX_FMN
    },
    "C&W L2": (
        attacks.CarliniWagner(steps=STEPS, rounds=BINARY_SEARCH_STEPS),
        "l2",
        bind_carlini_wagner_l2_peers,
    ),
    "C&W Linf": (
        attacks.CarliniWagner(norm="linf", steps=STEPS, rounds=BINARY_SEARCH_STEPS),
        "linf",
        bind_carlini_wagner_linf_peers,
    ),
    "SigmaZero": (
        attacks.SigmaZero(steps=SIGMA_ZERO_STEPS, count="values"),
        "l0",
        bind_sigma_zero_peers,
    ),
}


def build_row(attack_name, case, comparison, compute_median):
    return {
        "attack": attack_name,
        **case.describe(),
        **comparison.compute_strength_columns("median_distance", compute_median),
        **comparison.get_timing_columns(),
    }


def compare_attack(attack_name, case, min_repeats):
    attack, norm, bind_peers = ATTACKS[attack_name]
    comparison = compare_speed(bind_feint(case, attack), bind_peers(case), min_repeats=min_repeats)
    return build_row(
        attack_name, case, comparison, partial(case.compute_median_distance, norm=norm)
    )


def compare_jsma(case, is_targeted):
    """Compare the changed pixels of both libraries' default algorithms.

    Without targets ART draws random ones. Its example then counts if it has any wrong class.
    """
    targets = (case.labels + JSMA_TARGET_OFFSET) % 10 if is_targeted else None
    peers = {
        f"ART, batch size {size}": bind_art(
            case, SaliencyMapMethod, targets, use_labels=False, theta=1.0, batch_size=size
        )
        for size in (1, len(case.labels))
    }

    def compute_median(images):
        predictions = case.predict_classes(images)
        failed_mask = predictions != targets if is_targeted else predictions == case.labels
        pixel_counts = (images != case.images).any(1).flatten(1).sum(1).double()
        return float(pixel_counts.masked_fill(failed_mask, float("inf")).median())

    run_feint = bind_feint(case, attacks.JSMA(), targets=targets)
    comparison = compare_speed(run_feint, peers, min_repeats=1)
    name = f"JSMA, {'targeted' if is_targeted else 'untargeted'}"
    return build_row(name, case, comparison, compute_median)


def benchmark_minimum_norm():
    """Minimum-norm attacks against adv-lib and Foolbox, at equal step limits."""
    case = cases.load_case(*HEADLINE_CASE).select_correct()
    return (compare_attack(name, case, min_repeats=3) for name in HEADLINE_ATTACKS)


def benchmark_minimum_norm_extended():
    """Minimum-norm and sparse attacks on undefended models, at equal step limits."""
    correct_cases = [cases.load_case(*settings).select_correct() for settings in EXTENDED_CASES]
    for name, case in product(ATTACKS, correct_cases):
        yield compare_attack(name, case, min_repeats=1)


def benchmark_carlini_wagner():
    """Carlini-Wagner L2 at its defaults, against peers with the same step limits."""
    for settings in [HEADLINE_CASE, *EXTENDED_CASES, *PHOTO_CASES]:
        case = cases.load_case(*settings, cases.get_held_out_start(settings[0])).select_correct()
        yield compare_attack("C&W L2", case, min_repeats=1)


def benchmark_jsma():
    """JSMA at its defaults against ART's with theta = 1. Distances count pixels."""
    for settings, is_targeted in product([HEADLINE_CASE, *EXTENDED_CASES], (True, False)):
        yield compare_jsma(cases.load_case(*settings).select_correct(), is_targeted)
