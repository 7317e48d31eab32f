"""Skips a program's guards while nothing that they look at has been touched.

Guards judge whether a change matters, in Python, at a cost that grows with the model. A snapshot
only tells whether there has been one, in a few native calls.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from .._core import placed_parameters
from .._runtime import extension, internals

# Taking a snapshot costs about as much as this many uses of it save.
_USES_THAT_PAY = 256


class Guard(Protocol):
    def holds(self) -> bool: ...

    def add_to(self, snapshot: "Snapshot") -> None:
        """Adds enough checks to `snapshot` that, as long as they all pass, `holds` is true."""


class Snapshot:
    """Collects `checks`, which all pass only if nothing that `guards` look at has changed."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.checks: list[Callable[[], object]] = []
        self._dicts: set[int] = set()
        # The ids of the tensors that the checks keep alive.
        self.tensors: set[int] = set()
        for guard in guards:
            guard.add_to(self)

    def add_dicts(self, tables: Sequence[dict[Any, Any]]) -> None:
        if new := {id(table): table for table in tables if id(table) not in self._dicts}:
            self._dicts.update(new)
            versions = extension.versions_of(watched := tuple(new.values()))
            self.checks.append(lambda: extension.versions_of(watched) == versions)

    def add_empty_dicts(self, tables: Sequence[dict[Any, Any]]) -> None:
        if tables:
            self.checks.append(functools.partial(extension.are_empty, tuple(tables)))

    def add_classes(self, instances: tuple[object, ...], classes: tuple[type, ...]) -> None:
        if instances:
            self.checks.append(functools.partial(extension.types_are, instances, classes))

    def add_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Watches the metadata and the addresses of these very tensors, and keeps them alive."""
        self.tensors.update(map(id, tensors))
        dtensors = [each for each in tensors if isinstance(each, DTensor)]
        if dtensors:
            self.checks.append(internals.locals_guard(dtensors))
        data = tuple({id(each): each for each in internals.locals_of(tensors)}.values())
        # Only a DTensor's wrapper says whether it requires grad.
        watched = (*data, *dtensors) if torch.is_grad_enabled() else data
        self.checks.append(functools.partial(internals.metadata_guard(watched), *watched))
        addresses = internals.addresses_of(data)
        self.checks.append(lambda: internals.addresses_of(data) == addresses)

    def poll(self, check: Callable[[], bool]) -> None:
        """Has each call run `check`. This is for state that a snapshot cannot watch natively."""
        self.checks.append(check)


class Guards:
    """The guards of one program. Once they have held for some calls, a snapshot replaces them."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards
        self._checks: Sequence[Callable[[], object]] | None = None
        # The calls since a snapshot was last taken or dropped, and after how many to take the next.
        self._calls, self._patience = 0, 1
        self._tensors: set[int] = set()
        placed_parameters.watchers.add(self)

    def release(self, parameter: torch.Tensor) -> None:
        if self._checks is not None and id(parameter) in self._tensors:
            self._checks = [lambda: False]

    def hold(self) -> bool:
        self._calls += 1
        if self._checks is not None:
            for check in self._checks:
                if not check():
                    break
            else:
                return True
            # Some state changes in every step, as the parameters do under FSDP. So if the snapshot
            # did not pay for itself, wait twice as long before taking the next.
            self._patience = 1 if self._calls > _USES_THAT_PAY else 2 * self._patience
            self._checks, self._calls = None, 0
        if not all(guard.holds() for guard in self._guards):
            return False
        if self._calls >= self._patience:
            snapshot = Snapshot(self._guards)
            self._checks, self._tensors, self._calls = snapshot.checks, snapshot.tensors, 0
        return True
