"""Makes `torch.distributed.checkpoint` handle strided shards, such as those of a fused QKV.

PyTorch takes each rank's shard to be one contiguous block of the whole tensor. A strided shard is
several blocks, so PyTorch would refuse to save it, and would silently load the wrong rows into it.
"""

import torch
from torch.distributed.tensor import DTensor

from .._core import boxes
from .._core.patching import LastingPatches
from . import checkpoint_internals
from .dtensors import strided


def _by_offsets(tensor: DTensor) -> dict[torch.Size, torch.Tensor]:
    return {torch.Size(rows.start for rows in box): view for box, view in boxes.own_views(tensor)}


PATCHES = LastingPatches("from the first plan with a strided parameter")
checkpoint_internals.override_chunks(PATCHES, boxes.is_strided, _by_offsets)
checkpoint_internals.override_full_state_dicts(
    PATCHES, boxes.is_strided, boxes.spread_like, boxes.whole_of
)


def prepare_for(parameter: DTensor) -> None:
    """Patches PyTorch at the first strided parameter. The patches affect no other tensors."""
    if boxes.is_strided(parameter):
        boxes.remember(parameter)
        PATCHES.install()
        strided.PATCHES.install()
