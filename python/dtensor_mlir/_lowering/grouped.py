"""Grouped matmuls, which are how a mixture of experts applies its weights."""

import torch
from torch import Tensor

from .._ir.builder import Builder
from .._ir.graph import TensorType, Value
from .._ir.scalars import Body, Scalar
from .._ir.types import compute_type
from ..errors import error_here
from .matmuls import contract
from .registry import Context, aten, lowers

# The meta kernel of aten._grouped_mm refuses whatever one GPU kernel refuses, such as float32. So
# this op replaces it while tracing. It is always lowered, and so has no kernel.
torch.library.define("dtensor_mlir::grouped_mm", "(Tensor a, Tensor b, Tensor? offs) -> Tensor")
traced_op = torch.ops.dtensor_mlir.grouped_mm.default


def operands(
    a: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of `traced_op`, from the arguments of aten._grouped_mm."""
    if bias is not None or out_dtype not in (None, a.dtype):
        raise error_here("grouped_mm takes no bias, and no out_dtype but that of its operands")
    return a, mat2, offs


def _infer(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    def require(holds: bool, what: str) -> None:
        if not holds:
            given = (f"{t.dtype} {list(t.shape)}" for t in (a, b, offs) if t is not None)
            raise RuntimeError(f"needs {what}, but got {', '.join(given)}")

    require(a.dtype == b.dtype and a.is_floating_point(), "matrices of one floating-point type")
    require({a.ndim, b.ndim} <= {2, 3}, "matrices with 2 or 3 dimensions")
    require(a.shape[-1] == b.shape[-2], "as many columns on the left as rows on the right")
    require((offs is None) == (a.ndim == b.ndim == 3), "offsets, unless both have 3 dimensions")
    if offs is not None:
        require(offs.ndim == 1 and offs.dtype == torch.int32, "a vector of int32 offsets")
    groups = (a if offs is None else offs).shape[0]
    require(all(x.shape[0] == groups for x in (a, b) if x.ndim == 3), "a matrix for each group")
    batch = [groups] if a.ndim == b.ndim else []
    return a.new_empty(*batch, a.shape[-2], b.shape[-1])


torch.library.register_fake(traced_op, _infer)


def _transposed(b: Builder, x: Value) -> Value:
    return b.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _bounds(b: Builder, offsets: Value) -> Value:
    """A [groups, 2] tensor of each group's begin and end. Unlike offsets, it shards by group."""

    def bound(ops: Body) -> Scalar:
        index = ops.position(0) + ops.position(1) - 1
        return (index < 0).where(0, ops.extract(offsets, [index.maximum(0)]).to(torch.int64))

    return b.generic((offsets.shape[0], 2), torch.int64, [], bound)


@lowers(aten._grouped_mm.default, whole=True)
@lowers(traced_op, "transformers::grouped_mm_fallback")
def grouped_mm(b: Context, x: Value, y: Value, offs: Value | None = None) -> Value:
    if offs is None:
        return b.round(contract(b, x, "gmk", y, "gkn", "gmn"), x.dtype)
    if x.rank == 3:
        return _transposed(b, grouped_mm(b, _transposed(b, y), _transposed(b, x), offs))
    groups = offs.shape if y.rank == 2 else ()
    shape = (*groups, x.shape[0], y.shape[-1])
    result = TensorType(shape, compute_type(x.dtype))
    return b.round(b.compute("grouped_matmul", [x, y, _bounds(b, offs)], [result])[0], x.dtype)


@lowers("transformers::grouped_mm_fallback_backward")
def grouped_mm_backward(
    b: Context, x: Value, weight: Value, offs: Value, gradient: Value
) -> list[Value]:
    # The weight's goes first, so that `x` is dead when its gradient is made.
    of_weight = grouped_mm(b, _transposed(b, x), gradient, offs)
    return [grouped_mm(b, gradient, _transposed(b, weight), offs), of_weight]
