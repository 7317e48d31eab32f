"""Runs a forward program for a call: binds its arguments, and delivers its results."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core import torch_internals, view_copies
from .._core.growing import make_all_ordinary
from .._core.growing_internals import ignoring_subclasses
from .._guards.guards import StateGuard
from .._guards.operands import Operands
from .._guards.snapshots import Guard
from .._ranks.agreement import this_thread
from .._ranks.world import World
from .._tracing.arguments import Argument, Input, Seed, Slot
from .._tracing.objects import Parts
from .._tracing.results import Capture
from .._tracing.state import DELETED
from .._tracing.symbols import Sizes
from .aliases import Aliases, Views
from .backward import Backward, Redistribute
from .bound_arguments import Inputs, find
from .deferral import Deferral, DeferralPolicy, Pending
from .feed import Feed
from .growth import Extension, Growth
from .kept_weights import KeepingPolicy, KeptWeights, free_stale_copies
from .outputs import Extents, Output, ResultSpec
from .program import Program
from .replicas import ArgumentReplicas
from .result_nodes import NoBackward, Overwrite, Recording, record_call, record_result
from .updates import Updates, Write

# Tensors by their indices among a program's arguments, or among its results.
_ByIndex = dict[int, torch.Tensor]

# Makes the results of `NoBackward` require grad even if none of its other operands does.
_ANCHOR = torch.zeros((), requires_grad=True)


def _write_back(write: Write, result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    """Copies a new value into a tensor that the program did not update in place, and returns it."""
    target = find(write.argument, inputs)
    if not result.requires_grad:
        torch_internals.local_of(target).detach().copy_(torch_internals.local_of(result))
        torch.autograd.graph.increment_version(target)
    elif isinstance(target, DTensor):
        Overwrite.apply(target, result)
    else:
        target.copy_(result)
    return target


def _alias(result: torch.Tensor) -> torch.Tensor:
    if isinstance(result, DTensor):  # Its own `detach` is slow.
        local, spec = torch_internals.local_of(result), torch_internals.spec_of(result)
        return torch_internals.make_dtensor(local, spec)
    return result.detach()


class Binding:
    """A loaded forward program, with all that is needed to run it for a call.

    `compiled` is called after each backward program is compiled, with its manifest and the seconds
    that compiling took. `redistribute` and `policy` are needed only if `capture` has a backward,
    and `keeping` only if the program takes copies of weights.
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
        policy: DeferralPolicy | None = None,
        keeping: KeepingPolicy | None = None,
    ) -> None:
        self._program, self._world = program, world
        self._arguments = arguments = capture.arguments
        self._build, *self._stores = capture.steps
        self._assigned = capture.assigned
        records, count = program.manifest["results"], len(capture.results)
        pairs = zip(capture.results, records[:count], strict=True)
        specs = [ResultSpec.of(result, record, world) for result, record in pairs]
        specs += [ResultSpec.saved(record, world) for record in records[count:]]
        grown_dims = [each.grown_dim for each in arguments] + [each.grown_dim for each in specs]
        moved = {index: dim for index, dim in enumerate(grown_dims) if dim}
        self._extents = Extents(program, specs, world, moved)
        self._saved = range(count, len(records))
        deferral = Deferral(capture, program, specs, world)
        deferred, self._deferral = deferral.results, deferral if deferral.results else None
        aliases = Aliases(capture, specs, world.mesh)
        self._aliases = aliases if aliases.has_views else None
        self._leaves: list[int | Input | Argument] = [
            aliases.same.get(at, at) if isinstance(at, int) else at for at in capture.leaves
        ]
        results = list(enumerate(capture.results))
        # The results that get a node in autograd's graph, in that order: each after its parents.
        recorded = {i: r for i, r in results if r.requires_grad and i not in aliases.same}
        self._recorded = sorted(recorded, key=lambda index: recorded[index].writes is None)
        self._retained = [index for index, result in recorded.items() if result.retains_grad]
        # If the call has no backward, this is the reason.
        self._backward: Backward | str = str(capture.joint)
        self._overwritten: Sequence[int] = ()
        if capture.derivative and recorded:
            assert redistribute is not None and policy is not None
            self._backward = Backward(
                capture,
                specs,
                recorded,
                world,
                compiled,
                program.disabled,
                redistribute,
                deferred,
                policy.stop,
            )
            self._recorded = list(self._backward.lineage)
            self._overwritten = self._backward.overwritten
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
        self._recorded_writes = {w.result: w for w in self._writes if w.result in recorded}
        self._replicas: ArgumentReplicas | None = None
        # A copy to the CPU waits for the GPU anyway, and must not deliver a failed run's results.
        self._waits = strict or any(spec.moves_to_cpu for spec in specs)
        self._buffers = (ctypes.c_void_p * (len(arguments) + len(records)))()
        kept = {i: a for i, a in enumerate(arguments) if "kept" in program.manifest["arguments"][i]}
        self._feed = Feed(arguments, resizable, self._buffers, world, kept)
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
        self._allocated = sorted(set(range(len(records))).difference(reused, deferred))
        self._are_wrapped = any(not specs[each.result].is_bare for each in extensions)
        # These tell whether the modules and their tensors are still as they were traced.
        state = StateGuard(capture.snapshots, capture.names_read, resizable)
        self.guards: list[Guard] = [state, self._feed, *([policy] if policy and deferred else [])]
        self._kept = None
        if kept and keeping:
            self._kept = KeptWeights(list(kept.items()), program, self._buffers, world, keeping)
            self.guards.append(keeping)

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
        if view_copies.origins:
            for argument in self._arguments:
                if not isinstance(argument.origin, Seed):
                    view_copies.check_argument(find(argument, inputs), argument.cell.writes > 0)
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
        if self._kept:
            self._kept.update()
        elif isinstance(self._backward, Backward):
            free_stale_copies(self._arguments)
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
            outputs, old = self._extents.outputs, {}
            for index in self._overwritten:
                local = torch_internals.local_of(find(self._arguments[index], inputs))
                old[index] = local.detach().clone()
            if growth:
                grown = growth.bind(inputs, self._extents.shapes, outputs, given)
            self._program.run(self._buffers)
            if self._waits:
                self._program.synchronize()
        for index, each in results.items():
            results[index] = outputs[index].wrap(each)
        if growth:
            pairs = zip(growth.indices, grown, strict=True)
            if self._are_wrapped:
                with ignoring_subclasses():
                    results.update({index: outputs[index].wrap(each) for index, each in pairs})
            else:
                results.update(pairs)
        pending = self._defer(outputs, results, inputs, given, sizes) if self._deferral else None
        if self._replicas:
            self._replicas.remember(inputs, results)
        is_recorded = self._recorded and torch.is_grad_enabled()
        for write in copied:
            if not (is_recorded and write.result in self._recorded_writes):
                _write_back(write, results[write.result], inputs)
        views = self._aliases.views(sizes, outputs, results, inputs) if self._aliases else None
        if is_recorded:
            self._record(results, inputs, given, old, sizes, views, pending)
        if views:
            views.finish()
        returned = self._deliver(results, operands, sizes)
        if growth:
            # The old values must die now, unless the caller still holds them.
            given.clear()
            operands.release()
            growth.separate(grown)
            if growth.readers.include_dynamo:
                make_all_ordinary([results[index] for index in growth.indices])
        return returned

    def _find_all(self, inputs: Inputs, given: _ByIndex) -> list[torch.Tensor]:
        return [
            given[index] if isinstance(argument.origin, Seed) else find(argument, inputs)
            for index, argument in enumerate(self._arguments)
        ]

    def _defer(
        self,
        outputs: Sequence[Output],
        results: _ByIndex,
        inputs: Inputs,
        given: _ByIndex,
        sizes: Sizes,
    ) -> Pending:
        """Adds the results that the program has left out."""
        deferral = self._deferral
        assert deferral is not None and this_thread.call is not None
        found = self._find_all(inputs, given)
        arguments = {index: found[index] for index in deferral.arguments}
        pending = Pending(deferral, this_thread.call.callee, sizes, arguments, results)
        results.update(pending.results(outputs))
        return pending

    def _record(
        self,
        results: _ByIndex,
        inputs: Inputs,
        given: _ByIndex,
        old: _ByIndex,
        sizes: Sizes,
        views: Views | None,
        pending: Pending | None,
    ) -> None:
        """Puts the call into autograd's graph. `old` has copies of arguments that it overwrote."""
        found = self._find_all(inputs, given)
        for index, write in self._recorded_writes.items():
            if isinstance(target := find(write.argument, inputs), DTensor):
                spec = torch_internals.spec_of(target)
                results[index] = torch_internals.make_dtensor(results[index], spec)
        # A lone result needs no node of its own.
        is_alone = len(self._recorded) == 1 and not (views or self._recorded_writes)
        outputs = [results[i] if is_alone else _alias(results[i]) for i in self._recorded]
        backward, recording = self._backward, None
        if isinstance(backward, str):
            outputs = NoBackward.apply(backward, outputs, _ANCHOR, *found)
        else:
            arguments = list(map(found.__getitem__, backward.differentiated))
            for index, copy in old.items():
                found[index] = copy
            kept = [
                *map(found.__getitem__, backward.primals),
                *map(results.__getitem__, self._saved),
            ]
            assert this_thread.call is not None
            recording = Recording(backward, this_thread.call.callee, sizes)
            if pending:
                recording.pending = weakref.ref(pending)
            outputs = record_call(recording, outputs, kept, *arguments)
        if is_alone:
            results[self._recorded[0]] = outputs[0]
        else:
            # If no result depends on another, there is nothing to watch.
            watching = recording if recording and recording.backward.children else None
            self._record_results(results, inputs, outputs, watching, views)
        for index in self._retained:
            results[index].retain_grad()

    def _record_results(
        self,
        results: _ByIndex,
        inputs: Inputs,
        aliases: Sequence[torch.Tensor],
        recording: Recording | None,
        views: Views | None,
    ) -> None:
        for index, alias in zip(self._recorded, aliases, strict=True):
            if views:
                views.share(index)
            result, write = results[index], self._recorded_writes.get(index)
            parents = recording.backward.lineage[index].parents if recording else ()
            result = record_result(
                recording, index, (result,), alias, *map(results.__getitem__, parents)
            )
            results[index] = result = _write_back(write, result, inputs) if write else result
            if recording:
                recording.watch(index, result)

    def _deliver(self, results: _ByIndex, operands: Operands, sizes: Sizes) -> Any:
        inputs = operands.tensors
        leaves = [
            results[at]
            if isinstance(at, int)
            else inputs[at.position]
            if isinstance(at, Input)
            else find(at, inputs)
            for at in self._leaves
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
