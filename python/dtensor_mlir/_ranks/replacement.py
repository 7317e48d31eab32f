"""Makes a DTensor take a parameter's place, and the old parameter another name for that DTensor.

A parameter cannot become a DTensor in place, as with `torch.utils.swap_tensors`: a DTensor has
slots, so it is a larger object, and Python refuses to change the class.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import hook_internals, placed_parameters, torch_internals, trees
from .._core.patching import LastingPatches, wrapping
from ..errors import error_here
from .dtensors import internals

_PREDECESSOR = "_dtensor_mlir_predecessor"


def _with_plain_tensors(hook: Callable[..., Any], tensor: torch.Tensor) -> Any:
    """Runs a hook that was written for one device, and so may use plain tensors, such as a mask."""
    with torch_internals.plain_tensors_replicated():
        result = hook(tensor)
    if isinstance(result, DTensor) and isinstance(tensor, DTensor):
        return result.redistribute(placements=tensor.placements)
    if isinstance(result, torch.Tensor) and isinstance(tensor, DTensor):
        return DTensor.from_local(result, tensor.device_mesh).redistribute(None, tensor.placements)
    return result


def successor(old: torch.Tensor, data: DTensor, grad: DTensor | None) -> DTensor:
    """The parameter that has `data` and `grad`, and the hooks and attributes of `old`.

    If `old` is already a DTensor, it is `old` itself.
    """
    if isinstance(old, DTensor):
        old.grad = None
        internals.set_data(old, data)
        old.grad = grad
        return old
    new: Any = nn.Parameter(data, old.requires_grad)
    # The attributes of another library's tensor, such as a quantized one, are its data.
    if issubclass(type(old), nn.Parameter):
        vars(new).update(vars(old))
    if grad is not None and grad.dtype != new.dtype:
        new.grad_dtype = old.grad_dtype
    new.grad = grad
    tables = hook_internals.hooks_of(old)
    for table in filter(None, tables):
        table.update({k: functools.partial(_with_plain_tensors, v) for k, v in table.items()})
    hook_internals.set_hooks(new, tables)
    return new  # type: ignore[no-any-return]


def _refuse(name: str, *_: object) -> NoReturn:
    raise error_here(
        f"this backward reaches {name!r} as it was before parallelize_module put a DTensor in its "
        "place; take the parameter from the model again, and run the forward again"
    )


def _current(tensor: Any) -> Any:
    """The DTensor that has replaced `tensor`, or else `tensor` itself."""
    return vars(tensor)["successor"] if type(tensor) is ParameterFromBeforePlanning else tensor


class ParameterFromBeforePlanning(nn.Parameter):
    """What a parameter becomes for the holders that cannot be given its successor.

    Every use goes to the successor. The two are also the same key in a dict or a set.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        args, kwargs = trees.replace(given, map(_current, trees.tensors(given)))
        # A dict compares two keys that have the same hash, and needs one truth value.
        if getattr(function, "__name__", "") in ("__eq__", "eq") and len(args) == 2:
            is_same_key = args[0] is args[1] and given[0][0] is not given[0][1]
            if is_same_key:
                return True
        return function(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(_current(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_current(self), name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_current(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _current(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_current(self))


class _Predecessor:
    """Gives a DTensor the hash of the parameter that it replaced. Copies of it do not get that.

    The hash is an address, so this keeps the old object alive, and no other tensor can have it.
    """

    def __init__(self, old: torch.Tensor, new: DTensor) -> None:
        self.old, self.owner = old, id(new)

    def __reduce__(self) -> Any:
        return tuple, ()


def _hash(tensor: DTensor) -> int:
    before = getattr(tensor, _PREDECESSOR, None)
    return id(before.old) if before and before.owner == id(tensor) else id(tensor)


def _register(original: Callable[..., None], module: nn.Module, name: str, param: Any) -> None:
    if (old := internals.parameter_table(module).get(name)) is not None:
        placed_parameters.note_replaced(old)
    original(module, name, _current(param))


PATCHES = LastingPatches("from the first plan")
PATCHES.add(
    "torch.distributed.tensor:DTensor.__hash__",
    replace=lambda *_: _hash,
    reason="A dict or a set that was keyed by a parameter before planning must find its DTensor.",
)
PATCHES.add(
    "torch.nn:Module.register_parameter",
    replace=wrapping(_register),
    reason="An old parameter must become its DTensor, and programs must release a replaced one.",
)


def redirect(old: torch.Tensor, new: DTensor, name: str) -> None:
    """Frees the data of `old`, and makes it stand for `new`."""
    old.grad = None
    refusal: hook_internals.Hooks = {0: functools.partial(_refuse, name)}
    hook_internals.set_hooks(old, [refusal, {}])
    if issubclass(type(old), nn.Parameter):
        # Native code that bypasses `__torch_function__` must not find plausible values.
        filler = torch.nan if old.is_floating_point() else 0
        old.data = old.new_full((), filler).expand(old.shape)
        with contextlib.suppress(TypeError):  # A subclass with slots cannot change its class.
            old.__class__ = ParameterFromBeforePlanning
            vars(old).clear()
            vars(old)["successor"] = new
            vars(new)[_PREDECESSOR] = _Predecessor(old, new)
