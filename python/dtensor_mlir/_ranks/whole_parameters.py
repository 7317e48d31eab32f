"""Lets code that was written for one device work on a planned module's parameters."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import boxes, module_internals


def _swap(root: nn.Module, replacements: dict[int, torch.Tensor]) -> None:
    for module in root.modules():
        table = module_internals.module_tables(module).parameters
        table.update(
            {key: replacements[id(p)] for key, p in table.items() if id(p) in replacements}
        )


def _whole(parameter: DTensor) -> nn.Parameter:
    if parameter.is_meta:
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    else:
        values = boxes.whole_of(parameter)
    return nn.Parameter(values, parameter.requires_grad)


@contextlib.contextmanager
def whole_parameters(module: nn.Module, within: nn.Module | None = None) -> Iterator[None]:
    """Gives `module` whole plain parameters, and then its DTensors again, with the new values.

    All ranks must enter this together, and make the same changes.

    Args:
        module: the module whose parameters to gather.
        within: a module above it, if the code may hand the parameters to other modules there.
    """
    with torch.no_grad():
        pairs = [(p, _whole(p)) for p in module.parameters() if isinstance(p, DTensor)]
    _swap(module, {id(sharded): whole for sharded, whole in pairs})
    try:
        yield
    finally:
        for root in (module,) if within is None else (module, within):
            _swap(root, {id(whole): sharded for sharded, whole in pairs})
    with torch.no_grad():
        for sharded, whole in pairs:
            sharded.requires_grad_(whole.requires_grad)
            if (whole.shape, whole.dtype) != (sharded.shape, sharded.dtype):
                sharded.data = whole.detach()
            elif not whole.is_meta:
                sharded.copy_(boxes.spread_like(sharded, whole, whole.device))
