"""Remembers which calls of a module cannot be compiled, so that they are not traced again.

Running eagerly is right for any call. So a verdict needs no exact guards, and looks only at what is
cheap to compare and often decides whether a module compiles.
"""

import collections
import itertools
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from .._core import module_internals
from .._core.layouts import Layout
from .._guards.operands import Operands
from .._ranks.world import World
from .._tracing.refusals import NotCompilable
from ..errors import Source

# After this many verdicts that differ only in sizes, the next holds for other sizes too.
_SIZES_TRIED = 1
# After this many verdicts, the next holds whatever the modules' state.
_STATES_TRIED = 8
# Compiling does not pay if guards fail in this many calls in a row,
_FAILURES_IN_A_ROW = 5
# or this many times within this many calls.
_FAILURES, _CALLS = 8, 256


class Refusal(NamedTuple):
    """A `NotCompilable` that can be sent to other ranks.

    `module` is the culprit's path below the module that was called, or None if that is not known.
    """

    module: str | None
    source: Source
    reason: str

    @staticmethod
    def of(error: NotCompilable, root: nn.Module) -> "Refusal":
        source, culprit = error.culprit
        path = next((path for path, each in root.named_modules() if each is culprit), None)
        return Refusal(path, source, error.reason)


class Verdict(NamedTuple):
    """The ranks' decision that a call runs eagerly."""

    refusal: Refusal
    # The layouts of the plain arguments that are local shards, by position.
    shards: dict[int, Layout]
    world: World


class _Switches:
    """The state of some modules: their flags such as `training`, their hooks and their children."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(map(module_internals.module_tables, root.modules()))
        flags = [(m.attributes, k) for m in modules for k, v in m.attributes.items() if _is_flag(v)]
        self._tables, self._keys = [table for table, _ in flags], [key for _, key in flags]
        self._children = [m.children for m in modules if m.children]
        self._hooks = [
            table
            for m in modules
            for table in (m.pre_hooks, m.hooks, m.backward_pre_hooks, m.backward_hooks)
        ]
        self._then = self._now()

    def _now(self) -> object:
        children = itertools.chain.from_iterable(map(dict.values, self._children))
        flags = map(dict.get, self._tables, self._keys)
        return list(map(id, itertools.chain(flags, children))), list(map(len, self._hooks))

    def are_unchanged(self) -> bool:
        return self._now() == self._then


def _is_flag(value: object) -> bool:
    return type(value) is bool


def _sizes(operands: Operands, exactly: bool) -> Hashable:
    """The call's sizes, or only which of them are 1, as that tells decoding from a prompt."""
    shapes = (tensor.shape for tensor in operands.distinct)
    sizes = itertools.chain(*shapes, operands.numbers)
    return tuple(sizes if exactly else (size == 1 for size in sizes))


class _Known(NamedTuple):
    verdict: Verdict
    # None if the verdict holds for any state and any sizes.
    switches: _Switches | None
    is_exact: bool
    sizes: Hashable


class Verdicts:
    """The verdicts on calls whose arguments differ only in sizes and integers."""

    def __init__(self) -> None:
        self._known: list[_Known] = []
        # The numbers of the last calls that compiled because guards had failed.
        self._failures: collections.deque[int] = collections.deque(maxlen=_FAILURES)

    def find(self, operands: Operands) -> Verdict | None:
        for verdict, switches, is_exact, sizes in reversed(self._known):
            if not switches or (sizes == _sizes(operands, is_exact) and switches.are_unchanged()):
                return verdict
        return None

    def add(self, verdict: Verdict, module: nn.Module, operands: Operands) -> None:
        if self.find(operands) == verdict:
            return
        alike = sum(bool(each.switches and each.switches.are_unchanged()) for each in self._known)
        switches = _Switches(module) if len(self._known) < _STATES_TRIED else None
        is_exact = alike < _SIZES_TRIED and not self._are_failures_frequent()
        self._known.append(_Known(verdict, switches, is_exact, _sizes(operands, is_exact)))
        self._failures.clear()

    def note_failed_guards(self, call: int) -> bool:
        """Counts a failure in the call of this number. Says if compiling has ceased to pay."""
        self._failures.append(call)
        return self._are_failures_frequent()

    def _are_failures_frequent(self) -> bool:
        calls, row = self._failures, _FAILURES_IN_A_ROW
        if len(calls) >= row and calls[-1] - calls[-row] < row:
            return True
        return len(calls) == _FAILURES and calls[-1] - calls[0] < _CALLS
