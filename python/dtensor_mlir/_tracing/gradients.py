"""Runs autograd at the end of a trace, which appends the backward to the graph."""

from collections.abc import Sequence
from typing import Any

import torch

from .._core import hook_internals
from .._ir.graph import Value
from ..errors import Error, user_source
from . import op_internals
from .arguments import Argument
from .autograd import nodes
from .cells import Root
from .context import TraceContext
from .lifting import Lifter, in_memory
from .ops.dispatch import Dispatcher
from .refusals import Culprit, NotCompilable, not_compilable
from .state import State
from .tensors import Geometry, Traced


def _tangent(context: TraceContext, result: torch.Tensor) -> tuple[Value, Traced]:
    """Makes a new argument of the graph for the gradient that arrives for `result`."""
    geometry = Geometry.dense(result.shape, result.dtype)
    value = context.graph.value(*in_memory(*geometry.type))
    cell = Root(context.graph, context.unpack(value, result.dtype))
    return value, Traced(context, geometry, cell, result.device)


def _leaves(
    lifter: Lifter, dispatcher: Dispatcher, outputs: Sequence[torch.Tensor]
) -> list[tuple[Argument, torch.Tensor]]:
    """The tensors to differentiate by, each with its argument.

    Usually they are stand-ins. If the code reached a real tensor, as through a closure, autograd
    has recorded that tensor.
    """
    leaves: list[tuple[Argument, torch.Tensor]] = list(lifter.leaves.items())
    real = [(a, tensor) for a, tensor in lifter.reachable() if tensor.requires_grad]
    computed = {tensor.grad_fn: argument for argument, tensor in real if not tensor.is_leaf}
    reached = {id(output) for output in outputs}

    def captured(argument: Argument, what: str) -> NotCompilable:
        culprit = Culprit(lifter.stand_ins[argument].source, None)
        return not_compilable(f"the {argument.name} has {what}; pass it as an argument", culprit)

    for node in nodes(outputs):
        if node in computed:
            raise captured(computed[node], "a history")
        if node.name() == "CheckpointFunctionBackward":
            number = op_internals.sequence_number(node)
            source = dispatcher.origins.source_of(number) or user_source()
            culprit = Culprit(source, lifter.context.modules.maker_of(number))
            reason = "a checkpoint inside compiled code needs use_reentrant=False"
            raise not_compilable(reason, culprit)
        reached.add(id(getattr(node, "variable", None)))
    for argument, tensor in real:
        if id(tensor) in reached:
            if not tensor.is_leaf or (op_internals.has_hooks(tensor) and not argument.paths):
                raise captured(argument, "a history or hooks")
            leaves.append((argument, tensor))
    return leaves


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
    leaves, before = _leaves(lifter, dispatcher, outputs), effects()
    dispatcher.draws.end_forward()
    values, tangents = zip(*(_tangent(context, output) for output in outputs), strict=True)
    totals: dict[Argument, torch.Tensor] = {}
    if leaves:
        with torch.autocast(context.device.type, enabled=False):
            inputs = [leaf for _, leaf in leaves]
            # A real parameter's hooks run in each call, when autograd gets its gradient.
            with hook_internals.without_hooks(t for t in inputs if not isinstance(t, Traced)):
                found = torch.autograd.grad(outputs, inputs, tangents, allow_unused=True)
        for (argument, _), gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                totals[argument] = totals[argument] + gradient if argument in totals else gradient
    context.graph.module = None
    if effects() != before:
        reason = "the backward changes a module or an argument, or runs an op for its effect"
        raise not_compilable(reason, Culprit(user_source(), None))
    if not totals:
        raise Error("the results require grad, but through no argument or parameter")
    return list(values), {a: lifter.packed(t) for a, t in totals.items()}
