"""Takes a `BlockMask` apart, together with all the values that its `mask_mod` reads.

Training makes a new mask for each batch, whose `mask_mod` is a new closure over new tensors. Those
tensors become inputs, so one program serves all masks that have the same code.
"""

import dis
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.nn.attention.flex_attention import BlockMask

__all__ = ["BlockMask", "is_rebuilt", "split"]

# A value's parts by name, and a function that builds a value like it from other parts.
_Parts = tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]
_Build = Callable[[Iterator[Any]], Any]

_rebuilt: "weakref.WeakSet[FunctionType]" = weakref.WeakSet()


def is_rebuilt(function: FunctionType) -> bool:
    """Whether `function` is our copy of a `mask_mod`, whose variables may hold stand-ins."""
    return function in _rebuilt


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    nested = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(dict.fromkeys(sum(nested, tuple(names))))


def _is_variable(value: Any, module: str) -> bool:
    if isinstance(value, FunctionType):
        return value.__module__ == module
    return not isinstance(value, ModuleType | type)


def _function_parts(function: FunctionType) -> _Parts:
    code, scope = function.__code__, function.__globals__
    named = [n for n in _global_names(code) if n in scope]
    named = [n for n in named if _is_variable(scope[n], function.__module__)]
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    parts = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    parts |= {name: scope[name] for name in named}
    parts |= {"<defaults>": function.__defaults__, "<keywords>": function.__kwdefaults__}

    def make(new: dict[Any, Any]) -> FunctionType:
        closure = tuple(CellType(new[n]) if n in new else CellType() for n in code.co_freevars)
        overlaid = {**scope, **{name: new[name] for name in named}} if named else scope
        result = FunctionType(code, overlaid, None, new["<defaults>"], closure)
        result.__kwdefaults__ = new["<keywords>"]
        _rebuilt.add(result)
        return result

    return parts, make


def _parts(value: Any) -> _Parts | None:
    kind: Any = type(value)
    if isinstance(value, BlockMask):

        def make(new: dict[Any, Any]) -> Any:
            mask = kind.__new__(kind)
            vars(mask).update(new)
            return mask

        return vars(value), make
    if kind is FunctionType:
        return _function_parts(value)
    if kind is functools.partial:
        parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return parts, lambda new: kind(new["func"], *new["args"], **new["keywords"])
    if kind is MethodType:
        return {"func": value.__func__, "self": value.__self__}, lambda new: kind(*new.values())
    if kind is tuple or kind is list:
        return dict(enumerate(value)), lambda new: kind(new.values())
    return (value, dict) if kind is dict else None


def _flatten(
    value: Any, name: str, leaves: dict[str, Any], enclosing: tuple[int, ...]
) -> tuple[Hashable, _Build]:
    if id(value) in enclosing:
        # A recursive function refers to itself. That reference is compared by identity.
        return value, lambda _: value
    if (found := _parts(value)) is None:
        leaves[name] = value
        return None, next
    parts, make = found
    structures, builds = {}, {}
    for key, part in parts.items():
        path = f"{name}.{key}" if name else key
        structures[key], builds[key] = _flatten(part, path, leaves, (*enclosing, id(value)))
    structure: Any = type(value), getattr(value, "__code__", None), *structures.items()
    return structure, lambda new: make({key: build(new) for key, build in builds.items()})


def split(mask: BlockMask) -> tuple[list[str], list[Any], Callable[[list[Any]], Any], Hashable]:
    """The names and values of the mask's leaves, a function to rebuild it, and its structure."""
    leaves: dict[str, Any] = {}
    structure, build = _flatten(mask, "", leaves, ())
    return list(leaves), list(leaves.values()), lambda new: build(iter(new)), structure
