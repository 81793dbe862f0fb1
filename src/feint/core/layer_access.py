"""Access to the attacked model's layers, for attacks that read or alter intermediate values."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.batch import Batch
from feint.core.driver import SearchDriver
from feint.engine.function_overrides import OverrideMode, Overrides
from feint.engine.model import Model
from feint.engine.surrogate_gradients import MAX_POOLS, NONSMOOTH_OPS

OutputHook = Callable[[nn.Module, Any], Tensor | None]
"""Receives a module and its output for one microbatch, and may return a replacement."""


@dataclass(frozen=True)
class Network:
    """The attacked module, or one member of an ensemble.

    Attributes:
        root: The module without Feint's wrappers.
        layers: Its convolutions and linear layers, by their index in the model's call order.
    """

    root: nn.Module
    layers: dict[int, nn.Module]


def list_networks(driver: SearchDriver) -> list[Network]:
    """Return the outermost modules that ran a layer in the clean pass."""
    modules = [
        module
        for module in driver.engine.guard.modules
        if not any(isinstance(descendant, Model) for descendant in module.modules())
    ]
    children = {child for module in modules for child in module.children()}
    weights = [id(layer.weight) for layer in driver.engine.properties.trace.layers]
    networks = []
    for root in (module for module in modules if module not in children):
        owners: dict[int, nn.Module] = {
            id(module.weight): module
            for module in root.modules()
            if isinstance(module, nn.Conv2d | nn.Linear)
        }
        if layers := {index: owners[key] for index, key in enumerate(weights) if key in owners}:
            networks.append(Network(root, layers))
    return networks


def build_silu_temperatures(
    driver: SearchDriver, min_depth: float, activation: float, pooling: float
) -> Tensor:
    """Return one row of `temperatures` that gives ReLUs the derivative of SiLU.

    Args:
        driver: Of the attacked model.
        min_depth: A ReLU keeps its derivative unless this fraction of its network's layers has run.
        activation: The temperature of the other ReLUs.
        pooling: The temperature of max pooling.
    """
    trace = driver.engine.properties.trace
    depths = {0: 0.0} | {
        count: count / len(trace.layers) for count in range(1, len(trace.layers) + 1)
    }
    for network in list_networks(driver):
        for count, index in enumerate(network.layers, 1):
            depths[index + 1] = count / len(network.layers)
    temperatures = [
        pooling if function in MAX_POOLS else activation * (depths[layer_count] >= min_depth)
        for function, layer_count in trace.call_depths
        if function in NONSMOOTH_OPS
    ]
    return torch.tensor(temperatures, device=driver.clean_images.device).view(1, -1, 1)


def get_called_functions(driver: SearchDriver) -> list[object]:
    """Return the torch functions that the clean pass called."""
    return driver.engine.properties.called_functions


def get_current_rows(driver: SearchDriver) -> slice:
    """Inside a hook or a loss, return the rows of the batch that the model is running on."""
    return driver.engine.current_rows


def override_functions(overrides: Overrides) -> AbstractContextManager[Any]:
    """Return a context that replaces torch functions, and disables fused kernels and graphs."""
    return OverrideMode(overrides)


@contextmanager
def hook_outputs(modules: Iterable[nn.Module], hook: OutputHook) -> Iterator[None]:
    """Inside this context, call `hook` after each of `modules` in this thread's passes."""
    thread = threading.get_ident()

    def call_hook(module: nn.Module, _: Any, output: Any) -> Tensor | None:
        return hook(module, output) if threading.get_ident() == thread else None

    with ExitStack() as stack, override_functions({}):
        for module in modules:
            stack.enter_context(module.register_forward_hook(call_hook))
        yield


def run_forward_pass(driver: SearchDriver, batch: Batch, images: Tensor) -> None:
    """Run the hooks on other `images`, as queries of the rows of `batch`.

    It takes the backend of the gradient passes, whose layers may have batch norms folded in.
    """
    has_error = driver.has_error.clone()
    driver.compute_gradient(batch, images, lambda logits, _: logits[:, 0].detach())
    driver.has_error.copy_(has_error)  # NaN logits of other images are no error of these rows
