"""The Python containers around a trace's tensors: those that it is given, and those it returns.

Stand-ins are put into the caller's own lists, dicts and stateful objects, and taken out again
afterwards. Whatever the traced code stored in them is stored again by each compiled call.
"""

import copy
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import torch

from .._core import floats, sizes, trees
from .._core.sizes import NotSymbolic
from ..errors import Source
from .recording.holding import holds_symbol, holds_traced
from .recording.places import SEQUENCES, is_array
from .recording.purity import is_trusted_class, native_base
from .refusals import Culprit, not_compilable
from .symbols import Sizes, Symbols

_MISSING = object()


def _items(table: trees.Table) -> dict[Any, Any]:
    return dict(enumerate(table) if isinstance(table, list) else table)


def _table(value: Any) -> Any:
    return trees.table_of(value)


class _Opened(NamedTuple):
    """A mutable container of the caller's, with its items before tracing and with stand-ins."""

    name: str
    value: Any
    is_state: bool
    before: dict[Any, Any]
    during: dict[Any, Any]


class Externals(Protocol):
    def is_external(self, value: Any) -> bool:
        """Whether the code has found `value`, and not made it."""


class Substitution:
    """Replaces each tensor and number by `stand_in(name, value)`, in the order of `Operands`.

    Mutable containers are changed in place, and listed in `opened`. Others are rebuilt. The
    remaining values are listed in `opaque`.
    """

    def __init__(self, stand_in: Callable[[str, Any], Any], externals: Externals) -> None:
        self._stand_in, self.externals = stand_in, externals
        self.opened: dict[int, _Opened] = {}
        self.opaque: list[Any] = []
        self._closed: list[tuple[str, Any, list[tuple[Any, int]]]] = []

    def __call__(self, name: str, value: Any, is_state: bool = False) -> Any:
        if (
            type(value) is int
            or floats.is_float_type(type(value))
            or isinstance(value, torch.Tensor)
        ):
            return self._stand_in(name, value)
        if (table := _table(value)) is not None:
            if id(value) not in self.opened:
                is_state |= trees.is_stateful(value)
                opened = self.opened[id(value)] = _Opened(name, value, is_state, _items(table), {})
                for key, child in opened.before.items():
                    opened.during[key] = self(f"{name}.{key}", child, is_state)
                    if opened.during[key] is not child:
                        table[key] = opened.during[key]
            return value
        if (node := trees.split(value)) is None:
            self.opaque.append(value)
            return value
        pairs = zip(node.keys, node.children, strict=True)
        children = [self(f"{name}.{key}", child, is_state) for key, child in pairs]
        if any(new is not old for new, old in zip(children, node.children, strict=True)):
            value = node.rebuild(children)
        self._closed.append((name, value, trees.contents(value)))
        return value

    def children(self) -> list[Any]:
        """The current items of all the caller's mutable containers."""
        return [c for each in self.opened.values() for c in _items(_table(each.value)).values()]

    def was_changed(self) -> bool:
        """Whether the code has stored into one of the caller's containers so far."""
        return any(
            trees.contents(_items(_table(each.value))) != trees.contents(each.during)
            for each in self.opened.values()
        )

    def refuse_other_changes(self, source: Source) -> None:
        """Raises if the code changed a container whose changes we cannot replay."""
        for name, value, contents in self._closed:
            if trees.contents(value) != contents:
                raise not_compilable(
                    f"the compiled code changes the {type(value).__name__} {name!r}, which would "
                    "happen only once; use a list or a dict, or return the new values",
                    Culprit(source, None),
                )

    def restore(self) -> None:
        """Puts the caller's own items back into the containers."""
        for _, value, _, before, _ in self.opened.values():
            table = _table(value)
            if isinstance(table, list):
                table[:] = before.values()
            elif trees.contents(dict(table)) != trees.contents(before):
                table.clear()
                for key, child in before.items():
                    table[key] = child
        self.opened.clear()
        self.opaque.clear()
        self._closed.clear()


@dataclass(slots=True)
class Parts:
    """What a compiled call builds its Python results from.

    `objects` starts as the caller's mutable containers, and each new one is appended to it.
    """

    tensors: Sequence[torch.Tensor]
    objects: list[Any]
    sizes: Sizes


Step = Callable[[Parts], Any]


class Leaf(NamedTuple):
    """A tensor or an integer that the code returned or stored, with its path."""

    name: str
    value: Any
    # Whether a stateful object holds it.
    is_state: bool


def _is_plain(value: Any) -> bool:
    """Whether all the state of `value` is in its attributes, and its class is not trusted."""
    kind = type(value)
    return (
        native_base(kind) is object
        and kind is not object
        and not is_trusted_class(kind)
        and not isinstance(value, torch.nn.Module | enum.Enum)
    )


def _split_new(value: Any) -> trees.Node | None:
    """Takes apart an object that the code has made, so that each call can make another."""
    if not _is_plain(value):
        return None
    state = object.__getstate__(value) or {}
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return trees.split_object(value, [*(attributes or ()), *slots])


class Recipes:
    """Makes the steps by which each call repeats what the traced code built and stored.

    The steps hold no tensor, and must run in the order in which they were made. `tensors` and
    `numbers` collect the leaves that they need.
    """

    def __init__(self, substitution: Substitution, symbols: Symbols) -> None:
        self._opened, self._symbols = list(substitution.opened.values()), symbols
        self._positions = {identity: index for index, identity in enumerate(substitution.opened)}
        self._is_external = substitution.externals.is_external
        # The objects whose steps are being made, to notice one that contains itself.
        self._unfinished: set[int] = set()
        self.tensors: list[Leaf] = []
        self.numbers: list[Leaf] = []

    def build(self, name: str, value: Any, is_state: bool = False) -> Step:
        """A step that builds `value` around the tensors and sizes of a later call."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(Leaf(name or "0", value, is_state))
            index = len(self.tensors) - 1
            return lambda parts: parts.tensors[index]
        if type(value) in (int, torch.SymInt):
            self.numbers.append(Leaf(name, value, is_state))
        if sizes.is_symbolic(value):
            evaluate = self._symbols.evaluator(value)
            return lambda parts: evaluate(parts.sizes)
        if id(value) in self._positions:
            return functools.partial(_object, self._positions[id(value)])
        if self._is_external(value) and not (holds_traced(value) or holds_symbol(value)):
            return constant(value)
        node = trees.split(value)
        if trees.is_stateful(value):
            node, is_state = trees.split_object(value, list(vars(value))), True
        elif type(value) is torch.Size:
            node = trees.Node(range(len(value)), value, torch.Size)
        if (node := node or _split_new(value)) is None:
            return self._build_whole(name, value)
        if id(value) in self._unfinished:
            raise not_compilable(f"the result {name!r} contains itself")
        self._unfinished.add(id(value))
        steps = [
            self.build(f"{name}.{key}" if name else str(key), child, is_state)
            for key, child in zip(node.keys, node.children, strict=True)
        ]
        self._unfinished.remove(id(value))
        is_object = _table(value) is not None or _is_plain(value)
        if is_object:
            self._positions[id(value)] = len(self._positions)
        return functools.partial(_container, node.rebuild, steps, is_object)

    def _build_whole(self, name: str, value: Any) -> Step:
        """A step for a value that the code has made, and that cannot be taken apart."""
        kind = type(value)
        if self._symbols and holds_symbol(value):
            raise NotSymbolic(f"{name!r}, a {kind.__name__}, holds a size")
        if native_base(kind) in SEQUENCES or is_array(kind) or isinstance(value, BaseException):
            return lambda _: copy.copy(value)
        if hasattr(kind, "__next__") or (kind is FunctionType and value.__closure__):
            what = repr(name) if name else "the result"
            raise not_compilable(f"{what} is a {kind.__name__}, which each call would have to make")
        return constant(value)

    def stores(self) -> Iterator[Step]:
        """The steps that repeat the code's changes to the caller's objects."""
        replaced: list[tuple[int, str, int]] = []
        for index, (name, value, is_state, _, during) in enumerate(self._opened):
            now = _items(_table(value))
            changed = [key for key in now if now[key] is not during.get(key, _MISSING)]
            # The attributes that existed already. Setting them later keeps the dict's order.
            placed = during if trees.role_of(value.__class__) is trees.Role.OBJECT else {}
            if list(now)[: len(during)] != list(during):
                yield functools.partial(_clear, index)
                changed, placed = list(now), {}
            steps = {}
            for key in changed:
                step = self.build(f"{name}.{key}", now[key], is_state)
                if key in placed and isinstance(now[key], torch.Tensor):
                    replaced.append((index, key, len(self.tensors) - 1))
                else:
                    steps[key] = step
            if steps:
                yield functools.partial(_store, index, steps)
        if replaced:
            yield functools.partial(_replace_tensors, replaced)


def constant(value: Any) -> Step:
    return lambda _: value


def _object(index: int, parts: Parts) -> Any:
    return parts.objects[index]


def _container(
    rebuild: Callable[[list[Any]], Any], steps: list[Step], is_object: bool, parts: Parts
) -> Any:
    result = rebuild([step(parts) for step in steps])
    if is_object:
        parts.objects.append(result)
    return result


def _clear(index: int, parts: Parts) -> None:
    _table(parts.objects[index]).clear()


def _store(index: int, steps: dict[Any, Step], parts: Parts) -> None:
    table = _table(parts.objects[index])
    for key, step in steps.items():
        if isinstance(table, list):
            table[key : key + 1] = [step(parts)]
        else:
            table[key] = step(parts)


def _replace_tensors(places: Sequence[tuple[int, str, int]], parts: Parts) -> None:
    """A quicker `_store` for attributes that only get another tensor, as in a cache's layers."""
    objects, tensors = parts.objects, parts.tensors
    for index, key, leaf in places:
        objects[index].__dict__[key] = tensors[leaf]
