"""Remembers what `parallelize_module` has done with parameters, for later calls and for tracing."""

import weakref
from typing import Protocol

import torch
from torch import nn

# An attribute, and not an entry in a weak table: `Module.to` refuses a DTensor that has a weak
# reference.
_UNPLANNED = "_dtensor_mlir_unplanned"

_names: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


class Watcher(Protocol):
    """Keeps parameters alive between calls, to see quickly that they have not changed."""

    def release(self, parameter: torch.Tensor) -> None:
        """Lets go of `parameter` and its data, if it has them."""


watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def note_replaced(parameter: torch.Tensor) -> None:
    """Call this when `parameter` or its data is replaced, so that no idle program keeps the old."""
    for watcher in list(watchers):
        watcher.release(parameter)


def set_unplanned(parameter: torch.Tensor, value: bool) -> None:
    if value:
        vars(parameter)[_UNPLANNED] = True
    else:
        vars(parameter).pop(_UNPLANNED, None)


def is_unplanned(parameter: torch.Tensor) -> bool:
    """Whether it is replicated only because no plan has named it, so that a later one still may."""
    return _UNPLANNED in vars(parameter)


def note_placed(module: nn.Module, name: str) -> None:
    _names.setdefault(module, set()).add(name)


def modules() -> list[nn.Module]:
    """The live modules that had parameters when they were planned."""
    return list(_names)


def was_placed(module: nn.Module, name: str) -> bool:
    """Whether `name` was a parameter when `module` was planned. DDP makes it a plain attribute."""
    return name in _names.get(module, ())
