"""Tells whether the modules that a graph was traced from are still as they were."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..capture.arguments import Slot
from ..capture.state import Table
from ..operands import ties
from .tensors import kind, signature
from .watch import DictWatch


def _equal(old: Any, new: Any) -> bool:
    try:
        return old is new or bool(old == new)
    except (RuntimeError, ValueError):  # An array has taken the place of something else.
        return False


class _Traced:
    """What tracing saw of one dict: those of its items that were `read`, or all."""

    def __init__(
        self, table: Table, then: Table, read: set[str] | None, resizable: set[str]
    ) -> None:
        self.table, self._read, self._resizable = table, read, resizable
        self.accepted = self._relevant(then)
        self._description = self._describe(self.accepted)
        self.tensor_keys = [k for k, v in self.accepted.items() if isinstance(v, torch.Tensor)]

    def _relevant(self, items: Table) -> Table:
        if self._read is None:
            return dict(items)
        return {key: items[key] for key in sorted(self._read & items.keys())}

    def _describe(self, items: Table) -> list[tuple[Any, ...]]:
        return [(key, type(value), self._essence(key, value)) for key, value in items.items()]

    def _essence(self, key: Any, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return kind(value) if key in self._resizable else signature(value)

    def holds(self) -> bool:
        old, new = self.accepted, self._relevant(self.table)
        if list(old) == list(new) and all(map(operator.is_, old.values(), new.values())):
            return True
        if not _equal(self._description, self._describe(new)):
            return False
        self.accepted = new
        return True


class StateGuard:
    """Watches modules' dicts. A tensor is read anew, so may give way to one of its kind.

    Those in `resizable` may have other sizes too. In a dict that `names_read` has, by its
    identity, only those names matter.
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
        # Most are hooks' dicts, and emptiness is quicker to test than a version.
        self._empty = [table for table, then in snapshots if not then]
        self._filled = [
            _Traced(table, then, names_read.get(id(table)), free.get(id(table), set()))
            for table, then in snapshots
            if then
        ]
        self._watch = DictWatch(each.table for each in self._filled)
        self._slots = [(each.table, key) for each in self._filled for key in each.tensor_keys]
        self._ties = ties(each.accepted[key] for each in self._filled for key in each.tensor_keys)

    def _accepts(self, written: Iterable[int]) -> bool:
        tables = [self._filled[position] for position in written]
        if not all(map(_Traced.holds, tables)):
            return False
        if not any(each.tensor_keys for each in tables):
            return True
        return ties([table[key] for table, key in self._slots]) == self._ties

    def holds(self) -> bool:
        return not any(self._empty) and self._watch.holds(self._accepts)
