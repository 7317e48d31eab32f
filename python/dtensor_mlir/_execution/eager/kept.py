"""Follows the whole parameters that eager code keeps, as in `self.cached = self.layer.weight`.

On one device such a reference is the parameter, and sees each step of the optimizer. A whole tensor
is a copy from one call, so later calls must get the parameter in its place.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import module_internals

# For each whole parameter that is alive: the parameter, and the call that gathered it.
_gathered: WeakIdKeyDictionary = WeakIdKeyDictionary()


def remember(whole: torch.Tensor, parameter: nn.Parameter, call: object) -> None:
    _gathered[whole] = parameter, call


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
