"""A program tied to its caller: where each argument is found, and what becomes of each result."""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import layouts, torch_internals
from ..capture.arguments import Argument, Captured, Input, Seed, Slot
from ..capture.fallbacks import generator_of
from ..capture.objects import Parts
from ..capture.results import Capture
from ..capture.state import DELETED
from ..capture.symbols import Sizes
from ..errors import Error
from ..layouts import Shape
from ..operands import Operands
from . import tensors
from .backward import Backward, CompiledCall, NoBackward, Overwrite
from .guards import StateGuard
from .outputs import Form, Output, outputs_of
from .program import Program
from .world import World

_ANCHOR = torch.zeros((), requires_grad=True)
_piece_shape = functools.lru_cache(maxsize=256)(layouts.piece_shape)

# Arguments, each with its index.
Chosen = list[tuple[int, Argument]]


def _find(argument: Argument, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    origin = argument.origin
    if isinstance(origin, Input):
        return inputs[origin.position]
    assert not isinstance(origin, Seed)
    return origin.tensor if isinstance(origin, Captured) else origin.table[origin.key]


def draw_seed(generator: torch.Generator) -> int:
    """Advances `generator`. A GPU's is a counter on the host, so the device is not waited for."""
    if generator.device.type == "cpu":
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # Philox counts in fours.
    return hash((generator.initial_seed(), offset)) % 2**62


def _misfit(argument: Argument, tensor: torch.Tensor, whole: Shape, world: World) -> str | None:
    """Why `tensor` is not the piece that the program would read."""
    geometry, layout, _ = argument.distribution
    assert layout is not None
    local, whole = torch_internals.local_of(tensor), whole[: len(geometry.shape)]
    expected = _piece_shape(whole, layout, world.mesh, world.coordinates)
    if (local.shape, local.dtype) == (expected, geometry.dtype):
        return None
    return (
        f"{argument.name!r} is {geometry.dtype} {whole} as {layouts.spell(layout)}, so this rank "
        f"should hold {expected}, not {local.dtype} {tuple(local.shape)}; for uneven pieces, give "
        "DTensor.from_local the whole shape"
    )


class Binding:
    """`compiled` is given the manifest of each backward program, and the seconds that it took."""

    def __init__(
        self,
        capture: Capture,
        program: Program,
        world: World,
        resizable: Sequence[Slot],
        strict: bool,
        compiled: Callable[[dict[str, Any], float], None],
    ) -> None:
        self._program, self._world = program, world
        self._arguments = arguments = capture.arguments
        self._steps, self._leaves = capture.steps, capture.leaves
        self._assigned = capture.assigned
        records, count = program.manifest["results"], len(capture.results)
        pairs = zip(capture.results, records[:count], strict=True)
        self._forms = [Form.of(result, record, world) for result, record in pairs]
        self._forms += [Form.saved(record, world) for record in records[count:]]
        # The program's sizes, and what follows from them.
        self._sizes: Sizes | None = None
        self._shapes: list[Shape] = []
        self._outputs: list[Output] = []
        self._first_saved = count
        self._backward = (
            Backward(capture, world, compiled) if capture.derivative else str(capture.joint)
        )
        results = list(enumerate(capture.results))
        self._differentiable = [index for index, result in results if result.requires_grad]
        self._writes = [(i, arguments[r.writes]) for i, r in results if r.writes is not None]
        self._is_strict, self._is_unchecked = strict, False
        self._buffers = (ctypes.c_void_p * (len(arguments) + len(records)))()

        self._guard = StateGuard(capture.snapshots, capture.names_read, resizable)
        self._seeds = [(i, a.origin) for i, a in enumerate(arguments) if isinstance(a.origin, Seed)]
        given = [(i, a) for i, a in enumerate(arguments) if not isinstance(a.origin, Seed)]
        # Parameters are many and rarely move, so their addresses are kept from call to call.
        self._kept = [(i, a) for i, a in given if a.paths and a.distribution.is_dtensor]
        self._slots = [a.origin for _, a in self._kept if isinstance(a.origin, Slot)]
        self._fresh = [(i, a) for i, a in given if not (a.paths and a.distribution.is_dtensor)]
        self._locals: list[torch.Tensor] = []
        self._addresses: list[int] | None = None
        self._signatures = {
            a: tensors.signature(_find(a, ()))
            for _, a in given
            if not isinstance(a.origin, Input) and not any(a.origin is slot for slot in resizable)
        }
        self._watched = [a for _, a in self._fresh if a in self._signatures]

    def _resize(self, sizes: Sizes, inputs: Sequence[torch.Tensor]) -> None:
        self._sizes = None
        self._program.resize(sizes)
        self._shapes = self._program.shapes(sizes)
        self._outputs = outputs_of(self._forms, self._shapes[len(self._arguments) :], self._world)
        self._require_pieces(self._fresh, inputs)
        self._sizes = sizes

    def _require_equal_sizes(self, sizes: Sizes) -> None:
        world, pattern = self._world, f"{len(sizes)}q"
        ours = struct.pack(pattern, *sizes)
        if (joined := world.gather_bytes(ours)) == ours * world.size:
            return
        columns = zip(*struct.iter_unpack(pattern, joined), strict=True)
        for record, values in zip(self._program.manifest["sizes"], columns, strict=True):
            if len(set(values)) > 1:
                by_rank = dict(zip(world.names, values, strict=True))
                raise Error(f"the size {record['name']!r} differs between the ranks: {by_rank}")

    def _require_pieces(self, chosen: Chosen, inputs: Sequence[torch.Tensor]) -> None:
        for index, argument in chosen:
            if why := _misfit(argument, _find(argument, inputs), self._shapes[index], self._world):
                raise Error(why)

    def _require_equal_replicas(self, chosen: Chosen, inputs: Sequence[torch.Tensor]) -> None:
        found = [(a.name, _find(a, inputs), a.distribution.layout or ()) for _, a in chosen]
        tensors.require_equal_replicas(found, self._world)

    def check_arguments(self, inputs: Sequence[torch.Tensor], sizes: Sizes) -> None:
        """Each rank must hold the piece that its layout gives it, and replicas must be equal."""
        self._resize(sizes, inputs)
        # Such a call is on uninitialized memory, so the first real one is checked.
        self._is_unchecked = torch_internals.is_inferring_pipeline_shapes()
        self._require_pieces(self._kept, inputs)
        self._require_equal_replicas([*self._fresh, *self._kept], inputs)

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

    def _bind(self, chosen: Chosen, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self._world.device
        data = [tensors.dense(_find(a, inputs), a.name, device) for _, a in chosen]
        for (index, _), each in zip(chosen, data, strict=True):
            self._buffers[index] = each.data_ptr()
        return data

    def _draw_seeds(self) -> dict[int, torch.Tensor]:
        """Every rank advances its generator, and all use the first rank's number."""
        seeds = {}
        for index, (generator,) in self._seeds:
            drawn = draw_seed(generator or generator_of(self._world.device.where))
            (first,) = struct.unpack_from("q", self._world.gather_bytes(struct.pack("q", drawn)))
            seeds[index] = self._world.device.seed(first)
            self._buffers[index] = seeds[index].data_ptr()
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

    def __call__(self, operands: Operands, sizes: Sizes = ()) -> Any:
        inputs = operands.tensors
        with self._world.lock:
            if sizes:
                self._require_equal_sizes(sizes)
            if sizes != self._sizes:
                self._resize(sizes, inputs)
            elif sizes:
                self._require_pieces(self._fresh, inputs)
            if self._is_unchecked:
                with self._world.together():
                    self.check_arguments(inputs, sizes)
            elif self._is_strict:
                with self._world.together():
                    data_only = [each for each in self._fresh if not each[1].paths]
                    self._require_equal_replicas(data_only, inputs)
            if self._writes:
                self._refuse_overlaps(inputs)
            if self._addresses is None:
                # If these are copies, they differ from what the next call finds, which binds again.
                self._locals = self._bind(self._kept, inputs)
                self._addresses = [local.data_ptr() for local in self._locals]
            held, seeds = self._bind(self._fresh, inputs), self._draw_seeds()
            outputs, empty = self._outputs, self._world.device.empty
            data = [empty(output.shape, output.dtype) for output in outputs]
            self._buffers[len(self._arguments) :] = [each.data_ptr() for each in data]
            self._program.run(self._buffers)
            if self._is_strict:
                self._program.synchronize()
            del held
        results = list(map(Output.wrap, outputs, data))
        for index, argument in self._writes:
            if index in self._differentiable and isinstance(
                old := _find(argument, inputs), DTensor
            ):
                results[index] = torch_internals.make_dtensor(
                    data[index], torch_internals.spec_of(old)
                )
        if self._differentiable and torch.is_grad_enabled():
            self._record(results, inputs, seeds, sizes)
        return self._deliver(results, operands, sizes)

    def _record(
        self,
        results: list[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        seeds: dict[int, torch.Tensor],
        sizes: Sizes,
    ) -> None:
        """Gives the differentiable results their node in autograd's graph."""
        found = [
            seeds[index] if index in seeds else _find(argument, inputs)
            for index, argument in enumerate(self._arguments)
        ]
        backward, outputs = self._backward, [results[index] for index in self._differentiable]
        if isinstance(backward, str):
            marked = NoBackward.apply(backward, outputs, _ANCHOR, *found)
        else:
            kept = [*(found[index] for index in backward.primals), *results[self._first_saved :]]
            arguments = (found[index] for index in backward.differentiated)
            marked = CompiledCall.apply(
                functools.partial(backward, sizes), outputs, kept, *arguments
            )
        for index, result in zip(self._differentiable, marked, strict=True):
            results[index] = result

    def _deliver(self, results: list[torch.Tensor], operands: Operands, sizes: Sizes) -> Any:
        inputs = operands.tensors
        for index, argument in self._writes:
            target, result = _find(argument, inputs), results[index]
            if not result.requires_grad:
                torch_internals.local_of(target).detach().copy_(torch_internals.local_of(result))
                torch.autograd.graph.increment_version(target)
            elif isinstance(target, DTensor):
                Overwrite.apply(target, result)
            else:
                target.copy_(result)
        leaves = [
            inputs[at.position] if isinstance(at, Input) else results[at] for at in self._leaves
        ]
        parts = Parts(leaves, operands.objects, sizes)
        returned, *stored = [step(parts) for step in self._steps]
        for (table, key), value in zip(self._assigned, stored, strict=False):
            if value is DELETED:
                table.pop(key, None)
            else:
                table[key] = value
        return returned
