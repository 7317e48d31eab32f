"""Finds the Python state that traced code may have read, outside the modules' own dicts.

Code can only read what it names. So this starts from a function, or from each module's `forward`,
and follows the names in their code through globals, closures, classes and objects. It stays within
the packages that the model is defined in.
"""

import argparse
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

_MISSING = object()
_NEVER_FOLLOWED = {"torch", "builtins", __package__.partition(".")[0]}


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float | str) and repr(old) == repr(new))


def _names(code: CodeType) -> Iterator[str]:
    """Strings count too, for `getattr` and for keys."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _items(container: list[Any] | dict[Any, Any] | set[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _Search:
    def __init__(self, root: Any) -> None:
        self.variables: list[tuple[Mapping[str, Any], str]] = []
        self.cells: list[CellType] = []
        self.containers: list[Any] = []
        self._names, self._packages = {"forward"}, set[str]()
        # Each namespace, whether to watch it, and the names that have been looked up in it.
        self._namespaces: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        self._seen: dict[int, Any] = {}
        self._pending = [root]
        self._own(root.__func__ if isinstance(root, MethodType) else inspect.unwrap(root))
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for namespace, is_watched, done in self._namespaces:
                for name in (self._names & namespace.keys()) - done:
                    done.add(name)
                    self.variables += [(namespace, name)] * is_watched
                    self._pending.append(namespace[name])

    def _own(self, value: Any) -> None:
        self._packages |= {_package(value)} - _NEVER_FOLLOWED

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            # StateGuard watches the module's own dict.
            self._own(type(value))
            self._namespaces.append((vars(value), False, set()))
            self._pending += [type(value), *value.children()]
        elif isinstance(value, list | dict | set | tuple):
            self.containers += [value] * (not isinstance(value, tuple))
            self._pending += value if isinstance(value, tuple) else _items(value)
        elif isinstance(value, MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type | ModuleType):
            if _package(value) in self._packages:
                self._namespaces.append((vars(value), True, set()))
            self._pending += getattr(value, "__bases__", ())
        elif hasattr(value, "__dict__") and (
            _package(type(value)) in self._packages
            or isinstance(value, SimpleNamespace | argparse.Namespace)
            or dataclasses.is_dataclass(value)
        ):
            self._namespaces.append((vars(value), True, set()))
            self._pending.append(type(value))

    def _visit_function(self, function: FunctionType) -> None:
        if _package(function) not in self._packages:
            return
        self._names.update(_names(function.__code__))
        named = function.__globals__.keys() & _names(function.__code__)
        self.variables += [(function.__globals__, name) for name in named]
        self.cells += function.__closure__ or ()
        self._pending += [function.__globals__[name] for name in named]
        self._pending += map(_contents, function.__closure__ or ())


class VariableGuard:
    """Made before tracing, so that a variable that the code itself changes is never stale."""

    def __init__(self, root: Callable[..., Any]) -> None:
        search = _Search(root)
        unique = {(id(table), name): (table, name) for table, name in search.variables}
        self._getters = [table.get for table, _ in unique.values()]
        self._names = [name for _, name in unique.values()]
        self._cells, self._containers = search.cells, search.containers
        self._values = self._current()
        self._contents: list[list[Any]] = []

    def settle(self) -> None:
        """After tracing: what it appended to a list is a side effect, which is not repeated."""
        self._contents = list(map(_items, self._containers))

    def _current(self) -> list[Any]:
        return [*map(operator.call, self._getters, self._names), *map(_contents, self._cells)]

    def holds(self) -> bool:
        pairs = zip(
            [self._values, *self._contents],
            [self._current(), *map(_items, self._containers)],
            strict=True,
        )
        return all(
            len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_same, old, new)))
            for old, new in pairs
        )
