"""Reuses an evaluation at a larger budget, whose ball contains that of a smaller budget."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.core.executor import Job
from feint.core.random_keys import RandomKeys
from feint.evaluation.report import Report, format_budget

_FINDING_PREFIX = "The search skipped the images that are robust at a larger budget of this sweep"


def skip_robust_images(job: Job, larger_run: Report) -> Job:
    """Return a job whose search skips the images that are robust in `larger_run`.

    Any other finding in `larger_run`, such as gradient masking or a model without gradients, means
    that its search need not be the stronger one. Then no image is skipped.
    """
    if list_model_findings(larger_run):
        return job
    result, threat_model = larger_run.result, larger_run.result.config.threat_model
    ids, is_robust = result.ids.cpu(), result.robust.cpu()
    robust_ids = ids[~torch.isin(ids, ids[~is_robust])]  # several images may share an id
    finding = f"{_FINDING_PREFIX}, {format_budget(threat_model.eps, threat_model.norm)}."
    # A batch identifies its images by their random keys, which are a bijection of the ids.
    keys = RandomKeys.from_ids(job.config.seed, robust_ids).keys
    return replace(job, search=partial(_search_remaining_images, job.search, keys, finding))


def list_model_findings(report: Report) -> list[str]:
    """Return the findings of `report`, without the one that `skip_robust_images` adds."""
    return [finding for finding in report.findings if not finding.startswith(_FINDING_PREFIX)]


def _search_remaining_images(
    search: Callable[[SearchDriver, Batch], None],
    skipped_keys: Tensor,
    finding: str,
    driver: SearchDriver,
    batch: Batch,
) -> None:
    """Set the budget of the skipped rows to 0, so that `select_perturbable` drops them."""
    keys, feasible_set = batch.random_keys.keys, batch.feasible_set
    is_skipped = torch.isin(keys, skipped_keys.to(keys.device))
    if is_skipped.any():
        driver.add_finding(finding)
    feasible_set = feasible_set.with_eps(feasible_set.eps.masked_fill(is_skipped, 0))
    search(driver, replace(batch, feasible_set=feasible_set))
