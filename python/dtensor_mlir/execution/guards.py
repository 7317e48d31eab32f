"""Tells whether the modules that a graph was traced from are still as they were."""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from ..capture.state import Table
from .tensors import signature


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _equal(old: Any, new: Any) -> bool:
    try:
        return old is new or bool(old == new)
    except (RuntimeError, ValueError):  # An array has taken the place of something else.
        return False


class StateGuard:
    """Watches modules' dicts. A tensor is read anew, so may give way to one of its kind."""

    def __init__(self, snapshots: Sequence[tuple[Table, Table]]) -> None:
        mixed = [pair for pair in snapshots if any(map(_is_tensor, pair[1].values()))]
        plain = [
            pair for pair in snapshots if pair[1] and not any(map(_is_tensor, pair[1].values()))
        ]
        self._empty = [now for now, then in snapshots if not then]
        self._plain, self._plain_then = [now for now, _ in plain], [then for _, then in plain]
        # Comparing these with == would compare tensors.
        self._mixed, self._keys = [now for now, _ in mixed], [list(then) for _, then in mixed]
        self._lengths = list(map(len, self._keys))
        self._values = [value for _, then in mixed for value in then.values()]
        self._kinds = self._describe(self._values)

    @staticmethod
    def _describe(values: Sequence[Any]) -> list[Hashable]:
        """Each tensor's signature, and the first one that it is tied to."""
        first: dict[int, int] = {}
        return [
            (signature(value), first.setdefault(id(value), index)) if _is_tensor(value) else None
            for index, value in enumerate(values)
        ]

    def _current(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._mixed))

    def holds(self) -> bool:
        if any(self._empty) or not _equal(self._plain_then, self._plain):
            return False
        if list(map(len, self._mixed)) != self._lengths:
            return False
        if all(map(operator.is_, self._current(), self._values)):
            return True
        values = list(self._current())
        if list(map(list, self._mixed)) != self._keys or self._describe(values) != self._kinds:
            return False
        pairs = zip(self._values, values, strict=True)
        if not all(_is_tensor(old) or _equal(old, new) for old, new in pairs):
            return False
        self._values = values
        return True
