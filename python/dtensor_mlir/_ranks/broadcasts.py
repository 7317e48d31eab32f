"""Gives all ranks of a mesh one rank's values of a plain tensor."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .worlds import device_of, world_of


def from_source(tensor: torch.Tensor, mesh: DeviceMesh, source: int | None) -> torch.Tensor:
    """Broadcasts `tensor` from the rank whose coordinate on every mesh axis is `source`."""
    position = mesh.get_coordinate()
    if source is None or position is None or tensor.is_meta or tensor.numel() == 0:
        return tensor
    if tensor.layout != torch.strided:
        return _sparse_from_source(tensor, mesh, source)
    tensor = tensor.to(device_of(mesh).where, copy=True, memory_format=torch.contiguous_format)
    for axis in range(mesh.ndim):
        if mesh.size(axis) > 1:
            sender = int(mesh.mesh[(*position[:axis], source, *position[axis + 1 :])])
            try:
                dist.broadcast(tensor.view(-1).view(torch.uint8), sender, mesh.get_group(axis))
            except RuntimeError:
                world_of(mesh).check()  # If a rank has died, this names it. PyTorch does not.
                raise
    return tensor


def _sparse_from_source(tensor: torch.Tensor, mesh: DeviceMesh, source: int) -> torch.Tensor:
    entries = tensor.to_sparse_coo().coalesce()
    # The ranks may have different numbers of entries.
    count = int(from_source(torch.tensor(len(entries.values())), mesh, source))
    indices, values = entries.indices(), entries.values()
    if count != len(values):
        indices = indices.new_empty(len(indices), count)
        values = values.new_empty(count, *values.shape[1:])
    indices, values = (from_source(each, mesh, source) for each in (indices, values))
    result = torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, check_invariants=False
    )
    is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = tensor.values().shape[1:3] if is_blocked else None
    return result.coalesce().to_sparse(layout=tensor.layout, blocksize=blocks)
