"""Follows the whole parameters that eager code keeps, as in `self.cached = self.layer.weight`.

On one device such a reference is the parameter, and sees each step of the optimizer. A whole tensor
is a copy from one call, so later calls must get the parameter in its place. A view of it cannot be
replaced, so it is an error to use one that is out of date.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import module_internals
from ..._core.view_internals import version_of
from ...errors import error_here
from .internals import has_storage

_OLD_VIEW = (
    "this is a view that an earlier call took of a sharded parameter, {}; take the view in each "
    "call, or keep a clone()"
)

# For each whole parameter that is alive: the parameter, and the call that gathered it.
_gathered: WeakIdKeyDictionary = WeakIdKeyDictionary()
# For the storage of each of those that is a copy: the parameter, its version then, and the call.
_copies: WeakIdKeyDictionary = WeakIdKeyDictionary()


def remember(whole: torch.Tensor, parameter: nn.Parameter, call: object, is_copy: bool) -> None:
    _gathered[whole] = parameter, call
    if is_copy:
        _copies[whole.untyped_storage()] = parameter, version_of(parameter), call


def old_views(tensors: Sequence[torch.Tensor], call: object) -> list[tuple[torch.Tensor, int]]:
    """Each view of a copy from another call, with its version. Raises if one is out of date."""
    found = []
    for tensor in filter(has_storage, tensors) if _copies else ():
        parameter, then, gatherer = _copies.get(tensor.untyped_storage(), (tensor, 0, call))
        if gatherer is not call:
            if version_of(parameter) != then:
                raise error_here(_OLD_VIEW.format("that has changed since"))
            found.append((tensor, version_of(tensor)))
    return found


def refuse_writes(views: Sequence[tuple[torch.Tensor, int]]) -> None:
    """Raises if one of `old_views` has been written to, which its parameter would not see."""
    if any(version_of(tensor) != before for tensor, before in views):
        raise error_here(_OLD_VIEW.format("which a write through it does not reach"))


def renewed(tensor: torch.Tensor, call: object) -> torch.Tensor:
    """The parameter that a call other than `call` has gathered as `tensor`, or else `tensor`."""
    if type(tensor) is torch.Tensor and isinstance(tensor, nn.Parameter):
        parameter: torch.Tensor
        parameter, gatherer = _gathered.get(tensor, (tensor, call))
        return tensor if gatherer is call else parameter
    return tensor


def restore(module: nn.Module, parameters: Mapping[int, torch.Tensor]) -> None:
    """Puts `parameters` in the attributes of `module`, and in their lists and dicts.

    Each takes the place of the whole tensor whose `id` is its key. Code that is compiled later, or
    that saves the module, would not know what that tensor stands for.
    """
    attributes = module_internals.module_tables(module).attributes
    holder: Any
    for holder in itertools.chain([attributes], attributes.values()) if parameters else ():
        is_dict = isinstance(holder, dict)
        values = holder.values() if is_dict else holder if type(holder) is list else ()
        if not parameters.keys().isdisjoint(map(id, values)):
            for key, value in list(holder.items() if is_dict else enumerate(holder)):
                holder[key] = parameters.get(id(value), value)
