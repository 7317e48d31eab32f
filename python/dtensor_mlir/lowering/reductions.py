"""Reductions, what is built from them (softmax, norms, arg-max), and sorting and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir.builder import Builder, Indexed
from ..ir.graph import TensorType, Value
from ..ir.scalars import Body, Scalar
from ..ir.types import Number, compute_type
from .registry import Context, Unsupported, aten, lowers, wrap_dim

Dims = Sequence[int] | int | None


def _dims(x: Value, dims: Dims) -> list[int]:
    """No dimension means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims) if dims and x.rank else list(range(x.rank))


def _count(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _kept(x: Value, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(x.rank) if dim not in dims]


def _with_rows(
    b: Builder,
    element: Callable[..., Scalar],
    dtype: torch.dtype,
    x: Value,
    dims: Sequence[int],
    *rows: Value,
) -> Value:
    """`element` of each element of `x` and those of `rows`, which lack `dims`."""
    inputs: list[Indexed] = [(x, range(x.rank)), *((row, _kept(x, dims)) for row in rows)]
    return b.generic(
        x.shape, dtype, inputs, lambda _, *xs: element(*(e.to(compute_type(e.dtype)) for e in xs))
    )


def _as_result(b: Context, value: Value, index: int = 0) -> Value:
    shape, dtype = b.results[index]
    return b.reshape(b.cast(value, dtype), shape)


def _plain(reduction: str) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
        return _as_result(b, b.reduce(b.cast(x, b.dtype), _dims(x, dims), reduction))

    return lower


lowers(aten.sum)(_plain("sum"))
lowers(aten.prod)(_plain("product"))
lowers(aten.amax, aten.max.default)(_plain("max"))
lowers(aten.amin, aten.min.default)(_plain("min"))


def _logical(reduction: str) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        dims = [] if dims == [] else _dims(x, dims)
        return _as_result(b, b.reduce(b.cast(x, torch.bool), dims, reduction))

    return lower


lowers(aten.any)(_logical("max"))
lowers(aten.all)(_logical("min"))


def _mean(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    total = b.reduce(x, dims, "sum")
    return b.map(lambda total: total / _count(x, dims), total.dtype, total)


@lowers(aten.mean)
def mean(b: Context, x: Value, dims: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _as_result(b, _mean(b, b.cast(x, b.dtype), _dims(x, dims)))


def _moments(b: Builder, x: Value, dims: Sequence[int], correction: Number) -> tuple[Value, Value]:
    """The variance and the mean, in two passes so that a large mean costs no precision."""
    center = _mean(b, x, dims)
    squares = _with_rows(b, lambda x, m: (x - m) * (x - m), center.dtype, x, dims, center)
    freedom = max(_count(x, dims) - correction, 0)
    return b.map(
        lambda total: total / freedom, center.dtype, b.reduce(squares, dims, "sum")
    ), center


def _spread(root: bool) -> Callable[..., list[Value]]:
    def lower(
        b: Context, x: Value, dims: Dims = None, correction: Number | None = None, **_: Any
    ) -> list[Value]:
        spread, center = _moments(b, x, _dims(x, dims), 1 if correction is None else correction)
        if root:
            spread = b.map(lambda variance: variance.math("sqrt"), spread.dtype, spread)
        return [
            _as_result(b, value, i) for i, value in enumerate((spread, center)[: len(b.results)])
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
    total = b.reduce(b.map(term, wide, b.cast(x, b.dtype)), _dims(x, dims), reduction)
    if reduction == "sum" and order not in (0, 1):
        total = b.map(
            lambda t: t.math("sqrt") if order == 2 else t.math("powf", 1 / order), wide, total
        )
    return _as_result(b, total)


@lowers(aten.native_layer_norm)
def layer_norm(
    b: Context, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    dims = range(x.rank - len(shape), x.rank)
    variance, center = _moments(b, x, dims, 0)
    scale = b.map(lambda variance: (variance + eps).math("rsqrt"), variance.dtype, variance)
    y = _with_rows(
        b, lambda x, center, scale: (x - center) * scale, scale.dtype, x, dims, center, scale
    )
    if weight is not None:
        y = b.map(lambda y, weight: y * weight.to(y.dtype), y.dtype, y, weight)
    if bias is not None:
        y = b.map(lambda y, bias: y + bias.to(y.dtype), y.dtype, y, bias)
    return [_as_result(b, value, i) for i, value in enumerate((y, center, scale))]


def softmax(b: Builder, x: Value, dims: Sequence[int], dtype: torch.dtype, safe: bool) -> Value:
    """If `safe`, a row that is all -inf gives zeros, not NaN."""
    top = b.reduce(x, dims, "max")
    if safe:
        top = b.map(lambda top: top.eq(-math.inf).where(0, top), top.dtype, top)
    powers = _with_rows(b, lambda x, top: (x - top).math("exp"), top.dtype, x, dims, top)
    total = b.reduce(powers, dims, "sum")
    if safe:
        total = b.map(lambda total: total.eq(0).where(1, total), total.dtype, total)
    return _with_rows(b, lambda power, total: power / total, dtype, powers, dims, total)


@lowers(aten._softmax)
def plain_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    return softmax(b, x, _dims(x, dim), b.dtype, safe=False)


@lowers(aten._safe_softmax)
def safe_softmax(b: Context, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return softmax(b, b.cast(x, b.dtype), _dims(x, dim), b.dtype, safe=True)


def _log_sum_exp(b: Builder, x: Value, dims: Sequence[int], shift: Value) -> Value:
    """log(sum(exp(x - shift)))"""
    powers = _with_rows(b, lambda x, shift: (x - shift).math("exp"), shift.dtype, x, dims, shift)
    return b.map(lambda total: total.math("log"), shift.dtype, b.reduce(powers, dims, "sum"))


@lowers(aten._log_softmax)
def log_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    dims = _dims(x, dim)
    top = b.reduce(x, dims, "max")
    log = _log_sum_exp(b, x, dims, top)
    return _with_rows(b, lambda x, top, log: x - top - log, b.dtype, x, dims, top, log)


@lowers(aten.logsumexp)
def logsumexp(b: Context, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x, dims = b.cast(x, b.dtype), _dims(x, dims)
    top = b.reduce(x, dims, "max")
    top = b.map(lambda top: abs(top).eq(math.inf).where(0, top), top.dtype, top)
    return _as_result(b, b.map(Scalar.__add__, top.dtype, _log_sum_exp(b, x, dims, top), top))


def extremum(b: Builder, x: Value, dims: Sequence[int], reduction: str) -> tuple[Value, Value]:
    """The maximum or minimum over `dims`, and the row-major index of the first one or NaN."""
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
        wanted = extremum(b, x, _dims(x, dim), reduction)[-len(b.results) :]
        return [_as_result(b, value, i) for i, value in enumerate(wanted)]

    return lower


lowers(aten.max.dim, aten.argmax)(_with_index("max"))
lowers(aten.min.dim, aten.argmin)(_with_index("min"))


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
        x = b.cast(x, compute_type(b.dtype))
        op = f"scan <{reduction}> dim {wrap_dim(dim, x)}"
        return b.cast(b.compute(op, [x], [TensorType(x.shape, x.dtype)])[0], b.dtype)

    return lower


lowers(aten.cumsum)(_scan("sum"))
lowers(aten.cumprod)(_scan("product"))


@lowers(aten.histc)
def histc(b: Context, x: Value, bins: int = 100, low: Number = 0, high: Number = 0) -> Value:
    if low == high:
        raise Unsupported

    def falls_in(ops: Body, value: Scalar) -> Scalar:
        value = value.to(compute_type(value.dtype) if value.is_float else torch.float64)
        inside = (value >= low) & (value <= high)
        place = inside.where((value - low) * bins / (high - low), 0).to(torch.int64)
        return inside & place.minimum(bins - 1).eq(ops.position(0))

    hits = b.generic((bins, *x.shape), torch.int64, [(x, range(1, x.rank + 1))], falls_in)
    return _as_result(b, b.reduce(hits, range(1, hits.rank), "sum"))
