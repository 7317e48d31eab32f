"""A program tied to its caller: where each argument is found, and what becomes of each result."""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .. import layouts, torch_internals
from ..capture.arguments import Argument, Captured, Input, Seed, Slot
from ..capture.results import Capture, Result
from ..errors import Error
from ..ir.graph import TensorType
from ..layouts import Shape
from ..pieces import Piece, remember_piece
from . import tensors
from .backward import Backward, CompiledCall, NoBackward, Overwrite, layout_in
from .guards import StateGuard
from .program import Program
from .world import World

_ANCHOR = torch.zeros((), requires_grad=True)
# By their names in a manifest. A saved value is only kept, so signs do not matter.
_DTYPES = {
    **{"bool": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32},
    **{"i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"f32": torch.float32, "f64": torch.float64},
}


class _Output(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    spec: torch_internals.DTensorSpec | None = None
    piece: Piece | None = None

    @staticmethod
    def of(result: Result, record: dict[str, Any], world: World) -> "_Output":
        whole, dtype = result.type
        layout = layout_in(record, world)
        output = _Output(layouts.piece_shape(whole, layout, world.mesh, world.coordinates), dtype)
        if result.writes is not None or world.device_mesh is None:
            return output
        if record["distributed"]:
            placements = layouts.to_placements(layout, world.mesh)
            spec = torch_internals.dtensor_spec(world.device_mesh, placements, whole, dtype)
            return output._replace(spec=spec)
        if layouts.is_replicated(layout):
            return output
        return output._replace(piece=Piece(world.device_mesh, layout, whole))

    @staticmethod
    def saved(record: dict[str, Any], world: World) -> "_Output":
        result = Result(TensorType(tuple(record["shape"]), _DTYPES[record["dtype"]]))
        return _Output(*_Output.of(result, {**record, "distributed": False}, world)[:2])

    def wrap(self, data: torch.Tensor) -> torch.Tensor:
        if self.piece is not None:
            remember_piece(data, self.piece)
        return data if self.spec is None else torch_internals.make_dtensor(data, self.spec)


def _find(argument: Argument, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    origin = argument.origin
    if isinstance(origin, Input):
        return inputs[origin.position]
    assert not isinstance(origin, Seed)
    return origin.tensor if isinstance(origin, Captured) else origin.table[origin.key]


def check_arguments(
    arguments: Sequence[Argument], inputs: Sequence[torch.Tensor], world: World
) -> None:
    """Each rank must hold the piece that its layout gives it, and replicas must be equal."""
    found = []
    for argument in arguments:
        (whole, _, _, dtype), layout, _ = argument.distribution
        if isinstance(argument.origin, Seed) or layout is None:
            continue
        tensor = _find(argument, inputs)
        local = torch_internals.local_of(tensor)
        expected = layouts.piece_shape(whole, layout, world.mesh, world.coordinates)
        if (local.shape, local.dtype) != (expected, dtype):
            raise Error(
                f"{argument.name!r} is {dtype} {whole} as {layouts.spell(layout)}, so this rank "
                f"should hold {expected}, not {local.dtype} {tuple(local.shape)}; for uneven "
                "pieces, give DTensor.from_local the whole shape"
            )
        found.append((argument.name, tensor, layout))
    tensors.require_equal_replicas(found, world)


class Binding:
    """`compiled` is given the manifest of each backward program."""

    def __init__(
        self,
        capture: Capture,
        program: Program,
        world: World,
        strict: bool,
        compiled: Callable[[dict[str, Any]], None],
    ) -> None:
        self._program, self._world = program, world
        self._arguments = arguments = capture.arguments
        self._rebuild, self._leaves = capture.rebuild, capture.leaves
        self._assigned = capture.assigned
        records, count = program.manifest["results"], len(capture.results)
        pairs = zip(capture.results, records[:count], strict=True)
        self._outputs = [_Output.of(result, record, world) for result, record in pairs]
        self._outputs += [_Output.saved(record, world) for record in records[count:]]
        self._first_saved = count
        self._backward = (
            Backward(capture, world, compiled) if capture.derivative else str(capture.joint)
        )
        results = list(enumerate(capture.results))
        self._differentiable = [index for index, result in results if result.requires_grad]
        self._writes = [(i, arguments[r.writes]) for i, r in results if r.writes is not None]
        self._checked = [argument for argument in arguments if not argument.paths] if strict else []
        self._buffers = (ctypes.c_void_p * (len(arguments) + len(records)))()

        self._guard = StateGuard(capture.snapshots)
        self._seeds = [(i, a.origin) for i, a in enumerate(arguments) if isinstance(a.origin, Seed)]
        given = [(i, a) for i, a in enumerate(arguments) if not isinstance(a.origin, Seed)]
        # Parameters are many and rarely move, so their addresses are kept from call to call.
        self._kept = [(i, a) for i, a in given if a.paths and a.distribution.is_dtensor]
        self._slots = [a.origin for _, a in self._kept if isinstance(a.origin, Slot)]
        self._fresh = [(i, a) for i, a in given if not (a.paths and a.distribution.is_dtensor)]
        self._locals: list[torch.Tensor] = []
        self._addresses: list[int] | None = None
        self._signatures = {
            a: tensors.signature(_find(a, ())) for _, a in given if not isinstance(a.origin, Input)
        }
        self._watched = [a for _, a in self._fresh if a in self._signatures]

    def _is_unchanged(self, argument: Argument) -> bool:
        return tensors.signature(_find(argument, ())) == self._signatures[argument]

    def is_valid(self) -> bool:
        """Whether the state that was traced still has the form that it had."""
        if not (self._guard.holds() and all(map(self._is_unchanged, self._watched))):
            return False
        now = torch_internals.locals_in(self._slots)
        addresses = list(map(torch.Tensor.data_ptr, now))
        if addresses == self._addresses and all(map(operator.is_, now, self._locals)):
            return True
        self._addresses = None
        return all(self._is_unchanged(argument) for _, argument in self._kept)

    def _bind(
        self, chosen: list[tuple[int, Argument]], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        data = [tensors.dense(_find(argument, inputs), argument.name) for _, argument in chosen]
        for (index, _), each in zip(chosen, data, strict=True):
            self._buffers[index] = each.data_ptr()
        return data

    def _draw_seeds(self) -> dict[int, ctypes.c_int64]:
        """Every rank advances its generator, and all use the first rank's number."""
        seeds = {}
        for index, (generator,) in self._seeds:
            drawn = struct.pack("q", int(torch.randint(2**62, (), generator=generator)))
            seeds[index] = ctypes.c_int64.from_buffer_copy(self._world.gather_bytes(drawn))
            self._buffers[index] = ctypes.addressof(seeds[index])
        return seeds

    def _refuse_overlaps(self, inputs: Sequence[torch.Tensor]) -> None:
        """The graph takes its arguments to be apart, which matters once it writes to one."""
        spans = {
            argument: tensors.span(_find(argument, inputs))
            for _, argument in (*self._fresh, *self._kept)
        }
        for _, written in self._writes:
            ours = spans[written]
            for other, theirs in spans.items():
                if other is not written and max(ours[0], theirs[0]) < min(ours[1], theirs[1]):
                    raise Error(
                        f"compiled code writes to {written.name!r}, which shares memory with "
                        f"{other.name!r}; clone one of them"
                    )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Any:
        with self._world.lock:
            if self._checked:
                with self._world.together():
                    check_arguments(self._checked, inputs, self._world)
            if self._writes:
                self._refuse_overlaps(inputs)
            if self._addresses is None:
                # If these are copies, they differ from what the next call finds, which binds again.
                self._locals = self._bind(self._kept, inputs)
                self._addresses = [local.data_ptr() for local in self._locals]
            held, seeds = self._bind(self._fresh, inputs), self._draw_seeds()
            data = [torch.empty(out.shape, dtype=out.dtype, device="cpu") for out in self._outputs]
            self._buffers[len(self._arguments) :] = [each.data_ptr() for each in data]
            self._program.run(self._buffers)
            del held
        results = list(map(_Output.wrap, self._outputs, data))
        for index, argument in self._writes:
            if index in self._differentiable and isinstance(
                old := _find(argument, inputs), DTensor
            ):
                results[index] = torch_internals.make_dtensor(
                    data[index], torch_internals.spec_of(old)
                )
        if self._differentiable and torch.is_grad_enabled():
            self._record(results, inputs, seeds)
        return self._deliver(results, inputs)

    def _record(
        self,
        results: list[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        seeds: dict[int, ctypes.c_int64],
    ) -> None:
        """Gives the differentiable results their node in autograd's graph."""
        found = [
            torch.tensor(seeds[index].value, device="cpu")
            if index in seeds
            else _find(argument, inputs)
            for index, argument in enumerate(self._arguments)
        ]
        backward, outputs = self._backward, [results[index] for index in self._differentiable]
        if isinstance(backward, str):
            marked = NoBackward.apply(backward, outputs, _ANCHOR, *found)
        else:
            kept = [*(found[index] for index in backward.primals), *results[self._first_saved :]]
            arguments = (found[index] for index in backward.differentiated)
            marked = CompiledCall.apply(backward, outputs, kept, *arguments)
        for index, result in zip(self._differentiable, marked, strict=True):
            results[index] = result

    def _deliver(self, results: list[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Any:
        for index, argument in self._writes:
            target, result = _find(argument, inputs), results[index]
            if not result.requires_grad:
                torch_internals.local_of(target).detach().copy_(torch_internals.local_of(result))
                torch.autograd.graph.increment_version(target)
            elif isinstance(target, DTensor):
                Overwrite.apply(target, result)
            else:
                target.copy_(result)
        leaves = (
            inputs[at.position] if isinstance(at, Input) else results[at] for at in self._leaves
        )
        returned, *assigned = self._rebuild(leaves)
        for (table, key), value in zip(self._assigned, assigned, strict=True):
            table[key] = value
        return returned
