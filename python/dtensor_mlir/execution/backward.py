"""A compiled call as a node of autograd's graph, and the programs that run its backward."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from .. import layouts, torch_internals
from ..capture.results import Capture
from ..errors import Error
from ..layouts import Layout, Place
from . import tensors
from .program import Program
from .world import World

Tensors = Sequence[torch.Tensor]
Tangents = Sequence[torch.Tensor | None]


def layout_in(record: dict[str, Any], world: World) -> Layout:
    return tuple(Place(**place) for place in record["placements"]) or world.mesh.replicated()


class Backward:
    """Compiles a program for each set of results that gradients arrive for."""

    def __init__(
        self, capture: Capture, world: World, compiled: Callable[[dict[str, Any]], None]
    ) -> None:
        assert capture.derivative is not None
        self._capture, self._world, self._compiled = capture, world, compiled
        self._render, self.differentiated = capture.derivative
        self._results = [i for i, result in enumerate(capture.results) if result.requires_grad]
        # The forward saves what it needs of an argument that it overwrites.
        written = {result.writes for result in capture.results}
        self.primals = [i for i in range(len(capture.arguments)) if i not in written]
        self._programs: dict[frozenset[int], Program] = {}
        self._specs = {index: self._spec(index) for index in self.differentiated}

    def _spec(self, index: int) -> torch_internals.DTensorSpec | None:
        geometry, layout, is_dtensor = self._capture.arguments[index].distribution
        if not (is_dtensor and layout and self._world.device_mesh):
            return None
        reduced = tuple(Place("replicate") if p.kind == "partial" else p for p in layout)
        placements = layouts.to_placements(reduced, self._world.mesh)
        return torch_internals.dtensor_spec(self._world.device_mesh, placements, *geometry.type)

    def _program(self, arrived: dict[int, torch.Tensor]) -> Program:
        if len(self._results) > 1:
            ours = bytes(index in arrived for index in self._results)
            if self._world.gather_bytes(ours) != ours * self._world.size:
                raise Error("the ranks have gradients for different results of a compiled call")
        absent = frozenset(self._results) - frozenset(arrived)
        if absent not in self._programs:
            with self._world.together():
                code = self._render(absent)
                program = Program(code, self._capture.fallbacks, self._world, "backward")
            self._programs[absent] = program
            self._compiled(program.manifest)
        return self._programs[absent]

    def _piece_shape(self, shape: Sequence[int], record: dict[str, Any]) -> layouts.Shape:
        world = self._world
        layout = layout_in(record, world)
        return layouts.piece_shape(tuple(shape), layout, world.mesh, world.coordinates)

    def _place(self, tangent: torch.Tensor, record: dict[str, Any]) -> torch.Tensor:
        """A DTensor may arrive in any layout. A plain tensor is taken to be the expected piece."""
        from ..functions import redistribute  # It is compiled code itself.

        whole = self._capture.results[record["tangent_of"]].type.shape
        layout = layout_in(record, self._world)
        if isinstance(tangent, DTensor) and layouts.of_dtensor(tangent) != layout:
            tangent = redistribute(tangent, layouts.to_placements(layout, self._world.mesh))
        shape, expected = torch_internals.local_of(tangent).shape, self._piece_shape(whole, record)
        if shape != expected:
            raise Error(
                f"the gradient for a result of shape {whole} is taken to be "
                f"{layouts.spell(layout)}, so this rank should get {expected}, not {tuple(shape)}"
            )
        return tangent

    def __call__(self, kept: Tensors, tangents: Tangents, wrapped: Sequence[bool]) -> Tangents:
        """`kept` are the primals and then the saved values; `wrapped` results were DTensors."""
        arrived = {i: t for i, t in zip(self._results, tangents, strict=True) if t is not None}
        if not arrived:
            return [None] * len(self.differentiated)
        is_dtensor = dict(zip(self._results, wrapped, strict=True))
        primals = dict(zip(self.primals, kept, strict=False))
        first_saved = len(self.primals) - len(self._capture.results)

        def find(record: dict[str, Any]) -> torch.Tensor:
            if "primal" in record:
                return primals[record["primal"]]
            if "saved" in record:
                return kept[first_saved + int(record["saved"])]
            index: int = record["tangent_of"]
            if is_dtensor[index] and not isinstance(arrived[index], DTensor):
                raise Error("the gradient for a DTensor from compiled code must be a DTensor")
            return self._place(arrived[index], record)

        with self._world.lock:
            program = self._program(arrived)
            data = [tensors.dense(find(r), r["name"]) for r in program.manifest["arguments"]]
            gradients: dict[int, torch.Tensor] = {}
            for record in program.manifest["results"]:
                shape, dtype = self._capture.arguments[
                    record["gradient_of"]
                ].distribution.geometry.type
                data.append(
                    torch.empty(self._piece_shape(shape, record), dtype=dtype, device="cpu")
                )
                gradients[record["gradient_of"]] = data[-1]
            program.run((ctypes.c_void_p * len(data))(*(each.data_ptr() for each in data)))
        for index, piece in gradients.items():
            if (spec := self._specs[index]) is not None:
                gradients[index] = torch_internals.make_dtensor(piece, spec)
        return [gradients.get(index) for index in self.differentiated]


class CompiledCall(torch.autograd.Function):
    """Makes `results`, which the forward program has computed, depend on `arguments`."""

    @staticmethod
    def forward(
        ctx: Any, backward: Backward, results: Tensors, kept: Tensors, *arguments: torch.Tensor
    ) -> Any:
        ctx.run, ctx.wrapped = backward, [isinstance(result, DTensor) for result in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in kept))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise Error("compiled code has no double backward, so create_graph=True is refused")
        return None, None, None, *ctx.run(ctx.saved_tensors, tangents, ctx.wrapped)


class NoBackward(torch.autograd.Function):
    """Keeps results in the autograd graph, so that no gradient is silently lost."""

    @staticmethod
    def forward(ctx: Any, why: str, results: Tensors, *arguments: torch.Tensor) -> Any:
        ctx.why = why
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(f"this compiled call has no backward: {ctx.why}")


class Overwrite(torch.autograd.Function):
    """`target.copy_(new)` for two DTensors of one layout, which may be partial."""

    @staticmethod
    def forward(ctx: Any, target: DTensor, new: DTensor) -> DTensor:
        torch_internals.local_of(target).detach().copy_(torch_internals.local_of(new))
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, gradient
