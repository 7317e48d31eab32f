"""Convolution and pooling: gather each window, then contract or reduce it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..ir.builder import Builder
from ..ir.graph import Value
from ..ir.scalars import Body, Scalar
from ..ir.types import Number
from .products import add_bias, contract
from .reductions import extremum
from .registry import Context, Unsupported, aten, lowers, wrap_dim
from .views import pad


class _Slide(NamedTuple):
    """How a window moves along one dimension, and in how many places it stops."""

    size: int
    stride: int
    padding: int
    dilation: int
    stops: int

    @property
    def span(self) -> int:
        return (self.stops - 1) * self.stride + (self.size - 1) * self.dilation + 1


def _slides(b: Context, count: int, *options: Sequence[int] | int) -> list[_Slide]:
    """`options` are the size, stride, padding and dilation, once or for each dimension."""
    lists = [[option] if isinstance(option, int) else option for option in options]
    sizes, strides, paddings, dilations = (list(o) * count if len(o) == 1 else o for o in lists)
    return list(map(_Slide, sizes, strides or sizes, paddings, dilations, b.shape[-count:]))


def _windows(b: Builder, x: Value, slides: Sequence[_Slide], fill: Number) -> Value:
    """The last dimensions of `x` become those of a window, then those of its place."""
    first, count = x.rank - len(slides), len(slides)
    for dim, slide in enumerate(slides, first):
        x = pad(b, x, dim, slide.padding, slide.span - slide.padding - x.shape[dim], fill)

    def element(ops: Body) -> Scalar:
        along = (
            ops.position(dim + count) * slide.stride + ops.position(dim) * slide.dilation
            for dim, slide in enumerate(slides, first)
        )
        return ops.extract(x, [*range(first), *along])

    shape = (*x.shape[:first], *(s.size for s in slides), *(s.stops for s in slides))
    return b.generic(shape, x.dtype, [], element)


@lowers(aten.convolution)
def convolution(
    b: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    if transposed:
        raise Unsupported
    count = weight.rank - 2
    windows = _windows(b, x, _slides(b, count, weight.shape[2:], stride, padding, dilation), 0)
    split, g = ([groups], "g") if groups > 1 else ([], "")
    terms = math.prod(weight.shape[1:])
    windows = b.reshape(windows, (x.shape[0], *split, terms, math.prod(b.shape[2:])))
    weight = b.reshape(weight, (*split, weight.shape[0] // groups, terms))
    product = b.reshape(contract(b, weight, f"{g}ok", windows, f"n{g}kp", f"n{g}op"), b.shape)
    return add_bias(b, product, bias and b.reshape(bias, bias.shape + (1,) * count))


def _max_pool(
    count: int,
    b: Context,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    if not x.dtype.is_floating_point:
        raise Unsupported
    slides, first = _slides(b, count, size, stride, padding, dilation), x.rank - count
    best, tap = extremum(b, _windows(b, x, slides, -math.inf), range(first, x.rank), "max")

    def source(ops: Body, tap: Scalar) -> Scalar:
        offset = ops.constant(0, torch.int64)
        for i, slide in enumerate(slides):
            step = tap / math.prod(later.size for later in slides[i + 1 :]) % slide.size
            along = ops.position(first + i) * slide.stride + step * slide.dilation - slide.padding
            # Where a window is all -inf, its first tap may be in the padding.
            along = (along < 0).where(
                (along % slide.dilation + slide.dilation) % slide.dilation, along
            )
            offset = offset * x.shape[first + i] + along
        return offset

    return [b.cast(best, b.dtype), b.generic(b.shape, torch.int64, [(tap, range(x.rank))], source)]


def _avg_pool(
    count: int,
    b: Context,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported
    slides, first = _slides(b, count, size, stride, padding, 1), x.rank - count
    total = b.reduce(_windows(b, x, slides, 0), range(first, x.rank), "sum")

    def average(ops: Body, total: Scalar) -> Scalar:
        taps = ops.constant(1, torch.int64)
        for dim, slide in enumerate(slides, first):
            margin = slide.padding if count_padding else 0
            start = ops.position(dim) * slide.stride - slide.padding
            taps *= (start + slide.size).minimum(x.shape[dim] + margin) - start.maximum(-margin)
        return total / (divisor or taps.to(total.dtype))

    return b.generic(b.shape, b.dtype, [(total, range(x.rank))], average)


lowers(aten.max_pool2d_with_indices)(lambda *args: _max_pool(2, *args))
lowers(aten.max_pool3d_with_indices)(lambda *args: _max_pool(3, *args))
lowers(aten.avg_pool2d)(lambda *args: _avg_pool(2, *args))
lowers(aten.avg_pool3d)(lambda *args: _avg_pool(3, *args))


@lowers(aten.unfold, moves=True)
def unfold(b: Context, x: Value, dim: int, size: int, step: int) -> Value:
    dim = wrap_dim(dim, x)

    def element(ops: Body) -> Scalar:
        along = ops.position(dim) * step + ops.position(x.rank)
        return ops.extract(x, [along if d == dim else d for d in range(x.rank)])

    return b.generic(b.shape, x.dtype, [], element)
