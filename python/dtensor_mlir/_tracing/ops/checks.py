"""Turns code that tests a tensor only in order to raise into a check in the program.

A program runs to its end even if a check fails, and the call then raises without storing anything.
That is what eager PyTorch would do only if the code has changed no state before the check. Writes
to tensors after it are made to depend on its outcome.
"""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from ..._core import branches, sizes
from ..._core.branches import Failure
from ..._core.torch_internals import OpOverload
from ..._ir.graph import Value
from ..._ir.scalars import Body, Scalar
from ..._lowering.registry import aten
from ...errors import is_library, user_source
from ..cells import Root, parts
from ..lifting import Lifter
from ..refusals import not_compilable
from ..tensors import CPU, Geometry, Traced, is_ours, needs_values

# The ops that give Python a truth value, and how to get that as a tensor.
CONDITIONS: dict[OpOverload, Callable[..., torch.Tensor]] = {
    aten._local_scalar_dense.default: lambda x: x,
    aten.equal.default: lambda x, y: (x == y).all(),
    aten.allclose.default: lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_TESTS = bool, torch.equal, torch.allclose
# PyTorch's functions that are on the stack between the code that calls an op and the dispatch mode.
_DISPATCHING = {"__torch_function__", "__torch_dispatch__", "decompose", "inner", "_fn"}


def _is_dispatching(frame: FrameType) -> bool:
    code = frame.f_code
    return is_ours(frame) or (code.co_name in _DISPATCHING and is_library(code.co_filename))


class Checks:
    """The checks of one trace. The tensor that says whether all have passed joins `effects`."""

    def __init__(self, lifter: Lifter, effects: list[tuple[str, Traced]]) -> None:
        self._lifter, self._context, self._effects = lifter, lifter.context, effects
        self._sources: set[object] = set()
        self._entry: FrameType | None = None
        self._has_stored: Callable[[], bool] | None = None

    @contextlib.contextmanager
    def allowed(self, has_stored: Callable[[], bool]) -> Iterator[None]:
        """Encloses the traced code. `has_stored` tells whether that has changed any object yet."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        self._entry, self._has_stored = next(filter(is_ours, frames)), has_stored
        try:
            yield
        finally:
            self._entry = self._has_stored = None

    def _callers(self) -> list[FrameType]:
        """The frames of the traced code, innermost first."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        inside = itertools.takewhile(lambda frame: frame is not self._entry, frames)
        return list(itertools.dropwhile(_is_dispatching, inside))

    def branch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool | None:
        """The result of `op` for which the code does not raise, or None if this is no check."""
        if op is aten.equal.default and not sizes.same_shape(args[0].shape, args[1].shape):
            return None
        callers = self._callers()
        found = branches.check_at(callers[0], _TESTS) if callers else None
        if found is None:
            return None
        passes_if, failure = found
        self._add(CONDITIONS[op](*args, **kwargs), passes_if, failure, callers[1:])
        return passes_if

    def accepting_tensors(self, check: Callable[..., None]) -> Callable[..., None]:
        """Wraps `torch._check_with`, which `torch._check` and its variants call."""

        def check_with(kind: type[Exception], condition: Any, message: Any) -> None:
            if type(condition) is not Traced:
                return check(kind, condition, message)
            if condition.numel() != 1 or condition.cell.constant is not None:
                return check(kind, bool(condition), message)
            text = "the condition is false" if message is None else branches.message_of(message)
            return self._add(condition, True, Failure(kind, text), self._callers())

        return check_with

    def _add(
        self, condition: Any, passes_if: bool, failure: Failure, callers: Sequence[FrameType]
    ) -> None:
        context, source = self._context, user_source()
        is_repeated = context.graph.recomputation or torch.is_grad_enabled()
        if context.in_backward and is_repeated and source in self._sources:
            return  # An activation checkpoint is repeating the forward.
        if self._has_stored is None or context.graph.local_map or condition.is_complex():
            raise needs_values("this check")
        users = (frame for frame in callers if not is_library(frame.f_code.co_filename))
        if branches.any_catches(users, failure.kind):
            raise needs_values(f"whether the code catches a {failure.kind.__name__} from here")
        if self._has_stored() or any(each.cell.writes for each in self._lifter.arguments):
            raise not_compilable(
                "this check of a tensor's values follows a change to a module or an argument, "
                "which a compiled call that fails would not make; check first, or use "
                "torch._assert_async"
            )
        self._sources.add(source)
        context.graph.source = source
        message = self._lifter.assumptions.add_failure(failure)
        context.graph.passed = self._emit(parts(condition.cell.read())[0], passes_if, message)
        # A result on the CPU makes each call wait for the device, as eager PyTorch does here.
        cell = Root(context.graph, context.graph.passed)
        self._effects[:] = [each for each in self._effects if each[0] != "checks"]
        self._effects.append(("checks", Traced(context, Geometry.dense((), torch.bool), cell, CPU)))

    def _emit(self, condition: Value, passes_if: bool, message: str) -> Value:
        """Returns whether this check and all earlier ones pass."""

        def element(ops: Body, value: Scalar, *earlier: Scalar) -> Scalar:
            holds = value.to(torch.bool) if passes_if else ~value.to(torch.bool)
            ops.check(holds, message)
            return holds & earlier[0] if earlier else holds

        b, graph = self._context.builder, self._context.graph
        earlier = [graph.visible(graph.passed)] if graph.passed else []
        inputs = [(each, ()) for each in (b.reshape(condition, ()), *earlier)]
        return b.generic((), torch.bool, inputs, element)
