"""Checks the DTensors that `load_state_dict` is given, for a module and for an optimizer.

`torch.save` writes only the saving rank's shard of a DTensor. PyTorch lets every other rank load
that shard as if it were its own.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..._core import boxes, torch_internals
from ..._core.patching import LastingPatches, wrapping
from ...errors import error_here
from . import internals

# The attribute that an unpickled DTensor has.
_SAVED = "_dtensor_mlir_saved"


def largest(numbers: list[int], meshes: Iterable[DeviceMesh]) -> list[int]:
    """The maximum of each of `numbers` over the ranks of `meshes`."""
    for mesh in meshes:
        tensor = torch.tensor(numbers, device=mesh.device_type)
        for axis in range(mesh.ndim if mesh.get_coordinate() is not None else 0):
            if mesh.size(axis) > 1:
                dist.all_reduce(tensor, dist.ReduceOp.MAX, mesh.get_group(axis))
        numbers = tensor.tolist()
    return numbers


def _marked_state(original: Callable[[DTensor], Any], tensor: DTensor) -> Any:
    attributes, slots = original(tensor)
    return {**(attributes or {}), _SAVED: True}, slots


def _dtensors(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, DTensor]]:
    for key, value in state.items():
        if isinstance(value, DTensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _dtensors(value, f"{prefix}{key}.")


def _is_foreign(tensor: DTensor, meshes: Iterable[DeviceMesh]) -> bool:
    """Whether `tensor` holds another shard than this rank's."""
    if not hasattr(tensor, _SAVED):
        return False
    # A pickled mesh keeps the position of the rank that saved it.
    saved = tensor.device_mesh
    alike = [each for each in meshes if each.shape == saved.shape]
    named = (each for each in alike if each.mesh_dim_names == saved.mesh_dim_names)
    mesh = next(named, alike[0] if len(alike) == 1 else None)
    theirs, ours = saved.get_coordinate(), None if mesh is None else mesh.get_coordinate()
    if theirs is None or ours is None:
        return False
    places = zip(tensor.placements, theirs, ours, strict=True)
    return any(a != b and not placement.is_replicate() for placement, a, b in places)


def _require_own_shards(state: Mapping[Any, Any], parameters: Iterable[torch.Tensor]) -> None:
    meshes = list(dict.fromkeys(p.device_mesh for p in parameters if isinstance(p, DTensor)))
    given = list(_dtensors(state)) if meshes else []
    foreign = next((name for name, tensor in given if _is_foreign(tensor, meshes)), None)
    culprit = dist.get_rank() if foreign else -1
    # The rank that saved the file finds nothing wrong, and must not go on alone.
    if any(hasattr(tensor, _SAVED) for _, tensor in given):
        (culprit,) = largest([culprit], meshes)
    if culprit >= 0:
        what = f"{foreign!r} is" if foreign else f"rank {culprit} was given"
        raise error_here(
            f"in this state dict, {what} the shard of another rank, since torch.save writes only "
            "the saving rank's shards; use torch.distributed.checkpoint, or save "
            "`{name: tensor.full_tensor() for name, tensor in model.state_dict().items()}`"
        )


def _load_module(
    original: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    named = module.named_parameters(remove_duplicate=False)
    targets = {name: each for name, each in named if isinstance(each, DTensor)}
    if targets and isinstance(state_dict, dict):
        _require_own_shards(state_dict, targets.values())
        state_dict = copy.copy(state_dict)  # This keeps the versions that a state dict carries.
        for name, target in targets.items():
            value = state_dict.get(name)
            if type(value) in (torch.Tensor, nn.Parameter) and value.shape == target.shape:
                device = torch_internals.local_of(target).device
                device = torch.device(target.device_mesh.device_type) if target.is_meta else device
                state_dict[name] = _spread(target, value, device)
    return original(module, state_dict, *args, **kwargs)


def _spread(target: DTensor, whole: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_partial = any(placement.is_partial() for placement in target.placements)
    return whole if is_partial or whole.is_meta else boxes.spread_like(target, whole, device)


def _load_optimizer(original: Callable[..., Any], optimizer: Any, state_dict: Any) -> Any:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    _require_own_shards(state_dict, parameters)
    result = original(optimizer, state_dict)
    # State from a single device is whole. A scalar is left alone, since it may be a step count.
    for target in parameters:
        if isinstance(target, DTensor) and target.ndim:
            state = optimizer.state.get(target, {})
            for key, value in state.items():
                if type(value) is torch.Tensor and value.shape == target.shape:
                    state[key] = _spread(target, value, torch_internals.local_of(target).device)
    return result


PATCHES = LastingPatches("from the first plan")
PATCHES.add(
    f"{internals.DTENSOR}.__getstate__",
    replace=wrapping(_marked_state),
    reason="Only a DTensor that was unpickled can hold another rank's shard.",
)
PATCHES.add(
    "torch.nn:Module.load_state_dict",
    replace=wrapping(_load_module),
    reason="It takes another rank's shard for this rank's, and refuses whole tensors.",
)
PATCHES.add(
    "torch.optim:Optimizer.load_state_dict",
    replace=wrapping(_load_optimizer),
    reason="It takes another rank's shard for this rank's, and leaves whole tensors unsharded.",
)
