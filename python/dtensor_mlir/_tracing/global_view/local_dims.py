"""Follows local and inferred dimensions from the operands of a function to its results.

It goes by strides and shapes, so that it needs no rule for each function.
"""

from collections.abc import Sequence

from torch import Tensor

from ..._core import sizes
from ..._core.layouts import Shape
from ..._core.splits import Split
from .. import op_internals
from ..locality import LocalDim, Locality
from ..tensors import Traced
from .reshapes import Reshape

Operands = Sequence[tuple[Tensor, Locality | None]]

_MATMULS = {"linear", "matmul", "__matmul__", "mm", "bmm"}
_CONCATENATIONS = {"cat", "concat", "concatenate"}
# In these, a dimension of the result may have an operand's size by chance.
_CONTRACTIONS = {*_MATMULS, "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}


def shape_of(tensor: Tensor) -> Shape:
    """The sizes in the call that is being traced. Comparing symbolic ones would add guards."""
    return tuple(map(sizes.example, tensor.shape))


def _share_memory(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Traced) and isinstance(second, Traced):
        return first.cell.root is second.cell.root
    return op_internals.is_alias(first, second)


def _position(operand: Tensor, dim: int, result: Tensor) -> int | None:
    """The dimension of `result` that corresponds to `dim` of `operand`."""
    size, new = sizes.example(operand.shape[dim]), shape_of(result)
    if _share_memory(result, operand):
        stride = sizes.example(operand.stride(dim)) * operand.dtype.itemsize
        for at, each in enumerate(result.stride()):
            if new[at] > 1 and sizes.example(each) * result.dtype.itemsize == stride:
                return at
    from_the_end = dim + len(new) - operand.ndim
    if from_the_end == dim:
        return dim if new[dim] > 1 else None
    candidates = (from_the_end, dim, *range(len(new)))
    return next((at for at in candidates if 0 <= at < len(new) and new[at] == size), None)


def _is_contracted(name: str, operands: Operands, operand: Tensor, dim: int) -> bool:
    is_right = name != "linear" and operand is not operands[0][0] and operand.ndim > 1
    return name in _MATMULS and dim == operand.ndim - 1 - is_right


def after_function(name: str, operands: Operands, result: Tensor) -> Locality:
    """The locality of a result of the function `name`, which is not a reshape."""
    local: dict[int, LocalDim] = {}
    inferred: dict[tuple[int, Split], None] = {}
    new = shape_of(result)
    for operand, locality in operands:
        if locality is None:
            continue
        old = shape_of(operand)
        for each in locality.local:
            at = _position(operand, each.dim, result)
            if at is not None and not _is_contracted(name, operands, operand, each.dim):
                # Taking a part of a packed dimension, or packing several, changes the outer factor.
                outer = each.outer
                if new[at] < old[each.dim] or name in _CONCATENATIONS:
                    outer = max(outer * new[at] // max(old[each.dim], 1), 1)
                local.setdefault(at, each._replace(dim=at, outer=outer))
        for dim, split in () if name in _CONTRACTIONS else locality.inferred:
            at = _position(operand, dim, result)
            if at is not None and (new[at] == old[dim] or name == "chunk"):
                inferred[at, split] = None
    return Locality(tuple(local.values()), tuple(inferred))


def after_reshape(locality: Locality, reshape: Reshape) -> Locality:
    local = filter(None, map(reshape.moved, locality.local))
    inferred = ((reshape.scaled(dim), split) for dim, split in locality.inferred)
    return Locality(tuple(local), tuple((at, split) for at, split in inferred if at is not None))
