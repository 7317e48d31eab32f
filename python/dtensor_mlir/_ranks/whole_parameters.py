"""Lets code that was written for one device work on a planned module's parameters."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._core import boxes, module_internals
from .broadcasts import from_source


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


def _has_changed(whole: torch.Tensor, before: torch.Tensor | None, mesh: DeviceMesh) -> bool:
    """The answer of the first rank, which alone has `before`.

    It compares values, since a write through `.data` leaves no other trace.
    """
    is_same = (
        before is not None
        and (before.dtype, before.device) == (whole.dtype, whole.device)
        and torch.equal(before, whole)
    )
    return not from_source(torch.tensor(is_same), mesh, 0).item()


def _copy_on_first_rank(whole: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor | None:
    return None if whole.is_meta or any(mesh.get_coordinate() or ()) else whole.clone()


@contextlib.contextmanager
def whole_parameters(module: nn.Module, within: nn.Module | None = None) -> Iterator[None]:
    """Gives `module` whole plain parameters, and then its DTensors again, with the new values.

    All ranks must enter this together. They all end with the first rank's values. A parameter
    that has not changed is not written, so what was computed from it stays valid.

    Args:
        module: the module whose parameters to gather.
        within: a module above it, in which other modules may have those parameters, or get them.
    """
    with torch.no_grad():
        pairs = [(p, _whole(p)) for p in module.parameters() if isinstance(p, DTensor)]
        copies = [_copy_on_first_rank(whole, p.device_mesh) for p, whole in pairs]
    roots = nn.ModuleList([module] if within is None else [module, within])
    _swap(roots, {id(sharded): whole for sharded, whole in pairs})
    try:
        yield
    finally:
        _swap(roots, {id(whole): sharded for sharded, whole in pairs})
    with torch.no_grad():
        for (sharded, whole), before in zip(pairs, copies, strict=True):
            sharded.requires_grad_(whole.requires_grad)
            if not (whole.is_meta or _has_changed(whole, before, sharded.device_mesh)):
                continue
            values = from_source(whole.detach(), sharded.device_mesh, 0)
            if (values.shape, values.dtype) != (sharded.shape, sharded.dtype):
                sharded.data = values
            elif not values.is_meta:
                sharded.copy_(boxes.spread_like(sharded, values, values.device))
