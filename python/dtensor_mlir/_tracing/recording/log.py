"""The log of the places that traced code has read and written, and how to take the writes back."""

import contextlib
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint

from ...errors import Source, is_library
from ..context import TraceContext
from ..refusals import Culprit, culprit_here, not_compilable
from .holding import holds_traced
from .places import MISSING, Item, Place, same
from .purity import Code, kind_of, kind_of_file


class Read(NamedTuple):
    place: Place
    culprit: Culprit


class Change(NamedTuple):
    """A place that the code has left with another value than it had."""

    place: Place
    old: Any
    new: Any
    culprit: Culprit


def undo(changes: Sequence[Change]) -> None:
    for place, old, _, _ in reversed(changes):
        if not same(place.get(), old):
            place.put(old)


def redo(changes: Sequence[Change]) -> None:
    for place, _, new, _ in changes:
        if not same(place.get(), new):
            place.put(new)


@dataclass
class Recording:
    """What a trace has read and changed.

    Attributes:
        reads: the places to guard. A place that is written counts too, since whether the write
            changes it depends on what it held.
        instances: by `id`, the objects whose classes matter.
        shared: the `id` of each container in the arguments that the code also found in a place.
        backward_reads: the places that must not change between a call and its backward.
        changes: the lasting effects of the forward, which have been taken back.
        backward_changes: those of the backward.
        assignments: the changes to modules' attributes, which every call repeats.
    """

    reads: dict[Hashable, Read] = field(default_factory=dict)
    instances: dict[int, Any] = field(default_factory=dict)
    shared: set[int] = field(default_factory=set)
    backward_reads: dict[Hashable, Read] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    backward_changes: list[Change] = field(default_factory=list)
    assignments: list[Change] = field(default_factory=list)


def _frames_to_user() -> Iterator[FrameType]:
    """The running frames from the innermost on, up to and including the user's own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        yield frame
        if kind_of(frame.f_code) is Code.RECORDED and not is_library(frame.f_code.co_filename):
            return


def culprit() -> Culprit:
    """As `culprit_here`, but never a line of the standard library."""
    found = culprit_here()
    if kind_of_file(found.source.file) is Code.RECORDED:
        return found
    *_, frame = _frames_to_user()
    return found._replace(source=Source(frame.f_code.co_filename, frame.f_lineno, 1))


def called_by_user(name: str) -> str:
    """The function of the standard library that has led to a call of `name`, or else `name`."""
    for frame in _frames_to_user():
        if kind_of(frame.f_code) is Code.AS_ITS_CALLER:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
    return name.removeprefix("builtins.")


def _is_recomputing() -> bool:
    """Whether a checkpoint is running its forward again, which must give what it gave before."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename == checkpoint.__file__ for frame, _ in frames)


class Log:
    """Fills a `Recording`. A place is known by a key, which is the same whenever it is touched."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self.recording = Recording()
        # The keys of the places that may hold something that the code has made.
        self._written: set[Hashable] = set()
        # The first write to each place, with the value that it replaced.
        self._forward_writes: dict[Hashable, Change] = {}
        self._backward_writes: dict[Hashable, Change] = {}
        self._assignments: dict[Hashable, Change] = {}
        self._guarded_by_state: set[int] = set()
        self._restored_by_state: set[int] = set()

    def leave_to_state(self, guarded: Iterable[object], restored: Iterable[object]) -> None:
        """From here on `State` sees to a module's dicts: it guards all, and restores some."""
        self._guarded_by_state.update(map(id, guarded))
        self._restored_by_state.update(map(id, restored))

    def was_written(self, tables: Iterable[object]) -> bool:
        """Whether the forward has written to one of `tables`."""
        written = {id(each.place[0]) for each in self._forward_writes.values()}
        return not written.isdisjoint(map(id, tables))

    def _log(self, key: Hashable, place: Place, is_attribute: bool = False) -> None:
        reads = self.recording.reads
        if key not in reads and id(place[0]) not in self._guarded_by_state:
            reads[key] = Read(place, culprit())
        if self._context.in_backward and key not in self.recording.backward_reads:
            self._log_in_backward(key, place, is_attribute)

    def _log_in_backward(self, key: Hashable, place: Place, is_attribute: bool) -> None:
        """The backward is traced with the forward, but on one device it would read later."""
        value = place.get()
        is_code = callable(value) or isinstance(value, ModuleType | CodeType | torch.dtype)
        if value is MISSING or is_code or _is_recomputing():
            return
        is_setting = is_attribute and isinstance(value, int | float | str | tuple | None)
        if self._context.has_eager_fallback and (is_setting or key in self._written):
            raise not_compilable(
                f"the backward reads {place.name}, which may change after the forward; read "
                "it in the forward, and pass it on"
            )
        if key not in self._written:
            self.recording.backward_reads[key] = Read(place, culprit())

    def _log_write(self, key: Hashable, place: Place) -> None:
        self._written.add(key)
        writes = self._backward_writes if self._context.in_backward else self._forward_writes
        if id(place[0]) in self._restored_by_state:
            writes = self._assignments
        if key not in writes:
            writes[key] = Change(place, place.get(), MISSING, culprit())

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Takes back all writes. The enclosed code must have `State` restore the modules."""
        changes = [each._replace(new=each.place.get()) for each in self._assignments.values()]
        self._assignments.clear()
        self.recording.assignments = [
            each
            for each in changes
            if isinstance(each.place, Item)
            and not (same(each.old, each.new) or holds_traced((each.old, each.new)))
        ]
        del changes
        yield
        self.recording.backward_changes = _take_back(self._backward_writes)
        self.recording.changes = _take_back(self._forward_writes)


def _take_back(writes: dict[Hashable, Change]) -> list[Change]:
    changes = [each._replace(new=each.place.get()) for each in writes.values()]
    writes.clear()
    undo(changes)
    return [each for each in changes if not same(each.place.get(), each.new)]
