"""Finds state that a call replaces by a longer tensor, as in `self.keys = cat([self.keys, new])`.

The program takes and gives such a tensor with the dimension that grows moved to the front. The
old value is then the start of the new one, and need not be copied; see _execution/growth.py.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._core import growing, sizes
from .._ir.builder import Builder
from .._ir.graph import Block, Concatenation, Graph, Value
from ..options import disabled_by_environment
from .arguments import Argument, Input, Slot
from .cells import parts
from .lifting import Lifter
from .objects import Leaf


class Grown(NamedTuple):
    """A result that is an argument with rows appended."""

    argument: Argument
    # The result as the program returns it, with the growing dimension first.
    value: Value


def _can_grow(argument: Argument, dim: int) -> bool:
    """Whether `argument` can be extended in place along `dim`.

    That dimension must be unsharded and symbolic. With a fixed length, the next call would need a
    new program anyway.
    """
    geometry, layout, _ = argument.distribution
    return (
        not (argument.cell.writes or argument.paths or geometry.dtype.is_complex)
        and sizes.is_symbolic(geometry.shape[dim])
        and layout is not None
        and all(p.kind == "replicate" or (p.kind == "shard" and p.dim != dim) for p in layout)
    )


@contextlib.contextmanager
def _filling(graph: Graph, block: Block, start: int, stop: int) -> Iterator[Builder]:
    """Gives a builder whose ops replace `block.ops[start:stop]`."""
    outer, after = graph.block, block.ops[stop:]
    graph.block, block.ops[start:] = block, []
    yield Builder(graph)
    graph.block = outer
    block.ops += after


def _define(b: Builder, value: Value, rows_first: Value, dim: int) -> None:
    """Defines `value`, which later ops already use, as `rows_first` with `dim` moved back."""
    moved = b.permute(rows_first, growing.from_front(range(value.rank), dim))
    b.graph.append(f"{value} = tensor.cast {moved} : {moved.type} to {value.type}")


def _extend_rows(graph: Graph, argument: Argument, new: Value, made: Concatenation) -> Value:
    """Rewrites the concatenation `made`, and `argument`, to have the growing dimension first.

    Returns `new`, the concatenation's result, in that order of dimensions.
    """
    old, dim = argument.value, made.dim
    argument.grown_dim = dim
    argument.value = graph.value(growing.to_front(old.shape, dim), old.dtype, graph.body)
    at, position = new.block.ops.index(made.op), (graph.source, graph.module)
    graph.source, graph.module = made.source, None
    with _filling(graph, new.block, at, at + 1) as b:
        added = b.permute(b.concat(made.parts[1:], dim), growing.to_front(range(old.rank), dim))
        rows_first = b.concat([argument.value, added], 0)
        _define(b, new, rows_first, dim)
    with _filling(graph, graph.body, 0, 0) as b:
        _define(b, old, argument.value, dim)
    graph.source, graph.module = position
    return graph.visible(rows_first)


def extend_in_place(
    lifter: Lifter, returned: Sequence[Leaf], stored: Sequence[Leaf]
) -> dict[tuple[int, bool], Grown]:
    """Rewrites the graph for the tensors in `stored` that extend the one that they replace.

    Each key is a tensor's `id` and its `Leaf.is_state`, which together identify a result.
    """
    written = [lifter.stand_ins[argument] for argument in lifter.arguments if argument.cell.writes]
    results = [*written, *(leaf.value for leaf in (*returned, *stored))]
    # An exported graph has no Python caller to reserve the room, and a backward needs the old
    # value.
    if lifter.context.exported or any(tensor.requires_grad for tensor in results):
        return {}
    if "in-place" in disabled_by_environment().split(","):
        return {}
    replaced = {
        ("self." if isinstance(argument.origin, Slot) else "") + argument.name: argument
        for argument in lifter.arguments
        if isinstance(argument.origin, Input | Slot)
    }
    # A tensor is left alone if it or a view of it is also returned, or stored elsewhere: the caller
    # may hold that during the next call.
    holders = collections.Counter(
        lifter.traced(leaf.value).cell.root for leaf in (*returned, *stored)
    )
    found = {}
    for name, given, is_state in stored:
        key, argument = (id(given), is_state), replaced.get(name)
        tensor = lifter.traced(given)
        if argument is None or holders[tensor.cell.root] > 1:
            continue
        tensor.cell.read()  # A view catches up with writes to its base.
        value = parts(tensor.cell.value)[0]
        made = lifter.context.graph.concatenations.get(value)
        if (
            made is not None
            and made.parts[0] is argument.value
            and _can_grow(argument, made.dim)
            and tensor.dtype == value.dtype
            and tensor.device.type == lifter.context.device.type
            and not tensor.is_requested
        ):
            found[key] = Grown(argument, _extend_rows(lifter.context.graph, argument, value, made))
    return found
