"""Builds tensor ops, using only the few kinds from which the compiler derives sharding rules."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._core import sizes
from .._core.layouts import Shape
from . import symbolic
from .graph import Concatenation, Graph, TensorType, Value, typed
from .scalars import Body, Scalar
from .types import Number, commas, compute_type, element_type, literal

# For each dimension of an operand, the loop that indexes it; None reads a dimension of size 1.
Map = Sequence[int | None]
Indexed = tuple[Value, Map]


class Rows(NamedTuple):
    """A range of indices along one dimension. Unlike in a `range`, they may be symbolic."""

    start: int
    size: int
    step: int = 1


_COMBINERS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": Scalar.maximum,
    "min": Scalar.minimum,
}


def identity(reduction: str, dtype: torch.dtype) -> Number:
    """The neutral element of `reduction`."""
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def broadcast(value: Value, shape: Sequence[int], loops: Sequence[int] | None = None) -> Indexed:
    """`value` read as if it had `shape`, whose dimensions are indexed by `loops`."""
    loops = range(len(shape)) if loops is None else loops
    first = len(shape) - value.rank
    dims = enumerate(value.shape, first)
    return value, [None if not sizes.same(n, shape[d]) and n == 1 else loops[d] for d, n in dims]


def _reshape_groups(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """The reassociation of a reshape: the shortest runs of dimensions with equal products.

    From (6, 4) to (2, 3, 4), that is [([0], [0, 1]), ([1], [2])].
    """
    groups: list[tuple[list[int], list[int]]] = []
    left, right = list(range(len(source))), list(range(len(target)))
    ours: list[int] = []
    theirs: list[int] = []
    while left and right:
        if bool(source[left[0]] == 1) != bool(target[right[0]] == 1):
            side, dims = (0, left) if source[left[0]] == 1 else (1, right)
            (groups[-1] if groups else (ours, theirs))[side].append(dims.pop(0))
            continue
        ours.append(left.pop(0))
        theirs.append(right.pop(0))
        held, wanted = source[ours[-1]], target[theirs[-1]]
        while (left or right) and not sizes.same(held, wanted):
            if left and (not right or sizes.example(held) <= sizes.example(wanted)):
                ours.append(left.pop(0))
                held = held * source[ours[-1]]
            else:
                theirs.append(right.pop(0))
                wanted = wanted * target[theirs[-1]]
        groups.append((ours, theirs))
        ours, theirs = [], []
    if not groups:
        return [(ours + left, theirs + right)]
    groups[-1][0].extend(left)
    groups[-1][1].extend(right)
    return groups


class Builder:
    """Appends ops to the current block of `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        return self.graph.emit(f"tensor.empty({symbolic.operands(shape)}) :", shape, dtype)

    def full(self, shape: Sequence[int], value: Number, dtype: torch.dtype) -> Value:
        if sizes.is_symbolic(value):
            return self.generic(shape, dtype, [], lambda ops: ops.constant(value, dtype))
        constant = self.graph.name()
        self.graph.append(f"{constant} = arith.constant {literal(value, dtype)}")
        operands = (
            f"ins({constant} : {element_type(dtype)}) outs({typed([self.empty(shape, dtype)])})"
        )
        return self.graph.emit(f"linalg.fill {operands} ->", shape, dtype)

    def generic(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        inputs: Sequence[Indexed],
        element: Callable[..., Scalar],
        reduction: str = "",
        loops: Sequence[int] | None = None,
    ) -> Value:
        """A tensor whose elements are `element(body, *the inputs' elements)`.

        The result's dimensions are indexed by `loops`, the first ones by default. Over any
        other loop, the elements are combined by `reduction`.
        """
        loops = range(len(shape)) if loops is None else loops
        if reduction:
            init = self.full(shape, identity(reduction, dtype), dtype)
        else:
            init = self.empty(shape, dtype)
        operands = [*inputs, (init, loops)]
        if any(value.is_empty for value, _ in operands):
            return init
        body = Body(self.graph)
        arguments = [Scalar(body, f"%in{i}", value.dtype) for i, (value, _) in enumerate(inputs)]
        out = Scalar(body, "%out", dtype)
        result = element(body, *arguments).rounded(dtype)
        if reduction:
            result = _COMBINERS[reduction](out, result)
        inputs = [*inputs, *((scalar, ()) for scalar in body.scalars)]
        operands, arguments = [*inputs, (init, loops)], [*arguments, *body.scalars.values()]

        count = 1 + max((n for _, dims in operands for n in dims if n is not None), default=-1)
        domain = commas(f"d{loop}" for loop in range(count))
        ranges = (commas(0 if n is None else f"d{n}" for n in dims) for _, dims in operands)
        maps = commas(self.graph.alias("map", f"affine_map<({domain}) -> ({r})>") for r in ranges)
        kinds = commas('"parallel"' if n in loops else '"reduction"' for n in range(count))
        ins = f" ins({typed([value for value, _ in inputs])})" if inputs else ""
        marks = "".join(f", {mark}" for mark in self.graph.marks)
        loc = self.graph.loc
        lines = [
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]{marks}}}"
            f"{ins} outs({typed([init])}) {{",
            f"^bb0({commas(f'{scalar}: {scalar.type}' for scalar in (*arguments, out))}):",
            *(f"  {line} {loc}" for line in body.lines),
            f"  linalg.yield {result} : {result.type} {loc}",
            "} ->",
        ]
        return self.graph.emit("\n".join(lines), shape, dtype)

    def map(self, element: Callable[..., Scalar], dtype: torch.dtype, *operands: Value) -> Value:
        """Applies `element` to the broadcast operands' elements, each in its compute type."""
        shape = sizes.broadcast(operand.shape for operand in operands)
        inputs = [broadcast(operand, shape) for operand in operands]
        return self.generic(
            shape, dtype, inputs, lambda _, *xs: element(*(x.to(compute_type(x.dtype)) for x in xs))
        )

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Converts as `Tensor.to` does."""
        if x.dtype == dtype:
            return x
        return self.generic(x.shape, dtype, [(x, range(x.rank))], lambda _, e: e.to(dtype))

    def round(self, x: Value, dtype: torch.dtype) -> Value:
        """Rounds an op's result from the compute type to `dtype`; see `Scalar.rounded`."""
        if x.dtype == dtype:
            return x
        return self.generic(x.shape, dtype, [(x, range(x.rank))], lambda _, element: element)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if sizes.same_shape(x.shape, shape):
            return x
        return self.generic(shape, x.dtype, [broadcast(x, shape)], lambda _, element: element)

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        if list(dims) == sorted(dims):
            return x
        inputs = [(x, [dims.index(dim) for dim in range(x.rank)])]
        return self.generic([x.shape[d] for d in dims], x.dtype, inputs, lambda _, element: element)

    def reduce(self, x: Value, dims: Sequence[int], reduction: str) -> Value:
        """Reduces over `dims`, which the result lacks. It has the compute type."""
        kept = [dim for dim in range(x.rank) if dim not in dims]
        shape, dtype = [x.shape[dim] for dim in kept], compute_type(x.dtype)
        if len(kept) == x.rank:
            return self.cast(x, dtype)
        return self.generic(shape, dtype, [(x, range(x.rank))], lambda _, e: e, reduction, kept)

    def contract(self, lhs: Indexed, rhs: Indexed, shape: Sequence[int]) -> Value:
        """Multiplies, and sums over the loops that follow the result's. It has the compute type."""
        dtype = compute_type(lhs[0].dtype)
        return self.generic(
            shape, dtype, [lhs, rhs], lambda _, a, b: a.to(dtype) * b.to(dtype), "sum"
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if sizes.same_shape(x.shape, shape):
            return x
        if x.is_empty:
            return self.empty(shape, x.dtype)
        groups = _reshape_groups(x.shape, shape) if x.shape and shape else []
        middle = tuple(math.prod(x.shape[dim] for dim in dims) for dims, _ in groups)
        if len(middle) != x.rank:
            text = f"tensor.collapse_shape {x} {[dims for dims, _ in groups]} : {x.type} into"
            x = self.graph.emit(text, middle, x.dtype)
        if len(middle) != len(shape):
            text = f"tensor.expand_shape {x} {[dims for _, dims in groups]}"
            x = self.graph.emit(
                f"{text} output_shape {symbolic.mixed(shape)} : {x.type} into", shape, x.dtype
            )
        return x

    @staticmethod
    def _window(x: Value, dim: int, rows: Rows | range) -> tuple[str, list[int]]:
        offsets, shape, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        offsets[dim], shape[dim] = rows.start, rows.size if isinstance(rows, Rows) else len(rows)
        strides[dim] = 1 if sizes.same(shape[dim], 1) else int(rows.step)
        return f"{x}{' '.join(map(symbolic.mixed, (offsets, shape, strides)))}", shape

    def slice(self, x: Value, dim: int, rows: Rows | range) -> Value:
        window, shape = self._window(x, dim, rows)
        if sizes.same_shape(shape, x.shape):
            return x
        if 0 in shape:
            return self.empty(shape, x.dtype)
        return self.graph.emit(f"tensor.extract_slice {window} : {x.type} to", shape, x.dtype)

    def select(self, x: Value, dim: int, row: int) -> Value:
        return self.reshape(self.slice(x, dim, Rows(row, 1)), x.shape[:dim] + x.shape[dim + 1 :])

    def insert(self, x: Value, part: Value, dim: int, rows: Rows | range) -> Value:
        """`x` with `part` in place of its `rows`."""
        if part.is_empty or sizes.same_shape(part.shape, x.shape):
            return x if part.is_empty else part
        text = f"tensor.insert_slice {part} into {self._window(x, dim, rows)[0]} : {part.type} into"
        return self.graph.emit(text, x.shape, x.dtype)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        if 0 in shape:
            return self.empty(shape, parts[0].dtype)
        parts = [part for part in parts if not part.is_empty]
        if len(parts) == 1:
            return parts[0]
        text = f"tensor.concat dim({dim}) {commas(parts)} : ({commas(p.type for p in parts)}) ->"
        graph = self.graph
        result = graph.emit(text, shape, parts[0].dtype)
        graph.concatenations[result] = Concatenation(parts, dim, graph.block.ops[-1], graph.source)
        return result

    def compute(
        self, op: str, inputs: Sequence[Value], outputs: Sequence[Value | TensorType]
    ) -> list[Value]:
        """An op of the `compute` dialect. An output given as a type starts uninitialized."""
        inits = [out if isinstance(out, Value) else self.empty(*out) for out in outputs]
        results = [self.graph.value(init.shape, init.dtype) for init in inits]
        if marks := self.graph.marks:
            op = f"{op} {{{commas(marks)}}}"
        text = f"compute.{op} ins({typed(inputs)})" if inputs else f"compute.{op}"
        if results:
            types = commas(result.type for result in results)
            text = f"{commas(results)} = {text} outs({typed(inits)}) -> {types}"
        self.graph.append(text)
        return results
