"""Follows both kinds of `torch.utils.checkpoint` through its private classes."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from ..cells import View
from ..context import TraceContext
from ..ops.draws import Draws
from ..ops.origins import module_of
from ..tensors import Geometry, Traced
from . import policies

Function = Callable[..., Any]

# Our entries in a selective checkpoint's mode, and in the storage that its two modes share.
_SEEN, _DRAWN = "_dtensor_mlir_seen", "_dtensor_mlir_drawn"


def _as_recomputation(context: TraceContext, function: Function) -> Function:
    """`function`, whose ops the backward marks as one recomputation."""
    graph = context.graph
    module, path = context.modules.running(), module_of(graph.block) or graph.module

    def recompute(*args: Any) -> Any:
        if not context.in_backward or graph.local_map is not None:
            return function(*args)
        # On one device, autocast has forgotten its casts of the weights by now.
        torch.clear_autocast_cache()
        with graph.recomputing(path), context.modules.inside(module):
            return function(*args)

    return recompute


def marking_frames(initialize: Function, context: TraceContext) -> Function:
    """Wraps the constructor of the record that a checkpoint keeps with `use_reentrant=False`."""

    def initialize_frame(frame: Any, *args: Any, **kwargs: Any) -> None:
        initialize(frame, *args, **kwargs)
        if context.is_current():
            frame.recompute_fn = _as_recomputation(context, frame.recompute_fn)

    return initialize_frame


def _without_alias(result: Any) -> Any:
    """Hides from autograd that a module's boundary has made a view of a new tensor."""
    if type(result) is not Traced or result.same_as is None or result.requires_grad:
        return result
    if isinstance(result.cell.original, View):
        return result
    plain = Traced(result.context, Geometry.of(result), result.cell, result.device)
    plain.known_layout, plain.is_requested = result.known_layout, result.is_requested
    return plain


def marking_functions(forward: Function, context: TraceContext) -> Any:
    """Wraps the forward of the `autograd.Function` behind `use_reentrant=True`."""

    def run(ctx: Any, *args: Any) -> Any:
        results = forward(ctx, *args)
        if not context.is_current():
            return results
        ctx.run_function = _as_recomputation(context, ctx.run_function)
        # Autograd forbids writing to a view that a `Function` returns.
        if type(results) is tuple:
            return tuple(map(_without_alias, results))
        return _without_alias(results)

    return staticmethod(run)


def keeping_layouts(detach: Function) -> Function:
    """Wraps the function that detaches the inputs of a reentrant checkpoint."""

    def detach_all(inputs: tuple[Any, ...]) -> Any:
        detached = detach(inputs)
        for given, each in zip(inputs, detached, strict=True):
            if type(given) is Traced:
                each.known_layout = given.known_layout
        return detached

    return detach_all


def following_policy(dispatch: Function, context: TraceContext, draws: Draws) -> Function:
    """Wraps the dispatch of the two modes of a selective checkpoint: the forward's and the next."""

    def run(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not context.is_current():
            return dispatch(mode, op, *args, **kwargs)
        if (seen := vars(mode).get(_SEEN)) is None:
            seen = vars(mode)[_SEEN] = collections.Counter()
            if policy := vars(mode).get("policy_fn"):
                mode.policy_fn = policies.translated(context, policy)
        before, result = draws.count, dispatch(mode, op, *args, **kwargs)
        seen[op] += 1
        # A random op whose result was saved does not run again, but later ones must draw the same.
        drawn = mode.storage.setdefault(_DRAWN, {})
        draws.count = before + drawn.setdefault((op, seen[op]), draws.count - before)
        return result

    return run
