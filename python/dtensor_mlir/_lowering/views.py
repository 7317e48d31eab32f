"""Ops that rearrange elements, and how a write to a view reaches the tensor that it views."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._core.torch_internals import OpOverload
from .._ir.builder import Builder, Rows, broadcast
from .._ir.graph import Value
from .._ir.scalars import Body, Scalar
from .._ir.types import Inexpressible, Number, element_type
from .registry import Context, Op, Unsupported, aten, lowers, prims, wrap_dim

_RESHAPES = (
    *(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze),
    *(aten.alias, aten.detach, aten.lift_fresh, prims.view_of),
)


@lowers(*_RESHAPES, aten.clone, aten.lift_fresh_copy, rearranges=True)
def reshape(b: Context, x: Value, *_: Any, **options: Any) -> Value:
    return b.reshape(x, b.shape)


_INTEGERS = {each.itemsize: each for each in (torch.int8, torch.int16, torch.int32, torch.int64)}


def _same_bits(x: Scalar, dtype: torch.dtype) -> Scalar:
    return x.to(dtype) if x.type == element_type(dtype) else x.convert("bitcast", dtype)


@lowers(aten.view.dtype)
def bitcast(b: Context, x: Value, dtype: torch.dtype) -> Value:
    """Between types of two sizes, the first of the narrow elements has the lowest bits."""
    if torch.bool in (x.dtype, dtype):
        raise Unsupported
    old, new = (_INTEGERS[each.itemsize] for each in (x.dtype, dtype))
    loops = range(x.rank)
    if old == new:
        return b.generic(x.shape, dtype, [(x, loops)], lambda _, e: _same_bits(e, dtype))

    def part(ops: Body, element: Scalar) -> Scalar:
        shift = (ops.position(x.rank) * (8 * new.itemsize)).to(old)
        return _same_bits(_same_bits(element, old).apply("arith.shrui", shift).to(new), dtype)

    def joined(_: Body, *elements: Scalar) -> Scalar:
        word, *rest = (_same_bits(each, old).convert("extui", new) for each in elements)
        for index, each in enumerate(rest, 1):
            word = word | each.apply("arith.shli", 8 * old.itemsize * index)
        return _same_bits(word, dtype)

    if old.itemsize > new.itemsize:
        shape = (*x.shape, old.itemsize // new.itemsize)
        return b.reshape(b.generic(shape, dtype, [(x, loops)], part), b.shape)
    count = new.itemsize // old.itemsize
    groups = b.reshape(x, (*b.shape, count))
    parts = [(b.select(groups, x.rank, index), loops) for index in range(count)]
    return b.generic(b.shape, dtype, parts, joined)


@lowers(aten.expand, rearranges=True)
def expand(b: Context, x: Value, *_: Any, **options: Any) -> Value:
    return b.expand(x, b.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(b: Context, x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
    inputs = [broadcast(x, [shape[dim] for dim in dims], dims)]
    return b.generic(shape, x.dtype, inputs, lambda _, element: element)


@lowers(aten.permute, rearranges=True)
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, [wrap_dim(dim, x) for dim in dims])


@lowers(aten.transpose.int, aten.t, rearranges=True)
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {wrap_dim(first, x): wrap_dim(second, x), wrap_dim(second, x): wrap_dim(first, x)}
    return b.permute(x, [swap.get(dim, dim) for dim in range(x.rank)])


def _position(index: int | None, size: int) -> int:
    """Where a slice that starts at `index` starts."""
    index = 0 if index is None else index + size if index < 0 else index
    return 0 if index < 0 else size if index > size else index


@lowers(aten.slice.Tensor, rearranges=True)
def slice_(
    b: Context, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return b.slice(x, wrap_dim(dim, x), Rows(_position(start, x.shape[dim]), b.shape[dim], step))


@lowers(aten.slice_scatter)
def slice_scatter(
    b: Builder,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    rows = Rows(_position(start, x.shape[dim]), part.shape[dim], step)
    return b.insert(x, b.cast(part, x.dtype), wrap_dim(dim, x), rows)


@lowers(aten.select.int, rearranges=True)
def select(b: Builder, x: Value, dim: int, row: int) -> Value:
    return b.select(x, wrap_dim(dim, x), _position(row, x.shape[dim]))


@lowers(aten.select_scatter)
def select_scatter(b: Builder, x: Value, part: Value, dim: int, row: int) -> Value:
    dim = wrap_dim(dim, x)
    part = b.reshape(part, (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    return slice_scatter(b, x, part, dim, row)


@lowers(aten.cat, rearranges=True)
def cat(b: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    # PyTorch accepts an empty vector among tensors of any shape.
    parts = [b.cast(part, b.dtype) for part in parts if part.rank == len(b.shape)]
    return b.concat(parts, dim % len(b.shape))


def pad(b: Builder, x: Value, dim: int, before: int, after: int, value: Number) -> Value:
    """Pads `dim` with `value`. A negative amount removes rows instead."""
    first, last = (-amount if amount < 0 else 0 for amount in (before, after))
    x = b.slice(x, dim, Rows(first, max(x.shape[dim] - first - last, 0)))

    def margin(size: int) -> list[Value]:
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        return [b.full(shape, value, x.dtype)] if size > 0 else []

    return b.concat([*margin(before), x, *margin(after)], dim)


@lowers(aten.constant_pad_nd)
def constant_pad(b: Context, x: Value, amounts: Sequence[int], value: Number = 0) -> Value:
    for i in range(0, len(amounts), 2):
        x = pad(b, x, x.rank - 1 - i // 2, amounts[i], amounts[i + 1], value)
    return x


@lowers(aten.repeat, rearranges=True)
def repeat(b: Context, x: Value, counts: Sequence[int]) -> Value:
    shape: list[int] = []
    loops = []
    sizes = (1,) * (len(counts) - x.rank) + x.shape
    for count, size in zip(counts, sizes, strict=True):
        shape += [size] if count == 1 else [count, size]
        loops.append(len(shape) - 1)
    inputs = [(x, loops[len(counts) - x.rank :])]
    return b.reshape(b.generic(shape, x.dtype, inputs, lambda _, element: element), b.shape)


@lowers(aten.flip, rearranges=True)
def flip(b: Context, x: Value, dims: Sequence[int]) -> Value:
    flipped = {wrap_dim(dim, x) for dim in dims}

    def element(ops: Body) -> Scalar:
        sizes = enumerate(x.shape)
        return ops.extract(x, [n - 1 - ops.position(d) if d in flipped else d for d, n in sizes])

    return b.generic(x.shape, x.dtype, [], element)


@lowers(aten.diagonal, rearranges=True)
def diagonal(b: Context, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    starts = {wrap_dim(first, x): max(-offset, 0), wrap_dim(second, x): max(offset, 0)}

    def element(ops: Body) -> Scalar:
        along, loops = ops.position(x.rank - 2), iter(range(x.rank))
        dims = range(x.rank)
        return ops.extract(x, [along + starts[d] if d in starts else next(loops) for d in dims])

    return b.generic(b.shape, x.dtype, [], element)


@lowers(aten.as_strided, rearranges=True)
def as_strided(
    b: Context, x: Value, shape: Sequence[int], strides: Sequence[int], start: int
) -> Value:
    """Treats `x` as the whole dense storage, so `start` counts from its first element."""
    steps = [(dim, step) for dim, step in enumerate(strides) if shape[dim] > 1]
    if start + sum((shape[dim] - 1) * step for dim, step in steps) >= x.numel and 0 not in shape:
        raise Inexpressible("as_strided reaches outside the tensor that it is given")
    if math.prod(shape) == x.numel and all(step == math.prod(shape[d + 1 :]) for d, step in steps):
        return b.reshape(x, shape)
    flat = b.reshape(x, [x.numel])

    def element(ops: Body) -> Scalar:
        terms = (ops.position(dim) * step for dim, step in steps)
        return ops.extract(flat, [sum(terms, ops.constant(start, torch.int64))])

    return b.generic(shape, x.dtype, [], element)


def _triangle(keeps: Callable[[Scalar, int], Scalar]) -> Callable[..., Value]:
    def lower(b: Context, x: Value, offset: int = 0) -> Value:
        def element(ops: Body, value: Scalar) -> Scalar:
            above = ops.position(x.rank - 1) - ops.position(x.rank - 2)
            return keeps(above, offset).where(value, 0)

        return b.generic(x.shape, x.dtype, [(x, range(x.rank))], element)

    return lower


lowers(aten.tril)(_triangle(Scalar.__le__))
lowers(aten.triu)(_triangle(Scalar.__ge__))

# By view op, a function that gives the viewed tensor's new value after a write to the view. It
# takes a builder, the viewed tensor, the view's new value and the view op's arguments.
_INVERSES: dict[Op, Callable[..., Value]] = {
    **dict.fromkeys(_RESHAPES, lambda b, base, new, *_: b.reshape(new, base.shape)),
    aten.permute: lambda b, _, new, dims: b.permute(
        new, sorted(range(new.rank), key=lambda dim: dims[dim] % new.rank)
    ),
    aten.transpose: lambda b, _, new, *dims: transpose(b, new, *dims),
    aten.t: lambda b, _, new: transpose(b, new),
    aten.slice: slice_scatter,
    aten.select: select_scatter,
}


def inverse_of(op: OpOverload) -> Callable[..., Value] | None:
    return _INVERSES.get(op) or _INVERSES.get(op.overloadpacket)
