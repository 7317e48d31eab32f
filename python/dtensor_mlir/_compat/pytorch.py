"""Makes the supported versions of PyTorch behave alike, where we depend on that."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import error_here
from .versions import TORCH

# The method in which a pipeline stage calls its module to learn the shapes of its results.
PIPELINE_SHAPE_INFERENCE = (
    "PipelineStage._forward_metadata_inference"
    if TORCH >= (2, 12)
    else "PipelineStage._shape_inference"
)

# The meta kernels of these ops give a float32 result where the real kernels give a float64.
WRONG_ON_META = (
    (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,) if TORCH < (2, 13) else ()
)


def refuse_crashing_call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises for grouped attention with no key heads, on which 2.11 divides by zero and dies."""
    is_attention = op is torch.ops.aten.scaled_dot_product_attention.default
    if TORCH >= (2, 12) or not (is_attention and kwargs.get("enable_gqa")):
        return
    if any(each.ndim > 2 and each.shape[-3] == 0 for each in args[1:3]):
        raise error_here("with PyTorch 2.11, grouped attention needs a key head and a value head")


# In newer versions, `torch.distributions` tests an argument in one function and raises in another.
_ALL_TRUE = "_all_true_or_runtime_assert"
VALIDATION_HELPERS = (
    [f"torch.distributions.distribution:{_ALL_TRUE}"]
    if hasattr(torch.distributions.distribution, _ALL_TRUE)
    else []
)

# Before 2.16, `torch.compiler.is_compiling()` reads a global flag, which tracing patches.
HAS_COMPILING_FLAG = TORCH < (2, 16)


def compile_session() -> contextlib.AbstractContextManager[object]:
    """Makes `torch.compiler.is_compiling()` true in this thread, unless `HAS_COMPILING_FLAG`."""
    compiler: Any = torch.compiler
    return contextlib.nullcontext() if HAS_COMPILING_FLAG else compiler._compile_session_context()


def collective_decompositions() -> dict[Any, Callable[..., Any]]:
    """Decomposes `wait_tensors`, which 2.15 added, into one `wait_tensor` for each result."""
    ops = torch.ops._c10d_functional
    if not hasattr(ops, "wait_tensors"):
        return {}
    return {ops.wait_tensors.default: lambda tensors: list(map(ops.wait_tensor, tensors))}


def _distinct(results: Sequence[Any]) -> tuple[Any, ...]:
    """`results`, with each repeated tensor replaced by a new object for the same data."""
    return tuple(
        each.detach()
        if isinstance(each, torch.Tensor) and any(each is other for other in results[:index])
        else each
        for index, each in enumerate(results)
    )


def repair_autograd_functions(graph: fx.GraphModule) -> None:
    """Mends a graph from 2.11's Dynamo, in which an `autograd.Function` may lose its gradient.

    Dynamo adds the forward's intermediate values to its results. After `x.copy_(y)`, as in
    `dist.all_reduce(x)`, one of those is `x` again, and autograd gives the gradient of `x` to that
    extra result, which the backward ignores.
    """
    if TORCH >= (2, 12):
        return
    apply = torch.ops.higher_order.autograd_function_apply
    for module in [each for each in graph.modules() if isinstance(each, fx.GraphModule)]:
        calls = module.graph.find_nodes(op="call_function", target=apply)
        for name in {call.args[0].target for call in calls}:
            forward: Any = module.get_submodule(name)
            output = forward.graph.output_node()
            ((results, saved),) = output.args
            with forward.graph.inserting_before(output):
                output.args = ((forward.graph.call_function(_distinct, (results,)), saved),)
            forward.recompile()


@functools.cache
def repair_strided_shards() -> None:
    """Stops 2.11 from reading every strided shard as an order of the mesh's axes.

    Some strided shards, such as those of a packed weight, encode no such order. In 2.11, a DTensor
    with one cannot be redistributed after any op, even `detach`. Strided shards that do encode an
    order are not affected.
    """
    if TORCH >= (2, 12):
        return
    initialize = DTensorSpec.__post_init__

    def post_init(spec: DTensorSpec) -> None:
        if spec.use_strided_shard_as_shard_order is None and any(
            isinstance(placement, _StridedShard) for placement in spec.placements
        ):
            order = spec._maybe_convert_StridedShard_to_shard_order(spec.placements, spec.mesh)
            spec.use_strided_shard_as_shard_order = order is not None
        initialize(spec)

    DTensorSpec.__post_init__ = post_init  # type: ignore[assignment, method-assign]


class _ToSubclass(TorchDispatchMode):
    """Calls a tensor subclass's `__torch_dispatch__` for the ops that have one as an operand."""

    def __init__(self, subclass: type[DTensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._subclass: Any = subclass

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._subclass in types:
            return self._subclass.__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **(kwargs or {}))


# These getters run no op, and each compiled call reads some of them, so they skip the slow mode.
_METADATA = frozenset(
    getattr(torch.Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad")
)


class _DispatchedThroughMode(DTensor):
    """Calls a subclass's `__torch_dispatch__` from a dispatch mode, since 2.11 would skip it."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(*args)
            with _ToSubclass(cls):
                return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*args, **(kwargs or {}))


# The base for a subclass of DTensor that overrides `__torch_dispatch__` and calls `super()`.
SubclassableDTensor = DTensor

if TORCH < (2, 12):
    SubclassableDTensor = _DispatchedThroughMode  # type: ignore[misc]
