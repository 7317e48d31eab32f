"""Arguments whose addresses stay in a program's table between calls.

Parameters, buffers and static caches are many, and rarely move. Once a call has checked and bound
each of them, later calls only ask whether all are still the same and in the same place.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

import torch

from .._core import write_barrier_internals
from .._guards.signatures import TensorWatch, signature
from .._guards.snapshots import Snapshot
from .._runtime import internals
from .._runtime.devices import Buffers, Device
from .._tracing.arguments import Argument, Captured, Input, Seed, Slot
from . import tensors

# The tensors that the caller passed, as `Operands` lists them.
Inputs = Sequence[torch.Tensor]
# Some of a program's arguments, each with its index among all of them.
Chosen = list[tuple[int, Argument]]


def find(argument: Argument, inputs: Inputs) -> torch.Tensor:
    """The tensor that `argument` stands for in this call."""
    origin = argument.origin
    if isinstance(origin, Input):
        return inputs[origin.position]
    assert not isinstance(origin, Seed)
    return origin.tensor if isinstance(origin, Captured) else origin.table[origin.key]


def finder(arguments: Sequence[Argument]) -> Callable[[Inputs], list[torch.Tensor]]:
    """Returns a function that does `find` for each argument, where possible in native code."""
    origins = [argument.origin for argument in arguments]
    positions = [each.position for each in origins if isinstance(each, Input)]
    if len(positions) == len(origins):
        return lambda inputs: [inputs[position] for position in positions]
    slots = [each for each in origins if isinstance(each, Slot)]
    if len(slots) == len(origins):
        tables, keys = [slot.table for slot in slots], [slot.key for slot in slots]
        return lambda _: list(map(operator.getitem, tables, keys))
    return lambda inputs: [find(argument, inputs) for argument in arguments]


class BoundArguments:
    """A group of arguments that are bound together. It keeps no tensor alive.

    Attributes:
        copied: those that the program cannot read where they are, such as a transposed weight.
            Each call binds a new copy of them.
    """

    def __init__(self, arguments: Chosen) -> None:
        self.arguments = arguments
        self.copied: Chosen = []
        self.is_bound = False
        self._find = finder([argument for _, argument in arguments])
        self._watch = TensorWatch(())
        self._is_direct: list[bool] = []
        self._addresses: object = None
        self._spans: list[tuple[int, int]] | None = None

    def _addresses_of(self, data: Inputs) -> object:
        return internals.addresses_of(data)

    def check(self, inputs: Inputs) -> bool:
        """Unbinds the group if any tensor has changed or moved.

        Returns True if the signatures are known to be those that were last bound.
        """
        data = self._watch.match(self._find(inputs))
        if data is not None and self.copied:
            data = list(itertools.compress(data, self._is_direct))
        if data is None or self._addresses_of(data) != self._addresses:
            self.is_bound, self._spans = False, None
        return data is not None

    def bind(self, inputs: Inputs, buffers: Buffers, device: Device) -> dict[int, torch.Tensor]:
        """Stores all the addresses in `buffers`. Returns, by index, the copies that it made."""
        found, copies, direct = self._find(inputs), {}, []
        for (index, argument), tensor in zip(self.arguments, found, strict=True):
            dense = tensors.dense(tensor, argument.name, device)
            buffers[index] = dense.data_ptr()
            if dense is internals.local_of(tensor):
                direct.append(dense)
            else:
                copies[index] = dense
        self._is_direct = [index not in copies for index, _ in self.arguments]
        self.copied = [each for each in self.arguments if each[0] in copies]
        self._watch, self._addresses = TensorWatch(found), self._addresses_of(direct)
        self.is_bound = True
        return copies

    def spans(self, inputs: Inputs) -> list[tuple[int, int]]:
        """The range of addresses of each tensor."""
        if self.is_bound and self._spans is not None:
            return self._spans
        spans = list(map(tensors.span, self._find(inputs)))
        self._spans = spans if self.is_bound and not self.copied else None
        return spans


class BoundState(BoundArguments):
    """Tensors that the caller does not pass. No other guard compares their signatures."""

    def __init__(self, arguments: Chosen) -> None:
        super().__init__(arguments)
        self._traced = self._signatures()

    def _signatures(self) -> list[object]:
        return list(map(signature, self._find(())))

    def holds(self) -> bool:
        """Whether the tensors have the signatures that were traced."""
        return self.check(()) or self._signatures() == self._traced


class BoundParameters(BoundState):
    """Modules' tensors that the program only reads. A snapshot can watch these by itself."""

    def add_to(self, snapshot: Snapshot) -> None:
        if self.is_bound and not self.copied:
            slots = [each.origin for _, each in self.arguments if isinstance(each.origin, Slot)]
            snapshot.add_dicts([slot.table for slot in slots])
            snapshot.add_tensors(self._find(()))
        # Another thread may have changed one since the guards ran.
        if not (self.holds() and self.is_bound) or self.copied:
            snapshot.poll(self.holds)


class BoundOriginals(BoundState):
    """Parameters for which the program takes copies. Checking them leaves their storages armed."""

    def _addresses_of(self, data: Inputs) -> object:
        return list(map(write_barrier_internals.address_of, data))
