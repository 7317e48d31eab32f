"""Turns views and in-place writes into SSA values.

Each traced tensor has a cell, which holds the SSA value of its current contents. A write to a view
becomes a new value of the tensor that it views, and so on up to the root. Other views of that root
are computed again when they are next read.
"""

import weakref
from collections.abc import Callable

import torch

from .._ir.builder import Builder, broadcast
from .._ir.graph import Block, Graph, LocalMap, Value
from .._lowering.registry import Complex, Lowered
from ..errors import error_here
from .assumptions.tensors import Real


def parts(value: Lowered) -> list[Value]:
    """The real and the imaginary part of a complex value, or just a real value."""
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def from_parts(values: list[Value]) -> Lowered:
    """The inverse of `parts`."""
    return Complex(*values) if len(values) == 2 else values[0]


def _visible(graph: Graph, value: Lowered) -> Lowered:
    return from_parts([graph.visible(part) for part in parts(value)])


def _is_gone(value: Lowered) -> bool:
    """Whether `value` was computed in a local_map that has ended."""
    block: Block | None = parts(value)[0].block
    while block is not None and not (isinstance(block, LocalMap) and block.closed):
        block = block.parent
    return block is not None


def _select(graph: Graph, condition: Value, true: Lowered, false: Lowered) -> Lowered:
    def select(x: Value, y: Value) -> Value:
        inputs = [broadcast(each, x.shape) for each in (graph.visible(condition), x, y)]
        return Builder(graph).generic(x.shape, x.dtype, inputs, lambda _, c, a, b: c.where(a, b))

    return from_parts(list(map(select, parts(true), parts(false))))


class Root:
    """The cell of a tensor that is not a view.

    `constant` is the real tensor if that has one element whose value is known while tracing.
    `real` refers to the tensor that the cell stands for, if it is an argument of the graph.
    """

    # Whether the code called `retain_grad` or `register_hook` on the tensor. Set on `original`.
    retains_grad = has_hooks = False

    def __init__(self, graph: Graph, value: Lowered, constant: torch.Tensor | None = None) -> None:
        self.graph, self.value, self.root = graph, value, self
        self.constant = constant
        self.real: weakref.ref[Real] | None = None
        self.writes = 0
        # Whether a write was to all of it, and not to some positions as for a cache.
        self.is_rewritten = False
        self.was_read = False
        self._local_map = graph.local_map

    @property
    def original(self) -> "Cell":
        return self

    def read(self) -> Lowered:
        self.was_read = True
        return _visible(self.graph, self.value)

    def write(self, value: Lowered) -> None:
        if self.graph.local_map is not self._local_map:
            raise error_here("a local_map writes to a tensor from outside it; return the new value")
        if self.real is not None and self.graph.passed is not None:
            value = _select(self.graph, self.graph.passed, value, self.read())
        self.value, self.constant = value, None
        self.writes += 1


class View:
    """The cell of a view.

    `forward(parent)` computes the view from its parent's value. After a write to the view,
    `inverse(parent, new)` computes the parent's new value.
    """

    constant = None
    retains_grad = has_hooks = False

    def __init__(
        self,
        parent: "Cell",
        value: Lowered,
        forward: Callable[[Lowered], Lowered] = lambda parent: parent,
        inverse: Callable[[Lowered, Lowered], Lowered] | None = None,
    ) -> None:
        self.parent, self.value = parent, value
        self.root: Root = parent.root
        self._forward, self._inverse = forward, inverse
        self._writes_seen = self.root.writes

    @property
    def original(self) -> "Cell":
        """The cell of the tensor that this is on one device, where no boundary makes an alias."""
        return self if self._inverse else self.parent.original

    def read(self) -> Lowered:
        if self._writes_seen != self.root.writes or _is_gone(self.value):
            self.value, self._writes_seen = self._forward(self.parent.read()), self.root.writes
        return _visible(self.root.graph, self.value)

    def write(self, value: Lowered) -> None:
        self.parent.write(self._inverse(self.parent.read(), value) if self._inverse else value)
        self.value, self._writes_seen = value, self.root.writes


Cell = Root | View
