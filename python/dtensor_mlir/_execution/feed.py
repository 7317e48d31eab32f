"""Gives a program its arguments: finds each, checks it, and stores its address."""

import functools
import struct
from collections.abc import Collection, Iterator, Sequence

import torch

from .._core import layouts
from .._core.growing_internals import ignoring_subclasses
from .._core.layouts import Shape
from .._core.local_shards import known_shard
from .._guards.snapshots import Snapshot
from .._ranks.world import World
from .._runtime import internals
from .._runtime.devices import Buffers
from .._tracing.arguments import Argument, Input, Seed, Slot
from .._tracing.ops.fallbacks import generator_of
from ..errors import Error
from . import tensors
from .bound_arguments import (
    BoundArguments,
    BoundOriginals,
    BoundParameters,
    BoundState,
    Chosen,
    Inputs,
    find,
    finder,
)

_shard_shape = functools.lru_cache(maxsize=256)(layouts.shard_shape)


def describe_arguments(arguments: Sequence[Argument], inputs: Inputs) -> dict[str, str]:
    """The facts about a call that all ranks must agree on, worded for an error message.

    This is only for programs that have no symbolic sizes.
    """
    facts = {"grad mode": "enabled" if torch.is_grad_enabled() else "disabled"}
    for argument in arguments:
        if not isinstance(argument.origin, Seed):
            geometry, layout, _ = argument.distribution
            is_trained = torch.is_grad_enabled() and find(argument, inputs).requires_grad
            facts[repr(argument.name)] = (
                f"{geometry.dtype} {tuple(geometry.shape)} as {layouts.spell(layout or ())}"
                + " with requires_grad" * is_trained
            )
    return facts


def draw_seed(generator: torch.Generator) -> int:
    """Draws a seed for a program's random numbers, and advances `generator`.

    A CUDA generator is a counter on the host, so this does not wait for the device.
    """
    if generator.device.type == "cpu":
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # PyTorch requires a Philox offset to be a multiple of 4.
    return hash((generator.initial_seed(), offset)) % 2**62


def _is_parameter_like(argument: Argument) -> bool:
    """Whether `argument` is a module's read-only tensor whose signature is all in its metadata."""
    if not isinstance(argument.origin, Slot) or argument.cell.writes:
        return False
    if argument.distribution.is_dtensor:
        return bool(argument.paths)
    return known_shard(find(argument, ())) is None


class _Shards:
    """Checks that some arguments' local tensors have the shapes that the program will read."""

    def __init__(self, chosen: Chosen, world: World) -> None:
        self._chosen, self._world = chosen, world
        self._find = finder([argument for _, argument in chosen])
        # Equal ranks, dtypes and layouts become one object, so that identity tells them apart.
        distinct: dict[object, tuple[int, torch.dtype, layouts.Layout]] = {}
        self._types = []
        for _, argument in chosen:
            geometry, layout, _ = argument.distribution
            assert layout is not None
            each = len(geometry.shape), geometry.dtype, layout
            self._types.append(distinct.setdefault(each, each))

    def require(self, inputs: Inputs, shapes: Sequence[Shape]) -> None:
        """`shapes` has the global shape of each of the program's arguments."""
        world, last_shape, last_type = self._world, None, None
        found = internals.locals_of(self._find(inputs))
        with ignoring_subclasses():
            for (index, argument), kind, local in zip(
                self._chosen, self._types, found, strict=True
            ):
                # The layers of a cache follow one another, and are alike.
                if kind is not last_type or shapes[index] != last_shape:
                    last_shape, last_type = shapes[index], kind
                    rank, dtype, layout = kind
                    whole = last_shape[:rank]
                    expected = _shard_shape(whole, layout, world.mesh, world.coordinates)
                if local.shape != expected or local.dtype != dtype:
                    raise Error(
                        f"{argument.name!r} is {dtype} {whole} as {layouts.spell(layout)}, so this "
                        f"rank should hold {expected}, not {local.dtype} {tuple(local.shape)}; "
                        "for uneven shards, give DTensor.from_local the whole shape"
                    )


class Feed:
    """Fills the start of `buffers` with the addresses of a program's arguments.

    It is also the guard for the tensors that the caller does not pass, except those in `resizable`,
    which have symbolic sizes. It leaves the addresses at the indices `kept` to `KeptWeights`.
    """

    def __init__(
        self,
        arguments: Sequence[Argument],
        resizable: Sequence[Slot],
        buffers: Buffers,
        world: World,
        kept: Collection[int] = (),
    ) -> None:
        self._buffers, self._world = buffers, world
        self._seeds: list[tuple[int, Seed]] = []
        # The caller's tensors and the resizable ones, whose sizes choose the program.
        passed: Chosen = []
        parameters: Chosen = []
        state: Chosen = []
        for index, argument in enumerate(arguments):
            origin = argument.origin
            if isinstance(origin, Seed):
                self._seeds.append((index, origin))
            elif isinstance(origin, Input) or any(origin is slot for slot in resizable):
                passed.append((index, argument))
            elif index not in kept:
                (parameters if _is_parameter_like(argument) else state).append((index, argument))
        self._parameters, self._state = BoundParameters(parameters), BoundState(state)
        # A tensor that the call writes to, such as a static cache, is usually passed again.
        self._written = BoundArguments([each for each in passed if each[1].cell.writes])
        self._originals = BoundOriginals([(index, arguments[index]) for index in kept])
        groups = self._written, self._state, self._parameters, self._originals
        self._groups = [group for group in groups if group.arguments]
        self._loose = [each for each in passed if not each[1].cell.writes]
        # The arguments that the call extends get their addresses from `Growth`.
        self._rebound = [each for each in self._loose if each[1].grown_dim is None]
        self._all = [*self._loose, *(each for group in self._groups for each in group.arguments)]
        self._passed_shards = _Shards(passed, world)
        # Whether the guards have checked `_state` since the last run. A caller may use no guards.
        self._is_state_checked = False

    def _state_holds(self) -> bool:
        self._is_state_checked = True
        return self._state.holds()

    def holds(self) -> bool:
        """Whether the tensors that the caller does not pass still have their traced signatures."""
        return self._state_holds() and self._parameters.holds() and self._originals.holds()

    def add_to(self, snapshot: Snapshot) -> None:
        if self._state.arguments:
            snapshot.poll(self._state_holds)
        if self._parameters.arguments:
            self._parameters.add_to(snapshot)
        if self._originals.arguments:
            snapshot.poll(self._originals.holds)

    def require_passed_shards(self, inputs: Inputs, shapes: Sequence[Shape]) -> None:
        """Raises unless each passed tensor is this rank's shard of its global shape."""
        self._passed_shards.require(inputs, shapes)

    def require_all_shards(self, inputs: Inputs, shapes: Sequence[Shape]) -> None:
        """As `require_passed_shards`, for all arguments, which must also be on the right device."""
        _Shards(self._all, self._world).require(inputs, shapes)
        with ignoring_subclasses():
            for _, argument in self._all:
                local = internals.local_of(find(argument, inputs))
                tensors.require_device(local, argument.name, self._world.device)

    def refuse_overlaps(self, written: set[Argument], inputs: Inputs) -> None:
        """Raises if an argument in `written` shares memory with any other argument.

        The graph assumes that its arguments do not alias, which matters once it writes to one.
        """
        spans = [tensors.span(find(argument, inputs)) for _, argument in self._loose]
        for group in self._groups:
            spans += group.spans(inputs)
        # Go through the spans by their starts. Among those seen so far, track the one that ends
        # last, and the written one that ends last.
        any_end = written_end = 0
        any_last = written_last = self._all[0][1]
        for at in sorted(range(len(spans)), key=spans.__getitem__):
            (start, end), (_, argument) = spans[at], self._all[at]
            if start == end:
                continue
            is_written = argument in written
            if start < (any_end if is_written else written_end):
                target, other = (argument, any_last) if is_written else (written_last, argument)
                raise Error(
                    f"compiled code writes to {target.name!r}, which shares memory with "
                    f"{other.name!r}; clone one of them"
                )
            if end > any_end:
                any_end, any_last = end, argument
            if is_written:
                written_end, written_last = end, argument

    def notice_moves(self, inputs: Inputs) -> None:
        """Unbinds the groups of arguments that have changed. Each call starts with this."""
        if self._written.is_bound:
            self._written.check(inputs)
        if self._state.is_bound and not self._is_state_checked:
            self._state.check(inputs)
        self._is_state_checked = False

    def is_bound(self) -> bool:
        """Whether every argument, except for `unbound()`, is where it was in the last call."""
        return all(group.is_bound for group in self._groups)

    def unbound(self) -> Iterator[Argument]:
        """The arguments that may be anywhere in each call."""
        for chosen in self._loose, *(group.copied for group in self._groups):
            yield from (argument for _, argument in chosen)

    def bind(self, inputs: Inputs) -> dict[int, torch.Tensor]:
        """Stores the addresses. Returns, by index, the tensors to keep alive during the run.

        Those are the seeds, the caller's tensors that are only read, and copies of any others.
        """
        buffers, device, rebound = self._buffers, self._world.device, self._rebound
        data: dict[int, torch.Tensor] = {}
        for group in self._groups:
            if group is self._originals:
                if not group.is_bound:
                    group.bind(inputs, type(buffers)(), device)
            elif not group.is_bound:
                data |= group.bind(inputs, buffers, device)
            elif group.copied:
                rebound = rebound + group.copied
        for index, argument in rebound:
            dense = data[index] = tensors.dense(find(argument, inputs), argument.name, device)
            buffers[index] = dense.data_ptr()
        if self._seeds:
            # The ranks must first agree to run this program. If they do not, the call is tried
            # again, and no rank's generator may have advanced by then.
            self._world.rendezvous(f"draws {len(self._seeds)} seeds")
        # Every rank advances its generator, and all use the first rank's number.
        for index, (generator,) in self._seeds:
            drawn = draw_seed(generator or generator_of(device.where))
            (first,) = struct.unpack_from("q", self._world.gather_bytes(struct.pack("q", drawn)))
            data[index] = device.seed(first)
            buffers[index] = data[index].data_ptr()
        return data
