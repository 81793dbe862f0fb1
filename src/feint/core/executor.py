"""Executes a search on each shard of a task, from the clean pass to the verified result.

Calls of an attack, `run_attack` and `evaluate` all go through `execute_shards`.
"""

import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core import majority_vote, validation
from feint.core.batch import Batch
from feint.core.config import RunConfig
from feint.core.criteria import Criterion
from feint.core.driver import SearchDriver
from feint.core.embedding import EmbeddingGoal
from feint.core.majority_vote import CANDIDATE_DRAWS, VOTE_DRAWS
from feint.core.progress import Outcome, Progress, Stage, open_progress
from feint.core.random_keys import RandomKeys
from feint.core.result import Result, join_results
from feint.core.task import Shard, Task
from feint.core.vector_goal import VectorGoal
from feint.core.verifier import Verifier
from feint.engine.device import to_device
from feint.engine.microbatching import ModelFailure
from feint.engine.model import Model
from feint.engine.prepared_model import PreparedModel, prepare_model
from feint.errors import FeintError


@dataclass(frozen=True)
class Job:
    """The part of a run that all shards have in common. It is sent to each worker once.

    Attributes:
        search: Submits candidates for a shard, as `Attack.search_shard` does.
        class_ranges: Those of the whole task, so that an invalid class stops the first shard.
        check_first_shard: Inspects the clean predictions of the first shard before the search.
        class_counts: The number of model outputs in each shard that this process has executed.
    """

    model: Model
    config: RunConfig
    search: Callable[[SearchDriver, Batch], None]
    class_ranges: Mapping[str, tuple[int, int]]
    check_first_shard: Callable[[Verifier], None] | None = None
    class_counts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ShardOutput:
    """The result of a shard, and what was recorded during its search.

    Attributes:
        backend: The backend that ran the model, and the reason for any fallback.
        clean_logits: Shape (draws, images, classes). `replay_clean_logits` reproduces them.
        round_off: Their round-off error, relative to the largest logit.
        random_stream: The value of `describe_random_stream` where the shard ran.
    """

    index: int
    result: Result
    stages: tuple[Stage, ...]
    findings: tuple[str, ...]
    diagnostics: dict[str, Outcome]
    seconds: float
    backend: str
    clean_logits: Tensor
    round_off: float
    random_stream: str


Dispatcher = Callable[[Job, Iterator[Shard], Progress], Iterator[ShardOutput]]
"""Calls `execute_shard` on each shard, in any process, and yields the outputs in any order."""


def execute_job(task: Task, job: Job) -> Result:
    """Execute all shards in this process, and return the joined result."""
    if task.has_mixed_shapes:
        raise FeintError(
            "With threat_space='source' these images differ in size, so Result.images cannot hold "
            "them. Use feint.run_attack(attack, model, images, out=...), which writes each file."
        )
    shards = task.split_indices()
    if not shards:
        return Result.create_empty(job.config, task.device)
    outputs = execute_shards(task, job, dict(enumerate(shards)))
    return join_results([output.result for output in outputs], shards)


def execute_shards(
    task: Task, job: Job, shards: Mapping[int, Tensor], dispatch: Dispatcher | None = None
) -> Generator[ShardOutput, None, None]:
    """Yield the output of each shard as it finishes.

    Args:
        shards: The image indices of each shard to execute, by shard index.
        dispatch: By default the shards run in this process, in order.
    """
    with (
        open_progress(task.shows_progress, task.shape[0]) as progress,
        closing(task.prefetch_shards(shards)) as loaded,
    ):
        progress.skip(task.shape[0] - sum(map(len, shards.values())))
        if dispatch:
            yield from dispatch(job, loaded, progress)
        else:
            yield from (execute_shard(job, shard, progress) for shard in loaded)


def execute_shard(job: Job, shard: Shard, progress: Progress) -> ShardOutput:
    """Classify the clean images, run the search, and verify its candidates."""
    start_time = time.perf_counter()
    progress.begin_shard(len(shard.ids))
    config, threat_model = job.config, job.config.threat_model
    errors = {row: f"unreadable: {reason}" for row, reason in shard.read_errors.items()}
    with _prepare_shard_model(job.model, config, shard) as engine:

        def copy_to_device(values: Tensor | None) -> Any:
            # Autograd cannot save a tensor that was created in the caller's inference mode.
            return None if values is None else values.to(engine.device, copy=True)

        clean = validation.copy_as_float(to_device(shard.images, engine.device))
        eps = copy_to_device(shard.eps.to(clean.dtype))
        index = torch.arange(len(clean), device=engine.device)
        feasible_set = threat_model.build_feasible_set(clean, eps, copy_to_device(shard.mask))
        if threat_model.quantization_levels:
            validation.check_quantized_budget(feasible_set, clean, eps)
        start = None
        if shard.start is not None:
            start = validation.convert_to_float(copy_to_device(shard.start)).to(clean.dtype)
            validation.check_start_units(start, feasible_set)
            start = feasible_set.project(feasible_set.clip(start.contiguous()))
        try:
            clean_logits = _compute_clean_logits(job, engine, clean, index)
        except Exception as failure:
            # After a successful first shard, the cause is the predict function, not the setup.
            if shard.index == 0 or isinstance(job.model.net, nn.Module):
                raise
            errors |= dict.fromkeys(range(len(clean)), _warn_of_failure(failure))
            max_class = max([config.goal.top_k, *(high for _, high in job.class_ranges.values())])
            if isinstance(config.goal, VectorGoal):
                if not job.class_counts:  # the shape of a result depends on the output's size
                    raise
                max_class = job.class_counts[0] - 1
            clean_logits = clean.new_full((1, len(clean), max_class + 1), math.nan)
        round_off = engine.properties.round_off
        labels = copy_to_device(shard.labels)
        if isinstance(config.goal, VectorGoal):
            given = {"labels": shard.labels, "targets": shard.targets}
            config.goal.check_output_size(clean_logits.shape[2], given)
        labels = config.goal.infer_labels(clean_logits).mode(0).values if labels is None else labels
        criterion = config.goal.build_criterion(labels, copy_to_device(shard.targets))
        random_keys = RandomKeys.from_ids(config.seed, copy_to_device(shard.ids))
        soft_labels = copy_to_device(shard.soft_labels)
        loss_data = {name: copy_to_device(data) for name, data in shard.loss_data.items()}
        if (
            soft_labels is not None
            and job.class_counts
            and soft_labels.shape[1] != job.class_counts[0]
        ):
            raise FeintError(
                f"The soft labels have {soft_labels.shape[1]} columns, and the model has "
                f"{job.class_counts[0]} classes."
            )

        def run_search(draws: Tensor) -> SearchDriver:
            logits, max_queries = draws[0], config.max_queries
            if engine.properties.is_stochastic:
                logits = majority_vote.select_draw(draws, criterion, len(draws) // 2)
                max_queries = max_queries and max_queries - VOTE_DRAWS  # reserve the final vote
            _check_classes(config, criterion, logits, is_first_shard=shard.index == 0)
            minimized_norm = threat_model.norm if threat_model.minimize else None
            verifier = Verifier(engine, clean, logits, criterion, minimized_norm)
            if errors:
                verifier.has_error[list(errors)], verifier.is_correct[list(errors)] = True, False
            if job.check_first_shard and shard.index == 0:
                job.check_first_shard(verifier)
            driver = SearchDriver(verifier, max_queries, progress)
            try:
                search_criterion = replace(
                    criterion, clean_logits=logits, soft_labels=soft_labels, loss_data=loss_data
                )
                job.search(driver, Batch(index, search_criterion, feasible_set, random_keys, start))
                engine.run_pending_check()
                verifier.check_repeatability(config.max_queries)
            except ModelFailure as failure:
                is_unfinished = verifier.is_correct & ~verifier.is_success
                verifier.has_error |= is_unfinished
                rows = is_unfinished.nonzero().flatten().tolist()
                errors.update(dict.fromkeys(rows, _warn_of_failure(failure)))
            return driver

        driver = run_search(clean_logits)
        if engine.properties.is_stochastic and len(clean_logits) == 1:
            # The randomness was detected during the search, which relied on single draws.
            _check_vote_budget(config, spent_queries=int(engine.queries.max()))
            driver = run_search(majority_vote.draw_logits(engine, clean, index, VOTE_DRAWS))
        if engine.properties.is_stochastic:
            config = replace(config, vote_draws=VOTE_DRAWS)
        result = driver.verifier.build_result(
            feasible_set, eps, driver.get_undecided(), shard.ids, config
        )
        backend = engine.backend_description
    if errors:
        reasons = [errors.get(row, reason) for row, reason in enumerate(result.reason)]
        result = replace(result, reason=np.array(reasons))
    return ShardOutput(
        shard.index,
        result.to(shard.images.device),
        tuple(progress.stages.values()),
        tuple(progress.findings),
        progress.diagnostics,
        time.perf_counter() - start_time,
        backend,
        clean_logits,
        round_off,
        describe_random_stream(job.model, engine.device),
    )


def replay_clean_logits(job: Job, shard: Shard) -> Tensor:
    """Repeat the clean passes of `execute_shard`, with the same states of the global generators."""
    with _prepare_shard_model(job.model, job.config, shard) as engine:
        clean = validation.copy_as_float(to_device(shard.images, engine.device))
        index = torch.arange(len(clean), device=engine.device)
        return _compute_clean_logits(job, engine, clean, index)


def describe_random_stream(model: Model, device: torch.device) -> str:
    """Equal descriptions imply equal microbatches and generators, and so equal seeded draws."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{hardware}, torch {torch.__version__}, max_batch {model.max_batch}"


@contextmanager
def _prepare_shard_model(model: Model, config: RunConfig, shard: Shard) -> Iterator[PreparedModel]:
    seed, device = config.seed + shard.index, shard.images.device
    max_queries = config.max_queries
    with prepare_model(model, device, seed, config.precision, max_queries=max_queries) as engine:
        engine.preprocessor = shard.preprocessor and shard.preprocessor.to(engine.device)
        yield engine


def _compute_clean_logits(job: Job, engine: PreparedModel, clean: Tensor, index: Tensor) -> Tensor:
    """Return logits of shape (draws, images, classes). A deterministic model has one draw."""
    logits = engine.start_shard(clean)
    class_count = engine.class_count
    job.class_counts.append(class_count)
    if class_count != job.class_counts[0]:
        raise FeintError(f"it returned {class_count} scores per image, not {job.class_counts[0]}")
    for name, (min_class, max_class) in job.class_ranges.items():
        validation.check_classes(name, min_class, max_class, class_count)
    if job.config.goal.top_k >= class_count:
        raise FeintError(f"top_k must be below the model's {class_count} classes.")
    if not engine.properties.is_stochastic:
        return logits[None]
    _check_vote_budget(job.config)
    draws = majority_vote.draw_logits(engine, clean, index, VOTE_DRAWS)
    engine.check_draws(clean, draws)
    return draws


def _check_vote_budget(config: RunConfig, spent_queries: int = 0) -> None:
    min_queries = spent_queries + 2 * (VOTE_DRAWS + CANDIDATE_DRAWS)
    if config.max_queries is not None and config.max_queries < min_queries:
        raise FeintError(
            f"The model is stochastic, so each image needs a majority vote over {VOTE_DRAWS} draws "
            f"before and after the attack. Raise max_queries to at least {min_queries}."
        )


def _check_classes(
    config: RunConfig, criterion: Criterion, logits: Tensor, is_first_shard: bool
) -> None:
    # The nearest reference of an unlabeled image need not be its own.
    has_own_class = config.is_labeled or not isinstance(config.goal, EmbeddingGoal)
    if criterion.targets is not None and has_own_class:
        is_equal = (criterion.targets == criterion.labels).reshape(len(logits), -1).all(1)
        is_own_class = is_equal & ~logits.isnan().any(1)
        if image_count := int(is_own_class.sum()):
            raise FeintError(
                f"The target is the image's own class for {image_count} image(s), so there is "
                "nothing to attack. Exclude those images, or give them other targets."
            )
    if isinstance(config.goal, VectorGoal):
        return
    if is_first_shard and validation.looks_one_based(criterion.labels, logits.argmax(1)):
        warnings.warn(validation.ONE_BASED, stacklevel=8)


def _warn_of_failure(failure: Exception) -> str:
    """Warn, and return the reason to record for the affected images."""
    cause = str(failure).rstrip(".")
    warnings.warn(
        f"The model failed in mid-run: {cause}. Finished images are kept, and the others are "
        "counted as errors.",
        stacklevel=2,
    )
    return f"the model failed in mid-run: {cause}"
