"""Finds which results of a call are computed from which, and marks where their gradients pass.

In `return loss, logits`, the gradient of `loss` passes through `logits`. A hook on `logits` can see
it only if the backward is cut there; see _execution/result_nodes.py.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._ir.graph import Value
from .cells import Root, View
from .lifting import Lifter
from .tensors import Geometry, Traced

# A node of autograd's graph, and the number of one of the tensors that its op made.
_Edge = tuple[Any, int]


class Lineage(NamedTuple):
    """How a result that requires grad relates to the others. Results are named by their indices."""

    # The results that it is computed from with no other result in between, as a bit for each.
    sources: int
    # The fewest of those through which it reaches all its ancestors.
    parents: tuple[int, ...]
    # Why the backward cannot be cut at it, if it cannot.
    obstacle: str = ""
    # Whether it is its parent, in another layout or type.
    is_twin: bool = False


def edge_of(tensor: torch.Tensor, traced: Traced) -> _Edge:
    """Where the gradient of `tensor` is summed, which is before any boundary's alias of it."""
    node: Any = tensor.grad_fn
    edge, cell = (node, tensor.output_nr), traced.cell
    while isinstance(cell, View) and cell.original is not cell:
        if edge[0] is None or edge[0].name() != "AliasBackward0":
            break
        edge, cell = edge[0].next_functions[0], cell.parent
    return edge


def _parents_first(edges: Collection[_Edge]) -> Iterator[Any]:
    """Yields each node that `edges` depend on, after the nodes that it depends on itself."""
    pending, seen = [(node, False) for node, _ in reversed(list(edges))], {None}
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((each, False) for each, _ in node.next_functions)]


class Cuts:
    """The places where the backward of a trace can be cut. It holds no tensor once it is traced.

    The ops that use the gradient of result 3 read the value `%cut3`. In a graph that is cut there,
    that is an argument. In any other, `join` replaces it by the gradient.

    Attributes:
        lineage: for each result that requires grad, ancestors first.
        gradients: for each result where a cut is possible, the gradient that the backward has
            computed for it, and the value that stands for it afterwards.
    """

    def __init__(self) -> None:
        self.lineage: dict[int, Lineage] = {}
        self.gradients: dict[int, tuple[Value, Value]] = {}

    @contextlib.contextmanager
    def marking(self, lifter: Lifter, outputs: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """The backward of `outputs`, which are given by their indices, is traced in this context.

        Of several that are one tensor, the first is taken to be the source of the others.
        """
        at: dict[_Edge, list[int]] = {}
        for index, tensor in outputs.items():
            traced = lifter.traced(tensor)
            at.setdefault(edge_of(tensor, traced), []).append(index)
        self._find_lineage(at)
        inner = {parent for each in self.lineage.values() for parent in each.parents}
        with contextlib.ExitStack() as hooks:
            for (node, number), (index, *_) in at.items():
                if index in inner and node is not None:
                    mark = functools.partial(self._mark, lifter, index, number)
                    hooks.enter_context(node.register_prehook(mark))
            yield
        for index in inner:
            if lifter.traced(outputs[index]).cell.original.has_hooks:
                self._obstruct(index, "the compiled code registers a hook on it too")
            elif index not in self.gradients:
                self._obstruct(index, "it is an argument or a parameter in another layout")

    def _obstruct(self, index: int, why: str) -> None:
        self.lineage[index] = self.lineage[index]._replace(obstacle=why)

    def _find_lineage(self, at: Mapping[_Edge, list[int]]) -> None:
        made: dict[Any, list[list[int]]] = {}
        for (node, _), indices in at.items():
            made.setdefault(node, []).append(indices)
        for indices in made.get(None, ()):
            self.lineage |= dict.fromkeys(indices, Lineage(0, ()))
        # By node: its nearest results, and the ancestors of those, as bits.
        nearest, beyond = {None: 0}, {None: 0}
        for node in _parents_first(at):
            sources = hidden = 0
            for edge in node.next_functions:
                if edge[0] is not None and edge in at:
                    sources |= 1 << at[edge][0]
                    hidden |= nearest[edge[0]] | beyond[edge[0]]
                else:
                    sources |= nearest[edge[0]]
                    hidden |= beyond[edge[0]]
            nearest[node], beyond[node] = sources, hidden
            for first, *others in made.get(node, ()):
                self.lineage[first] = Lineage(sources, tuple(indices_in(sources & ~hidden)))
                why = "the call also gives it in another layout or type"
                self.lineage |= dict.fromkeys(others, Lineage(1 << first, (first,), why, True))

    def _mark(self, lifter: Lifter, index: int, number: int, gradients: tuple[Any, ...]) -> Any:
        if (gradient := gradients[number]) is None:
            return None
        context, total = lifter.context, lifter.packed(gradient)
        value = Value(f"%cut{index}", total.shape, total.dtype, total.block)
        self.gradients[index] = total, value
        cell = Root(context.graph, context.unpack(value, gradient.dtype))
        marked = Traced(context, Geometry.of(gradient), cell, gradient.device)
        return *gradients[:number], marked, *gradients[number + 1 :]

    def join(self, text: str, cuts: Collection[int]) -> str:
        """Connects the backward in `text` at every result but those in `cuts`."""

        def name(match: re.Match[str]) -> str:
            index = int(match[1])
            is_joined = index in self.gradients and index not in cuts
            return self.gradients[index][0].name if is_joined else match[0]

        return re.sub(r"%cut(\d+)", name, text) if self.gradients else text


def indices_in(bits: int) -> Iterator[int]:
    while bits:
        yield (index := bits.bit_length() - 1)
        bits ^= 1 << index
