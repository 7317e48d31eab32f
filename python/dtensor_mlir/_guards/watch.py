"""Finds which of many dicts have been written to, without looking at their items."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from .._runtime import extension
from .snapshots import Snapshot

Check = Callable[[], bool]

_BUSY = 2


class DictWatch:
    """Compares the versions of `tables`. At the first check, all count as written to."""

    def __init__(self, tables: Iterable[dict[Any, Any]]) -> None:
        self._tables = tuple(tables)
        self._accepted = b"\xff" * len(extension.versions_of(self._tables))
        # For each position, how many checks have found its dict written to.
        self._writes = collections.Counter[int]()

    def holds(self, accepts: Callable[[Iterable[int]], bool]) -> bool:
        """Whether no dict has been written to, or `accepts` allows the writes.

        `accepts` is given the positions of the dicts that have changed since it last returned True.
        """
        versions = extension.versions_of(self._tables)
        if versions != self._accepted:
            differ = map(
                operator.ne, *(memoryview(v).cast("Q") for v in (versions, self._accepted))
            )
            if not accepts(written := list(itertools.compress(itertools.count(), differ))):
                return False
            self._writes.update(written)
            self._accepted = versions
        return True

    def add_to(
        self, snapshot: Snapshot, judge: Check, check_for: Callable[[int], Check] | None = None
    ) -> None:
        """Has `snapshot` watch the dicts, and also poll `judge` if one changed since `holds`.

        Some dicts are written to in every step, as a script's globals are by its training loop. If
        `check_for` gives a check for a position, those are polled instead.
        """
        quiet = []
        for position, table in enumerate(self._tables):
            if check_for and self._writes[position] > _BUSY:
                snapshot.poll(check_for(position))
            else:
                quiet.append(table)
        snapshot.add_dicts(quiet)
        if extension.versions_of(self._tables) != self._accepted:
            snapshot.poll(judge)
