"""The attacked model as a module, for attack code that knows nothing of the search driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from feint.core.batch import Batch
from feint.core.driver import ZERO_GRADIENTS, NoGradientError, SearchDriver
from feint.engine.model_state import isolate_model


class QueryLimitReached(BaseException):
    """The next pass would exceed `max_queries`. An attack's `except Exception` lets it through."""


class ModelProxy(nn.Module):
    """Maps images to the unmodified model's logits, and counts each row as a query.

    The model is not a submodule, so `train`, `to` and `zero_grad` do not reach it.

    Attributes:
        requested_queries: The rows of all calls, including a call that exceeded `max_queries`.
    """

    def __init__(self, driver: SearchDriver, batch: Batch) -> None:
        super().__init__()
        self._driver, self._index = driver, batch.index
        self._clean_images = driver.clean_images[batch.index]
        self._batch = batch
        self._was_differentiated = torch.zeros_like(batch.index, dtype=torch.bool)
        self._nonzero_gradient_counts = torch.zeros_like(batch.index)
        self.requested_queries = 0
        # Libraries read the device from the first parameter.
        self.device_marker = nn.Parameter(self._clean_images.new_empty(0), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        driver = self._driver
        if not len(images):
            return driver.clean_logits[:0].to(images.device)
        inputs = images.to(self._clean_images.device)
        rows = self._match_rows(inputs.detach())
        self.requested_queries += len(rows)
        if driver.max_queries is not None:
            required = rows.bincount(minlength=len(self._batch))
            if (driver.get_remaining_queries(self._batch) < required).any():
                raise QueryLimitReached
        is_differentiated = torch.is_grad_enabled() and driver.model.access == "gradients"
        with torch.set_grad_enabled(is_differentiated):
            if is_differentiated and inputs.requires_grad:
                inputs = inputs.view_as(inputs)  # so that the hook sees only this pass's gradient
                inputs.register_hook(partial(self._record_gradient, rows))
            return driver.query_logits(self._index[rows], inputs, is_exact=True).to(images.device)

    def report_zero_gradients(self) -> None:
        """Mark the images as undecided for which every backward pass gave a zero gradient."""
        is_zero = self._was_differentiated & (self._nonzero_gradient_counts == 0)
        self._driver.mark_undecided(ZERO_GRADIENTS, self._index[is_zero])

    def _record_gradient(self, rows: Tensor, gradient: Tensor | None) -> None:
        self._was_differentiated[rows] = True
        if gradient is not None:
            is_nonzero = (gradient != 0).flatten(1).any(1)
            self._nonzero_gradient_counts.index_add_(0, rows, is_nonzero.long())

    def _match_rows(self, images: Tensor) -> Tensor:
        """Return the row of the batch that each of `images` is charged to."""
        clean = self._clean_images
        if len(images) == len(clean) or images.shape[1:] != clean.shape[1:]:
            return torch.arange(len(images), device=clean.device) % len(clean)
        return torch.cdist(images.flatten(1).to(clean), clean.flatten(1)).argmin(1)


@contextmanager
def protect_model(driver: SearchDriver, batch: Batch) -> Iterator[None]:
    """Enable gradients and seed the global generators, and afterwards restore the model.

    Its parameters are frozen meanwhile, so that `backward` does not accumulate their gradients.

    Raises:
        NoGradientError: The code in this context differentiated a black box.
    """
    modules, seed = driver.engine.guard.modules, batch.random_keys.fork("global generators").keys[0]
    saved = {
        parameter: (parameter.requires_grad, parameter.grad)
        for module in modules
        for parameter in module.parameters(recurse=False)
        if not parameter.is_inference()
    }
    try:
        for parameter in saved:
            parameter.requires_grad, parameter.grad = False, None
        with isolate_model(driver.model, driver.engine.device, int(seed) % 2**63) as guard:
            for module in modules:  # those that a function calls are not its submodules
                guard.register_module(module)
            with torch.enable_grad():
                yield
    except RuntimeError as error:
        if driver.model.access == "gradients" or "does not require grad" not in str(error):
            raise
        raise NoGradientError(
            f"The attack needs gradients, and this model gives only {driver.model.access}."
        ) from error
    finally:
        for parameter, state in saved.items():
            parameter.requires_grad, parameter.grad = state
