"""Makes `parameter.data = value` and `module.to(...)` act on a DTensor as on a plain parameter.

PyTorch's assignment changes a DTensor's metadata but not its local tensor. Its `to` swaps the
DTensor with a new one, which has none of the hooks and attributes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from ..._core import (
    data_aliases,
    hook_internals,
    layouts,
    module_internals,
    placed_parameters,
    torch_internals,
)
from ..._core.patching import LastingPatches, wrapping
from ...errors import error_here
from . import internals, views


def _is_a_parameters_data(value: DTensor) -> bool:
    local = internals.stored_local(value)
    return any(
        isinstance(each, DTensor) and internals.share_memory(internals.stored_local(each), local)
        for module in placed_parameters.modules()
        for each in module.parameters(recurse=False)
    )


def _sharded_like(tensor: DTensor, value: torch.Tensor) -> DTensor:
    """`value` with the placements of `tensor`. A plain tensor is taken to be whole.

    Another parameter's data keeps its own placements, since a copy would not be tied to it.
    """
    mesh = tensor.device_mesh
    if not isinstance(value, DTensor):
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    elif value.device_mesh != mesh:
        raise error_here(
            f"this assigns a DTensor on the mesh ({layouts.Mesh.of(value.device_mesh)}) to the "
            f".data of one on ({layouts.Mesh.of(mesh)}); assign its full_tensor()"
        )
    if value.placements == tensor.placements or _is_a_parameters_data(value):
        return value
    layout = layouts.of_dtensor(tensor)
    if reason := layouts.misfit(layout, value.shape, value.dtype):
        raise error_here(
            f"the tensor assigned to .data cannot be {layouts.spell(layout)}: {reason}"
        )
    return value.redistribute(placements=tensor.placements)


def _assign_data(original: Callable[..., None], tensor: DTensor, value: Any) -> None:
    if not isinstance(value, torch.Tensor) or torch.compiler.is_compiling():
        return original(tensor, value)
    local = internals.stored_local(tensor)
    if internals.is_managed_by_fsdp(tensor):
        # `parameter.data *= 2` ends by assigning the data that the parameter already has.
        if isinstance(value, DTensor) and torch_internals.local_of(value).is_set_to(local):
            return None
        raise error_here(
            "FSDP keeps this parameter's data in a buffer of its own, and would not see an "
            "assignment to .data; use `.data.copy_(...)`, or assign before fully_shard"
        )
    is_plain = not isinstance(value, DTensor)
    if is_plain and value.shape == local.shape != tensor.shape:
        raise error_here(
            f"the tensor assigned to .data has the shape of this rank's shard, {tuple(local.shape)}"
            f", and not that of the whole, {tuple(tensor.shape)}; assign a whole tensor, or a "
            "DTensor from DTensor.from_local"
        )
    placements = tensor.placements
    internals.set_data(tensor, _sharded_like(tensor, value.detach()))
    if tensor.placements != placements and tensor.is_leaf and isinstance(tensor.grad, DTensor):
        tensor.grad = tensor.grad.redistribute(placements=tensor.placements)
    if isinstance(tensor, views.GatheredView):
        # It is no longer a view of another tensor.
        tensor.__class__ = DTensor  # type: ignore[assignment]
    return None


def _convert(
    original: Callable[..., nn.Module], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    table = module_internals.module_tables(module).parameters
    before = [(each, vars(each)) for each in table.values() if isinstance(each, DTensor)]
    try:
        return original(module, *args, **kwargs)
    finally:
        for parameter, attributes in before:
            vars(parameter).update({**attributes, **vars(parameter)})
            # The Python object still has its tables of hooks, but autograd no longer calls them.
            hook_internals.set_hooks(parameter, hook_internals.hooks_of(parameter))
            placed_parameters.note_replaced(parameter)


def _data_property(original: Any, _: None) -> property:
    def get(tensor: DTensor) -> Any:
        views.note_uncounted_alias(tensor)
        data_aliases.note(alias := original.__get__(tensor))
        return alias

    return property(get, functools.partial(_assign_data, original.__set__))


PATCHES = LastingPatches("from the first plan")
PATCHES.add(
    f"{internals.DTENSOR}.data",
    replace=_data_property,
    reason="An assignment would change the metadata, but not the local tensor.",
)
PATCHES.add(
    "torch.nn:Module._apply",
    replace=wrapping(_convert),
    reason="`to`, `to_empty` and the like would drop a DTensor's hooks and attributes.",
)
