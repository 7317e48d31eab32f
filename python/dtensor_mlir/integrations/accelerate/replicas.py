"""The copies of a planned model that train side by side, each on a batch of its own."""

import collections
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..._core import torch_internals
from ...errors import Error

# Gradients are sent in buckets of about this size, which bounds the memory for their copies.
_BUCKET_BYTES = 64 << 20


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterable[list[torch.Tensor]]:
    filling: dict[torch.dtype, list[torch.Tensor]] = collections.defaultdict(list)
    sizes: dict[torch.dtype, int] = collections.Counter()
    for tensor in tensors:
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= _BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
    yield from filling.values()


class Replicas:
    """All ranks make this together, each with the mesh that its model is planned on.

    Attributes:
        size: the ranks in one replica.
        count: the number of replicas.
        index: this rank's replica.
        mesh: all ranks, with the axes by which Accelerate shares out batches.
    """

    def __init__(self, planned: DeviceMesh) -> None:
        self.size, world = planned.size(), dist.get_world_size()
        self.count, self.index = world // self.size, dist.get_rank() // self.size
        found: list[list[int]] = [[]] * world
        dist.all_gather_object(found, sorted(planned.mesh.flatten().tolist()))
        ranks = torch.arange(self.count * self.size, device="cpu").view(self.count, self.size)
        if found != ranks.repeat_interleave(self.size, 0).tolist():
            raise Error(
                "Accelerate and Trainer need every rank in a mesh of consecutive ranks, such as a "
                f"larger mesh's last axis, but the meshes are {sorted(map(tuple, found))}"
            )
        self.mesh = DeviceMesh(planned.device_type, ranks, mesh_dim_names=("dp_replicate", "tp"))
        self._group = self.mesh.get_group("dp_replicate")

    def _copied(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of `tensors` of which each replica has a copy. FSDP looks after the others."""
        return [
            each
            for each in (tensors if self.count > 1 else ())
            if not isinstance(each, DTensor) or each.device_mesh.size() <= self.size
        ]

    @torch.no_grad()
    def start_alike(self, model: nn.Module) -> None:
        """Gives all replicas the first one's parameters and buffers."""
        for each in self._copied([*model.parameters(), *model.buffers()]):
            local = each.to_local() if isinstance(each, DTensor) else each
            values = local.contiguous()
            dist.broadcast(values, group=self._group, group_src=0)
            local.copy_(values)

    @torch.no_grad()
    def average_gradients(self, model: nn.Module) -> None:
        """A gradient that only some replicas have counts as zero in the others."""
        parameters = self._copied(p for p in model.parameters() if p.requires_grad)
        if not parameters:
            return
        has_gradient = [p.grad is not None for p in parameters]
        anywhere = torch.tensor(has_gradient, dtype=torch.int32, device=self.mesh.device_type)
        dist.all_reduce(anywhere, group=self._group)
        gradients = []
        for parameter, count in zip(parameters, anywhere.tolist(), strict=True):
            if count and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(torch_internals.local_of(parameter.grad))
        for bucket in _buckets(gradients):
            flat = torch.cat([each.flatten() for each in bucket]).div_(self.count)
            dist.all_reduce(flat, group=self._group)
            for each, mean in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                each.copy_(mean.view_as(each))
