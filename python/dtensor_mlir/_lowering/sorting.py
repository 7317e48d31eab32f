"""Top-k, sorting and scans, which no indexing map describes."""

from collections.abc import Callable

import torch

from .._ir.graph import TensorType, Value
from .registry import Context, aten, lowers, wrap_dim


@lowers(aten.topk)
def topk(
    b: Context, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    if x.rank == 0 or 0 in b.shape:
        return [
            b.reshape(x, b.shape) if x.rank == 0 else b.empty(*b.results[0]),
            b.full(b.shape, 0, torch.int64),
        ]
    if not x.dtype.is_signed:
        x = b.cast(x, torch.int16)
    op = f"top_k {'' if largest else 'smallest '}dim {wrap_dim(dim, x)}"
    values, indices = b.compute(op, [x], [TensorType(b.shape, x.dtype), b.results[1]])
    return [b.cast(values, b.dtype), indices]


@lowers(aten.sort)
def sort(
    b: Context, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return topk(b, x, x.shape[dim] if x.rank else 1, dim, descending)


def _scan(reduction: str) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
        x = b.cast(x, b.dtype)
        if x.numel <= 1:
            return x
        # The op scans bf16 and f16 in f32, and rounds each result.
        op = f"scan <{reduction}> dim {wrap_dim(dim, x)}"
        return b.compute(op, [x], [TensorType(x.shape, x.dtype)])[0]

    return lower


lowers(aten.cumsum)(_scan("sum"))
lowers(aten.cumprod)(_scan("product"))
