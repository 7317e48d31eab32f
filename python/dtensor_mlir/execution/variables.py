"""Finds the Python state that traced code may have read, outside the modules' own dicts.

Code can only read what it names. So this starts from a function, or from each module's `forward`,
and follows the names in their code through globals, closures, classes and objects. It stays within
the user's own files and the packages that the model is defined in.
"""

import argparse
import dataclasses
import functools
import inspect
import itertools
import operator
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import nn

from .. import torch_internals

_MISSING = object()
_NEVER_FOLLOWED = {"torch", "builtins", __package__.partition(".")[0]}

# Those that code calls without naming them.
_IMPLICIT = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__bool__"}
_LARGEST_ARRAY = 2**16


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float | str | bytes) and repr(old) == repr(new))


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


@functools.cache
def _is_users(package: str) -> bool:
    """Whether it is neither installed nor part of Python."""
    installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    module = sys.modules.get(package)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return bool(path) and not path.startswith(installed) and package not in _NEVER_FOLLOWED


def _is_array(value: Any) -> bool:
    return _package(type(value)) == "numpy" and type(value).__name__ == "ndarray"


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container) if isinstance(container, list | set) else [container.tobytes()]


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_same, old, new)))


class _Slots(Mapping[str, Any]):
    """The attributes of an object that has no dict."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, _MISSING)

    def __iter__(self) -> Iterator[str]:
        members = (item for base in type(self._owner).__mro__ for item in vars(base).items())
        return (name for name, member in members if isinstance(member, MemberDescriptorType))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Search:
    def __init__(self, root: Any, runs_hooks: bool, arguments: Iterable[Any]) -> None:
        self._unhooked = None if runs_hooks else root
        self.variables: list[tuple[Mapping[str, Any], str]] = []
        self.cells: list[CellType] = []
        self.containers: list[Any] = []
        self._names, self._packages = set(_IMPLICIT), set[str]()
        # Each namespace, whether to watch it, and the names that have been looked up in it.
        self._namespaces: list[tuple[Mapping[str, Any], bool, set[str]]] = []
        self.seen: dict[int, Any] = {}
        self._pending = [root]
        self._own(root.__func__ if isinstance(root, MethodType) else inspect.unwrap(root))
        self._add_roots(torch_internals.users_global_hooks())
        self._pending += arguments
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for namespace, is_watched, done in self._namespaces:
                for name in self._names.intersection(namespace) - done:
                    done.add(name)
                    self.variables += [(namespace, name)] * is_watched
                    self._pending.append(namespace[name])

    def _own(self, value: Any) -> None:
        self._packages |= {_package(value)} - _NEVER_FOLLOWED

    def _follows(self, value: Any) -> bool:
        return (package := _package(value)) in self._packages or _is_users(package)

    def _add_roots(self, roots: Iterable[Any]) -> None:
        for root in roots:
            self._own(root.func if isinstance(root, functools.partial) else root)
            self._pending.append(root)

    def _visit(self, value: Any) -> None:
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, nn.Module):
            # StateGuard watches the module's own dict.
            self._own(type(value))
            self._namespaces.append((vars(value), False, set()))
            self._pending += [type(value), *value.children()]
            for hooks in torch_internals.module_tables(value)[4:] * (value is not self._unhooked):
                self._add_roots(hooks.values())
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif _is_array(value):
            self.containers += [value] * (value.nbytes <= _LARGEST_ARRAY)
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
            if self._follows(value):
                self._namespaces.append((vars(value), True, set()))
            self._pending += getattr(value, "__bases__", ())
        elif (
            self._follows(type(value))
            or isinstance(value, SimpleNamespace | argparse.Namespace)
            or dataclasses.is_dataclass(value)
        ):
            self._namespaces.append((getattr(value, "__dict__", _Slots(value)), True, set()))
            self._pending.append(type(value))

    def _visit_function(self, function: FunctionType) -> None:
        if not self._follows(function):
            return
        self._names.update(_names(function.__code__))
        named = function.__globals__.keys() & _names(function.__code__)
        self.variables += [(function.__globals__, name) for name in named]
        self.cells += function.__closure__ or ()
        self._pending += [function.__globals__[name] for name in named]
        self._pending += map(_contents, function.__closure__ or ())
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]


class VariableGuard:
    """Made before tracing. `runs_hooks` says whether those of `root` itself are traced.

    `arguments` are those that the call does not take apart, such as functions.
    """

    def __init__(
        self, root: Callable[..., Any], runs_hooks: bool, arguments: Iterable[Any]
    ) -> None:
        search = _Search(root, runs_hooks, arguments)
        unique = {(id(table), name): (table, name) for table, name in search.variables}
        self._tables = [table for table, _ in unique.values()]
        self._getters = [table.get for table in self._tables]
        self._names = [name for _, name in unique.values()]
        self._cells, self._containers = search.cells, search.containers
        self._values, self._contents = self._current(), list(map(_items, self._containers))
        self._is_spent = False
        self._reached = set(search.seen)

    def reaches(self, value: Any) -> bool:
        """Whether the code can get at `value` by name. Ask this before tracing."""
        return id(value) in self._reached

    def changed(self) -> list[Any]:
        """What they hold now, and did not before tracing."""
        before = set(map(id, itertools.chain(self._values, *self._contents)))
        now = itertools.chain(self._current(), *map(_items, self._containers))
        return [value for value in now if id(value) not in before]

    def rewind(self) -> None:
        """Takes back what an attempt at tracing has changed, as the next will do it again."""
        for table, name, old in zip(self._tables, self._names, self._values, strict=False):
            if isinstance(table, dict) and table.get(name) is not old:
                table[name] = old
        for cell, old in zip(self._cells, self._values[len(self._names) :], strict=True):
            if old is not _MISSING:
                cell.cell_contents = old
        for container, old in zip(self._containers, self._contents, strict=True):
            if _is_array(container) or _are_same(old, _items(container)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(old, old[len(old) // 2 :], strict=False):
                    container[key] = value
            else:
                (container.extend if isinstance(container, list) else container.update)(old)

    def settle(self) -> None:
        """After tracing. Appending to a list is a side effect, which later calls do without.

        They could not do without any other change, so then they need a trace of their own.
        """
        for index, container in enumerate(self._containers):
            old = self._contents[index]
            if isinstance(container, list) and _are_same(old, container[: len(old)]):
                self._contents[index] = list(container)
        self._is_spent = not self.holds()

    def _current(self) -> list[Any]:
        return [*map(operator.call, self._getters, self._names), *map(_contents, self._cells)]

    def holds(self) -> bool:
        return (
            not self._is_spent
            and _are_same(self._values, self._current())
            and all(map(_are_same, self._contents, map(_items, self._containers)))
        )
