"""Traces one call, and starts again if tracing finds that it began with a wrong assumption.

For example, a plain tensor argument may turn out to be this rank's shard, or a cache to grow.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import layouts
from .._core.sizes import NotSymbolic
from .._guards.variables import VariableGuard
from .._ranks.world import World
from .._runtime.devices import MAX_SKINNY_TOKENS
from .._runtime.native import Disagreement
from .._tracing.arguments import Distribution
from .._tracing.ops.fallbacks import generators_for
from .._tracing.ops.inference import BadCall
from .._tracing.recording.holding import holds_symbol, holds_traced
from .._tracing.recording.log import Change, Recording, redo, undo
from .._tracing.recording.places import Item
from .._tracing.refusals import Culprit, not_compilable
from .._tracing.restarts import FoundGrowth, FoundModule, FoundSetup, FoundShard, Restart
from .._tracing.results import Capture
from .._tracing.symbols import History
from .._tracing.tensors import Geometry
from .._tracing.trace import Trace
from ..errors import Error, user_source
from ..options import Options


class Call(NamedTuple):
    function: Callable[..., Any]
    module: nn.Module | None
    args: Sequence[Any]
    kwargs: dict[str, Any]
    # The tensors in the arguments.
    inputs: Sequence[torch.Tensor]


def _changes_to_what_is_read(capture: Capture, recording: Recording) -> list[Change]:
    """The lasting changes, and the assignments to modules that count or toggle something."""
    return recording.changes + [
        each
        for each in recording.assignments
        if isinstance(each.new, int | float | str)
        and isinstance(each.place, Item)
        and each.place.key in capture.names_read.get(id(each.place.table), ())
    ]


class Tracer:
    """Traces a `Call`. Its attributes can be read even if `run` has raised.

    Attributes:
        shards: the plain tensor arguments that are really this rank's shards, by position.
        seen: the sizes of earlier calls, and of this one.
        was_symbolic: whether the latest attempt had a symbolic size.
        recording: what the code has read and changed. The changes have been taken back.
        guard: watches what it has read.
    """

    def __init__(self, call: Call, world: World, options: Options, history: History | None) -> None:
        self._call, self._world, self._options, self._history = call, world, options, history
        self.shards: dict[int, Distribution] = {}
        self.seen: History = {}
        self.was_symbolic = False
        self.recording = Recording()
        self.guard = VariableGuard(self.recording)
        self._notes: list[str] = []
        self._modules: list[nn.Module] = []

    def run(self) -> Capture:
        capture = self._run_with_restarts()
        if isinstance(capture.joint, Capture):
            capture.joint.backward_reads = list(self.recording.backward_reads.values())
        # Made between the two traces, so that the second notices what another thread has changed.
        self.guard = VariableGuard(self.recording)
        is_region = self._call.module not in (None, self._call.function)
        if is_region and _changes_to_what_is_read(capture, self.recording):
            self._require_settled()
        else:
            self._require_repeatable(capture)
        return capture

    def make_changes(self) -> None:
        """Has the effects that the traced code had. Call this once its program is sure to run."""
        redo(self.recording.changes)

    def _trace_again(self) -> tuple[Capture, Recording]:
        with warnings.catch_warnings(action="ignore"):
            return self._attempt(differentiates=False)

    def _require_repeatable(self, first: Capture) -> None:
        """Traces the forward again, in case the code depends on something that was not recorded."""
        second, _ = self._trace_again()
        if second.code.text != first.code.text:
            raise not_compilable(
                "this call does something else each time, for a reason that cannot be watched",
                Culprit(user_source(), None),
            )

    def _require_settled(self) -> None:
        """Traces the call that would come next, and refuses code that changes state again there.

        So a cache that is filled once compiles, but a counter or a log does not.
        """
        changes = self.recording.changes + self.recording.assignments
        changes = [each for each in changes if not holds_symbol(each.new)]
        redo(changes)
        try:
            again = _changes_to_what_is_read(*self._trace_again())
        except Disagreement:
            raise
        except (Exception, Restart):  # The real next call may well have other arguments.
            return
        finally:
            undo(changes)
        if again:
            raise not_compilable(
                f"this changes {again[0].place.name} in every call", again[0].culprit
            )

    def _run_with_restarts(self) -> Capture:
        while True:
            try:
                capture, self.recording = self._attempt(differentiates=True)
                return capture
            except FoundGrowth as found:
                grown = {name: (size,) for name, size in found.values.items()}
                self._history = {**(self._history or {}), **grown}
            except FoundModule as found:
                self._modules.append(found.module)
            except FoundSetup as found:
                found.run()
            except FoundShard as found:
                self._take_as_shard(found)
            except BadCall as error:
                if not self._notes:
                    raise
                raise Error(f"{error}\nnote: {'; '.join(self._notes)}") from None

    def _attempt(self, differentiates: bool) -> tuple[Capture, Recording]:
        function, module, args, kwargs, _ = self._call
        world, where = self._world, self._world.device.where
        trace = Trace(
            world,
            self._options,
            differentiates=differentiates,
            history=self._history,
            device=where,
            check=world.check,
            modules=self._modules,
        )
        if world.device.has_skinny_matmuls():
            separate = functools.partial(trace.symbols.separate_few_tokens, most=MAX_SKINNY_TOKENS)
            trace.context.graph.on_matmul = separate
        generators = generators_for(where)
        states = [generator.get_state() for generator in generators]
        try:
            capture = trace.run(function, args, kwargs, module, self.shards)
        except Exception as error:
            # If the code itself has raised, then what it did before must stay done.
            if differentiates and not (isinstance(error, Error | NotSymbolic) or trace.symbols):
                redo([each for each in trace.recording.changes if not holds_traced(each.new)])
            raise
        finally:
            self.seen, self.was_symbolic = trace.symbols.seen, bool(trace.symbols)
            was_seeded = not all(map(torch.equal, states, (g.get_state() for g in generators)))
            for generator, state in zip(generators, states, strict=True) if was_seeded else ():
                generator.set_state(state)
        if was_seeded:
            raise not_compilable(
                "compiled code seeds torch's generator, which later calls would not do; seed it "
                "before each call",
                Culprit(user_source(), None),
            )
        if trace.symbols and holds_symbol([*args, *kwargs.values()]):
            raise NotSymbolic("the code keeps a size in an argument")
        return capture, trace.recording

    def _take_as_shard(self, found: FoundShard) -> None:
        tensor, world = self._call.inputs[found.position], self._world
        shapes = world.gather(tuple(tensor.shape), f"the size of {found.what}")
        shape = layouts.global_shape(shapes, found.layout, world.mesh, found.what)
        whole = Geometry.dense(shape, tensor.dtype)
        self.shards[found.position] = Distribution(whole, found.layout)
        self._notes.append(f"{found.what} is taken as this rank's shard of {shape}")
