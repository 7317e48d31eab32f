"""Has each run check that the ranks hold equal replicas of its arguments.

The runtime compares them; see Replicas.h. This file tells it what to compare, and gives a *stamp*
to each large tensor that is known to be equal already. A run skips a tensor only if all ranks give
it the same stamp, so it does no harm if they differ in what they know.
"""

import array
import itertools
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._core import data_aliases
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

# A write through a plain tensor's `.data`, NumPy or a collective leaves no trace in its version. So
# a tensor of up to `_SMALL` bytes is compared in every call, one of twice that size in every second
# call, and so on, down to one call in 2 ** `_LAST_LEVEL`.
_SMALL, _LAST_LEVEL = data_aliases.SMALL_BYTES, 8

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
_CACHE_ADVICE = ". Create a cache with torch.zeros, since its unused part is compared too"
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


class _Kept:
    """Arguments that are usually the same tensors in each call, such as parameters and caches.

    Those that only the program has written to since its last run are still equal. Reading their
    versions is most of the cost, so a call reads them once, and predicts those of the next call.
    """

    def __init__(self, arguments: Sequence[Argument], levels: Sequence[int]) -> None:
        self._find = finder(arguments)
        self._steady_stamps = [
            _stamps([_UNKNOWN if each <= level else _UNCHANGED for each in levels])
            for level in range(_LAST_LEVEL + 1)
        ]
        # A write to a DTensor increments only its own version, and one through `to_local()` only
        # that of its local tensor. So each has two entries, and the second comes after all others.
        self._dtensors = [at for at, each in enumerate(arguments) if each.distribution.is_dtensor]
        self._owners = [*range(len(arguments)), *self._dtensors]
        self._are_written = [arguments[at].cell.writes > 0 for at in self._owners]
        self._passed = [at for at, each in enumerate(arguments) if isinstance(each.origin, Input)]
        # As the current call found them: the versions, addresses and `data_aliases.latest_write`.
        self._versions: list[float] = []
        self._place: tuple[bytes | None, int] = None, 0
        # What the next call should find. `_steps` is how much a run adds to each version.
        self._expected_versions: list[float] = []
        self._expected_place: tuple[bytes | None, int] = None, 0
        self._steps: list[float] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def _read(self, inputs: Inputs) -> tuple[Inputs, list[float]]:
        """The local tensors, and the versions."""
        counted = self._find(inputs)
        data = counted.copy()
        for at in self._dtensors:
            data[at] = local = internals.local_of(data[at])
            counted.append(local)
        return data, internals.write_counts(counted, self._are_written)

    def forget(self, _: object = None) -> None:
        self._expected_place = None, 0

    def stamps(self, inputs: Inputs, level: int) -> "array.array[int]":
        data, self._versions = self._read(inputs)
        self._place = addresses, _ = internals.addresses_of(data), data_aliases.latest_write()
        old_addresses, time = self._expected_place
        if addresses is None or old_addresses is None:
            return self._steady_stamps[_LAST_LEVEL]
        if self._place == self._expected_place and self._versions == self._expected_versions:
            return self._steady_stamps[level]
        stamps = self._steady_stamps[level][:]
        rows = zip(data, array.array("Q", addresses), array.array("Q", old_addresses), strict=True)
        for at, (local, new, old) in enumerate(rows):
            if new != old or data_aliases.written_at(local.untyped_storage()) > time:
                stamps[at] = _UNKNOWN
        changes = map(operator.ne, self._versions, self._expected_versions)
        for at in itertools.compress(self._owners, changes):
            stamps[at] = _UNKNOWN
        return stamps

    def remember(self, inputs: Inputs) -> None:
        if self._place[0] != self._expected_place[0]:
            with ignoring_subclasses():
                data, after = self._read(inputs)
                storages = [each.untyped_storage() for each in data]
            self._steps = list(map(operator.sub, after, self._versions))
            for at in self._passed:
                if _may_be_in_numpy(storages[at]):
                    self._steps[at] = math.nan
            # A new tensor may get the address of one that has died.
            self._storages = [weakref.ref(each, self.forget) for each in storages]
        self._expected_place = self._place
        self._expected_versions = list(map(operator.add, self._versions, self._steps))


def _may_be_in_numpy(storage: torch.UntypedStorage) -> bool:
    """Whether an array may share the memory. PyTorch cannot resize a storage after that."""
    return not storage.resizable()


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
            if isinstance(argument.origin, Seed) or not (argument.is_used and axes[at]):
                continue
            if "kept" in records[at]:  # The program that makes the copy compares the parameter.
                continue
            is_parameter = bool(argument.paths) or isinstance(find(argument, inputs), nn.Parameter)
            is_input = isinstance(argument.origin, Input) and not is_parameter
            role = _PARAMETER if is_parameter else _DATA
            advice = _INPUT_ADVICE if is_input else _STATE_ADVICE
            is_cache = argument.cell.writes and not (argument.cell.is_rewritten or is_parameter)
            if is_cache:
                advice += _CACHE_ADVICE
            described[at] = at, role, repr(argument.name), advice
            # A batch is never taken to be unchanged, since a loader may refill it without a trace.
            if levels[at] and (is_cache or not is_input) and argument.grown_dim is None:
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
        storage, where = local.untyped_storage(), (id(tensor), local.data_ptr(), local.nbytes)
        writes = kind is GrowingTensor or (
            internals.write_counts((tensor, local), (False, False)),
            data_aliases.latest_write() and data_aliases.written_at(storage),
            _may_be_in_numpy(storage),
        )
        return storage, (where, writes, axes, id(self._world), self._disagreements)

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
            if not self._passed:
                return
            for (at, axes), tensor in zip(self._passed, self._find_passed(inputs), strict=True):
                storage, state = self._state(tensor, axes)
                marked, stamp = getattr(storage, _MARK, (None, _UNKNOWN))
                stamps[at] = stamp if marked == state and level < _LAST_LEVEL else _UNKNOWN

    def remember(self, inputs: Inputs, results: Mapping[int, torch.Tensor]) -> None:
        world = self._world
        self._runs += 1
        if self._runs == 1:  # The first call has had to compile, so it may as well wait.
            world.confirm_replicas()
        if not (self._num_kept or self._results):
            return
        if world.is_inferring_shapes or world.device.is_capturing():
            return
        if self._num_kept:
            self._kept.remember(inputs)
        if not self._results:
            return
        with ignoring_subclasses():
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
