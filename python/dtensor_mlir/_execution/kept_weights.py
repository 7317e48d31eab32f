"""Keeps copies of parameters in the layouts that a program wants; see `dtensor.kept`.

A program of its own redistributes the parameters into the copies. It runs before any call for which
some rank cannot prove that its parameters are unchanged.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from .._core import layouts
from .._core import write_barrier_internals as barrier
from .._core.layouts import Layout
from .._guards.snapshots import Snapshot
from .._ir.graph import Graph
from .._ranks.agreement import this_thread
from .._ranks.world import World
from .._runtime import internals
from .._runtime.devices import Buffers
from .._tracing.arguments import Argument, Slot
from .._tracing.results import Code
from ..errors import Error, user_source
from ..options import DISABLE
from . import tensors
from .bound_arguments import Chosen, find, finder
from .outputs import layout_in
from .program import Program
from .replicas import ArgumentReplicas

FLAG = "--keep-weights"
# After this many calls in a row have had to refresh the copies, keeping them does not pay.
_PATIENCE = 8
# A write through an address that was saved earlier leaves no trace. So one call in this many makes
# the copies again, and raises if they change.
_AUDIT_PERIOD = 256


class KeepingPolicy:
    """Whether a function's programs may keep weights. It is also the guard of those that do."""

    def __init__(self) -> None:
        self.refreshes_in_a_row = 0
        self.users: weakref.WeakSet[KeptWeights] = weakref.WeakSet()

    def holds(self) -> bool:
        return self.refreshes_in_a_row < _PATIENCE

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.poll(self.holds)

    def allows(self, arguments: Sequence[Argument]) -> bool:
        """Whether this rank could keep copies of the parameters among `arguments`.

        It could not under FSDP, for example, whose parameters are views of other tensors.
        """
        # Their programs will never run again.
        for user in () if self.holds() else self.users:
            user.release()
        parameters = [each for each in arguments if each.paths]
        if not self.holds() or not all(isinstance(each.origin, Slot) for each in parameters):
            return False
        return any(
            barrier.can_arm(internals.local_of(find(each, ())))
            for each in parameters
            if not layouts.is_replicated(each.distribution.layout or ())
        )


@dataclass(eq=False)
class _Copy:
    """A parameter's copy. All programs that want the parameter in that layout share it."""

    # Its key in `_copies` has the id of this slot's table.
    origin: Slot
    # None until a call needs it, and again once it has been freed.
    data: torch.Tensor | None = None
    # When the parameter's storage was armed, and the device's epoch, as it was last made.
    made_at: tuple[int, Hashable] = 0, None
    # Whether a CUDA graph of the caller's has its address.
    was_captured: bool = False


_copies: "weakref.WeakValueDictionary[Hashable, _Copy]" = weakref.WeakValueDictionary()
# The copies that have memory, and how many times some have lost it.
_allocated: "weakref.WeakSet[_Copy]" = weakref.WeakSet()
_times_freed = 0


def free_stale_copies(arguments: Sequence[Argument]) -> None:
    """Makes room for a training step on `arguments`.

    It frees the copies that are stale, and those of the weights that the step is about to change.
    """
    global _times_freed
    if not _allocated:
        return
    trained = {(id(a.origin.table), a.origin.key) for a in arguments if isinstance(a.origin, Slot)}
    for copy in list(_allocated):
        table, key = copy.origin
        if copy.was_captured:
            continue
        if isinstance(weight := table.get(key), torch.Tensor):
            will_change = weight.requires_grad and (id(table), key) in trained
            armed_at = barrier.armed_at(internals.local_of(weight))
            if not will_change and armed_at and armed_at == copy.made_at[0]:
                continue
        copy.data, copy.made_at = None, (0, None)
        _allocated.discard(copy)
        _times_freed += 1


def _find_copy(argument: Argument, layout: Layout, world: World) -> _Copy:
    origin, (geometry, own, _) = argument.origin, argument.distribution
    assert isinstance(origin, Slot)
    shape = tuple(geometry.shape)
    key = world, id(origin.table), origin.key, shape, geometry.dtype, own, layout
    return _copies.setdefault(key, _Copy(origin))


def _render(arguments: Sequence[Argument], wanted: Sequence[Layout], world: World) -> Code:
    """The graph that returns each argument in its wanted layout."""
    graph = Graph(world.mesh, world.coordinates)
    values = [graph.value(each.value.shape, each.value.dtype) for each in arguments]
    inputs = [(v, each.attributes(graph, None)) for v, each in zip(values, arguments, strict=True)]
    outputs = [
        (value, [f"dtensor.layout = {graph.layout(layout)}", "dtensor.distributed"])
        for value, layout in zip(values, wanted, strict=True)
    ]
    text = graph.text((), (), inputs, outputs)
    return Code(text, text)


@contextlib.contextmanager
def _aside_from_call() -> Iterator[None]:
    """Making copies has no effect that the caller can see, so the call may still be repeated."""
    call = this_thread.call
    assert call is not None
    has_run, first_collective = call.has_run, call.callee.first_collective
    yield
    call.has_run, call.callee.first_collective = has_run, first_collective


class KeptWeights:
    """The copies that `program` takes for the arguments `kept`, whose addresses go in `buffers`.

    All ranks construct it together.
    """

    def __init__(
        self, kept: Chosen, program: Program, buffers: Buffers, world: World, policy: KeepingPolicy
    ) -> None:
        self._kept, self._world, self._policy = kept, world, policy
        self._programs_buffers = buffers
        arguments = [argument for _, argument in kept]
        wanted = [layout_in(program.manifest["arguments"][index], world) for index, _ in kept]
        self._find = finder(arguments)
        self._copies = [_find_copy(*pair, world) for pair in zip(arguments, wanted, strict=True)]
        self._types = [
            (layouts.shard_shape(shape, layout, world.mesh, world.coordinates), dtype)
            for (shape, dtype), layout in zip(
                (each.distribution.geometry.type for each in arguments), wanted, strict=True
            )
        ]
        with _aside_from_call():
            self._program = mover = Program(_render(arguments, wanted, world), (), world)
        self._replicas = ArgumentReplicas(mover, mover.number, world, arguments, (), 0)
        self._buffers = (ctypes.c_void_p * (2 * len(kept)))()
        # The value of `_times_freed` when the copies' addresses were stored.
        self._stored_at = -1
        # The latest arming and the device's epoch when the copies were last found fresh.
        self._fresh_at: Hashable = None
        self._calls = 0
        self._was_captured = False
        policy.users.add(self)

    def release(self) -> None:
        """Lets go of the copies, unless a CUDA graph of the caller's may still use them."""
        if not self._was_captured:
            self._copies = []

    def _are_fresh(self, epoch: Hashable) -> bool:
        # A parameter that was replaced has since been bound by `Feed`, which disarms it.
        found = internals.locals_of(self._find(()))
        now = barrier.latest_arming(), epoch
        if now == self._fresh_at:
            return all(map(barrier.is_armed, found))
        times = list(map(barrier.armed_at, found))
        if not all(times) or [c.made_at for c in self._copies] != [(t, epoch) for t in times]:
            return False
        self._fresh_at = now
        return True

    def _refresh(self, epoch: Hashable) -> None:
        self._fresh_at = None
        device, found = self._world.device, internals.locals_of(self._find(()))
        dense = [
            tensors.dense(local, argument.name, device)
            for local, (_, argument) in zip(found, self._kept, strict=True)
        ]
        self._buffers[: len(dense)] = [each.data_ptr() for each in dense]
        self._replicas.stamp(())
        with _aside_from_call():
            self._program.run(self._buffers)
        self._replicas.remember((), {})
        if device.is_capturing():  # Nothing has run yet.
            return
        for copy, local in zip(self._copies, found, strict=True):
            barrier.arm(local)
            copy.made_at = barrier.armed_at(local), epoch

    def _add_up_bits(self) -> torch.Tensor:
        """A checksum of each copy."""
        words = (c.data.flatten().view(torch.uint8) for c in self._copies if c.data is not None)
        return torch.stack(
            [w.view(torch.int32 if len(w) % 4 == 0 else w.dtype).sum() for w in words]
        )

    def _audit(self, epoch: Hashable) -> None:
        before = self._add_up_bits()
        self._refresh(epoch)
        changed = (before != self._add_up_bits()).nonzero().flatten().tolist()
        names = self._world.gather([self._kept[at][1].name for at in changed], "checking weights")
        if name := next((each[0] for each in names if each), None):
            raise Error(
                f"{user_source()}: {name!r} was written through an address that was saved "
                f"earlier, so up to {_AUDIT_PERIOD} calls have used an old copy of it; call "
                f"data_ptr() again for each write, or set {DISABLE}=keep-weights"
            )

    def _allocate(self) -> None:
        """Gives memory to the copies that have none, and stores all addresses."""
        entries = zip(self._kept, self._copies, self._types, strict=True)
        for at, ((index, _), copy, kind) in enumerate(entries, len(self._kept)):
            if copy.data is None:
                copy.data = self._world.device.empty(*kind)
                _allocated.add(copy)
            self._programs_buffers[index] = self._buffers[at] = copy.data.data_ptr()
        self._stored_at, self._fresh_at = _times_freed, None

    def update(self) -> None:
        """Brings the copies up to date. All ranks call it together, after `Feed.bind`."""
        device = self._world.device
        epoch, is_captured = device.epoch(), device.is_capturing()
        if self._stored_at != _times_freed:
            self._allocate()
        self._was_captured |= is_captured
        for copy in self._copies if is_captured else ():
            copy.was_captured = True
        # The caller's CUDA graph must make the copies itself, since its replays run no Python.
        is_stale = is_captured or not self._are_fresh(epoch)
        is_stale = any(self._world.gather_bytes(bytes([is_stale])))
        if not is_captured:
            self._policy.refreshes_in_a_row = (self._policy.refreshes_in_a_row + 1) * is_stale
        self._calls = (self._calls + 1) * (not is_stale)
        if is_stale:
            self._refresh(epoch)
        elif self._calls % _AUDIT_PERIOD == 0:
            self._audit(epoch)
