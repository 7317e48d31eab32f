"""Clips gradients that live on several meshes, or in several pipeline stages."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from .._core import torch_internals
from ..errors import Error


def _local_shard(gradient: torch.Tensor) -> tuple[torch.Tensor, tuple[dist.ProcessGroup, ...]]:
    """Returns this rank's shard of `gradient`, and the process groups that it is sharded over."""
    if not isinstance(gradient, DTensor):
        return gradient, ()
    mesh = gradient.device_mesh
    placements = [Replicate() if each.is_partial() else each for each in gradient.placements]
    if tuple(placements) != gradient.placements:
        gradient = gradient.redistribute(placements=placements)
    groups = (mesh.get_group(axis) for axis, p in enumerate(placements) if not p.is_replicate())
    return torch_internals.local_of(gradient), tuple(groups)


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    stages: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Clips the total norm of the gradients in place, like `torch.nn.utils.clip_grad_norm_`.

    Unlike PyTorch's function, it accepts a mix of plain gradients and DTensors on different
    meshes. Every rank must call it.

    Args:
        parameters: the tensor or tensors whose gradients to clip.
        max_norm: the largest total norm to allow. With `inf`, the norm is only computed.
        norm_type: the order of the norm. It is positive, and can be `inf`.
        error_if_nonfinite: whether to raise an error if the total norm is NaN or infinite.
        foreach: whether to compute norms with PyTorch's foreach kernels. Default: where supported.
        stages: with pipeline parallelism, the process group of the pipeline's stages. The norm then
            includes the gradients on the other stages.

    Returns:
        The total norm before clipping, as a plain tensor that is the same on all ranks.

    Example::

        >>> model(x).sum().backward()
        >>> norm = dtm.clip_grad_norm_(model.parameters(), max_norm=1.0)
        >>> optimizer.step()
    """
    if not (order := float(norm_type)) > 0:
        raise Error(f"norm_type must be positive, or 'inf', not {norm_type!r}")
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards: dict[tuple[dist.ProcessGroup, ...], list[torch.Tensor]] = {}
    for shard, groups in map(_local_shard, gradients):
        shards.setdefault(groups, []).append(shard)
    device = parameters[0].device if parameters else torch.device("cpu")

    def combined(norms: Iterable[torch.Tensor]) -> torch.Tensor:
        start = torch.zeros(1, dtype=torch.float64, device=device)
        joined = torch.cat([start, *(each.to(start).view(-1) for each in norms)])
        total: torch.Tensor = torch.linalg.vector_norm(joined, order)
        return total

    def across(norm: torch.Tensor, groups: Iterable[dist.ProcessGroup]) -> torch.Tensor:
        # The norms are all-gathered and not all-reduced, so that a NaN on one rank reaches every
        # rank, and all compute the same bits.
        for group in groups:
            norms = [torch.empty_like(norm) for _ in range(group.size())]
            dist.all_gather(norms, norm, group)
            norm = combined(norms)
        return norm

    def own(held: list[torch.Tensor]) -> torch.Tensor:
        filled = [shard for shard in held if shard.numel()]
        return combined([torch.nn.utils.get_total_norm(filled, order, foreach=foreach)])

    total = combined([across(own(held), groups) for groups, held in shards.items()])
    total = across(total, [] if stages is None else [stages])
    if error_if_nonfinite and not math.isfinite(total):
        raise Error(f"the gradients' norm of order {order} is {float(total)}, so cannot be clipped")
    scale = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient in gradients if max_norm < math.inf else ():
        torch_internals.local_of(gradient).mul_(scale)
    return total if any(g.dtype == torch.float64 for g in gradients) else total.float()
