"""The private APIs of PyTorch that calling a program needs."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch._C._dynamo import guards as _guards
from torch.distributed.tensor import DTensor

from .._compat.pytorch import PIPELINE_SHAPE_INFERENCE
from .._core import torch_internals
from . import extension

__all__ = ["PrefixStore", "Store"]

# Its `_is_profiler_enabled` is the quickest way to tell whether a profiler runs, in any thread.
profiler = torch.autograd.profiler
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def profiler_range(name: str, details: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    """As `record_function`, with a tenth of its overhead in the time that it records."""
    return torch._C._profiler._RecordFunctionFast(name, (), details)


def timeout_seconds(group: dist.ProcessGroup) -> float:
    backend: Any = group._get_backend(group._device_types[0])
    return float(backend.options._timeout.total_seconds())


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


class _NoGroups(list[dist.ProcessGroup]):
    """An empty list of groups that, unlike a plain list, can be referred to weakly."""


def default_group_token() -> object:
    """An object that dies in `destroy_process_group`, for which PyTorch offers no hook.

    The default group itself does not die then, since meshes keep it alive.
    """
    return dist.distributed_c10d._world.tags_to_pg.setdefault("dtensor-mlir", _NoGroups())


def gloo_backend(group: dist.ProcessGroup) -> dist.ProcessGroupGloo | None:
    """The backend that `group` uses for CPU tensors, if that is Gloo."""
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


# These return the metadata of a DTensor that its local tensor lacks. They are native functions, so
# `map` runs no Python for each tensor.
dtensor_kind = operator.attrgetter(
    "_spec.mesh", "_spec.placements", "_spec.shard_order", "requires_grad"
)
dtensor_signature = operator.attrgetter("_spec", "requires_grad")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data. Unlike `torch_internals.local_of`, it waits for no pending collective."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`local_of` for each tensor."""
    # `isinstance` is slow if the answer is no, because tensors have a metaclass.
    wrappers = {kind for kind in set(map(type, tensors)) if issubclass(kind, DTensor)}
    if not wrappers:
        return list(tensors)
    return [each._local_tensor if type(each) in wrappers else each for each in tensors]  # type: ignore[attr-defined]


_EMPTY_ON_CPU = _guards._empty_strided_cpu  # type: ignore[attr-defined]


def cpu_allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Returns a function like `torch.empty`, four times quicker as it skips the dispatcher."""
    strides = torch.empty(size=shape, device="meta").stride()
    return functools.partial(_EMPTY_ON_CPU, tuple(shape), strides, dtype)


# Does what `as_strided(source, shape, strides, offset)` does, but quicker, and the result is no
# view of `source`. The shape and the strides must be plain tuples, which a `torch.Size` is not.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor  # type: ignore[attr-defined]


def locals_guard(dtensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Returns a native function that says whether each DTensor still has the same local tensor."""
    data = tuple(locals_of(dtensors))
    return functools.partial(extension.attributes_are, "_local_tensor", tuple(dtensors), data)


def metadata_guard(
    examples: Sequence[torch.Tensor], is_resizable: Sequence[bool] = ()
) -> Callable[..., bool]:
    """Returns a native function that says whether its arguments have the metadata of `examples`.

    Sizes and strides are not compared where `is_resizable` is true. The function also says no if a
    tensor is given twice, or if other dispatch modes are active than now.
    """
    sizes: Any = None
    strides: Any = None
    if any(is_resizable):
        pairs = list(zip(examples, is_resizable, strict=True))
        sizes = [[None] * t.ndim if is_free else list(t.shape) for t, is_free in pairs]
        strides = [[None] * t.ndim if is_free else list(t.stride()) for t, is_free in pairs]
    guards = _guards.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check


# The address of a C function that does what `Tensor.data_ptr` does. Inductor's kernels use it too.
_DATA_PTR: int = _guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]


def addresses_of(tensors: Sequence[torch.Tensor]) -> bytes | None:
    """Each tensor's `data_ptr()`, packed for comparing, or None if one has no storage."""
    return extension.read_addresses(_DATA_PTR, tensors)


def is_transforming() -> bool:
    """Whether this runs under forward-mode differentiation or a transform of `torch.func`."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


def is_inferring_pipeline_shapes() -> bool:
    """Whether a pipeline stage is calling its module on uninitialized memory."""
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != PIPELINE_SHAPE_INFERENCE:
        frame = frame.f_back
    return frame is not None


_VERSION = operator.attrgetter("_version")


def write_counts(tensors: Sequence[torch.Tensor], are_written: Sequence[bool]) -> list[float]:
    """Each tensor's version, which in-place ops increment.

    An inference tensor has none. It gets NaN, which equals nothing, if it is written to, or else 0.
    """
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:
        return [
            (math.nan if is_written else 0) if tensor.is_inference() else tensor._version
            for tensor, is_written in zip(tensors, are_written, strict=True)
        ]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Has the running `backward()` call `callback` before it returns."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` an autograd node adds to."""
    functions: Any = torch._C._functions
    return node.variable if type(node) is functions.AccumulateGrad else None


def will_only_accumulate(node: Any) -> bool:
    """Whether the running backward adds to the `.grad` of `node`'s leaf, with no hook to see it."""
    leaf = node.variable
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks or not leaf.requires_grad:
        return False
    try:
        if not torch._C._will_engine_execute_node(node):
            return False
    except RuntimeError:  # Under torch.autograd.grad, PyTorch refuses this for a leaf.
        return False
    return not torch_internals.has_hooks(node)
