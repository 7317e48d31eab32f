"""A program tied to its caller: how it is run, and what becomes of each result."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .. import torch_internals
from ..capture.arguments import Input, Seed, Slot
from ..capture.objects import Parts
from ..capture.results import Capture
from ..capture.state import DELETED
from ..capture.symbols import Sizes
from ..operands import Operands
from . import internals
from .agreement import this_thread
from .backward import Backward, CompiledCall, NoBackward, Overwrite
from .feed import Feed, Inputs, find
from .growth import Extension, Growth
from .guards import StateGuard
from .outputs import Extents, Form, Output
from .program import Program
from .world import World

_ANCHOR = torch.zeros((), requires_grad=True)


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
        self._build, *self._stores = capture.steps
        self._leaves, self._assigned = capture.leaves, capture.assigned
        records, count = program.manifest["results"], len(capture.results)
        pairs = zip(capture.results, records[:count], strict=True)
        forms = [Form.of(result, record, world) for result, record in pairs]
        forms += [Form.saved(record, world) for record in records[count:]]
        grown_dims = [each.grown_dim for each in arguments] + [each.grown_dim for each in forms]
        moved = {index: dim for index, dim in enumerate(grown_dims) if dim}
        self._extents = Extents(program, forms, world, moved)
        self._first_saved = count
        self._backward = (
            Backward(capture, world, compiled, program.disabled)
            if capture.derivative
            else str(capture.joint)
        )
        results = list(enumerate(capture.results))
        self._differentiable = [index for index, result in results if result.requires_grad]
        self._writes = [(i, arguments[r.writes]) for i, r in results if r.writes is not None]
        self._written = {argument for _, argument in self._writes}
        # The results that may be given their argument's memory, with that argument's index.
        self._may_reuse = [
            (index, result.writes)
            for index, result in results
            if result.writes is not None and records[index].get("in_place")
            if not result.requires_grad and not arguments[result.writes].paths
        ]
        self._is_strict, self._is_unchecked = strict, False
        # A copy to the CPU waits for the GPU anyway, and must not deliver a failed run's results.
        self._waits = strict or any(form.moves_to_cpu for form in forms)
        self._buffers = (ctypes.c_void_p * (len(arguments) + len(records)))()
        self._feed = Feed(arguments, resizable, self._buffers, world)
        extensions = [
            Extension(index, records[index]["extends"], r.extends, "in_place" in records[index])
            for index, r in results
            if r.extends
        ]
        self._growth = Growth(extensions, self._buffers, world.device) if extensions else None
        # They tell whether the state that was traced still has the form that it had.
        self.guards = StateGuard(capture.snapshots, capture.names_read, resizable), self._feed

    def check_arguments(self, inputs: Inputs, sizes: Sizes) -> None:
        """Each rank must hold the piece that its layout gives it, and replicas must be equal."""
        self._extents.resize(sizes)
        # Such a call is on uninitialized memory, so the first real one is checked.
        self._is_unchecked = internals.is_inferring_pipeline_shapes()
        self._feed.check_all(inputs, self._extents.shapes)

    def _check(self, inputs: Inputs, sizes: Sizes) -> None:
        if self._extents.resize(sizes) or sizes:
            self._feed.require_fresh_pieces(inputs, self._extents.shapes)
        if self._is_unchecked:
            with self._world.together("checks its arguments"):
                self.check_arguments(inputs, sizes)
        elif self._is_strict:
            with self._world.together("compares replicas"):
                self._feed.require_equal_data(inputs)
        if self._written:
            self._feed.refuse_overlaps(self._written, inputs)

    def _reused(self, inputs: Inputs, given: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """By result, the data that the program updates where it is.

        A failed run may leave that half written, so parameters are always written afterwards.
        """
        reused = {}
        for index, written in self._may_reuse:
            target = find(self._arguments[written], inputs)
            if not (target.requires_grad or isinstance(target, nn.Parameter)):
                torch.autograd.graph.increment_version(target)
                reused[index] = given[written]
        return reused

    def _prepare(self, inputs: Inputs, sizes: Sizes) -> tuple[dict[int, torch.Tensor], Inputs]:
        """Fills in the addresses. Gives what `Feed.bind` does, and the results' memory."""
        self._check(inputs, sizes)
        given = self._feed.bind(inputs)
        reused = self._reused(inputs, given) if self._may_reuse else {}
        if self._growth:
            reused |= self._growth.bind(inputs, self._extents.outputs, given)
        results, first = [], len(self._arguments)
        for index, output in enumerate(self._extents.outputs):
            data = reused[index] if index in reused else output.allocate()
            self._buffers[first + index] = data.data_ptr()
            results.append(data)
        return given, results

    def run(self, operands: Operands, sizes: Sizes = ()) -> Any:
        inputs = operands.tensors
        with self._world.lock:
            given, data = self._prepare(inputs, sizes)
            outputs = self._extents.outputs
            self._program.run(self._buffers)
            if self._waits:
                self._program.synchronize()
        results = list(map(Output.wrap, outputs, data))
        if self._differentiable:
            self._record(results, inputs, given, sizes)
        if self._writes:
            self._write_back(results, inputs)
        returned = self._deliver(results, operands, sizes)
        if self._growth:
            given.clear()
            operands.release()
            self._growth.separate(data)
        return returned

    def _record(
        self,
        results: list[torch.Tensor],
        inputs: Inputs,
        given: dict[int, torch.Tensor],
        sizes: Sizes,
    ) -> None:
        """Gives the differentiable results their node in autograd's graph."""
        for index, argument in self._writes:
            if index in self._differentiable and isinstance(old := find(argument, inputs), DTensor):
                spec = torch_internals.spec_of(old)
                results[index] = torch_internals.make_dtensor(results[index], spec)
        if not torch.is_grad_enabled():
            return
        found = [
            given[index] if isinstance(argument.origin, Seed) else find(argument, inputs)
            for index, argument in enumerate(self._arguments)
        ]
        backward, outputs = self._backward, [results[index] for index in self._differentiable]
        if isinstance(backward, str):
            marked = NoBackward.apply(backward, outputs, _ANCHOR, *found)
        else:
            kept = [*map(found.__getitem__, backward.primals), *results[self._first_saved :]]
            arguments = map(found.__getitem__, backward.differentiated)
            assert this_thread.call is not None
            call, sized = this_thread.call.callee.call_backward, functools.partial(backward, sizes)
            run = functools.partial(call, sized, self._differentiable)
            marked = CompiledCall.apply(run, outputs, kept, *arguments)
        for index, result in zip(self._differentiable, marked, strict=True):
            results[index] = result

    def _write_back(self, results: list[torch.Tensor], inputs: Inputs) -> None:
        for index, argument in self._writes:
            target, result = find(argument, inputs), results[index]
            if (local := torch_internals.local_of(target)) is result:
                continue
            if not result.requires_grad:
                local.detach().copy_(torch_internals.local_of(result))
                torch.autograd.graph.increment_version(target)
            elif isinstance(target, DTensor):
                Overwrite.apply(target, result)
            else:
                target.copy_(result)

    def _deliver(self, results: list[torch.Tensor], operands: Operands, sizes: Sizes) -> Any:
        inputs = operands.tensors
        leaves = [
            inputs[at.position] if isinstance(at, Input) else results[at] for at in self._leaves
        ]
        parts = Parts(leaves, operands.objects, sizes)
        returned = self._build(parts)
        if self._stores:
            self._store(parts)
        return returned

    def _store(self, parts: Parts) -> None:
        """Does again what the code did to its modules and to the caller's objects."""
        stored = [step(parts) for step in self._stores]
        for (table, key), value in zip(self._assigned, stored, strict=False):
            if value is DELETED:
                table.pop(key, None)
            else:
                table[key] = value
