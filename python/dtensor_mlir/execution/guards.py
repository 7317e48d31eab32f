"""Tells whether the modules that a graph was traced from are still as they were."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..capture.arguments import Slot
from ..capture.state import Table
from .tensors import kind, signature


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _equal(old: Any, new: Any) -> bool:
    try:
        return old is new or bool(old == new)
    except (RuntimeError, ValueError):  # An array has taken the place of something else.
        return False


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
        self._tables, self._names_read = [now for now, _ in snapshots], names_read
        self._resizable = {(id(table), key) for table, key in resizable}
        contents = [then for _, then in snapshots]
        self._traced = self._describe(contents)
        self._remember(contents)

    def _describe(self, contents: Sequence[Table]) -> list[tuple[Any, ...]]:
        """What matters: of a tensor, its signature and the first one that it is tied to."""
        first: dict[int, int] = {}
        found: list[tuple[Any, ...]] = []
        for table, items in zip(self._tables, contents, strict=True):
            read = self._names_read.get(id(table))
            for key in items if read is None else sorted(read & items.keys()):
                if _is_tensor(value := items[key]):
                    describe = kind if (id(table), key) in self._resizable else signature
                    value = describe(value), first.setdefault(id(value), len(found))
                found.append((id(table), key, type(value), value))
        return found

    def _remember(self, contents: Sequence[Table]) -> None:
        """Lets later calls see quickly that nothing at all has changed."""
        pairs = list(zip(self._tables, contents, strict=True))
        self._empty = [now for now, then in pairs if not then]
        self._filled = [now for now, then in pairs if then]
        self._lengths = [len(then) for then in contents if then]
        self._values = [value for then in contents for value in then.values()]

    def holds(self) -> bool:
        values = itertools.chain.from_iterable(map(dict.values, self._filled))
        if (
            not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(operator.is_, values, self._values))
        ):
            return True
        if not _equal(self._traced, self._describe(self._tables)):
            return False
        self._remember([dict(table) for table in self._tables])
        return True
