"""The attacks that a user adds to an evaluation: their validation, and their stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from feint.attacks.function_attack import AttackFunction, FunctionAttack
from feint.core import validation
from feint.core.attack import Attack
from feint.core.batch import Batch
from feint.core.config import ThreatModel
from feint.core.driver import ZERO_GRADIENTS, SearchDriver
from feint.engine.bpda import BPDA
from feint.errors import FeintError

ExtraAttacks = Sequence[Attack | AttackFunction]

# The attacks after which an evaluation names stages of its own.
_BUILT_IN_STAGE_NAMES = ("FMN", "HopSkipJump", "RayS", "Square")


def build_extra_attacks(entries: ExtraAttacks, threat_model: ThreatModel) -> tuple[Attack, ...]:
    """Return `entries` as attacks. A function gets the budget and the norm of `threat_model`.

    Raises:
        FeintError: An entry is no attack, or has another threat model.
    """
    if not isinstance(entries, list | tuple):
        raise FeintError(f"extra_attacks must be a list, not a {type(entries).__name__}.")
    attacks, norm = [], threat_model.norm
    for entry in entries:
        if isinstance(entry, type) or not callable(entry):
            raise FeintError(
                "extra_attacks must hold attack instances, such as attacks.PGD(eps), or functions "
                f"from (model, images, labels) to images, not {entry!r}."
            )
        if not isinstance(entry, Attack):
            entry = FunctionAttack(entry, threat_model.eps, norm=norm)  # type: ignore[arg-type]
        _check_threat_model(entry, threat_model)
        attacks.append(entry)
    return tuple(attacks)


def list_stage_names(attacks: Sequence[Attack]) -> list[str]:
    """Return each attack's name, with its position if another stage may have that name."""
    names = list(map(_get_name, attacks))
    all_names = [*names, *_BUILT_IN_STAGE_NAMES]
    return [
        name if all_names.count(name) == 1 else f"{name} (extra {position})"
        for position, name in enumerate(names, 1)
    ]


def run_extra_attack(attack: Attack, driver: SearchDriver, batch: Batch) -> None:
    """Run `attack` as it runs alone, and keep the examples that improve on those of `driver`."""
    with _suspend_adaptations(driver):
        if attack.get_threat_model().minimize:
            attack_driver = _run_minimum_norm_attack(attack, driver, batch)
        else:
            attack_driver = SearchDriver(driver.verifier, driver.max_queries, driver.progress)
            attack.search(attack_driver, batch)
        undecided = attack_driver.get_undecided()
    # The evaluation has its own test for zero gradients, and its own remedy.
    if undecided.pop(ZERO_GRADIENTS).any():
        driver.add_finding(f"For some images, every gradient of {_get_name(attack)} was zero.")
    for reason, mask in undecided.items():
        driver.mark_undecided(reason, mask.nonzero().flatten())


def _run_minimum_norm_attack(attack: Attack, driver: SearchDriver, batch: Batch) -> SearchDriver:
    """Search without a bound, and keep the examples within `eps` or nearer than the known ones."""
    feasible_set = batch.feasible_set
    is_bounded = driver.verifier.minimized_norm is None
    max_distance = feasible_set.eps if is_bounded else -driver.get_verified_scores(batch)
    unbounded = replace(batch, feasible_set=feasible_set.with_eps()) if is_bounded else batch
    with driver.use_separate_candidates(feasible_set.norm) as attack_driver:
        attack.search(attack_driver, unbounded)
        is_kept = ~attack_driver.get_active_mask(batch)
        is_kept &= -attack_driver.get_verified_scores(batch) <= max_distance
        attack_driver.verifier.is_success[batch.index] = is_kept
    return attack_driver


@contextmanager
def _suspend_adaptations(driver: SearchDriver) -> Iterator[None]:
    """Restore the model's own gradient."""
    engine = driver.engine
    saved = engine.bpda, engine.uses_head_logits
    engine.bpda, engine.uses_head_logits = BPDA(), False
    try:
        yield
    finally:
        engine.bpda, engine.uses_head_logits = saved


def _get_name(attack: Attack) -> str:
    return str(attack.name) if isinstance(attack, FunctionAttack) else type(attack).__name__


def _check_threat_model(attack: Attack, expected: ThreatModel) -> None:
    name, actual = _get_name(attack), attack.get_threat_model()
    if actual.eps is None and not actual.minimize:
        raise FeintError(
            f"extra_attacks has {name}, which is unrestricted: it has no Lp budget, so it cannot "
            "enter robust accuracy. Run it with feint.run_attack."
        )
    if actual.norm != expected.norm:
        raise FeintError(
            f"extra_attacks has {name} with norm={actual.norm!r}, and the evaluation has "
            f"norm={expected.norm!r}."
        )
    if actual.minimize:
        return
    if expected.eps is None:
        raise FeintError(
            f"extra_attacks has {name} with a budget, and an evaluation without eps takes only "
            "minimum-norm attacks."
        )
    if not _are_equal_budgets(actual.eps, expected.eps, expected.norm):
        raise FeintError(
            f"extra_attacks has {name} with eps={actual.eps}, and the evaluation has "
            f"eps={expected.eps}. Give both the same budget."
        )


def _are_equal_budgets(first: Any, second: Any, norm: str) -> bool:
    first, second = validation.check_eps(first, norm), validation.check_eps(second, norm)
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=0)
