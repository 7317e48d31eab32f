"""Runs autograd at the end of a trace, which appends the backward to the graph."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .._core import hook_internals, trees
from .._ir.graph import Value
from ..errors import Error, user_source
from . import op_internals, patches
from .arguments import Argument
from .autograd import nodes
from .cells import Root
from .context import TraceContext
from .lifting import Lifter, in_memory
from .lineage import edge_of
from .ops.dispatch import Dispatcher
from .refusals import Culprit, NotCompilable, not_compilable
from .state import State
from .tensors import Geometry, Traced

_US = __name__.partition(".")[0] + "."


def _tangent(context: TraceContext, result: torch.Tensor) -> tuple[Value, Traced]:
    """Makes a new argument of the graph for the gradient that arrives for `result`."""
    geometry = Geometry.dense(result.shape, result.dtype)
    value = context.graph.value(*in_memory(*geometry.type))
    cell = Root(context.graph, context.unpack(value, result.dtype))
    return value, Traced(context, geometry, cell, result.device)


def _leaves(
    lifter: Lifter, outputs: Sequence[torch.Tensor]
) -> list[tuple[Argument | None, torch.Tensor]]:
    """The leaves that `outputs` depend on, each with its argument unless the code has made it.

    Usually they are stand-ins. If the code reached a real tensor, as through a closure, autograd
    has recorded that tensor.
    """
    real = [(a, tensor) for a, tensor in lifter.reachable() if tensor.requires_grad]
    computed = {tensor.grad_fn: argument for argument, tensor in real if not tensor.is_leaf}
    reached = {id(output): output for output in outputs}

    def captured(argument: Argument, what: str) -> NotCompilable:
        culprit = Culprit(lifter.stand_ins[argument].source, None)
        return not_compilable(f"the {argument.name} has {what}; pass it as an argument", culprit)

    for node in nodes(outputs):
        if node in computed:
            raise captured(computed[node], "a history")
        if (leaf := getattr(node, "variable", None)) is not None:
            reached[id(leaf)] = leaf
    for argument, tensor in real:
        has_hooks = op_internals.has_hooks(tensor) and not argument.paths
        if id(tensor) in reached and (has_hooks or not tensor.is_leaf):
            raise captured(argument, "a history or hooks")
    arguments = {id(tensor): a for a, tensor in (*lifter.leaves.items(), *real)}
    return [(arguments.get(key), tensor) for key, tensor in reached.items() if tensor.is_leaf]


def _edges_below_functions(outputs: Sequence[torch.Tensor]) -> list[GradientEdge]:
    """Asking for these gradients makes autograd run the backward of each user's `Function`.

    A reentrant checkpoint may find gradients for weights, although no argument is below it.
    """
    return [
        GradientEdge(*edge)
        for node in nodes(outputs)
        if (function := op_internals.function_of(node)) and not function.__module__.startswith(_US)
        for edge in node.next_functions
        if edge[0] is not None
    ]


class _Backward:
    """Runs autograd from the results `outputs`, and sums the arguments' gradients in `totals`."""

    def __init__(self, lifter: Lifter, outputs: Sequence[torch.Tensor]) -> None:
        self._lifter, self._outputs = lifter, outputs
        self.totals: dict[Argument, torch.Tensor] = {}

    def run(self, tangents: Sequence[torch.Tensor]) -> None:
        leaves = [each for each in _leaves(self._lifter, self._outputs) if each[0] is not None]
        with patches.BACKWARD.applied(self._run_nested):
            self._accumulate(self._outputs, tangents, leaves, _edges_below_functions(self._outputs))

    def _run_nested(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stands for `torch.autograd.backward`, which a reentrant checkpoint calls."""
        lifter = self._lifter
        if not lifter.context.is_current():
            return backward(*args, **kwargs)
        given = inspect.signature(backward).bind(*args, **kwargs).arguments
        if given.get("create_graph") or given.get("inputs") is not None:
            raise not_compilable("a backward calls backward() with inputs or create_graph")
        roots = trees.tensors(given["tensors"])
        # The backward may be cut at a result, so all of its gradient must arrive there at once.
        results = {edge_of(each, lifter.traced(each))[0] for each in self._outputs}
        if not results.isdisjoint(nodes(roots)):
            raise not_compilable(
                "a reentrant checkpoint encloses a tensor that depends on a result of the call; "
                "pass it as an argument, or set use_reentrant=False"
            )
        # An enclosed tensor's history may be needed again, so the graph is retained.
        leaves = _leaves(lifter, roots)
        return self._accumulate(roots, given.get("grad_tensors"), leaves, retain_graph=True)

    def _accumulate(
        self,
        roots: Sequence[torch.Tensor],
        tangents: Any,
        leaves: Sequence[tuple[Argument | None, torch.Tensor]],
        edges: Sequence[GradientEdge] = (),
        retain_graph: bool = False,
    ) -> None:
        inputs: list[Any] = [*(leaf for _, leaf in leaves), *edges]
        if not inputs:
            return
        # A real parameter's hooks run in each call, when autograd gets its gradient.
        with hook_internals.without_hooks(t for _, t in leaves if not isinstance(t, Traced)):
            found = torch.autograd.grad(roots, inputs, tangents, retain_graph, allow_unused=True)
        for (argument, leaf), gradient in zip(leaves, found[: len(leaves)], strict=True):
            if gradient is None:
                continue
            earlier = leaf.grad if argument is None else self.totals.get(argument)
            total = gradient if earlier is None else earlier + gradient
            if argument is None:
                leaf.grad = total
            else:
                self.totals[argument] = total


def differentiate(
    lifter: Lifter, state: State, dispatcher: Dispatcher, outputs: Sequence[torch.Tensor]
) -> tuple[list[Value], dict[Argument, Value]]:
    """Traces the backward. Returns a tangent for each output, and the arguments' gradients."""
    context = lifter.context

    def effects() -> Any:
        writes = sum(argument.cell.writes for argument in lifter.arguments)
        return writes, len(dispatcher.effects), [id(value) for _, _, value in state.assigned()]

    if context.no_backward:
        raise Error(context.no_backward)
    context.in_backward = True
    backward, before = _Backward(lifter, outputs), effects()
    dispatcher.draws.end_forward()
    values, tangents = zip(*(_tangent(context, output) for output in outputs), strict=True)
    with torch.autocast(context.device.type, enabled=False):
        backward.run(tangents)
    context.graph.module = None
    if effects() != before:
        reason = "the backward changes a module or an argument, or runs an op for its effect"
        raise not_compilable(reason, Culprit(user_source(), None))
    if not (totals := backward.totals):
        raise Error("the results require grad, but through no argument or parameter")
    return list(values), {a: lifter.packed(totals[a]) for a in lifter.arguments if a in totals}
