"""PyTorch's private APIs for following ops through its dispatcher and autograd."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._decomp
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._mode_utils import no_dispatch

_Key = torch._C.DispatchKey

GROUPED_MATMUL: OpOverload = torch.ops.aten._grouped_mm.default
NO_MEMORY = "a tensor has no memory while it is traced for compiling"


def restride(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Gives `wrapper`, a tensor from `make_wrapper`, the shape and strides of `like`."""
    geometry = like.storage_offset(), like.shape, like.stride()
    storage = _storage_of(like)
    for each in storage, _storage_of(wrapper):
        torch._C._clear_storage_data_ptr_access_error_msg(each._cdata)
    with no_dispatch(), no_python_dispatcher(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(wrapper, storage, *geometry)
    forbid_data_access(wrapper)


def _storage_of(wrapper: torch.Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return torch.Tensor.untyped_storage(wrapper)


def forbid_data_access(wrapper: torch.Tensor) -> None:
    """Makes C++ code throw if it asks for the address of `wrapper`'s data, which would be null."""
    storage = _storage_of(wrapper)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_MEMORY)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def check_functions() -> list[Any]:
    """PyTorch's functions that raise unless their argument is true."""
    kinds = "", "_with", "_index", "_value", "_type", "_not_implemented"
    return [torch._assert, *(getattr(torch, f"_check{kind}") for kind in kinds)]


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines `op` by other ops, which `op.decompose` calls."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd)


def decompositions(more: Sequence[OpOverloadPacket]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into the core ATen ops, and those of `more`."""
    core = torch._decomp._core_aten_decompositions_post_autograd()
    return {**core, **torch._decomp.get_decompositions(more)}


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


def is_under_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_logging() -> bool:
    """Whether the caller was reached from one of PyTorch's loggers, which ask for the rank."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch._logging") for name in modules)


def autograd_nodes_made() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    """How many autograd nodes its thread had made before `node`."""
    return int(node._sequence_nr())


def function_of(node: Any) -> type | None:
    """The `autograd.Function` whose backward `node` runs, if it is not one of PyTorch's C++."""
    return getattr(node, "_forward_cls", None)


def running_autograd_node() -> int | None:
    """The sequence number of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else sequence_number(node)
