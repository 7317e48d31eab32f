"""Notices any access through which a tensor's memory could be written.

Versions miss writes through `.data`, NumPy, collectives and other libraries' kernels. But each of
those first asks the storage for a writable pointer, which ends its copy-on-write state. So a
storage is *armed* by cloning it lazily. The clone is dropped at once, and nothing is ever copied.

A pointer that was taken before that is not noticed, so a storage that has another holder, such as
a NumPy array or a DLPack capsule, is never armed.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

is_armed: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# The address of a tensor's storage. Unlike `data_ptr`, it leaves the storage armed.
address_of: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]

# The attribute of a storage that holds the time at which it was last armed.
_ARMED_AT = "_dtensor_mlir_armed_at"
_clock = itertools.count(1)
_latest = 0
_PLAIN = torch.Tensor, torch.nn.Parameter
_MULTI_TENSOR_OPS = "aten::_foreach_", "aten::_fused_ada", "aten::_fused_sgd", "aten::_amp_foreach_"


def _count_holders(tensor: torch.Tensor) -> tuple[int, int]:
    of_storage = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return tensor._use_count(), of_storage  # type: ignore[attr-defined]


_ALONE = _count_holders(torch.empty(0, device="cpu"))


def _is_whole_storage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        and tensor.nbytes == tensor.untyped_storage().nbytes()
    )


def can_arm(tensor: torch.Tensor) -> bool:
    return _is_whole_storage(tensor) and _count_holders(tensor) == _ALONE


def _disarm_and_run(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    for declared, given in zip(op._schema.arguments, args, strict=False):
        if declared.alias_info and declared.alias_info.is_write:
            for each in given if isinstance(given, list | tuple) else [given]:
                if type(each) in _PLAIN and each.layout == torch.strided and is_armed(each):
                    each.data_ptr()
    return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


@functools.cache
def watch_multi_tensor_ops() -> torch.library.Library:
    """CUDA's foreach and fused kernels write through read-only pointers, so ask for them first."""
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith(_MULTI_TENSOR_OPS) and base.endswith("_"):
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            run = functools.partial(_disarm_and_run, op)
            library.impl(op, run, "BackendSelect", with_keyset=True)
    return library


def arm(tensor: torch.Tensor) -> None:
    """Arms the storage of `tensor`, if that is possible."""
    global _latest
    if armed_at(tensor) or not can_arm(tensor):
        return
    if tensor.is_cuda:
        watch_multi_tensor_ops()
    try:
        with torch.no_grad():
            torch._lazy_clone(tensor)
    except RuntimeError:  # The memory is shared with other processes, or is not PyTorch's.
        return
    setattr(tensor.untyped_storage(), _ARMED_AT, time := next(_clock))
    _latest = time


def armed_at(tensor: torch.Tensor) -> int:
    """The time since which `tensor` is known to be unchanged, or 0."""
    is_known = _is_whole_storage(tensor) and is_armed(tensor)
    return getattr(tensor.untyped_storage(), _ARMED_AT, 0) if is_known else 0


def latest_arming() -> int:
    """The last time at which any storage was armed."""
    return _latest
