"""Puts traced tensors in place of the modules' real ones, and records what the code changes."""

import collections
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._core import floats, module_internals, trees
from .._core.placed_parameters import was_placed
from .._plans import matching
from ..errors import is_library
from .arguments import Slot
from .lifting import Lifter
from .tensors import Traced

Table = dict[Any, Any]
DELETED = object()


class State:
    """The modules that the traced code has called, and its reads and writes of their attributes."""

    def __init__(self, lifter: Lifter) -> None:
        self._lifter = lifter
        self.paths: dict[nn.Module, str] = {}
        # Each dict of each module, with its contents from before tracing.
        self.snapshots: list[tuple[Table, Table]] = []
        self._tables: list[tuple[str, Table, Table]] = []
        self._stand_ins: dict[tuple[int, str], Any] = {}
        # The attribute names that have been looked up, by the `id` of the module's `__dict__`.
        self._read: dict[int, set[str]] = collections.defaultdict(set)
        # The attributes that were assigned. One that got its old value counts too, since in a later
        # call the same assignment may change it.
        self._written: set[tuple[int, str]] = set()
        # By the `id` of a module's `__dict__`: its floats that may vary, which have other guards.
        self._varying: dict[int, set[str]] = collections.defaultdict(set)
        # By that `id` and a name, the path and the value of each tensor that can have no stand-in.
        self._unfit: dict[tuple[int, str], tuple[str, torch.Tensor]] = {}

    def noting_reads(self, get: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `nn.Module.__getattribute__`, to record which attributes the code looks up."""

        def read(module: nn.Module, name: str) -> Any:
            # A read of `__dict__` could see any attribute, but PyTorch does it only to find
            # parameters.
            if name != "__dict__" or not is_library(sys._getframe(1).f_code.co_filename):
                owner = id(object.__getattribute__(module, "__dict__"))
                self._read[owner].add(name)
                if (owner, name) in self._unfit and self._lifter.context.is_current():
                    path, tensor = self._unfit[owner, name]
                    self._lifter.require_plain(tensor, path)
            return get(module, name)

        return read

    def noting_writes(self, put: Callable[..., None]) -> Callable[..., None]:
        """Wraps `nn.Module.__setattr__`, to record which attributes the code assigns."""

        def write(module: nn.Module, name: str, value: Any) -> None:
            table = vars(module)
            self._written.add((id(table), name))
            is_float = all(floats.is_float_type(type(each)) for each in (table.get(name), value))
            if is_float and name in self._read[id(table)] and module in self.paths:
                self._lifter.expect_float(matching.join(self.paths[module], name), value)
            put(module, name, value)

        return write

    def names_read(self) -> dict[int, set[str]]:
        """The names that were read, by the `id` of each module's `__dict__`.

        A module is left out if the code may have read attributes in a way that we cannot see.
        """
        return {
            id(vars(module)): names - self._varying[id(vars(module))]
            for module in self.paths
            if "__dict__" not in (names := self._read[id(vars(module))])
            and type(module).__getattribute__ is nn.Module.__getattribute__
        }

    def adopt(self, root: nn.Module, path: str | None = None) -> None:
        """Replaces the tensors in and below `root` by stand-ins, unless that has been done."""
        if root in self.paths:
            return
        if path is None:
            path, taken = type(root).__name__, set(self.paths.values())
            if path in taken:
                path += f"_{len(self.paths)}"
        modules = list(root.named_modules(prefix=path, remove_duplicate=False))
        tensors = []
        for below, module in modules:
            tables = module_internals.module_tables(module)
            for table in (tables.parameters, tables.buffers, tables.attributes):
                for key, value in table.items():
                    if not isinstance(value, torch.Tensor):
                        continue
                    if self._lifter.obstacle(value):
                        self._unfit[id(vars(module)), key] = matching.join(below, key), value
                    else:
                        is_parameter = table is tables.parameters or was_placed(module, key)
                        tensors.append(
                            (matching.join(below, key), Slot(table, key), value, is_parameter)
                        )
            if module not in self.paths:
                self.paths[module] = below
                copies = [(table, dict(table)) for table in tables]
                self.snapshots += copies
                self._tables += [(below, *copy) for copy in copies[:3]]
                self._adopt_floats(tables.attributes, below)
        for name, slot, tensor, is_parameter in tensors:
            self.stand_in(*slot, self._lifter.state_tensor(tensor, name, slot, is_parameter))

    def _adopt_floats(self, table: Table, path: str) -> None:
        for key, value in list(table.items()):
            if floats.is_float_type(type(value)):
                name, slot = matching.join(path, key), Slot(table, key)
                if (number := self._lifter.float_attribute(name, slot, value)) is not None:
                    self._varying[id(table)].add(key)
                    self.stand_in(table, key, number)

    def stand_in(self, table: Table, key: str, value: Any) -> None:
        table[key] = self._stand_ins[id(table), key] = value

    def _changes(self) -> Iterator[tuple[str, Slot, Table]]:
        for path, table, before in self._tables:
            for key, value in list(table.items()):
                if value is not before.get(key, DELETED) or (id(table), key) in self._written:
                    yield matching.join(path, key), Slot(table, key), before

    def _is_stand_in(self, slot: Slot) -> bool:
        return self._stand_ins.get((id(slot.table), slot.key), self) is slot.table[slot.key]

    def was_assigned(self) -> bool:
        """Whether the code has set an attribute of a module so far."""
        return bool(self._written) and bool(self.assigned() or self.assigned_plainly())

    def assigned(self) -> list[tuple[str, Slot, Any]]:
        """The attributes that the code set to a value that contains a traced tensor."""
        return [
            (name, slot, slot.table[slot.key])
            for name, slot, _ in self._changes()
            if not self._is_stand_in(slot)
            and any(isinstance(t, Traced) for t in trees.tensors(slot.table[slot.key]))
        ]

    def assigned_plainly(self) -> list[tuple[str, Slot, Any]]:
        """The attributes that the code deleted, or set to a value that contains no tensor."""
        deleted = [
            (matching.join(path, key), Slot(table, key), DELETED)
            for path, table, before in self._tables
            for key in before
            if key not in table
        ]
        return deleted + [
            (name, slot, slot.table[slot.key])
            for name, slot, _ in self._changes()
            if not self._is_stand_in(slot) and not trees.tensors(slot.table[slot.key])
        ]

    def restore(self, everything: bool) -> None:
        """Removes the stand-ins and undoes the assignments that each call will replay.

        With `everything`, as after a failed trace, all other changes are undone too.
        """
        slots = (slot for _, slot, _ in (*self.assigned(), *self.assigned_plainly()))
        assigned = {(id(table), key) for table, key in slots}
        for _, slot, before in self._changes():
            table, key = slot
            if everything or self._is_stand_in(slot) or (id(table), key) in assigned:
                if key in before:
                    table[key] = before[key]
                else:
                    del table[key]
        for _, table, before in self._tables:
            table.update({key: value for key, value in before.items() if key not in table})
        for table, before in self.snapshots if everything else ():
            if trees.contents(dict(table)) != trees.contents(before):
                table.clear()
                table.update(before)
        self._stand_ins.clear()

    def holders(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor that the modules' attributes hold, with its path."""
        for module, path in self.paths.items():
            yield from trees.named_tensors(dict(vars(module)), path)
