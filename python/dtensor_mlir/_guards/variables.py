"""Tells whether the places that traced code has read still hold what they held."""

import collections
import operator
from collections.abc import Iterable, Sequence

from .._runtime import extension
from .._tracing.recording.log import Read, Recording
from .._tracing.recording.places import Contents, Item, same
from ..errors import Error
from .snapshots import Snapshot
from .watch import DictWatch


class Values:
    """What some places hold when this is made."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = reads
        places = [each.place for each in reads]
        self._values = tuple(place.get() for place in places)
        self._getters = [place.ask for place in places]

    def changed(self) -> Read | None:
        pairs = zip(self.reads, self._values, strict=True)
        return next((read for read, old in pairs if not same(old, read.place.get())), None)

    def require_unchanged(self) -> None:
        """For the places that a backward reads, if this was made in its forward."""
        if read := self.changed():
            raise Error(
                f"{read.culprit.source}: the backward reads {read.place.name}, which has changed "
                "since the forward; change it after backward(), or read it in the forward"
            )

    def holds(self) -> bool:
        try:
            return same(self._values, tuple(map(operator.call, self._getters)))
        except Exception:  # A place is absent, such as the cell of a deleted variable.
            return self.changed() is None


def _dict_with_version(read: Read) -> dict[object, object] | None:
    """The dict whose version changes whenever the place does, if there is one."""
    if isinstance(place := read.place, Item):
        return place.table
    if isinstance(place, Contents) and isinstance(table := place.container, dict):
        # An OrderedDict can change its order and keep its version.
        return None if isinstance(table, collections.OrderedDict) and len(table) > 1 else table
    return None


class VariableGuard:
    """Checks the globals, attributes and containers in a `Recording`, from the time it is made.

    A trace that has changed any of those is spent: it stands for no later call.
    """

    def __init__(self, recording: Recording) -> None:
        self._change = recording.changes[0] if recording.changes else None
        by_dict: dict[int, list[Read]] = collections.defaultdict(list)
        tables, others = {}, []
        for read in recording.reads.values():
            if (table := _dict_with_version(read)) is None:
                others.append(read)
            else:
                tables[id(table)] = table
                by_dict[id(table)].append(read)
        self._polled = [Values(others)] if others else []
        self._in_dicts = list(map(Values, by_dict.values()))
        self._watch = DictWatch(tables.values())
        self._instances = tuple(recording.instances.values())
        self._classes = tuple(map(type, self._instances))

    def changed(self) -> Read | None:
        """A place for which the guard fails, if there is one."""
        if self._change:
            return Read(self._change.place, self._change.culprit)
        return next(filter(None, map(Values.changed, [*self._in_dicts, *self._polled])), None)

    def _accepts(self, written: Iterable[int]) -> bool:
        return all(self._in_dicts[position].holds() for position in written)

    def holds(self) -> bool:
        return (
            not self._change
            and self._watch.holds(self._accepts)
            and all(map(Values.holds, self._polled))
            and extension.types_are(self._instances, self._classes)
        )

    def add_to(self, snapshot: Snapshot) -> None:
        self._watch.add_to(snapshot, self.holds, lambda at: self._in_dicts[at].holds)
        for each in self._polled:
            snapshot.poll(each.holds)
        snapshot.add_classes(self._instances, self._classes)
