"""Gives each op of a backward the line and the module of the forward op that it differentiates."""

import bisect

from ..._ir.graph import Block, Call, Graph
from ...errors import Source, user_source
from .. import op_internals


class Origins:
    """Finds the forward op of an autograd node by its sequence number.

    Autograd creates each node just before its op runs. So a node belongs to the first op that
    started with a higher count of nodes.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes_made: list[int] = []
        self._origins: list[tuple[Source, str | None]] = []

    def locate(self, in_backward: bool) -> None:
        """Tells the graph where the op that is being traced comes from."""
        graph = self._graph
        graph.source, graph.module = user_source(), None
        if not in_backward or graph.recomputation:
            module = module_of(graph.block)
            if module is None and graph.recomputation:
                module = graph.module = graph.recomputation.module
            self._nodes_made.append(op_internals.autograd_nodes_made())
            self._origins.append((graph.source, module))
        elif (node := op_internals.running_autograd_node()) is not None:
            graph.source, graph.module = self._origin_of(node) or (graph.source, None)

    def _origin_of(self, node: int) -> tuple[Source, str | None] | None:
        index = bisect.bisect_right(self._nodes_made, node)
        return self._origins[index] if index < len(self._origins) else None


def module_of(block: Block | None) -> str | None:
    """The path of the innermost `dtensor.call` that is, or is around, `block`."""
    while block is not None and not isinstance(block, Call):
        block = block.parent
    return None if block is None else block.path
