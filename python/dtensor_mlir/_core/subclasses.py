"""Tells the subclasses of `Tensor` that only hold data from those with behaviour of their own."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from . import torch_internals

_PLAIN = {*DTensor.__mro__, *nn.Parameter.__mro__, torch_internals.AsyncCollectiveTensor}
# A subclass may define these without changing what ops do with its instances.
_HARMLESS = {
    *("__module__", "__doc__", "__annotations__", "__dict__", "__weakref__", "__slots__"),
    *("__new__", "__init__", "__repr__", "__deepcopy__", "__reduce_ex__", "__setstate__"),
}
_PACKAGE = f"{__name__.partition('.')[0]}."


def _is_plain(kind: type) -> bool:
    return kind in _PLAIN or kind.__module__.startswith(_PACKAGE)


@functools.lru_cache(maxsize=256)
def single_device_type(kind: Any) -> type[torch.Tensor]:
    """The type that a tensor of type `kind` stands for. A DTensor stands for a plain tensor."""
    return torch.Tensor if _is_plain(kind) and kind is not nn.Parameter else kind


@functools.lru_cache(maxsize=256)
def has_behaviour(kind: Any) -> bool:
    """Whether `kind` overrides part of `Tensor`, or makes the results of ops its own instances."""
    own = [base for base in kind.__mro__ if not _is_plain(base)]
    if own and kind.__torch_function__ is not torch_internals.no_torch_function:
        return True
    names = {name for base in own for name in vars(base)} - _HARMLESS - {"__torch_function__"}
    return any(name == "__getattr__" or hasattr(torch.Tensor, name) for name in names)


def obstacle(tensor: torch.Tensor) -> str:
    """What `tensor` is, if a program cannot take it for an array of numbers. Otherwise empty."""
    local = torch_internals.local_of(tensor) if isinstance(tensor, DTensor) else tensor
    kind: Any
    for kind in type(tensor), type(local):
        if has_behaviour(kind):
            return f"a {kind.__name__}, a subclass of Tensor with behaviour of its own"
    if local.layout != torch.strided or local.is_nested:
        return "a sparse or nested tensor, not a dense one"
    return ""
