"""Remembers the layouts of our local results, for when they are passed back to us."""

import ctypes
import zlib
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from .layouts import Layout, Shape


class Piece(NamedTuple):
    """What a plain result of ours is part of."""

    mesh: DeviceMesh
    layout: Layout
    shape: Shape

    @property
    def is_partial(self) -> bool:
        return any(place.kind == "partial" for place in self.layout)


# Beside the tensors, not on them, so that they pickle as any other.
_pieces = WeakIdKeyDictionary()


def checksum(dense: torch.Tensor) -> int:
    dense = dense.cpu()
    return zlib.crc32((ctypes.c_byte * dense.nbytes).from_address(dense.data_ptr()))


def _bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.detach().view(-1).view(torch.uint8)


def remember_piece(tensor: torch.Tensor, piece: Piece) -> None:
    _pieces[tensor] = piece, tensor.shape, _bytes(tensor).clone() if piece.is_partial else None


def forget_piece(tensor: torch.Tensor) -> None:
    _pieces.pop(tensor, None)


def known_piece(tensor: torch.Tensor) -> Piece | None:
    piece: Piece | None
    piece, shape, _ = _pieces.get(tensor, (None, None, None))
    return piece if tensor.shape == shape else None


def was_written(partial: torch.Tensor) -> bool:
    """Goes by the contents, since `dist.all_reduce` leaves a tensor's version as it was."""
    return not partial.is_contiguous() or not torch.equal(_bytes(partial), _pieces[partial][2])
