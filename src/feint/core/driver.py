"""The search driver: an attack's only access to the model, the query budget and the verifier."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from feint.core.batch import Batch, select_best_rows, select_rows
from feint.core.criteria import Loss
from feint.core.progress import AttackRecord, Progress, Stage
from feint.core.search import IterativeSearch, Observation, SearchResult, State, Tracker
from feint.core.verifier import Verifier
from feint.engine.microbatching import concatenate_parts
from feint.engine.model_state import isolate_rng
from feint.errors import FeintError
from feint.ops.quantization import are_quantized
from feint.ops.tensors import is_async_device

OUT_OF_QUERIES = "out of queries"
ZERO_GRADIENTS = "every gradient was zero"

_ASYNC_CHECK_INTERVAL = 4  # steps between host synchronizations on an accelerator
_MIN_PREDICTED_GAIN_RATIO = (
    3  # the predicted increase of the loss, over the increase that is needed
)

# Autograd has no exception classes for these, so they are recognized by their messages.
_AUTOGRAD_ERRORS = {
    "Tensor that requires grad": "it leaves PyTorch, as for NumPy. Write that step in PyTorch",
    "derivative for": "one of its operations has no derivative. Replace that operation",
    "modified by an inplace operation": "it overwrites a tensor in place. Use a copy there",
    "use_reentrant": "it checkpoints with use_reentrant=True. Turn checkpointing off",
    "Inference tensors cannot be saved": (
        "it holds tensors made under torch.inference_mode. Build it outside that mode"
    ),
}


class NoGradientError(FeintError):
    """The model cannot be differentiated."""


class SearchDriver:
    """Runs searches on one shard of images, and does their bookkeeping.

    The driver counts and limits queries, tracks the best iterate, hands candidates to the verifier
    and drops the rows whose image has a verified adversarial example. An attack never reports a
    success itself.

    Attributes:
        clean_images: Of the whole shard. Index it with `batch.index`.
        clean_logits: The model's logits for `clean_images`.
        is_correct: A mask of the images that the model classifies correctly.
        has_error: A mask of the images for which the model gave NaN or infinite outputs.
        max_queries: The limit on each image's model passes, or None.
        verification_cost: The queries that `submit` takes for an image.
        eot_samples: The passes that `compute_gradient` averages, for a stochastic model.
        is_async: Whether reading a tensor's value makes the host wait for the device.
    """

    def __init__(self, verifier: Verifier, max_queries: int | None, progress: Progress) -> None:
        self.verifier, self.engine, self.progress = verifier, verifier.engine, progress
        self.model, self.precision = self.engine.model, self.engine.precision
        self.clean_images, self.clean_logits = verifier.clean_images, verifier.clean_logits
        self.is_correct, self.has_error = verifier.is_correct, verifier.has_error
        self.max_queries, self.verification_cost = max_queries, verifier.cost
        self.eot_samples = 1
        self.is_async = is_async_device(self.engine.device)
        self._undecided: dict[str, Tensor] = {}
        self._was_differentiated = torch.zeros_like(self.is_correct)
        self._had_gradient = torch.zeros_like(self.is_correct)
        # Where queries are limited or metered, none may be spent after a success.
        is_unmetered = max_queries is None and self.model.access == "gradients"
        self._check_interval = _ASYNC_CHECK_INTERVAL if self.is_async and is_unmetered else 1
        self._pending: list[tuple[Batch, Tensor, Tensor]] = []

    def run(
        self,
        search: IterativeSearch[State],
        batch: Batch,
        *,
        early_stop: bool = False,
        submit: bool = True,
        tracker: Tracker | None = None,
    ) -> SearchResult[State]:
        """Run `search` on `batch`, and verify each row's best or last iterate.

        Args:
            search: The attack's `init_state` and `step`.
            batch: The rows to attack. Several may share an image if the search tracks the best.
            early_stop: Verify each iterate that looks adversarial, and stop on its image if it is.
            submit: Verify the final iterates. Rows that run out of queries are always verified.
            tracker: Keeps the candidates of a minimum-norm search, and verifies them itself.

        Returns:
            The rows that took every step, with their final state.
        """
        state, rows = search.init_state(batch), torch.arange(len(batch), device=batch.index.device)

        def compact(is_active: Tensor | None, observation: Any = None) -> Any:
            nonlocal batch, state, rows
            if is_active is not None:
                batch, state, rows, observation = select_rows(
                    (batch, state, rows, observation), is_active
                )
            return observation

        def get_candidates() -> Tensor:
            if tracker:
                return tracker.get_candidates(batch)
            return state.images if state.best is None else state.best.images

        finished_early = []
        pass_count = search.passes_per_step + bool(tracker)  # a tracker may verify after any step
        for step in range(search.steps):
            if self.max_queries is not None:
                compact(self.enforce_query_budget(batch, get_candidates(), pass_count))
            if not batch:
                break
            observation = search.observe(self, batch, state, step)
            observation.step = step
            if tracker:
                tracker.observe(batch, observation)
            elif state.best is not None:
                score = observation.loss if observation.score is None else observation.score
                observation.is_best = state.best.update(
                    observation.images, score, observation.is_adversarial
                )
            if early_stop:
                is_active = self.verify_candidates(batch, observation.images, observation.logits)
                observation = compact(is_active, observation)
                if not batch:
                    break
            state = search.step(batch, state, observation)
            if early_stop and search.is_locally_linear and step + 1 < search.steps:
                compact(self._verify_crossings(batch, observation, state.images))
            is_check_due = (step + 1) % self._check_interval == 0
            if state.is_done is not None and is_check_due and state.is_done.any():
                if not submit:
                    finished_early.append(select_rows((rows, state), state.is_done))
                elif not tracker:
                    self.submit(batch, get_candidates(), state.is_done)
                compact(~state.is_done)
        if submit and batch and not tracker:
            mask = None
            if (best := state.best) is not None:
                mask = select_best_rows(
                    batch.index, best.score.masked_fill(best.is_adversarial, math.inf)
                )
            self.submit(batch, get_candidates(), mask)
        return SearchResult(batch, state, rows, finished_early)

    # Model passes

    @property
    def is_low_precision(self) -> bool:
        """Whether the search runs in bfloat16 or TF32, so that logits have few valid digits."""
        return self.engine.is_low_precision

    @property
    def is_stochastic(self) -> bool:
        """Whether the model's output for an image varies between passes."""
        return self.engine.properties.is_stochastic

    @property
    def has_nonsmooth_ops(self) -> bool:
        """Whether the model calls a function that has a surrogate gradient."""
        return self.engine.has_nonsmooth_ops

    @property
    def returns_logits(self) -> bool:
        """Whether the model returns logits. Otherwise `clean_logits` may have saturated."""
        return self.engine.output_kind == "logits"

    @property
    def visible_box(self) -> tuple[int, int, int, int]:
        """The top, left, height and width of the region that the model's preprocessing keeps."""
        preprocessor, (height, width) = self.engine.preprocessor, self.clean_images.shape[2:]
        return preprocessor.visible_box if preprocessor else (0, 0, height, width)

    def use_float32(self) -> AbstractContextManager[None]:
        """Return a context in which the search's passes have float32 accuracy."""
        return self.engine.use_float32()

    def fix_random_numbers(self, batch: Batch) -> AbstractContextManager[None]:
        """Return a context that gives a stochastic model the same draws each time for `batch`.

        With these common random numbers, differences of outputs measure the change of the images.
        """
        if not self.is_stochastic:
            return nullcontext()
        seed = int(batch.random_keys.fork("common random numbers").keys[0]) % 2**63
        return isolate_rng(self.engine.device, seed)

    def compute_logits(self, batch: Batch, images: Tensor) -> Tensor:
        """Return the logits of `images`, quantized as `batch` requires, from one forward pass."""
        return self.query_logits(batch.index, batch.feasible_set.quantize(images))

    def query_logits(self, index: Tensor, images: Tensor, *, is_exact: bool = False) -> Tensor:
        """Return the logits of any `images`, each counted as a query of the image in `index`.

        With `is_exact` they come from the unmodified model, like the verifier's.
        """
        compute = self.engine.compute_reference_logits if is_exact else self.engine.compute_logits
        return self._record_pass(index, compute(images, index))

    def compute_gradient(
        self, batch: Batch, images: Tensor, loss: Loss, temperatures: Tensor | None = None
    ) -> Observation:
        """Return the loss at `images` and its gradient, averaged over `eot_samples` passes.

        Args:
            batch: The rows. If its feasible set is quantized, the model sees quantized images and
                the gradient passes straight through the rounding.
            images: Shape (batch, channels, height, width).
            loss: Maps logits and the criterion to one value per row.
            temperatures: Shape (batch, nonsmooth operations), for a surrogate gradient.

        Raises:
            NoGradientError: The model cannot be differentiated.
        """
        if self.model.access != "gradients":
            raise NoGradientError(f"The model gives only {self.model.access}.")
        inputs = batch.feasible_set.quantize(images)

        def compute_objective(logits: Tensor, rows: slice) -> Tensor:
            is_whole = len(logits) == len(batch)
            return loss(logits, batch.criterion if is_whole else select_rows(batch.criterion, rows))

        arguments = inputs, batch.index, compute_objective, temperatures
        try:
            logits, values, gradient = means = self.engine.compute_gradient(*arguments)
        except RuntimeError as error:
            for message, cause in _AUTOGRAD_ERRORS.items():
                if message in str(error):
                    raise NoGradientError(
                        f"This attack needs gradients, and the model gives none: {cause}. "
                        f"PyTorch says: {error}"
                    ) from error
            raise
        for count in range(2, self.eot_samples + 1):
            for mean, sample in zip(means, self.engine.compute_gradient(*arguments), strict=True):
                mean.lerp_(sample, 1 / count)
        if batch.feasible_set.mask is not None:
            gradient *= batch.feasible_set.mask
        if self.is_async or not self._had_gradient[batch.index].all():
            self._was_differentiated.index_fill_(0, batch.index, True)
            _set_flags(self._had_gradient, batch.index, gradient.flatten(1).abs().amax(1) > 0)
        return Observation(images, self._record_pass(batch.index, logits), values, gradient)

    def measure_preactivations(self, batch: Batch, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compare a pass over `images` with one over the clean images, at two queries a row.

        Returns:
            The logits of `images`, and the root mean square change of the input of each nonsmooth
            operation, shape (batch, nonsmooth operations).
        """
        center = batch.feasible_set.center
        logits, changes = self.engine.measure_preactivations(center, images, batch.index)
        return self._record_pass(batch.index, logits), changes

    def compute_round_off(self, index: Tensor, logits: Tensor) -> Tensor:
        """Return the margin that the verifier requires of `logits` for the images `index`."""
        return self.verifier.compute_round_off(index, logits)

    def _record_pass(self, index: Tensor, logits: Tensor) -> Tensor:
        if self.is_async or not math.isfinite(logits.detach().sum()):
            _set_flags(self.has_error, index, ~logits.isfinite().all(1))
        self.progress.count_pass()
        return logits

    # The query budget

    def get_query_counts(self, batch: Batch) -> Tensor:
        """Return the queries that each row's image has used."""
        return self.engine.queries[batch.index]

    def get_remaining_queries(self, batch: Batch) -> Tensor:
        """Return the queries that each row's image has left, beyond those for one `submit`."""
        limit = 2**62 if self.max_queries is None else self.max_queries
        return limit - self.verification_cost - self.get_query_counts(batch)

    def enforce_query_budget(
        self, batch: Batch, candidates: Tensor, pass_count: int = 1
    ) -> Tensor | None:
        """Deactivate the rows that would exceed `max_queries`, and verify their candidates.

        Args:
            batch: The active rows.
            candidates: The image to verify for each row, if it has to stop.
            pass_count: Model passes per row in the next step.

        Returns:
            A mask of the rows that remain active, or None if all do.
        """
        if self.max_queries is None:
            return None
        required = batch.index.bincount()[batch.index] * pass_count * self.eot_samples
        is_active = self.get_remaining_queries(batch) >= required
        if is_active.all():
            return None
        self.mark_undecided(OUT_OF_QUERIES, batch.index[~is_active])
        self.submit(
            batch, candidates, ~is_active & select_best_rows(batch.index, is_active.float())
        )
        return is_active

    # Verification

    def select_perturbable(self, batch: Batch, mask: Tensor) -> Batch:
        """Return the masked rows whose feasible set has more than one image.

        In a quantized search, the rounded clean image is verified for each other row.
        """
        feasible_set = batch.feasible_set
        mask = mask & feasible_set.has_slack()
        if feasible_set.is_quantized:
            is_rounded = are_quantized(self.clean_images, feasible_set.levels)
            self.submit(batch, feasible_set.center, ~mask & ~is_rounded)
        return batch if mask.all() else select_rows(batch, mask)

    def get_active_mask(self, batch: Batch) -> Tensor:
        """Return a mask of the rows whose image has no verified adversarial example yet."""
        self._verify_pending()
        return ~self.verifier.is_success[batch.index]

    def select_active(self, batch: Batch) -> Batch:
        """Return the rows whose image has no verified adversarial example yet."""
        return select_rows(batch, self.get_active_mask(batch))

    def get_verified_images(self, batch: Batch) -> Tensor:
        """Return the best verified candidate of each row's image, or the clean image."""
        return self.verifier.images[batch.index]

    def get_verified_scores(self, batch: Batch) -> Tensor:
        """Return that candidate's margin or, in a minimum-norm search, minus its distance."""
        return self.verifier.candidate_score[batch.index]

    def submit(self, batch: Batch, images: Tensor, mask: Tensor | None = None) -> None:
        """Verify `images`, or their masked rows, of which each image may have at most one."""
        if self._pending:  # a row that an earlier check would have dropped submits nothing more
            was_success = self.verifier.is_success[batch.index]
            is_kept = self.get_active_mask(batch) | was_success
            mask = is_kept if mask is None else mask & is_kept
        if self.max_queries is not None:
            has_queries = self.get_remaining_queries(batch) >= 0
            mask = torch.ones_like(has_queries) if mask is None else mask
            self.mark_undecided(OUT_OF_QUERIES, batch.index[mask & ~has_queries])
            mask = mask & has_queries
        candidates = batch.index, batch.feasible_set.quantize(images)
        index, images = candidates if mask is None else select_rows(candidates, mask)
        if len(index):
            self.verifier.submit(index, images)

    def quantize_failures(self, batch: Batch) -> None:
        """In a quantized search, return the rounded clean image for each row without an example."""
        if batch.feasible_set.is_quantized:
            is_rounded = are_quantized(self.get_verified_images(batch), batch.feasible_set.levels)
            self.submit(batch, batch.feasible_set.center, self.get_active_mask(batch) & ~is_rounded)

    @contextmanager
    def use_separate_candidates(
        self, minimized_norm: str | None = None
    ) -> Iterator["SearchDriver"]:
        """Yield a driver that starts without candidates, and afterwards take over its successes."""
        verifier = self.verifier.copy_without_candidates(minimized_norm)
        driver = SearchDriver(verifier, self.max_queries, self.progress)
        driver.eot_samples = self.eot_samples
        yield driver
        driver._verify_pending()
        self.has_error.logical_or_(driver.has_error)
        self.verifier.merge_candidates(verifier)

    def verify_candidates(self, batch: Batch, images: Tensor, logits: Tensor) -> Tensor | None:
        """Verify the rows whose `logits` look adversarial.

        On an accelerator, candidates are queued and verified every few calls.

        Returns:
            A mask of the rows that remain active, or None if all do.
        """
        images = images.clone() if self._check_interval > 1 else images
        self._pending.append((batch, images, batch.criterion.compute_margin(logits)))
        if len(self._pending) < self._check_interval or not self._verify_pending():
            return None
        is_active = self.get_active_mask(batch)
        return None if is_active.all() else is_active

    def _verify_pending(self) -> bool:
        """Verify the queued candidates that look adversarial, and return whether there were any."""
        pending, self._pending = self._pending, []
        if not pending or not (concatenate_parts([margin for _, _, margin in pending]) > 0).any():
            return False
        was_success = self.verifier.is_success.clone()
        for batch, images, margin in pending:
            is_kept = self.get_active_mask(batch) | was_success[batch.index]
            self.submit(
                batch, images, (margin > 0) & select_best_rows(batch.index, margin) & is_kept
            )
        return True

    def _verify_crossings(
        self, batch: Batch, observation: Observation, images: Tensor
    ) -> Tensor | None:
        """Save a backward pass for rows whose step to `images` has clearly crossed the boundary."""
        if self.is_async:
            return None
        gain = observation.predict_gain(images)
        has_crossed = (observation.loss < 0) & (
            gain > -_MIN_PREDICTED_GAIN_RATIO * observation.loss
        )
        if not has_crossed.any():
            return None
        self.submit(batch, images, has_crossed)
        return self.get_active_mask(batch)

    # Reporting

    def add_finding(self, sentence: str) -> None:
        """Add a `sentence` about the model to the report, once."""
        self.progress.findings[sentence] = None

    def mark_undecided(self, reason: str, index: Tensor, is_undecided: bool = True) -> None:
        """Set or clear a `reason` why a failed search says nothing about the images `index`."""
        if reason == ZERO_GRADIENTS:
            self._was_differentiated[index], self._had_gradient[index] = True, not is_undecided
        else:
            self._undecided.setdefault(reason, torch.zeros_like(self.is_correct))[index] = (
                is_undecided
            )

    def get_undecided(self) -> dict[str, Tensor]:
        """Return, for each reason, a mask of the images that are undecided unless successful."""
        self._verify_pending()
        return {**self._undecided, ZERO_GRADIENTS: self._was_differentiated & ~self._had_gradient}

    @contextmanager
    def record_stage(
        self,
        name: str,
        image_count: int,
        pass_count: int,
        fraction: float,
        attack: AttackRecord | None = None,
    ) -> Iterator[None]:
        """Add the successes, queries and time inside this context to the report's stage `name`.

        `pass_count` and `fraction`, the stage's expected part of the work, set the progress bar.
        `attack` describes what runs in the stage, and is recorded unless `image_count` is 0. A
        stage inside another adds only its `attack` to the outer one, so nothing is counted twice.
        """

        def read_counters() -> tuple[int, int, float]:
            self._verify_pending()
            counts = self.verifier.is_success.sum(), self.engine.queries.sum()
            return int(counts[0]), int(counts[1]), time.perf_counter()

        progress, attacks = self.progress, (attack,) if attack and image_count else ()
        if progress.open_stage:
            progress.open_stage.attacks += attacks
            yield
            return
        progress.begin_stage(name, pass_count, fraction)
        before = read_counters()
        progress.open_stage = stage = Stage(name, image_count, attacks=attacks)
        try:
            yield
        finally:
            progress.end_stage()
        changes: Any = (after - start for after, start in zip(read_counters(), before, strict=True))
        stage.broken, stage.queries, stage.seconds = changes
        progress.stages[name] = progress.stages.get(name, Stage(name)) + stage


def _set_flags(flags: Tensor, index: Tensor, mask: Tensor) -> None:
    """Set the flag of each image for which `mask` is True in any row."""
    flags |= torch.zeros_like(flags, dtype=torch.int32).index_add_(0, index, mask.int()) > 0
