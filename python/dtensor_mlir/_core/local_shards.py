"""Remembers which plain results are local shards, for when they are passed back to compiled code.

For example, a column-parallel layer returns a plain tensor, as in PyTorch. A later compiled call
that gets this very tensor must treat it as a shard, and not as a replicated tensor.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from .layouts import Layout, Shape


class ShardInfo(NamedTuple):
    """The global tensor that a plain tensor is this rank's shard of."""

    mesh: DeviceMesh
    layout: Layout
    shape: Shape

    @property
    def is_partial(self) -> bool:
        return any(place.kind == "partial" for place in self.layout)


class _Known(NamedTuple):
    info: ShardInfo
    # The local shape. A tensor that has been resized is no longer that shard.
    shape: Shape
    # What a partial result held when it was returned.
    contents: torch.Tensor | None
    # Removes this record when the tensor dies.
    reference: weakref.ref[torch.Tensor]


# The records are kept by `id` and not on the tensors, so that those pickle as any other tensor.
# Each call looks up all of its tensors, for which a WeakIdKeyDictionary would be too slow.
_shards: dict[int, _Known] = {}


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def remember_shard(tensor: torch.Tensor, info: ShardInfo) -> None:
    contents = as_bytes(tensor).clone() if info.is_partial else None
    reference = weakref.ref(tensor, functools.partial(_shards.pop, id(tensor)))
    _shards[id(tensor)] = _Known(info, tensor.shape, contents, reference)


def forget_shard(tensor: torch.Tensor) -> None:
    _shards.pop(id(tensor), None)


def known_shard(tensor: torch.Tensor) -> ShardInfo | None:
    known = _shards.get(id(tensor))
    return known.info if known and tensor.shape == known.shape else None


def known_shards(tensors: Sequence[torch.Tensor]) -> dict[int, ShardInfo]:
    """`known_shard` for those of `tensors` that have one, by position."""
    if not _shards or _shards.keys().isdisjoint(map(id, tensors)):
        return {}
    return {at: info for at, each in enumerate(tensors) if (info := known_shard(each))}


def was_written(partial: torch.Tensor) -> bool:
    """Whether a partial result has changed since it was returned.

    This compares the contents, since `dist.all_reduce` does not increment a tensor's version.
    """
    contents = _shards[id(partial)].contents
    assert contents is not None
    return not partial.is_contiguous() or not torch.equal(as_bytes(partial), contents)
