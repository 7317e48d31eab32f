"""Traces and compiles a call that no program serves yet, with symbolic sizes if possible."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._compiling import progress
from .._compiling.reporter import Reporter
from .._compiling.tracer import Call, Tracer
from .._core.layouts import Layout
from .._core.local_shards import known_shard
from .._core.sizes import NotSymbolic
from .._guards.operands import Operands
from .._guards.snapshots import Guards
from .._guards.variables import VariableGuard
from .._ranks.agreement import FailedElsewhere
from .._ranks.differences import require_same
from .._ranks.world import World
from .._ranks.worlds import world_of
from .._runtime.native import Disagreement
from .._tracing.assumptions.calls import Assumptions
from .._tracing.refusals import NotCompilable
from .._tracing.restarts import FoundMesh
from .._tracing.results import Capture
from .._tracing.symbols import Fit, Sizes
from ..errors import Error
from ..options import Options, disabled_by_environment
from .backward import Redistribute
from .binding import Binding
from .deferral import SWITCH, DeferralPolicy
from .feed import describe_arguments
from .kept_weights import FLAG, KeepingPolicy
from .program import Program
from .verdicts import Refusal, Verdict


class Entry(NamedTuple):
    """A program, and the conditions under which it serves a call."""

    guards: Guards
    binding: Binding
    # The conditions on the sizes, if the program has symbolic ones.
    fit: Fit | None
    # The layouts of the plain arguments that are local shards, by position.
    shards: dict[int, Layout]
    # The arguments that the code can also reach through a variable, each with its position in
    # `Operands.objects`. The trace holds only for calls that pass these very objects.
    shared: list[tuple[int, Any]]
    assumptions: Assumptions
    # The one of `guards` that can tell which variable has changed.
    variables: VariableGuard

    def is_valid(self, operands: Operands) -> bool:
        if self.shared and any(operands.objects[at] is not each for at, each in self.shared):
            return False
        return self.guards.hold() and self.assumptions.hold(operands)

    def run(self, operands: Operands, sizes: Sizes) -> Any:
        if self.assumptions.has_floats:
            operands.tensors += self.assumptions.scalars_for(operands)
        try:
            return self.binding.run(operands, sizes)
        except Error as error:
            self.assumptions.raise_if_check(error)
            raise


class Outcome(NamedTuple):
    entry: Entry
    # The values of the symbolic sizes in the call that was compiled.
    sizes: Sizes
    # Why such calls cannot have symbolic sizes, if they cannot.
    obstacle: str


class _Failure(NamedTuple):
    """How an attempt to compile ended on one rank. It may have failed only on others."""

    was_symbolic: bool
    # The rank's own reason to run eagerly, or its own error.
    refusal: Refusal | None
    error: str


def _layouts_of(tracer: Tracer) -> dict[int, Layout]:
    return {at: shard.layout or () for at, shard in tracer.shards.items()}


def _load(
    capture: Capture, world: World, defers: bool, keeping: KeepingPolicy
) -> tuple[Capture, Program]:
    """Compiles the forward that saves values for a backward, if that works on all ranks.

    Otherwise it compiles the forward alone, and `capture.joint` says why there is no backward.
    """
    joint = capture.joint
    reasons = world.gather(joint if isinstance(joint, str) else "", "the end of differentiating")
    if isinstance(joint, str) or any(reasons):
        capture.joint = next(filter(None, reasons))
    else:
        disabled = None if defers else f"{disabled_by_environment()},{SWITCH}".lstrip(",")
        try:
            with world.together():
                program = Program(joint.code, joint.fallbacks, world, disabled=disabled)
            return joint, program
        except Error as error:
            capture.joint = str(error)
    if capture.fit and torch.is_grad_enabled() and any(r.requires_grad for r in capture.results):
        raise NotSymbolic(capture.joint)
    keeps = all(world.gather(keeping.allows(capture.arguments), "choosing to keep weights"))
    flags = [FLAG] if keeps else []
    return capture, Program(capture.code, capture.fallbacks, world, extra_flags=flags)


def _mesh_among(inputs: Sequence[torch.Tensor]) -> DeviceMesh | None:
    meshes = [tensor.device_mesh for tensor in inputs if isinstance(tensor, DTensor)]
    meshes += [shard.mesh for shard in map(known_shard, inputs) if shard]
    return meshes[0] if meshes else None


class Compiler:
    """Compiles calls of `function`. All ranks call it together.

    It remembers the sizes of earlier calls, and makes those that have varied symbolic.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        mesh: DeviceMesh | None,
        options: Options,
        redistribute: Redistribute,
    ) -> None:
        self._redistribute = redistribute
        self._function, self._module, self._mesh, self._options = function, module, mesh, options
        self._history: dict[str, tuple[int, ...]] = {}
        # The world in which a plain argument has turned out to be a local shard, if one has.
        self.takes_shards: World | None = None
        self.reporter, self._policy = Reporter(), DeferralPolicy()
        self._keeping = KeepingPolicy()

    def __call__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: Operands,
        obstacle: str,
        refusal: NotCompilable | None = None,
    ) -> Outcome | Verdict:
        """An `obstacle` says why symbolic sizes failed before. Then they are not tried again.

        A `refusal` is this rank's reason to run the call eagerly, if it has one already.
        """
        root = self._function if self._module is None else self._module
        call = Call(self._function, self._module, args, kwargs, operands.tensors)
        mesh = self._mesh or _mesh_among(call.inputs)
        name = getattr(root, "__name__", type(root).__name__)
        while True:
            world = world_of(mesh, call.inputs)
            tracer = Tracer(call, world, self._options, None if obstacle else self._history)
            own: BaseException | None = None
            try:
                with progress.step(name), world.together():
                    try:
                        if refusal:
                            raise refusal
                        capture = self._trace(tracer, world)
                        inputs = [*call.inputs, *capture.assumptions.scalars_for(operands)]
                        program, binding, sizes = self._bind(capture, world, inputs)
                    except BaseException as error:
                        own = None if isinstance(error, FailedElsewhere) else error
                        raise
                break
            except FoundMesh as found:
                mesh = found.mesh
            except Disagreement:
                raise
            except Exception as error:
                failures = self._failures(own, tracer, world)
                refusals = [each.refusal for each in failures if each.refusal]
                if refusals and not any(each.error for each in failures):
                    return Verdict(refusals[0], _layouts_of(tracer), world)
                # If any rank used symbolic sizes, all try again without them.
                if not any(each.was_symbolic for each in failures):
                    # The others' message may be about a refusal, which is no error.
                    if refusals and not failures[world.rank].error:
                        raise Error(next(each.error for each in failures if each.error)) from None
                    raise
                obstacle = str(error) or repr(error)
            finally:
                own = None  # Its traceback holds this frame.

        tracer.make_changes()
        self._history |= tracer.seen
        self.reporter.add_forward(program.manifest)
        shards = _layouts_of(tracer)
        guards, reached = Guards([tracer.guard, *binding.guards]), tracer.recording.shared
        shared = [(at, each) for at, each in enumerate(operands.objects) if id(each) in reached]
        entry = Entry(
            guards, binding, capture.fit, shards, shared, capture.assumptions, tracer.guard
        )
        return Outcome(entry, sizes, obstacle)

    def _failures(self, own: BaseException | None, tracer: Tracer, world: World) -> list[_Failure]:
        """How the attempt failed on each rank. Empty if the ranks can no longer communicate."""
        refusal, message = None, ""
        if isinstance(own, NotCompilable) and self._options.has_eager_fallback:
            assert self._module is not None
            refusal = Refusal.of(own, self._module)
        elif own is not None:
            message = f"rank {world.names[world.rank]} failed: {type(own).__name__}: {own}"
        with contextlib.suppress(Error):
            ours = _Failure(tracer.was_symbolic, refusal, message)
            return world.gather(ours, "choosing to try again")
        return []

    def _trace(self, tracer: Tracer, world: World) -> Capture:
        try:
            with progress.step("tracing"), self.reporter.tracing.running():
                capture = tracer.run()
        finally:
            if tracer.shards:
                self.takes_shards = world
        guards = world.gather(capture.fit and capture.fit.guards, "comparing conditions on sizes")
        if any(each != guards[0] for each in guards):
            raise NotSymbolic("the ranks put different conditions on sizes")
        return capture

    def _bind(
        self, traced: Capture, world: World, inputs: Sequence[torch.Tensor]
    ) -> tuple[Program, Binding, Sizes]:
        with self.reporter.compiling.running():
            if not traced.fit:
                require_same("arguments", describe_arguments(traced.arguments, inputs), world)
            capture, program = _load(traced, world, self._policy.holds(), self._keeping)
        add_backward = functools.partial(self.reporter.add_backward, program.manifest)
        resizable = traced.fit.slots if traced.fit else ()
        binding = Binding(
            capture,
            program,
            world,
            resizable,
            self._options.strict,
            add_backward,
            self._redistribute,
            self._policy,
            self._keeping,
        )
        sizes = tuple(size["typical"] for size in program.manifest.get("sizes", ()))
        binding.check_arguments(inputs, sizes)
        return program, binding, sizes
