"""A function that is compiled anew for each kind of call that it gets."""

import functools
import struct
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import layouts, torch_internals, trees
from ..capture.arguments import Distribution
from ..capture.inference import BadCall
from ..capture.results import Capture
from ..capture.tensors import Geometry
from ..capture.trace import FoundMesh, FoundPiece, Trace
from ..errors import Error, PlanWarning, user_source
from ..options import Options
from ..pieces import known_piece
from ..report import Report
from . import tensors
from .binding import Binding, check_arguments
from .program import Program
from .variables import VariableGuard
from .world import World, world_of

# How many states of the modules, such as train and eval, keep their programs for one kind of call.
_STATES_KEPT = 8


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype()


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
    return capture, Program(capture.code, capture.fallbacks, world)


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
        self._bindings: dict[Hashable, list[tuple[VariableGuard, Binding]]] = {}
        # The world in which a plain argument has turned out to be a piece.
        self._takes_pieces: World | None = None
        self.report: Report | None = None

    def _key(self, structure: Hashable, inputs: Sequence[torch.Tensor]) -> Hashable:
        signatures = tuple(map(tensors.signature, inputs))
        ids = list(map(id, inputs))
        sizes = None
        if self._takes_pieces:
            # Another rank's piece may have changed its size, while this one's has not.
            ours = hash(tuple((tuple(tensor.shape), tensor.stride()) for tensor in inputs))
            sizes = self._takes_pieces.gather_bytes(struct.pack("q", ours))
        return structure, signatures, tuple(map(ids.index, ids)), sizes, _modes()

    @torch_internals.opaque_to_torch_compile
    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs: list[torch.Tensor] = []
        structure = trees.structure(args, inputs), trees.structure(kwargs, inputs)
        tensors.forget_completed_partials(inputs)
        took_pieces, key = self._takes_pieces, self._key(structure, inputs)
        for variables, binding in self._bindings.get(key, ()):
            if variables.holds() and binding.is_valid():
                return binding(inputs)

        variables = VariableGuard(self._function if self._module is None else self._module)
        binding, manifest = self._compile(args, kwargs, inputs)
        variables.settle()
        if self._takes_pieces is not took_pieces:
            key = self._key(structure, inputs)
        states = [(variables, binding), *self._bindings.get(key, ())]
        self._bindings[key] = states[:_STATES_KEPT]
        self.report = Report.of(manifest, self.report.compilations + 1 if self.report else 1)
        if len(states) > _STATES_KEPT:
            _warn(
                "this call is compiled again and again, as an attribute or a variable changes", ""
            )
        for warning in manifest["warnings"]:
            _warn(warning["message"], warning["source"])
        return binding(inputs)

    def _add_backward(self, forward: dict[str, Any], backward: dict[str, Any]) -> None:
        new = [warning for warning in backward["warnings"] if warning not in forward["warnings"]]
        both = {key: forward[key] + backward[key] for key in ("collectives", "fallbacks")}
        both["warnings"] = forward["warnings"] + new
        self.report = Report.of(both, self.report.compilations if self.report else 1)
        for warning in new:
            _warn(warning["message"], warning["source"])

    def _compile(
        self, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[torch.Tensor]
    ) -> tuple[Binding, dict[str, Any]]:
        meshes = [
            self._mesh,
            *(tensor.device_mesh for tensor in inputs if isinstance(tensor, DTensor)),
            *(piece.mesh for piece in map(known_piece, inputs) if piece),
        ]
        mesh = next(filter(None, meshes), None)
        while True:
            world = world_of(mesh)
            try:
                with world.together():
                    capture = self._trace(world, args, kwargs, inputs)
                    capture, program = _load(capture, world)
                    check_arguments(capture.arguments, inputs, world)
                    add = functools.partial(self._add_backward, program.manifest)
                    binding = Binding(capture, program, world, self._options.strict, add)
                    return binding, program.manifest
            except FoundMesh as found:
                mesh = found.mesh

    def _trace(
        self,
        world: World,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Sequence[torch.Tensor],
    ) -> Capture:
        pieces: dict[int, Distribution] = {}
        taken: list[str] = []
        while True:
            try:
                trace = Trace(world, self._options)
                generator = torch.get_rng_state()
                capture = trace.run(self._function, args, kwargs, self._module, pieces)
                if not torch.equal(generator, torch.get_rng_state()):
                    raise Error(
                        f"{user_source()}: compiled code seeds torch's generator, which later "
                        "calls would not do; seed it before each call"
                    )
                return capture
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
