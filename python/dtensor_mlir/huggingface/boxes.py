"""Where each rank's piece of a model's DTensor lies in the whole tensor."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import layouts
from ..layouts import Layout, Mesh, Place, Shape
from ..torch_internals import StridedShard

# A range of each dimension, with its start and its stop.
Box = tuple[slice, ...]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def _runs(indices: torch.Tensor) -> list[tuple[slice, slice]]:
    """Each run of consecutive `indices`, and its position among them."""
    breaks = (indices.diff() != 1).nonzero().flatten() + 1
    ends = itertools.pairwise([0, *breaks.tolist(), len(indices)])
    return [
        (slice(int(indices[start]), int(indices[stop - 1]) + 1), slice(start, stop))
        for start, stop in ends
        if start < stop
    ]


class Pieces:
    """Of the DTensors of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())

    def _cuts(self, tensor: DTensor) -> list[Layout]:
        """FSDP2 chunks the plan's piece, which its placements misstate for a packed weight."""
        *theirs, ours = tensor.placements
        if not (self._has_fsdp and any(isinstance(p, StridedShard) for p in theirs)):
            return [layouts.of_dtensor(tensor)]
        chunks = [Shard(p.dim) if isinstance(p, StridedShard) else p for p in theirs]
        cuts = [*(Replicate() for _ in theirs), ours], [*chunks, Replicate()]
        return [layouts.from_placements(c, Mesh.of(tensor.device_mesh), tensor.ndim) for c in cuts]

    def _indices(self, tensor: DTensor, at: Sequence[int]) -> list[torch.Tensor]:
        """Those along each dimension that the rank `at` holds."""
        mesh, held = Mesh.of(tensor.device_mesh), [torch.arange(size) for size in tensor.shape]
        for layout, dim in itertools.product(self._cuts(tensor), range(tensor.ndim)):
            axes = layouts.splitting_axes(layout, dim)
            along = tuple(p._replace(dim=0) if a in axes else Place() for a, p in enumerate(layout))
            held[dim] = layouts.piece_of(held[dim], along, mesh, tuple(at))
        return held

    def shape(self, tensor: DTensor, at: Sequence[int]) -> Shape:
        return tuple(map(len, self._indices(tensor, at)))

    def boxes(self, tensor: DTensor, at: Sequence[int]) -> Iterator[tuple[Box, Box]]:
        """The parts that the rank `at` holds, each as a box of the whole and a box of its piece.

        A strided shard has several, and an empty piece none.
        """
        for pairs in itertools.product(*map(_runs, self._indices(tensor, at))):
            yield tuple(whole for whole, _ in pairs), tuple(piece for _, piece in pairs)
