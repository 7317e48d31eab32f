"""Makes `full_tensor`, `redistribute` and ops right for strided parameters under FSDP.

No placements can describe such a parameter's shards; see `boxes.remember`. So it is redistributed
by way of the whole tensor, which we assemble and split ourselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Replicate

from ..._core import boxes, torch_internals
from ..._core.patching import LastingPatches, wrapping
from ..._core.torch_internals import DTensorSpec, StridedShard
from . import internals


def _redistribute(
    original: Callable[..., torch.Tensor],
    local_tensor: torch.Tensor,
    current_spec: DTensorSpec,
    target_spec: DTensorSpec,
    **options: Any,
) -> torch.Tensor:
    local, current, target = local_tensor, current_spec, target_spec
    placements = *current.placements, *target.placements
    if current.placements == target.placements or StridedShard not in map(type, placements):
        return original(local, current, target, **options)
    # Only the placements of `target` are always set.
    mesh, shape = current.mesh, current.shape
    specs = [
        torch_internals.dtensor_spec(mesh, each, shape, local.dtype)
        for each in (current.placements, target.placements, [Replicate()] * mesh.ndim)
    ]
    before, after = (torch_internals.make_dtensor(local, spec) for spec in specs[:2])
    if not (boxes.is_misdescribed(before) or boxes.is_misdescribed(after)):
        return original(local, current, target, **options)
    if boxes.is_misdescribed(before):
        whole = boxes.whole_of(before)
    else:
        whole = torch_internals.local_of(original(local, current, specs[2], **options))
    if not boxes.is_misdescribed(after):
        return original(whole, specs[2], target, **options)
    return torch_internals.local_of(boxes.spread_like(after, whole, whole.device))


PATCHES = LastingPatches("from the first plan with a strided parameter")
PATCHES.add(
    *internals.redistribution_targets(),
    replace=wrapping(_redistribute),
    reason="It trusts the placements, and so would put such a parameter's rows in another order.",
)
