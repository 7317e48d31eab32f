"""Tells whether the modules that a graph was traced from are still as they were."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch

from .._core.growing import ordinary_type
from .._core.trees import fingerprint
from .._tracing.arguments import Slot
from .._tracing.state import Table
from .signatures import kind, signature
from .snapshots import Snapshot
from .watch import DictWatch

# Stands in for a traced tensor that must not be kept alive.
_RELEASED = torch.empty(0, device="meta")


def _ties(tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
    """For each tensor, the position of its first occurrence: (0, 1, 0) for [a, b, a]."""
    first: dict[int, int] = {}
    return tuple(map(first.setdefault, map(id, tensors), itertools.count()))


class _Traced:
    """The items of one dict as tracing saw them: those whose names are in `read`, or else all."""

    def __init__(
        self, table: Table, then: Table, read: set[str] | None, resizable: set[str]
    ) -> None:
        self.table, self._read, self._resizable = table, read, resizable
        self.traced = self._relevant(then)
        self._signatures = {
            key: self._signature(key, value)
            for key, value in self.traced.items()
            if isinstance(value, torch.Tensor)
        }
        self.tensor_keys = list(self._signatures)

    def _relevant(self, items: Table) -> Table:
        if self._read is None:
            return dict(items)
        return {key: items[key] for key in sorted(self._read & items.keys())}

    def _signature(self, key: Any, tensor: torch.Tensor) -> Hashable:
        return ordinary_type(tensor), kind(tensor) if key in self._resizable else signature(tensor)

    def _serves(self, key: Any, value: Any) -> bool:
        if value is self.traced[key]:
            return True
        if key in self._signatures:
            return (
                isinstance(value, torch.Tensor)
                and self._signature(key, value) == self._signatures[key]
            )
        return fingerprint(value) == fingerprint(self.traced[key])

    def holds(self) -> bool:
        new = self._relevant(self.table)
        if list(new) != list(self.traced) or not all(map(self._serves, new, new.values())):
            return False
        # Remember the new tensors, so that the ones they replaced are not kept alive.
        self.traced.update({key: new[key] for key in self.tensor_keys})
        self.release_tensors()
        return True

    def release_tensors(self) -> None:
        """Forgets parameters, which may be replaced while the program is idle, and caches.

        A cache grows in place only if nothing holds it.
        """
        for key in self.tensor_keys:
            if key in self._resizable or isinstance(self.traced[key], torch.nn.Parameter):
                self.traced[key] = _RELEASED

    def has_substitutes(self) -> bool:
        """Whether an object has been replaced by an equal one.

        `VariableGuard` watches only the contents of the original, so each call must compare the
        replacement with the original.
        """
        return any(
            self.table[key] is not old and not isinstance(old, torch.Tensor | Number | str)
            for key, old in self.traced.items()
        )


class StateGuard:
    """Checks the dicts in which modules keep their attributes, parameters, children and hooks.

    `snapshots` pairs each dict with a copy from before tracing. A tensor may be replaced by another
    with the same signature, since each call looks it up again. A tensor in `resizable` may have
    other sizes too. If `names_read` has an entry for the `id` of a dict, only those keys matter.
    """

    def __init__(
        self,
        snapshots: Sequence[tuple[Table, Table]],
        names_read: Mapping[int, set[str]],
        resizable: Sequence[Slot],
    ) -> None:
        free: dict[int, set[str]] = {}
        for table, key in resizable:
            free.setdefault(id(table), set()).add(key)
        # Most of the dicts are for hooks and are empty, which is quicker to test than a version.
        self._empty = [table for table, then in snapshots if not then]
        self._filled = [
            _Traced(table, then, names_read.get(id(table)), free.get(id(table), set()))
            for table, then in snapshots
            if then
        ]
        self._watch = DictWatch(each.table for each in self._filled)
        self._polled: set[_Traced] = set()
        self._slots = [(each.table, key) for each in self._filled for key in each.tensor_keys]
        self._ties = _ties(each.traced[key] for each in self._filled for key in each.tensor_keys)
        for each in self._filled:
            each.release_tensors()

    def _accepts(self, written: Iterable[int]) -> bool:
        tables = [self._filled[position] for position in written]
        if not all(map(_Traced.holds, tables)):
            return False
        self._polled = self._polled.difference(tables).union(
            filter(_Traced.has_substitutes, tables)
        )
        if not any(each.tensor_keys for each in tables):
            return True
        return _ties([table[key] for table, key in self._slots]) == self._ties

    def holds(self) -> bool:
        return (
            not any(self._empty)
            and self._watch.holds(self._accepts)
            and (not self._polled or all(map(_Traced.holds, self._polled)))
        )

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.add_empty_dicts(self._empty)
        self._watch.add_to(snapshot, self.holds)
        for each in self._polled:
            snapshot.poll(each.holds)
