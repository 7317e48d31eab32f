"""Reductions, and the statistics and arg-max that are built from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ir.builder import Builder, Indexed
from .._ir.graph import Value
from .._ir.scalars import Body, Scalar
from .._ir.types import Number, compute_type
from .registry import Context, Unsupported, aten, lowers

Dims = Sequence[int] | int | None


def reduced_dims(x: Value, dims: Dims) -> list[int]:
    """The sorted, non-negative dimensions to reduce. None or an empty list means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims) if dims and x.rank else list(range(x.rank))


def _count(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _kept(x: Value, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(x.rank) if dim not in dims]


def with_rows(
    b: Builder,
    element: Callable[..., Scalar],
    dtype: torch.dtype,
    x: Value,
    dims: Sequence[int],
    *rows: Value,
) -> Value:
    """Applies `element` to each element of `x` and to `rows`, which are broadcast along `dims`."""
    inputs: list[Indexed] = [(x, range(x.rank)), *((row, _kept(x, dims)) for row in rows)]
    return b.generic(
        x.shape, dtype, inputs, lambda _, *xs: element(*(e.to(compute_type(e.dtype)) for e in xs))
    )


def as_result(b: Context, value: Value, index: int = 0) -> Value:
    """`value` with the shape and the dtype of the op's result number `index`."""
    shape, dtype = b.results[index]
    return b.reshape(b.round(value, dtype), shape)


def _plain(reduction: str) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
        return as_result(b, b.reduce(b.cast(x, b.dtype), reduced_dims(x, dims), reduction))

    return lower


lowers(aten.sum)(_plain("sum"))
lowers(aten.prod)(_plain("product"))
lowers(aten.amax, aten.max.default)(_plain("max"))
lowers(aten.amin, aten.min.default)(_plain("min"))


def _logical(reduction: str) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        dims = [] if dims == [] else reduced_dims(x, dims)
        return as_result(b, b.reduce(b.cast(x, torch.bool), dims, reduction))

    return lower


lowers(aten.any)(_logical("max"))
lowers(aten.all)(_logical("min"))


def _mean(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    total = b.reduce(x, dims, "sum")
    return b.map(lambda total: total / _count(x, dims), total.dtype, total)


@lowers(aten.mean)
def mean(b: Context, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    # Unlike `sum`, PyTorch's `mean` does not round its input to a `dtype` of bf16 or f16 first.
    wide = x if x.dtype == b.dtype else b.cast(x, compute_type(b.dtype))
    return as_result(b, _mean(b, wide, reduced_dims(x, dims)))


def moments(b: Builder, x: Value, dims: Sequence[int], correction: Number) -> tuple[Value, Value]:
    """The variance and the mean, in two passes so that a large mean costs no precision."""
    center = _mean(b, x, dims)
    squares = with_rows(b, lambda x, m: (x - m) * (x - m), center.dtype, x, dims, center)
    freedom = max(_count(x, dims) - correction, 0)
    return b.map(
        lambda total: total / freedom, center.dtype, b.reduce(squares, dims, "sum")
    ), center


def _spread(root: bool) -> Callable[..., list[Value]]:
    def lower(
        b: Context, x: Value, dims: Dims = None, correction: Number | None = None, **_: Any
    ) -> list[Value]:
        spread, center = moments(
            b, x, reduced_dims(x, dims), 1 if correction is None else correction
        )
        if root:
            spread = b.map(lambda variance: variance.math("sqrt"), spread.dtype, spread)
        return [
            as_result(b, value, i) for i, value in enumerate((spread, center)[: len(b.results)])
        ]

    return lower


lowers(aten.var.correction, aten.var_mean.correction)(_spread(root=False))
lowers(aten.std.correction, aten.std_mean.correction)(_spread(root=True))


@lowers(aten.linalg_vector_norm)
def vector_norm(
    b: Context, x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Value:
    def term(x: Scalar) -> Scalar:
        if order in (1, math.inf, -math.inf):
            return abs(x)
        return x.ne(0) if order == 0 else x * x if order == 2 else abs(x).math("powf", order)

    reduction = {math.inf: "max", -math.inf: "min"}.get(order, "sum")
    wide = compute_type(b.dtype)
    total = b.reduce(b.map(term, wide, b.cast(x, b.dtype)), reduced_dims(x, dims), reduction)
    if reduction == "sum" and order not in (0, 1):
        total = b.map(
            lambda t: t.math("sqrt") if order == 2 else t.math("powf", 1 / order), wide, total
        )
    return as_result(b, total)


def extremum(b: Builder, x: Value, dims: Sequence[int], reduction: str) -> tuple[Value, Value]:
    """The maximum or minimum over `dims`, and the row-major index of its first occurrence."""
    best = b.reduce(x, dims, reduction)

    def candidate(ops: Body, value: Scalar, best: Scalar) -> Scalar:
        position = ops.position(dims[0]) if dims else ops.constant(0, torch.int64)
        for dim in dims[1:]:
            position = position * x.shape[dim] + ops.position(dim)
        value = value.to(best.dtype)
        return (value.eq(best) | value.is_nan()).where(position, _count(x, dims))

    inputs: list[Indexed] = [(x, range(x.rank)), (best, _kept(x, dims))]
    return best, b.reduce(b.generic(x.shape, torch.int64, inputs, candidate), dims, "min")


def _with_index(reduction: str) -> Callable[..., list[Value]]:
    def lower(b: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
        wanted = extremum(b, x, reduced_dims(x, dim), reduction)[-len(b.results) :]
        return [as_result(b, value, i) for i, value in enumerate(wanted)]

    return lower


lowers(aten.max.dim, aten.argmax)(_with_index("max"))
lowers(aten.min.dim, aten.argmin)(_with_index("min"))


@lowers(aten.histc)
def histc(b: Context, x: Value, bins: int = 100, low: Number = 0, high: Number = 0) -> Value:
    if low == high or x.dtype in (torch.float16, torch.bfloat16):
        raise Unsupported

    def falls_in(ops: Body, value: Scalar) -> Scalar:
        value = value.to(compute_type(value.dtype) if value.is_float else torch.float64)
        inside = (value >= low) & (value <= high)
        place = inside.where((value - low) * bins / (high - low), 0).to(torch.int64)
        return inside & place.minimum(bins - 1).eq(ops.position(0))

    hits = b.generic((bins, *x.shape), torch.int64, [(x, range(1, x.rank + 1))], falls_in)
    return as_result(b, b.reduce(hits, range(1, hits.rank), "sum"))
