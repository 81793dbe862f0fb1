"""The last step of a fixed-budget evaluation: 8-bit versions of its adversarial examples."""

from contextlib import suppress
from dataclasses import replace

from feint.core import criteria, rules
from feint.core.batch import Batch, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.descent import ProjectedGradient
from feint.core.driver import NoGradientError, SearchDriver
from feint.ops.quantization import are_quantized


def quantize_examples(driver: SearchDriver, batch: Batch, steps: int) -> None:
    """Replace each adversarial example by an 8-bit one, wherever `steps` steps find one."""
    is_rounded = are_quantized(driver.get_verified_images(batch))
    batch = select_rows(batch, ~driver.get_active_mask(batch) & ~is_rounded)
    center, eps, norm = batch.feasible_set.center, batch.feasible_set.eps, batch.feasible_set.norm
    quantized = FeasibleSet.from_images(
        center, eps, norm, batch.feasible_set.mask, is_quantized=True
    )
    if not (batch := select_rows(replace(batch, feasible_set=quantized), quantized.has_slack())):
        return
    examples = batch.feasible_set.project(driver.get_verified_images(batch))
    with driver.use_separate_candidates() as quantized_driver, suppress(NoGradientError):
        quantized_driver.submit(batch, examples)
        batch, examples = select_rows((batch, examples), quantized_driver.get_active_mask(batch))
        search = ProjectedGradient(
            rule=rules.chain(rules.normalise("l1"), rules.momentum(0.7), rules.steepest(norm)),
            loss=criteria.margin_loss,
            steps=steps,
            step_size=batch.feasible_set.eps / 4,
            start=examples,
        )
        quantized_driver.run(search, batch, early_stop=True)
