"""Finds the places that traced code reads and writes when it uses an object.

Only *external* objects matter, which are those that existed before the trace. The code can get at
one only by reading a place of another, starting from its globals and the call's arguments. So each
read marks what it finds as external, and all other objects were made by the code itself.
"""

import collections
import functools
import gc
import threading
import types
import weakref
from collections.abc import Container, Hashable
from typing import Any

import torch
from torch import nn

from ..._core import trees
from ..._core.floats import VaryingFloat
from ..context import TraceContext
from ..refusals import not_compilable
from ..tensors import Traced
from . import purity
from .log import Log, culprit
from .places import MISSING, SEQUENCES, Contents, Item, Query, is_array

# Values of these types have nothing to guard, or guard themselves.
STATELESS = frozenset(
    {*trees.ATOMS, float, complex, Traced, VaryingFloat, torch.SymInt, torch.SymFloat}
)
# Native objects that hold others for good, so that the code can get at those with no visible read.
_HOLDERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, property, staticmethod, classmethod, functools.partial),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)
# These find attributes in their own way, so a read is guarded by repeating it.
_PROXIES = threading.local, weakref.ProxyType, weakref.CallableProxyType
_SETTINGS_CLASSES = "torch.backends", "torch.utils._config_module"
_TENSOR_METADATA = "shape", "dtype", "requires_grad"
_TENSOR_STATE = "grad", "grad_fn", "is_leaf", "device", "is_cuda", "is_cpu", "_version"


def _dict_of(value: Any) -> dict[str, Any] | None:
    """The real dict of an object or a class. This runs none of its class's code."""
    if issubclass(type(value), type):
        table: dict[str, Any] = gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]
        return table
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def _assign(owner: Any, name: str, value: Any) -> None:
    base: Any = purity.native_base(type(owner))
    base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)


def _is_key(key: Any) -> bool:
    """Whether `key` is a value that can be kept, to look it up again in later calls."""
    kind = type(key)
    if kind is tuple:
        return all(map(_is_key, key))
    return kind in trees.ATOMS or kind is float or issubclass(kind, type)


class Accesses(Log):
    """Says which places a use of an object touches, and logs those if the object is external.

    Attributes:
        arguments: the `id` of each mutable container in the call's arguments. These are not
            external, since each call takes them apart anyway.
    """

    def __init__(self, context: TraceContext) -> None:
        super().__init__(context)
        self.arguments: Container[int] = ()
        self._external: dict[int, Any] = {}
        self._lookups: dict[tuple[type, str], Any] = {}

    def forget(self) -> None:
        """Drops what may keep a traced tensor alive."""
        self._external.clear()
        self._lookups.clear()
        self.arguments = ()

    def is_external(self, value: Any) -> bool:
        if id(value) in self._external:
            return True
        # The code makes a view of an array, as in `counts[layer]`, but not the elements.
        return is_array(type(value)) and id(value.base) in self._external

    def reach(self, *values: Any) -> None:
        """Marks `values` as external. A list or a set is taken to be read as soon as it is seen."""
        pending = list(values)
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind in STATELESS or id(value) in self._external or value is MISSING:
                continue
            if id(value) in self.arguments:
                self.recording.shared.add(id(value))
                continue
            self._external[id(value)] = value
            base = purity.native_base(kind)
            if base is object:
                # The wrappers around PyTorch's functions lead to the tracer's own objects.
                if not purity.is_trusted_class(kind):
                    self.recording.instances[id(value)] = value
            elif base in SEQUENCES:
                self._log(id(value), place := Contents(value))
                pending += place.get()
            elif base is functools.partial:
                pending += value.func, value.args, value.keywords, *value.keywords.values()
                self._log(id(value.keywords), Contents(value.keywords))
            elif issubclass(base, _HOLDERS):
                pending += gc.get_referents(value)
            elif kind is types.FunctionType:
                pending += *(value.__closure__ or ()), value.__defaults__
                pending += (value.__kwdefaults__ or {}).values()
            elif base is type and issubclass(value, torch.autograd.Function):
                # Native code finds these.
                for name in "forward", "setup_context", "backward":
                    self.lookup(value, name)
            elif is_array(base) and is_array(type(value.base)):
                pending.append(value.base)

    # Each of the following takes any object, and does nothing if that is not external.

    def item(self, table: dict[Any, Any], key: Any, writes: bool = False) -> None:
        if id(table) not in self._external:
            return
        if _is_key(key):
            self._item(Item(table, key), writes)
        else:
            self.contents(table, writes)

    def _item(self, place: Item, writes: bool = False, is_attribute: bool = False) -> Any:
        key, value = (id(place.table), place.key), place.get()
        self._log(key, place, is_attribute)
        if key not in self._written and key[0] not in self._written:
            self.reach(value)
        if writes:
            self._log_write(key, place)
        return value

    def contents(self, container: Any, writes: bool = False) -> None:
        """Logs a use of all that `container` holds. Refuses an object whose state is hidden."""
        if not self.is_external(container):
            return
        base, place = purity.native_base(type(container)), Contents(container)
        if issubclass(base, dict):
            if id(container) not in self._written:
                for key, value in dict.items(container):
                    if (id(container), key) not in self._written:
                        self.reach(key, value)
        elif issubclass(base, _HOLDERS):
            for held in gc.get_referents(container):
                if issubclass(type(held), dict):
                    self.contents(held)
            return
        elif issubclass(type(container), torch.Tensor):
            self._tensor(container, "")
            return
        elif base not in SEQUENCES and not (is_array(base) and not container.dtype.hasobject):
            self._require_inert(base)
            return
        self._log(id(container), place)
        if writes:
            self._log_write(id(container), place)

    @staticmethod
    def _require_inert(base: type) -> None:
        name = purity.name_of(base)
        # An iterator moves on when it is used. Each call draws a seed from a `torch.Generator`.
        is_known = purity.is_pure(name, True) and not hasattr(base, "__next__")
        if is_array(base) or not (is_known or base is torch.Generator):
            raise not_compilable(f"this uses a {name}, whose state cannot be watched", culprit())

    def subscript(self, container: Any, key: Any, writes: bool = False) -> None:
        if not self.is_external(container):
            return
        kind = type(container)
        if issubclass(kind, dict):
            self.item(container, key, writes or issubclass(kind, collections.defaultdict))
        elif kind is types.MappingProxyType:
            self.subscript(gc.get_referents(container)[0], key)
        elif is_array(kind) and (part := _view_of(container, key)) is not None:
            # Only the part that is read of a large array is compared in each call.
            self._attribute_query(container, "shape")
            self.contents(part, writes)
        elif type(key) is str and purity.native_base(kind) is object:
            # The class may say `__getitem__ = object.__getattribute__`.
            if type(self.lookup(kind, "__getitem__")) is not types.FunctionType:
                self.attribute(container, key, writes)
        else:
            self.contents(container, writes)

    def query(
        self, key: Hashable, place: Query, writes: bool = False, is_attribute: bool = False
    ) -> None:
        """Logs a place that is not in a dict or a list. `key` is the same for the same place."""
        if key not in self.recording.reads:
            self.reach(place.get())
        self._log(key, place, is_attribute)
        if writes:
            self._log_write(key, place)

    def _attribute_query(
        self, owner: Any, name: str, writes: bool = False, variable: str = ""
    ) -> None:
        ask = functools.partial(getattr, owner, name, MISSING)
        place = Query(ask, repr(variable or name), functools.partial(_assign, owner, name))
        self.query((id(owner), ".", name), place, writes, is_attribute=not variable)

    def cell(self, cell: types.CellType, variable: str, writes: bool) -> None:
        if id(cell) in self._external:
            self._attribute_query(cell, "cell_contents", writes, variable)

    def function(self, function: types.FunctionType) -> None:
        """Logs a run of an external function. A notebook reloads one by replacing its code."""
        self.reach(function)
        code = function.__code__
        is_recorded = purity.kind_of(code) is purity.Code.RECORDED
        if is_recorded and not purity.is_installed(code.co_filename):
            for name in ("__code__", *(["__defaults__"] if function.__defaults__ else ())):
                ask = functools.partial(getattr, function, name)
                self.query((id(function), ".", name), Query(ask, function.__qualname__))
            if defaults := function.__kwdefaults__:
                self.reach(defaults)
                self.contents(defaults)

    def _tensor(self, tensor: torch.Tensor, name: str) -> None:
        for each in (name,) if name in _TENSOR_STATE else _TENSOR_METADATA:
            self._attribute_query(tensor, each)

    def lookup(self, kind: type, name: str) -> Any:
        """Logs a search of `kind` and its bases for `name`, and returns what that finds."""
        if (kind, name) in self._lookups and not self._context.in_backward:
            return self._lookups[kind, name]
        found = MISSING
        # `super()` may start anywhere, so all the bases count.
        for base in reversed(kind.__mro__):
            table = _dict_of(base) if purity.is_mutable_class(base) else None
            value = (
                vars(base).get(name, MISSING)
                if table is None
                else self._item(Item(table, name, base))
            )
            found = found if value is MISSING else value
        self._lookups[kind, name] = found
        return found

    def attribute(self, owner: Any, name: str, writes: bool = False) -> None:
        kind = type(owner)
        if kind is super:
            self.lookup(owner.__self_class__, name)
            return
        found = self.lookup(kind, name)
        if issubclass(kind, type):
            self._class_attribute(owner, name, writes)
        elif kind is types.MethodType and found is MISSING:
            self.attribute(owner.__func__, name)
        elif id(owner) in self._external or issubclass(kind, types.ModuleType):
            self._instance_attribute(owner, name, found, writes)

    def _class_attribute(self, owner: type, name: str, writes: bool) -> None:
        self.lookup(owner, name)
        if purity.is_mutable_class(owner) and (table := _dict_of(owner)) is not None:
            if name == "__dict__":
                self.reach(table)
            elif writes:
                self._item(Item(table, name, owner), writes=True)
                self._lookups.clear()

    def _instance_attribute(self, owner: Any, name: str, found: Any, writes: bool) -> None:
        kind = type(owner)
        base = purity.native_base(kind)
        if issubclass(base, _PROXIES) or kind.__module__.startswith(_SETTINGS_CLASSES):
            self._attribute_query(owner, name, writes)
            return
        if issubclass(base, dict) and kind is not base and (writes or found is MISSING):
            # The class may say `__getattr__ = dict.get`, which runs no Python code.
            self.item(owner, name, writes)
        if issubclass(kind, torch.Tensor):
            self._tensor(owner, name)
        if type(found) is property and not isinstance(found.fget, types.FunctionType):
            # Native code computes the value, as with `property(attrgetter("_size"))`.
            self._require_inert(base)
            if base is object:
                self._attribute_query(owner, name, writes)
        if writes and name in ("__class__", "__dict__"):
            self._attribute_query(owner, name, writes)
        elif name == "__dict__":
            self.reach(_dict_of(owner))
        elif type(found) is types.MemberDescriptorType and not issubclass(base, _HOLDERS):
            self._attribute_query(owner, name, writes)
        elif type(found) is types.GetSetDescriptorType and name != "__class__":
            self._native_attribute(owner, name, writes)
        elif kind is not collections.OrderedDict and (table := _dict_of(owner)) is not None:
            if base is object and not issubclass(kind, nn.Module):
                # `vars(config) = ...` is a common way to load settings.
                ask = functools.partial(object.__getattribute__, owner, "__dict__")
                self.query((id(owner), ".", "__dict__"), Query(ask, f"a {kind.__name__}"))
            self._item(Item(table, name), writes, is_attribute=base is not types.ModuleType)

    def _native_attribute(self, owner: Any, name: str, writes: bool) -> None:
        kind = type(owner)
        if kind is types.CellType:
            self.cell(owner, name, writes)
        elif writes:
            raise not_compilable(f"this assigns to the {name} of a {kind.__name__} from outside")
        elif is_array(kind) and name in ("shape", "dtype", "ndim", "size"):
            self._attribute_query(owner, name)
        else:
            self.contents(owner)

    def attributes(self, owner: Any, is_guarded: bool = True) -> None:
        """Logs that any attribute of `owner` may be read, or only marks them as external."""
        if id(owner) not in self._external:
            return
        table = _dict_of(owner)
        if not is_guarded:
            self.reach(*(table or {}).values())
            return
        self.reach(table)
        self.contents(table)
        for base in type(owner).__mro__:
            for name, found in vars(base).items() if "__slots__" in vars(base) else ():
                if type(found) is types.MemberDescriptorType:
                    self._attribute_query(owner, name)


def _view_of(array: Any, key: Any) -> Any:
    """The view of the elements that `array[key]` has, or None if that is no view."""
    parts = key if type(key) is tuple else (key,)
    if any(type(each) is not int and type(each) is not slice for each in parts):
        return None
    try:
        return array[*parts, ...]
    except (IndexError, TypeError):
        return None
