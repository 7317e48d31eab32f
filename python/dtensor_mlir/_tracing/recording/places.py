"""The places where Python keeps state.

Each can `get` its value, and `put` an earlier one back. Its `ask` is a quicker `get` for guards,
native where possible, which may raise if the value is absent.
"""

import array
import collections
import functools
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from .purity import native_base

MISSING: Any = object()

# The containers whose items can be listed and put back, besides dicts and NumPy's arrays.
SEQUENCES: tuple[Any, ...] = list, set, collections.deque, bytearray, array.array
_BY_VALUE = int, str, bytes, torch.device, MethodType, range


def same(old: Any, new: Any) -> bool:
    """Whether no code could tell `new` from `old`, other than by `is`."""
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is tuple or kind is torch.Size:
        return len(old) == len(new) and (
            all(map(operator.is_, old, new)) or all(map(same, old, new))
        )
    if issubclass(kind, float | complex):
        return repr(old) == repr(new)  # NaN equals itself, and -0.0 is not 0.0.
    return kind in _BY_VALUE and bool(old == new)


def is_array(kind: type) -> bool:
    base = native_base(kind)
    return (base.__module__, base.__name__) == ("numpy", "ndarray")


class Item(NamedTuple):
    """One key of a dict, which may be absent. A class's dict is changed through its `owner`."""

    table: dict[Any, Any]
    key: Any
    owner: type | None = None

    @property
    def name(self) -> str:
        return repr(self.key)

    @property
    def ask(self) -> Callable[[], Any]:
        return functools.partial(dict.get, self.table, self.key, MISSING)

    def get(self) -> Any:
        return dict.get(self.table, self.key, MISSING)

    def put(self, value: Any) -> None:
        holder: Any = self.owner or self.table
        base: Any = native_base(type(holder))
        if value is MISSING:
            (base.__delattr__ if self.owner else base.__delitem__)(holder, self.key)
        else:
            (base.__setattr__ if self.owner else base.__setitem__)(holder, self.key, value)


class Contents(NamedTuple):
    """All the items of a container, as a tuple. A dict gives its keys and then its values."""

    container: Any

    @property
    def name(self) -> str:
        return f"a {type(self.container).__name__}"

    @property
    def ask(self) -> Callable[[], Any]:
        is_plain = type(self.container) in SEQUENCES
        return functools.partial(tuple, self.container) if is_plain else self.get

    def get(self) -> tuple[Any, ...]:
        container = self.container
        base: Any = native_base(type(container))
        if issubclass(base, dict):
            return *base.keys(container), *base.values(container)
        if base in SEQUENCES:
            return tuple(base.__iter__(container))
        return container.shape, container.dtype.str, container.tobytes()

    def put(self, items: tuple[Any, ...]) -> None:
        container = self.container
        base: Any = native_base(type(container))
        if issubclass(base, dict):
            base.clear(container)
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                base.__setitem__(container, key, value)
        elif base is set:
            set.clear(container)
            set.update(container, items)
        elif base is collections.deque:
            collections.deque.clear(container)
            collections.deque.extend(container, items)
        elif base in SEQUENCES:
            base.__delitem__(container, slice(None))
            base.extend(container, items)
        else:
            container[...] = base(items[0], container.dtype, items[2])


class Query(NamedTuple):
    """What a function returns, such as a cell's contents or one of PyTorch's settings."""

    ask: Callable[[], Any]
    name: str
    assign: Callable[[Any], None] | None = None

    def get(self) -> Any:
        try:
            return self.ask()
        except Exception:
            return MISSING

    def put(self, value: Any) -> None:
        assert self.assign is not None
        self.assign(value)


Place = Item | Contents | Query
