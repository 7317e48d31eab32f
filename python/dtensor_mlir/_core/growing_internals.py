"""The private APIs of PyTorch that `growing` needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# In this context, no tensor subclass's `__torch_function__` is called.
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Runs ops directly, unseen by any subclass, mode, tracer or transform of `torch.func`."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def address_of(value: Any) -> int:
    """Where the data of `value` starts, if it is an ordinary tensor. Otherwise -1."""
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        with contextlib.suppress(RuntimeError):  # It may have no storage.
            return int(value.data_ptr())
    return -1


def is_held_natively(tensor: torch.Tensor) -> bool:
    """Whether C++ code, such as a DLPack capsule's, has a reference to `tensor`."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor, in Python or in C++, uses `storage`."""
    # The Python object `storage` counts as a user too.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def is_dynamo_tracing() -> bool:
    """Whether the caller runs on behalf of `torch.compile`, which is compiling on this thread."""
    return torch._guards.CompileContext.try_get() is not None
