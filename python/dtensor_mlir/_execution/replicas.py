"""Has each run check that the ranks hold equal replicas of its arguments.

The runtime compares them; see Replicas.h. This file tells it what to compare, and gives a *stamp*
to each large tensor that is known to be equal already. A run skips a tensor only if all ranks give
it the same stamp, so it does no harm if they differ in what they know.
"""

import array
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core.growing import GrowingTensor
from .._core.growing_internals import ignoring_subclasses
from .._ranks.world import World
from .._runtime import internals
from .._runtime.instance import Instance
from .._tracing.arguments import Argument, Input, Seed
from .bound_arguments import Inputs, find, finder

# The values of DTensorRole.
_DATA, _PARAMETER, _GRADIENT = range(3)
# Stamps. Any other one names a result of a run.
_UNKNOWN, _UNCHANGED, _UNINITIALIZED = range(3)

# A write through `.data`, NumPy or a collective leaves no trace in a tensor's version. So a tensor
# of up to `_SMALL` bytes is compared in every call, one of twice that size in every second call,
# and so on, down to one call in 2 ** `_LAST_LEVEL`.
_SMALL, _LAST_LEVEL = 16 << 10, 8

# The attribute of a result's storage that holds the result's state and its stamp.
_MARK = "_dtensor_mlir_stamp"

_SAME_BATCH = (
    "give all ranks of the mesh the same batch (a DistributedSampler needs the data-parallel rank "
    "and size, not the global ones) and the same seed for shuffling, augmentation and dropout"
)
_INPUT_ADVICE = (
    f"{_SAME_BATCH}. If these are shards, pass a DTensor or declare the layout where the tensor "
    "enters"
)
_STATE_ADVICE = "load and update it alike on all ranks, with the same seed for random values"
_GRADIENT_ADVICE = (
    f"compute the same loss from the same labels on all ranks: {_SAME_BATCH}. If each rank has a "
    "part of the gradient, declare it as Partial"
)


def _replicated_axes(record: Mapping[str, Any], world: World) -> tuple[int, ...]:
    """The mesh axes along which several ranks hold the same values of a manifest's tensor."""
    kinds = [place["kind"] for place in record["placements"]] or ["replicate"] * world.size
    pairs = enumerate(zip(kinds, world.mesh.shape, strict=False))
    return tuple(axis for axis, (kind, ranks) in pairs if kind == "replicate" and ranks > 1)


def _level(record: Mapping[str, Any], shape: Sequence[int]) -> int:
    """A tensor that seems unchanged is compared in one call out of 2 ** level."""
    bits = 8 if record["dtype"] == "bool" else int(record["dtype"].lstrip("bfi"))
    return min(max((math.prod(shape) * bits // 8 - 1) // _SMALL, 0).bit_length(), _LAST_LEVEL)


def _stamps(values: Sequence[int]) -> "array.array[int]":
    return array.array("Q", values)


def _skip_all(stamps: "array.array[int]", skips: bool) -> None:
    """Switches between comparing nothing, for a call on uninitialized memory, and the usual."""
    if stamps and skips != (stamps[-1] == _UNINITIALIZED):
        stamps[:] = _stamps([_UNINITIALIZED if skips else _UNKNOWN] * len(stamps))


class _States(NamedTuple):
    """Columns with an entry for each of some tensors. One of them changes when the tensor does."""

    ids: Sequence[int]
    addresses: Sequence[object]
    # A write to a DTensor increments only its own version, and one through `to_local()` only that
    # of its local tensor.
    versions: Sequence[object]
    local_versions: Sequence[object]


class _Kept:
    """Arguments that are usually the same tensors in each call, such as parameters and caches.

    Those that nobody has written to since the program's last run are still equal.
    """

    def __init__(self, arguments: Sequence[Argument], levels: Sequence[int]) -> None:
        self._find = finder(arguments)
        self.are_written = any(each.cell.writes for each in arguments)
        # An inference tensor has no version. One that the program only reads counts as unchanged.
        self._are_steady = [not each.cell.writes for each in arguments]
        self._steady_stamps = [
            _stamps([_UNKNOWN if each <= level else _UNCHANGED for each in levels])
            for level in range(_LAST_LEVEL + 1)
        ]
        self._dtensors = [at for at, each in enumerate(arguments) if each.distribution.is_dtensor]
        self._are_locals_steady = [self._are_steady[at] for at in self._dtensors]
        # The states after the last run, and before the current one.
        self._last: _States | None = None
        self._current = _States((), (), (), ())
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self.has_changed = True

    def _locals(self, found: Inputs) -> Inputs:
        data = list(found)
        for at in self._dtensors:
            data[at] = internals.local_of(found[at])
        return data

    def _versions(self, found: Inputs, data: Inputs) -> tuple[list[object], list[object]]:
        own = internals.write_counts(found, self._are_steady)
        shards, local = [data[at] for at in self._dtensors], list(own)
        counts = internals.write_counts(shards, self._are_locals_steady)
        for at, count in zip(self._dtensors, counts, strict=True):
            local[at] = count
        return own, local

    def forget(self, _: object = None) -> None:
        self._last = None

    def stamps(self, inputs: Inputs, level: int) -> "array.array[int]":
        data = self._locals(found := self._find(inputs))
        packed = internals.addresses_of(data)
        addresses = array.array("Q", packed) if packed else [object() for _ in data]
        states = _States(list(map(id, found)), addresses, *self._versions(found, data))
        last, self._current = self._last, states
        self.has_changed = states != last
        steady = self._steady_stamps[level]
        if not self.has_changed:
            return steady
        if last is None:
            return self._steady_stamps[_LAST_LEVEL]
        rows = zip(steady, zip(*states, strict=True), zip(*last, strict=True), strict=True)
        return _stamps([stamp if new == old else _UNKNOWN for stamp, new, old in rows])

    def remember(self, inputs: Inputs) -> None:
        data = self._locals(found := self._find(inputs))
        last, (ids, addresses, *_) = self._last, self._current
        if last is None or (self.has_changed and last[:2] != (ids, addresses)):
            # A new tensor may get the id and the address of one that has died.
            self._storages = [weakref.ref(each.untyped_storage(), self.forget) for each in data]
        self._last = _States(ids, addresses, *self._versions(found, data))


class ArgumentReplicas:
    """Compares the arguments of a forward. A call uses `stamp` first, and `remember` if it ran.

    `number` names the program, and is the same on all ranks. `inputs` are those of its first call.
    The caller gets the first `num_results` results, and the others are saved for the backward.
    """

    def __init__(
        self,
        program: Instance,
        number: int,
        world: World,
        arguments: Sequence[Argument],
        inputs: Inputs,
        num_results: int,
    ) -> None:
        self._world, self._number, self._runs = world, number, 0
        self._disagreements = world.num_disagreements
        manifest, count = program.manifest, len(arguments)
        records = manifest["arguments"] + manifest["results"]
        shapes = program.shapes([size["typical"] for size in manifest.get("sizes", ())])
        axes = [_replicated_axes(record, world) for record in records]
        levels = list(map(_level, records, shapes))
        may_be_large = [
            bool(levels[at]) or None in record["shape"] for at, record in enumerate(records)
        ]

        kept, passed, small = list[int](), list[int](), list[int]()
        described = {}
        for at, argument in enumerate(arguments):
            if isinstance(argument.origin, Seed) or not axes[at]:
                continue
            is_parameter = bool(argument.paths) or isinstance(find(argument, inputs), nn.Parameter)
            is_input = isinstance(argument.origin, Input) and not is_parameter
            role = _PARAMETER if is_parameter else _DATA
            advice = _INPUT_ADVICE if is_input else _STATE_ADVICE
            described[at] = at, role, repr(argument.name), advice
            # A batch is never taken to be unchanged, since a loader may refill it through NumPy.
            if levels[at] and (argument.cell.writes or not is_input) and argument.grown_dim is None:
                kept.append(at)
            else:
                (passed if may_be_large[at] else small).append(at)
        self._kept = _Kept([arguments[at] for at in kept], [levels[at] for at in kept])
        self._num_kept = len(kept)
        self._find_passed = finder([arguments[at] for at in passed])
        self._passed = [(len(kept) + position, axes[at]) for position, at in enumerate(passed)]
        self._results = [
            (at - count, axes[at])
            for at in range(count, count + num_results)
            if axes[at] and may_be_large[at] and "writes" not in records[at]
        ]
        compared = [*kept, *passed, *small]
        self._stamps = _stamps([_UNKNOWN] * len(compared))
        program.handle.compare_replicas([described[at] for at in compared], self._stamps)

    def _state(self, tensor: torch.Tensor, axes: tuple[int, ...]) -> tuple[Any, object]:
        """A large tensor's storage, and what must stay the same for its stamp to hold."""
        local = internals.local_of(tensor)
        if (kind := type(local)) not in (torch.Tensor, nn.Parameter, GrowingTensor):
            return None, None
        # A GrowingTensor stops being one when other code uses it, so it needs no version.
        if local.nbytes <= _SMALL or (local.is_inference() and kind is not GrowingTensor):
            return None, None
        versions = kind is GrowingTensor or internals.write_counts((tensor, local), (False, False))
        where = id(tensor), local.data_ptr(), local.nbytes
        return local.untyped_storage(), (
            where,
            versions,
            axes,
            id(self._world),
            self._disagreements,
        )

    def stamp(self, inputs: Inputs) -> None:
        world, stamps = self._world, self._stamps
        world.is_inferring_shapes = internals.is_inferring_pipeline_shapes()
        _skip_all(stamps, world.is_inferring_shapes)
        if world.is_inferring_shapes or not (self._num_kept or self._passed):
            return
        if self._disagreements != world.num_disagreements:
            # A GPU's verdict comes late, so what seemed equal may have been the cause.
            self._disagreements = world.num_disagreements
            self._kept.forget()
        # The number of times that 2 divides the number of this call.
        call = self._runs + 1
        level = min((call & -call).bit_length() - 1, _LAST_LEVEL)
        with ignoring_subclasses():
            if self._num_kept:
                stamps[: self._num_kept] = self._kept.stamps(inputs, level)
            for (at, axes), tensor in zip(self._passed, self._find_passed(inputs), strict=True):
                storage, state = self._state(tensor, axes)
                marked, stamp = getattr(storage, _MARK, (None, _UNKNOWN))
                stamps[at] = stamp if marked == state and level < _LAST_LEVEL else _UNKNOWN

    def remember(self, inputs: Inputs, results: Mapping[int, torch.Tensor]) -> None:
        world, kept = self._world, self._kept
        self._runs += 1
        if self._runs == 1:  # The first call has had to compile, so it may as well wait.
            world.confirm_replicas()
        is_new = self._num_kept and (kept.has_changed or kept.are_written)
        if (
            not (is_new or self._results)
            or world.is_inferring_shapes
            or world.device.is_capturing()
        ):
            return
        with ignoring_subclasses():
            if is_new:
                kept.remember(inputs)
            for index, axes in self._results:
                storage, state = self._state(results[index], axes)
                if state:
                    stamp = hash((self._number, self._runs, index)) % 2**64
                    setattr(storage, _MARK, (state, stamp))


class GradientReplicas:
    """Compares the gradients that arrive at a backward. Each run uses `stamp` first."""

    def __init__(self, program: Instance, world: World) -> None:
        self._world = world
        replicas = [
            (at, _GRADIENT, f"the gradient of result {record['tangent_of']}", _GRADIENT_ADVICE)
            for at, record in enumerate(program.manifest["arguments"])
            if "tangent_of" in record and _replicated_axes(record, world)
        ]
        self._stamps = _stamps([_UNKNOWN] * len(replicas))
        program.handle.compare_replicas(replicas, self._stamps)

    def stamp(self) -> None:
        world = self._world
        _skip_all(self._stamps, world.is_inferring_shapes)
        if world.device.target == "gpu":
            # This comes before any update of the weights, by an optimizer or by hand. The device
            # still has the last backward to run when the wait ends.
            internals.at_end_of_backward(world.confirm_replicas)
