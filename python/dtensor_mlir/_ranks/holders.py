"""Finds the modules and optimizers that hold a parameter, and gives them its DTensor.

Any other holder keeps the old parameter, which then stands for the DTensor; see `replacement`.
"""

import gc
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import module_internals


def reference_counts(objects: list[Any]) -> list[int]:
    """How many references there are to each of `objects`, other than that from the list."""
    *counts, unshared = map(sys.getrefcount, [*objects, *[object()]])
    # The last object has no reference from `objects`.
    return [count - unshared - 1 for count in counts]


class Holders(NamedTuple):
    modules: list[nn.Module]
    optimizers: list[torch.optim.Optimizer]


def search() -> Holders:
    """All live modules and optimizers. A parameter does not know which of them hold it."""
    # `isinstance` would ask proxies and lazy modules for their `__class__`, which runs their code.
    objects, found = gc.get_objects(), Holders([], [])
    by_base: dict[type, list[Any]] = {
        nn.Module: found.modules,
        torch.optim.Optimizer: found.optimizers,
    }
    lists = {
        kind: instances
        for kind in set(map(type, objects))
        for base, instances in by_base.items()
        if type.__subclasscheck__(base, kind)
    }
    for each in objects:
        if type(each) in lists:
            lists[type(each)].append(each)
    return found


def rebind(holders: Holders, successors: dict[int, torch.Tensor]) -> list[nn.Module]:
    """Replaces parameters in the attributes of `holders`.

    `successors` is keyed by the `id` of each old parameter, which the caller keeps alive. The
    search goes through lists, tuples, sets and dicts, so it covers an optimizer's groups and
    state. Returns the modules in which it replaced a registered parameter.
    """
    seen: dict[int, Any] = {}

    def updated(value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            items = tuple(map(updated, value))
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        if kind is set and (old := [each for each in value if id(each) in successors]):
            value.difference_update(old)
            value.update(map(updated, old))
        if not issubclass(kind, list | dict) or id(value) in seen:
            return successors.get(id(value), value)
        seen[id(value)] = value
        if issubclass(kind, dict) and any(id(key) in successors for key in value):
            # Inserting all items again keeps their order.
            pairs = [(updated(key), item) for key, item in value.items()]
            value.clear()
            value.update(pairs)
        for key, item in list(dict.items(value) if issubclass(kind, dict) else enumerate(value)):
            if (new := updated(item)) is not item:
                value[key] = new
        return value

    if not successors:
        return []
    tied = [
        module
        for module in holders.modules
        if not successors.keys().isdisjoint(map(id, module_internals.own_parameters(module)))
    ]
    for holder in (*holders.modules, *holders.optimizers):
        updated(vars(holder))
    return tied
