"""Checks the caller's tensors, and gives their data as a program reads it."""

from collections.abc import Sequence

import torch

from .._core import torch_internals
from .._core.growing import GrowingTensor
from .._core.growing_internals import ignoring_subclasses
from .._core.local_shards import forget_shard, known_shards, was_written
from .._ranks.worlds import world_of
from .._runtime.devices import Device
from ..errors import Error


def forget_completed_partials(inputs: Sequence[torch.Tensor]) -> None:
    """Stops treating a plain result as a partial sum once any rank has written to it.

    The caller has then most likely completed the reduction, as by `dist.all_reduce`.
    """
    for position, shard in known_shards(inputs).items():
        if shard.is_partial:
            tensor = inputs[position]
            if any(world_of(shard.mesh).gather_bytes(bytes([was_written(tensor)]))):
                forget_shard(tensor)


def require_device(local: torch.Tensor, name: str, device: Device) -> None:
    # A CPU tensor is allowed: the traced code may call `.to(device)` on it, and PyTorch lets a
    # scalar on the CPU be an operand of any op.
    if not (local.is_cpu or device.holds(local)):
        raise Error(f"{name!r} is on {local.device}, but compiled code runs on {device.where}")


def dense(tensor: torch.Tensor, name: str, device: Device) -> torch.Tensor:
    """This rank's data, contiguous and on `device`. It is copied only if it is not like that."""
    local = torch_internals.local_of(tensor)
    if not device.holds(local):
        require_device(local, name, device)
        moved = device.empty(local.shape, local.dtype)
        local = moved.copy_(local.detach()) if local.ndim else moved.fill_(local.item())
    if local.is_conj() or local.is_neg() or not local.is_contiguous():
        local = local.detach().resolve_conj().resolve_neg().contiguous()
    require_data(local, name)
    return local


def require_data(local: torch.Tensor, name: str) -> None:
    if not local.data_ptr() and local.numel():
        raise Error(f"{name!r}, a {type(local).__name__}, has no data of its own")


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The half-open range of addresses in which this rank's data lies."""
    local = torch_internals.local_of(tensor)
    if type(local) is GrowingTensor:  # Looking at its address must not move it.
        with ignoring_subclasses():
            return (start := local.data_ptr()), start + local.nbytes
    if local.is_contiguous():
        return (start := local.data_ptr()), start + local.nbytes
    last = sum((size - 1) * step for size, step in zip(local.shape, local.stride(), strict=True))
    return local.data_ptr(), local.data_ptr() + (last + 1) * local.itemsize * bool(local.numel())
