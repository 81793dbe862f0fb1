"""Detects gradient masking: selects the gradient before a search, and tests it afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from torch import Tensor

from feint.attacks.gradient.annealed_pgd import take_projected_step
from feint.core import criteria, majority_vote
from feint.core.batch import Batch, select_rows
from feint.core.constraints import FeasibleSet
from feint.core.driver import OUT_OF_QUERIES, NoGradientError, SearchDriver
from feint.engine.bpda import BPDA, list_applicable
from feint.ops.norms import broadcast_per_sample, compute_norm

_EOT_SAMPLES = 8

_MIN_QUERIES = 30  # per image; a smaller budget is left to the search
_MIN_GAIN_RATIO = 1.25  # of an approximate gradient over an exact one
_MAX_SIGN_MISMATCH = 0.02  # the fraction of values in which two equivalent gradients may differ
_MIN_AFFINE_COSINE = 0.9995

_DIRECTION_COUNT = 5  # of the finite differences
_STEP_OVER_NOISE = 10  # the expected size of a finite difference, over the outputs' noise
_MAX_RELATIVE_ERROR = 0.2  # unmasked networks measure up to 0.05 in the median
_CONFIRMATION_COUNT = 12  # of the points at which a failed test is repeated
_MAX_FINE_ROUND_OFF = 1e-3  # float16 exceeds it
_PATH_POINT_COUNT = 4
_MIN_NEIGHBOR_COSINE = 0.5
_MAX_NEIGHBOR_DISTANCE = 2 / 255

_BPDA_FINDINGS = {
    "detach": "The model detaches part of its graph. The search restored that gradient.",
    "rounding": (
        "The model rounds values or adds a periodic term, which masks their gradient. The search "
        "differentiated each such operation by its mean slope, at a higher effort."
    ),
    "preprocessing": (
        "The gradient is lost at or before the model's first layer. The search differentiated "
        "all that comes before that layer as the identity, at a higher effort."
    ),
    "postprocessing": (
        "The gradient is lost after the model's classifier head. The search differentiated "
        "all that comes after the head as linear, at a higher effort."
    ),
}


def select_gradient(driver: SearchDriver, batch: Batch) -> dict[BPDA, float]:
    """Adapt the driver's gradient to the model, and record the findings.

    Returns:
        For each distinct nonzero gradient, the increase of the margin in one step along it. If
        there is only one, its gain is not measured and is 0.
    """
    engine, record = driver.engine, driver.progress.record_diagnostic
    record("determinism", not driver.is_stochastic)
    if driver.is_stochastic:
        driver.eot_samples = _EOT_SAMPLES
        driver.add_finding(
            f"The model is stochastic. Gradients were averaged over {_EOT_SAMPLES} draws, and each "
            f"image, clean and attacked, is judged by the majority of {majority_vote.VOTE_DRAWS} "
            "fresh draws."
        )
    is_saturated = engine.output_kind == "probabilities" and bool((driver.clean_logits == 0).any())
    record("saturation", not is_saturated)
    if is_saturated:
        remedy = (
            " The search used the logits that go into them." if engine.uses_internal_logits else ""
        )
        driver.add_finding(f"The model's probabilities saturate at 1.{remedy}")
    sample = select_rows(batch, sample_rows(driver, batch, _MIN_QUERIES * driver.eot_samples, 4))
    if not sample:
        record("score_postprocessing", None)
        record("gradient_masking", None)
        return {}
    with (
        driver.record_stage("Diagnostics", 0, pass_count=6, fraction=0.02),
        _use_input_space(driver, sample) as sample,
    ):
        # Thresholds and references apply to the outputs, and not to the head's logits.
        can_use_head = engine.properties.output_op != "layer" and not engine.has_vector_outputs
        if can_use_head and _distorts_head(driver, sample):
            engine.uses_head_logits = True
            driver.add_finding(
                "The model post-processes its scores in a way that keeps the order of the classes. "
                "The search used the logits of its classifier head."
            )
        record("score_postprocessing", not engine.uses_head_logits)
        # The gradient of a cosine similarity has to pass through the embedding's normalization.
        can_skip_postprocessing = not engine.uses_head_logits and engine.output_kind != "embeddings"
        variants = list_applicable(engine.properties.called_functions, can_skip_postprocessing)
        gains = _measure_gains(driver, sample, variants)
    engine.bpda, best_gain = BPDA(), 0.0
    for bpda, gain in gains.items():
        is_new_approximation = engine.bpda.is_exact and not bpda.is_exact
        if gain > best_gain * (_MIN_GAIN_RATIO if is_new_approximation else 1):
            engine.bpda, best_gain = bpda, gain
    report_bpda(driver)
    return gains


def check_gradient(driver: SearchDriver, batch: Batch) -> bool:
    """Return whether the gradient passes two tests on most of a sample of `batch`.

    At a random point within the budget, it must predict finite differences along random
    directions, which fails if a branch or a rounding step is missing from it. It must also resemble
    the gradient an eighth of the budget away, which fails if it is shattered. An approximate
    gradient differs from the derivative by design, so it is not tested.
    """
    has_passed = _test_gradient(driver, batch)
    driver.progress.record_diagnostic("gradient_check", has_passed)
    return has_passed is not False


def _test_gradient(driver: SearchDriver, batch: Batch) -> bool | None:
    """Return the outcome of `check_gradient`, or None if the gradient was not tested."""
    pass_count = (_DIRECTION_COUNT + 3) * driver.eot_samples
    sample = select_rows(batch, sample_rows(driver, batch, pass_count))
    if is_approximate(driver):
        return None
    if not sample:  # an untested gradient proves nothing
        driver.mark_undecided(OUT_OF_QUERIES, batch.index)
        return None
    with (
        driver.record_stage("Gradient check", len(sample), pass_count, 0),
        driver.use_float32(),
        _use_input_space(driver, sample) as sample,
    ):
        if _find_wrong_gradients(driver, sample).float().mean() < 0.5:
            return True
        # A certified network fails at up to one point in eight, so confirm it at new points.
        repeat_count = -(-_CONFIRMATION_COUNT // len(sample))
        if driver.get_remaining_queries(sample).min() < repeat_count * pass_count:
            return False
        rows = torch.arange(repeat_count * len(sample), device=sample.index.device)
        repeated = select_rows(sample, rows % len(sample)).fork(rows // len(sample))
        return bool(_find_wrong_gradients(driver, repeated).float().mean() < 0.5)


def report_bpda(driver: SearchDriver) -> None:
    """Add a finding for each gradient approximation that is in use."""
    driver.progress.record_diagnostic("gradient_masking", driver.engine.bpda == BPDA())
    for name, is_used in asdict(driver.engine.bpda).items():
        if is_used:
            driver.add_finding(_BPDA_FINDINGS[name])


def is_approximate(driver: SearchDriver) -> bool:
    """Return whether the search follows a gradient that is not the forward pass's derivative."""
    return not driver.engine.bpda.is_exact or driver.model.has_approximate_gradients


def sample_rows(driver: SearchDriver, batch: Batch, min_queries: int, count: int = 6) -> Tensor:
    """Return the indices of up to `count` rows with `min_queries` left, drawn by image id."""
    order = batch.random_keys.fork("sample").uniform().argsort()
    return order[(driver.get_remaining_queries(batch) >= min_queries)[order]][:count]


@contextmanager
def _use_input_space(driver: SearchDriver, sample: Batch) -> Iterator[Batch]:
    """Yield `sample` at the model's input, with the same budget per value, and skip preprocessing.

    The diagnostics test the model. The rounding of a source file would fail their finite
    differences, although its gradient is known.
    """
    engine, source_set = driver.engine, sample.feasible_set
    if (preprocessor := engine.preprocessor) is None:
        yield sample
        return
    inputs = preprocessor.compute_search_inputs(source_set.center)
    exponent = {"linf": 0, "l2": 0.5, "l1": 1}.get(source_set.norm, 1)
    eps = source_set.eps * (inputs.numel() / source_set.center.numel()) ** exponent
    engine.preprocessor = None
    try:
        yield replace(sample, feasible_set=FeasibleSet.from_images(inputs, eps, source_set.norm))
    finally:
        engine.preprocessor = preprocessor


def _distorts_head(driver: SearchDriver, sample: Batch) -> bool:
    """Whether the scores are a monotonic, but not affine, function of the classifier head's."""
    logits = []
    for uses_head_logits in (True, False):
        driver.engine.uses_head_logits = uses_head_logits
        with driver.use_float32(), driver.fix_random_numbers(sample):
            logits.append(driver.compute_logits(sample, sample.feasible_set.center))
    head, scores = (values - values.mean(1, keepdim=True) for values in logits)
    keeps_order = (scores.gather(1, head.argsort(1)).diff() >= 0).all()
    similarity = torch.cosine_similarity(head, scores, eps=1e-30)
    return bool(keeps_order and (similarity < _MIN_AFFINE_COSINE).any())


def _measure_gains(driver: SearchDriver, sample: Batch, variants: list[BPDA]) -> dict[BPDA, float]:
    center, compute_gradient = (
        sample.feasible_set.center,
        cache(partial(_compute_bpda_gradient, driver, sample)),
    )
    if _is_equivalent(compute_gradient(variants[0]), compute_gradient(variants[-1])):
        return {variants[0]: 0.0}  # all the approximations together change nothing
    clean_margin, gains = _compute_mean_margin(driver, sample, center), dict[BPDA, float]()
    for bpda in variants:
        if driver.get_remaining_queries(sample).min() < 2 * driver.eot_samples:
            break
        gradient = compute_gradient(bpda)
        if gradient.any() and not any(_is_equivalent(gradient, compute_gradient(b)) for b in gains):
            images = take_projected_step(sample.feasible_set, center, gradient)
            margin = _compute_mean_margin(driver, sample, images)
            gains[bpda] = float((margin - clean_margin).nansum())
    return gains


def _compute_bpda_gradient(driver: SearchDriver, sample: Batch, bpda: BPDA) -> Tensor:
    """Return the margin's gradient at the clean images, or zeros if `bpda` gives none."""
    driver.engine.bpda, center = bpda, sample.feasible_set.center
    # An override can break forward code that needs a cast to integers, as Pillow does.
    errors = () if bpda == BPDA() else (Exception,)
    with (
        suppress(NoGradientError, *errors),
        driver.use_float32(),
        driver.fix_random_numbers(sample),
    ):
        return driver.compute_gradient(sample, center, criteria.margin_loss).gradient
    return torch.zeros_like(center)


def _is_equivalent(gradient: Tensor, other: Tensor) -> bool:
    """Whether two nonzero gradients have the same signs, and so give the same Linf step."""
    mismatch_count = (gradient.sign() != other.sign()).sum()
    return bool(mismatch_count < _MAX_SIGN_MISMATCH * gradient.count_nonzero())


def _find_wrong_gradients(driver: SearchDriver, sample: Batch) -> Tensor:
    """Return a mask of the rows that fail either test. All passes share their random numbers."""
    feasible_set, random_keys = sample.feasible_set, sample.random_keys.fork("gradient check")
    points = feasible_set.sample_point(random_keys)
    # The change of each value when the budget is spread evenly.
    amplitude = feasible_set.eps / compute_norm(torch.ones_like(points[:1]), feasible_set.norm)

    def perturb(index: int, step_size: Tensor) -> Tensor:
        signs = random_keys.fork(index).signs(points.shape[1:]).to(points)
        signs = signs if feasible_set.mask is None else signs * feasible_set.mask
        return points.addcmul(broadcast_per_sample(step_size.to(points), points), signs).clamp_(
            0, 1
        )

    neighbors = perturb(_DIRECTION_COUNT, (amplitude / 8).clamp_max(_MAX_NEIGHBOR_DISTANCE))
    with driver.fix_random_numbers(sample):
        observation = driver.compute_gradient(sample, points, criteria.margin_loss)
    with driver.fix_random_numbers(sample):
        neighbor_gradient = driver.compute_gradient(
            sample, neighbors, criteria.margin_loss
        ).gradient
    gradient, margin = observation.gradient, _compute_mean_margin(driver, sample, points)
    cosine = torch.cosine_similarity(gradient.flatten(1), neighbor_gradient.flatten(1), eps=1e-30)
    is_shattered = (cosine < _MIN_NEIGHBOR_COSINE) & gradient.flatten(1).any(1)

    noise = (observation.logits.abs().amax(1) + 1e-30) * driver.engine.properties.round_off
    noise += 3 * (margin - observation.loss).abs().nanmean()  # noise that the seed does not fix
    step_size = (_STEP_OVER_NOISE * noise / compute_norm(gradient, "l2")).minimum(amplitude)
    probes = [perturb(index, step_size.nan_to_num()) for index in range(_DIRECTION_COUNT)]
    measured = (
        torch.stack([_compute_mean_margin(driver, sample, probe) for probe in probes]) - margin
    )

    def find_mismatches(gradients: list[Tensor]) -> Tensor:
        predicted = ((torch.stack(probes) - points) * torch.stack(gradients)).flatten(2).sum(2)
        measured_rms, predicted_rms, error = (
            values.square().mean(0).sqrt() for values in (measured, predicted, measured - predicted)
        )
        max_error = _MAX_RELATIVE_ERROR * measured_rms.maximum(predicted_rms) + noise
        return is_shattered | (error > max_error)

    is_wrong = find_mismatches([gradient])
    # Steps that exceed the round-off of half precision are too long for a linear prediction.
    is_coarse = driver.engine.properties.round_off > _MAX_FINE_ROUND_OFF
    pass_count = _DIRECTION_COUNT * _PATH_POINT_COUNT * driver.eot_samples
    has_queries = driver.get_remaining_queries(sample).min() >= pass_count
    if is_coarse and has_queries and is_wrong.float().mean() >= 0.5:
        return find_mismatches([_average_gradient(driver, sample, points, end) for end in probes])
    return is_wrong


def _average_gradient(driver: SearchDriver, batch: Batch, start: Tensor, end: Tensor) -> Tensor:
    """Return the margin's mean gradient between `start` and `end`, by the midpoint rule."""
    total = torch.zeros_like(start)
    for index in range(_PATH_POINT_COUNT):
        images = start.lerp(end, (index + 0.5) / _PATH_POINT_COUNT)
        with driver.fix_random_numbers(batch):
            total += driver.compute_gradient(batch, images, criteria.margin_loss).gradient
    return total / _PATH_POINT_COUNT


def _compute_mean_margin(driver: SearchDriver, batch: Batch, images: Tensor) -> Tensor:
    """Return the margin at `images`, as the mean over `eot_samples` common random draws."""
    with driver.fix_random_numbers(batch):
        logits = [driver.compute_logits(batch, images) for _ in range(driver.eot_samples)]
    return torch.stack([batch.criterion.compute_margin(draw) for draw in logits]).mean(0)
