"""Runs a forward program for a call: binds its arguments, and delivers its results."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core import torch_internals
from .._core.growing import make_all_ordinary
from .._guards.guards import StateGuard
from .._guards.operands import Operands
from .._ranks.agreement import this_thread
from .._ranks.world import World
from .._tracing.arguments import Seed, Slot
from .._tracing.objects import Parts
from .._tracing.results import Capture
from .._tracing.state import DELETED
from .._tracing.symbols import Sizes
from .backward import Backward, CompiledCall, NoBackward, Overwrite, Redistribute
from .bound_arguments import Inputs, find
from .feed import Feed
from .growth import Extension, Growth
from .outputs import Extents, ResultSpec
from .program import Program
from .replicas import ArgumentReplicas
from .updates import Updates, Write

# Tensors by their indices among a program's arguments, or among its results.
_ByIndex = dict[int, torch.Tensor]

# Makes the results of `NoBackward` require grad even if none of its other operands does.
_ANCHOR = torch.zeros((), requires_grad=True)


def _write_back(writes: Sequence[Write], results: _ByIndex, inputs: Inputs) -> None:
    """Copies new values into the tensors that the program did not update where they are."""
    for index, _, argument, _ in writes:
        target, result = find(argument, inputs), results[index]
        if not result.requires_grad:
            torch_internals.local_of(target).detach().copy_(torch_internals.local_of(result))
            torch.autograd.graph.increment_version(target)
        elif isinstance(target, DTensor):
            Overwrite.apply(target, result)
        else:
            target.copy_(result)


class Binding:
    """A loaded forward program, with all that is needed to run it for a call.

    `compiled` is called after each backward program is compiled, with its manifest and the seconds
    that compiling took. `redistribute` is needed only if `capture` has a backward.
    """

    def __init__(
        self,
        capture: Capture,
        program: Program,
        world: World,
        resizable: Sequence[Slot],
        strict: bool,
        compiled: Callable[[dict[str, Any], float], None],
        redistribute: Redistribute | None = None,
    ) -> None:
        self._program, self._world = program, world
        self._arguments = arguments = capture.arguments
        self._build, *self._stores = capture.steps
        self._leaves, self._assigned = capture.leaves, capture.assigned
        records, count = program.manifest["results"], len(capture.results)
        pairs = zip(capture.results, records[:count], strict=True)
        specs = [ResultSpec.of(result, record, world) for result, record in pairs]
        specs += [ResultSpec.saved(record, world) for record in records[count:]]
        grown_dims = [each.grown_dim for each in arguments] + [each.grown_dim for each in specs]
        moved = {index: dim for index, dim in enumerate(grown_dims) if dim}
        self._extents = Extents(program, specs, world, moved)
        self._saved = range(count, len(records))
        # If the call has no backward, this is the reason.
        self._backward: Backward | str = str(capture.joint)
        if capture.derivative:
            assert redistribute is not None
            self._backward = Backward(capture, world, compiled, program.disabled, redistribute)
        results = list(enumerate(capture.results))
        self._differentiable = [index for index, result in results if result.requires_grad]
        self._writes: Sequence[Write] = [
            Write(
                index,
                result.writes,
                argument := arguments[result.writes],
                bool(records[index].get("in_place"))
                and not (result.requires_grad or argument.paths),
            )
            for index, result in results
            if result.writes is not None
        ]
        self._replicas: ArgumentReplicas | None = None
        # A copy to the CPU waits for the GPU anyway, and must not deliver a failed run's results.
        self._waits = strict or any(spec.moves_to_cpu for spec in specs)
        self._buffers = (ctypes.c_void_p * (len(arguments) + len(records)))()
        self._feed = Feed(arguments, resizable, self._buffers, world)
        extensions = [
            Extension(index, records[index]["extends"], r.extends, "in_place" in records[index])
            for index, r in results
            if r.extends
        ]
        self._growth, self._updates, first = None, None, len(arguments)
        if extensions:
            self._growth = Growth(extensions, self._buffers, first, world.device)
        if self._writes:
            self._updates = Updates(self._writes, self._feed, self._buffers, first)
        reused = {each.result for each in extensions} | {each.result for each in self._writes}
        # The results that get new memory in every call.
        self._allocated = [index for index in range(len(records)) if index not in reused]
        self._are_wrapped = any(not specs[each.result].is_bare for each in extensions)
        # These tell whether the modules and their tensors are still as they were traced.
        self.guards = StateGuard(capture.snapshots, capture.names_read, resizable), self._feed

    def check_arguments(self, inputs: Inputs, sizes: Sizes) -> None:
        """Checks that this rank holds the right shards, and has each run compare the replicas."""
        self._extents.resize(sizes)
        self._feed.require_all_shards(inputs, self._extents.shapes)
        if (world := self._world).size > 1:
            program, num_results = self._program, self._saved.start
            self._replicas = ArgumentReplicas(
                program, program.number, world, self._arguments, inputs, num_results
            )

    def _check(self, inputs: Inputs, sizes: Sizes) -> None:
        if self._extents.resize(sizes) or sizes:
            self._feed.require_passed_shards(inputs, self._extents.shapes)
        if self._replicas:
            self._replicas.stamp(inputs)

    def _bind(self, inputs: Inputs) -> tuple[_ByIndex, _ByIndex, Sequence[Write]]:
        """Stores the addresses of all arguments and results, except for those that grow.

        Returns the result of `Feed.bind`, the results that have memory of their own, and the writes
        whose results must be copied back.
        """
        self._feed.notice_moves(inputs)
        allocated, copied = self._allocated, self._writes
        if updates := self._updates:
            updates.check(inputs)
            given = self._feed.bind(inputs)
            data, copied = updates.bind(inputs, given), updates.copied
            allocated = allocated + [each.result for each in copied if each.result not in data]
        else:
            given, data = self._feed.bind(inputs), {}
        outputs, first = self._extents.outputs, len(self._arguments)
        for index in allocated:
            result = data[index] = outputs[index].allocate()
            self._buffers[first + index] = result.data_ptr()
        return given, data, copied

    def run(self, operands: Operands, sizes: Sizes = ()) -> Any:
        inputs, growth = operands.tensors, self._growth
        with self._world.lock:
            self._check(inputs, sizes)
            given, results, copied = self._bind(inputs)
            outputs = self._extents.outputs
            if growth:
                grown = growth.bind(inputs, self._extents.shapes, outputs, given)
            self._program.run(self._buffers)
            if self._waits:
                self._program.synchronize()
        for index, each in results.items():
            results[index] = outputs[index].wrap(each)
        if growth:
            pairs = zip(growth.indices, grown, strict=True)
            results.update(
                {i: outputs[i].wrap(t) for i, t in pairs} if self._are_wrapped else pairs
            )
        if self._differentiable:
            self._record(results, inputs, given, sizes)
        if self._replicas:
            self._replicas.remember(inputs, results)
        if copied:
            _write_back(copied, results, inputs)
        returned = self._deliver(results, operands, sizes)
        if growth:
            # The old values must die now, unless the caller still holds them.
            given.clear()
            operands.release()
            growth.separate(grown)
            if growth.readers.include_dynamo:
                make_all_ordinary([results[index] for index in growth.indices])
        return returned

    def _record(self, results: _ByIndex, inputs: Inputs, given: _ByIndex, sizes: Sizes) -> None:
        """Gives the differentiable results their node in autograd's graph."""
        for index, _, argument, _ in self._writes:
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
            kept = [
                *map(found.__getitem__, backward.primals),
                *map(results.__getitem__, self._saved),
            ]
            arguments = map(found.__getitem__, backward.differentiated)
            assert this_thread.call is not None
            call, sized = this_thread.call.callee.call_backward, functools.partial(backward, sizes)
            run = functools.partial(call, sized, self._differentiable)
            marked = CompiledCall.apply(run, outputs, kept, *arguments)
        for index, result in zip(self._differentiable, marked, strict=True):
            results[index] = result

    def _deliver(self, results: _ByIndex, operands: Operands, sizes: Sizes) -> Any:
        inputs = operands.tensors
        leaves = [
            results[at] if isinstance(at, int) else inputs[at.position] for at in self._leaves
        ]
        parts = Parts(leaves, operands.objects, sizes)
        returned = self._build(parts)
        if self._stores:
            self._store(parts)
        return returned

    def _store(self, parts: Parts) -> None:
        """Repeats the traced code's assignments to its modules and to the caller's objects."""
        stored = [step(parts) for step in self._stores]
        for (table, key), value in zip(self._assigned, stored, strict=False):
            if value is DELETED:
                table.pop(key, None)
            else:
                table[key] = value
