"""A function that is compiled anew for each kind of call that it gets."""

import collections
import functools
import itertools
import struct
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import layouts, torch_internals
from ..capture.arguments import Distribution
from ..capture.fallbacks import generator_of
from ..capture.inference import BadCall
from ..capture.objects import holds_symbol
from ..capture.restarts import FoundGrowth, FoundMesh, FoundPiece
from ..capture.results import Capture
from ..capture.symbols import Fit, History, Sizes
from ..capture.tensors import Geometry
from ..capture.trace import Trace
from ..errors import Error, PlanWarning, user_source
from ..layouts import Layout, Shape
from ..operands import Operands
from ..options import Options
from ..pieces import known_piece
from ..report import Report
from ..sizes import NotSymbolic
from . import tensors
from .binding import Binding
from .program import Program
from .variables import VariableGuard
from .world import World, world_of

# How many states of the modules, such as train and eval, keep their programs for one kind of call.
_STATES_KEPT = 8
# The same for programs with symbolic sizes, of which each state may need several.
_SYMBOLIC_KEPT = 64
# How many compilations for the sizes of one kind of call deserve a warning.
_TOO_MANY_SHAPES = 8

Call = tuple[Sequence[Any], dict[str, Any]]
# For each of a call's tensors, its shape on every rank.
Pieces = Sequence[Sequence[Shape]]


def _modes() -> Hashable:
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    on_gpu = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    hooks = torch_internals.global_hooks()
    return torch.is_grad_enabled(), on_cpu, on_gpu, torch.get_default_dtype(), hooks


def _warn(message: str, source: str) -> None:
    file, line, _ = source.rsplit(":", 2) if source else user_source()
    warnings.warn_explicit(message, PlanWarning, file, int(line))


def _load(capture: Capture, world: World) -> tuple[Capture, Program]:
    """The forward of the joint graph if all ranks have one that compiles, or else the plain one."""
    joint = capture.joint
    reasons = world.gather(joint if isinstance(joint, str) else "", "the end of differentiating")
    if isinstance(joint, str) or any(reasons):
        capture.joint = next(filter(None, reasons))
    else:
        try:
            with world.together():
                program = Program(joint.code, joint.fallbacks, world)
            return joint, program
        except Error as error:
            capture.joint = str(error)
    if capture.fit and torch.is_grad_enabled() and any(r.requires_grad for r in capture.results):
        raise NotSymbolic(capture.joint)
    return capture, Program(capture.code, capture.fallbacks, world)


class _Entry(NamedTuple):
    variables: VariableGuard
    binding: Binding
    fit: Fit | None
    # The layouts of the plain arguments that are pieces, by position.
    pieces: dict[int, Layout]
    # The arguments that the code can also reach by name, by their positions among the objects.
    shared: list[tuple[int, Any]]

    def is_valid(self, operands: Operands) -> bool:
        if self.shared and any(operands.objects[at] is not each for at, each in self.shared):
            return False
        return self.variables.holds() and self.binding.is_valid()


class _Traced(NamedTuple):
    capture: Capture
    pieces: dict[int, Distribution]
    seen: History


class Compiled:
    """`function` is traced with `module`, if there is one, as the root of the plan's paths."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        mesh: DeviceMesh | None,
        options: Options,
    ) -> None:
        self._function, self._module, self._mesh, self._options = function, module, mesh, options
        # Programs by the call's key, and those with symbolic sizes by its kind.
        self._static: dict[Hashable, list[_Entry]] = {}
        self._symbolic: dict[Hashable, list[_Entry]] = {}
        self._history: dict[str, tuple[int, ...]] = {}
        # Why a kind of call cannot have symbolic sizes, and how often its sizes were new.
        self._obstacles: dict[Hashable, str] = {}
        self._shapes_compiled = collections.Counter[Hashable]()
        # The world in which a plain argument has turned out to be a piece.
        self._takes_pieces: World | None = None
        self.report: Report | None = None

    def _key(self, operands: Operands) -> Hashable:
        inputs, sizes = operands.tensors, None
        if self._takes_pieces:
            # Another rank's piece may have changed its size, while this one's has not.
            ours = hash(tuple((tuple(tensor.shape), tensor.stride()) for tensor in inputs))
            sizes = self._takes_pieces.gather_bytes(struct.pack("q", ours))
        signatures = tuple(map(tensors.signature, inputs))
        return operands.form, signatures, tuple(operands.numbers), sizes, _modes()

    def _pieces(self, inputs: Sequence[torch.Tensor]) -> Pieces:
        if not self._takes_pieces:
            return ()
        ours = [tuple(tensor.shape) for tensor in inputs]
        return list(zip(*self._takes_pieces.gather(ours, "the arguments' sizes"), strict=False))

    def _sizes(self, entry: _Entry, operands: Operands, pieces: Pieces) -> Sizes | None:
        """Those that `entry` takes for this call, if it can serve it."""
        if entry.fit is None:
            return ()
        shapes = list(map(tensors.whole_shape, operands.tensors))
        for position, layout in entry.pieces.items():
            assert self._takes_pieces is not None
            what = f"tensor {position} of the call"
            shapes[position] = layouts.global_shape(
                pieces[position], layout, self._takes_pieces.mesh, what
            )
        held: list[Any] = [table.get(key) for table, key in entry.fit.slots]
        if not all(isinstance(each, torch.Tensor) for each in held):
            return None
        extents = itertools.chain(*shapes, operands.numbers, *map(tensors.whole_shape, held))
        return entry.fit.sizes_for(list(extents))

    @torch_internals.opaque_to_torch_compile
    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch_internals.is_transforming():
            raise Error(
                f"{user_source()}: compiled code cannot be called under forward-mode "
                "differentiation or torch.func's transforms; use backward() or torch.autograd.grad"
            )
        operands = Operands(args, kwargs)
        tensors.forget_completed_partials(operands.tensors)
        took_pieces, key = self._takes_pieces, self._key(operands)
        stale = self._static.get(key, [])
        for entry in stale:
            if entry.is_valid(operands):
                return entry.binding(operands)
        kind = operands.form, tuple(map(tensors.kind, operands.tensors)), _modes()
        pieces = self._pieces(operands.tensors)
        for entry in self._symbolic.get(kind, ()):
            if (sizes := self._sizes(entry, operands, pieces)) is not None:
                if entry.is_valid(operands):
                    return entry.binding(operands, sizes)
                stale = [*stale, entry]

        entry, sizes = self._compile((args, kwargs), operands, kind)
        if entry.fit:
            self._symbolic[kind] = [entry, *self._symbolic.get(kind, ())][:_SYMBOLIC_KEPT]
        else:
            key = key if self._takes_pieces is took_pieces else self._key(operands)
            self._static[key] = [entry, *self._static.get(key, ())][:_STATES_KEPT]
        self._warn_of_recompiling(kind, entry, len(stale))
        return entry.binding(operands, sizes)

    def _warn_of_recompiling(self, kind: Hashable, entry: _Entry, stale: int) -> None:
        again = "this call is compiled again and again"
        if stale >= _STATES_KEPT:
            _warn(f"{again}, as an attribute or a variable changes", "")
        self._shapes_compiled[kind] += not stale
        if not stale and self._shapes_compiled[kind] == _TOO_MANY_SHAPES:
            reasons = entry.fit.conditions if entry.fit else [self._obstacles.get(kind, "")]
            _warn("\n".join([f"{again}, as its sizes change", *filter(None, reasons)]), "")

    def _add_backward(self, forward: dict[str, Any], backward: dict[str, Any]) -> None:
        new = [warning for warning in backward["warnings"] if warning not in forward["warnings"]]
        both = {key: forward[key] + backward[key] for key in ("collectives", "fallbacks")}
        both["warnings"] = forward["warnings"] + new
        self.report = Report.of(both, self.report.compilations if self.report else 1)
        for warning in new:
            _warn(warning["message"], warning["source"])

    def _compile(self, call: Call, operands: Operands, kind: Hashable) -> tuple[_Entry, Sizes]:
        """With symbolic sizes where they have varied, or else, if that fails, without."""
        root = self._function if self._module is None else self._module
        variables = VariableGuard(root, root is self._function, operands.opaque)
        shared = [(at, each) for at, each in enumerate(operands.objects) if variables.reaches(each)]
        meshes = [
            self._mesh,
            *(tensor.device_mesh for tensor in operands.tensors if isinstance(tensor, DTensor)),
            *(piece.mesh for piece in map(known_piece, operands.tensors) if piece),
        ]
        mesh, obstacle = next(filter(None, meshes), None), self._obstacles.get(kind)
        while True:
            world = world_of(mesh, operands.tensors)
            symbolic: list[str] = []
            try:
                with world.together():
                    history = None if obstacle else self._history
                    traced = self._trace(
                        world, call, operands.tensors, variables, history, symbolic
                    )
                    fit = traced.capture.fit
                    conditions = world.gather(fit and fit.guards, "comparing conditions on sizes")
                    if any(each != conditions[0] for each in conditions):
                        raise NotSymbolic("the ranks put different conditions on sizes")
                    capture, program = _load(traced.capture, world)
                    add = functools.partial(self._add_backward, program.manifest)
                    slots = fit.slots if fit else ()
                    binding = Binding(capture, program, world, slots, self._options.strict, add)
                    sizes = tuple(size["typical"] for size in program.manifest.get("sizes", ()))
                    binding.check_arguments(operands.tensors, sizes)
                break
            except FoundMesh as found:
                mesh = found.mesh
            except Exception as error:
                # Until a piece is known for one, it may seem to vary on some ranks only.
                if obstacle or not (symbolic or (self._takes_pieces and self._history)):
                    raise
                obstacle = str(error) or repr(error)

        variables.settle()
        self._history |= traced.seen
        if obstacle:
            self._obstacles[kind] = obstacle
        compilations = self.report.compilations + 1 if self.report else 1
        self.report = Report.of(program.manifest, compilations)
        for warning in program.manifest["warnings"]:
            _warn(warning["message"], warning["source"])
        pieces = {at: piece.layout or () for at, piece in traced.pieces.items()}
        return _Entry(variables, binding, fit, pieces, shared), sizes

    def _trace(
        self,
        world: World,
        call: Call,
        inputs: Sequence[torch.Tensor],
        variables: VariableGuard,
        history: History | None,
        symbolic: list[str],
    ) -> _Traced:
        """`symbolic` receives the names of the sizes that were, whether or not this succeeds."""
        pieces: dict[int, Distribution] = {}
        taken: list[str] = []
        while True:
            variables.rewind()
            trace = Trace(world, self._options, history=history, device=world.device.where)
            try:
                generators = torch.default_generator, generator_of(world.device.where)
                states = [generator.get_state() for generator in generators]
                capture = trace.run(self._function, *call, self._module, pieces)
                if not all(map(torch.equal, states, map(torch.Generator.get_state, generators))):
                    raise Error(
                        f"{user_source()}: compiled code seeds torch's generator, which later "
                        "calls would not do; seed it before each call"
                    )
                if trace.symbols and holds_symbol(
                    [*variables.changed(), *call[0], *call[1].values()]
                ):
                    raise NotSymbolic("the code keeps a size in an object or a variable")
                return _Traced(capture, pieces, trace.symbols.seen)
            except FoundGrowth as found:
                history = {**(history or {}), **{k: (n,) for k, n in found.values.items()}}
            except BadCall as error:
                if not taken:
                    raise
                raise Error(f"{error}\nnote: {'; '.join(taken)}") from None
            except FoundPiece as found:
                tensor = inputs[found.position]
                shapes = world.gather(tuple(tensor.shape), f"the size of {found.what}")
                shape = layouts.global_shape(shapes, found.layout, world.mesh, found.what)
                whole = Geometry.dense(shape, tensor.dtype)
                pieces[found.position] = Distribution(whole, found.layout)
                self._takes_pieces = world
                taken.append(f"{found.what} is taken as this rank's piece of {shape}")
            finally:
                symbolic[:] = trace.symbols.names()
