"""The private APIs of PyTorch that the whole package uses."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch._decomp
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "AsyncCollectiveTensor",
    "DTensorSpec",
    "OpOverload",
    "OpOverloadPacket",
    "StridedShard",
    "TorchDispatchMode",
]

_T = TypeVar("_T", bound=torch.Tensor)

no_torch_function = torch._C._disabled_torch_function_impl


def current_mesh() -> DeviceMesh | None:
    return _mesh_resources.mesh_stack[-1] if _mesh_resources.mesh_stack else None


def shard_orders(tensor: DTensor) -> list[Sequence[int]]:
    """For each sharded dimension, its mesh axes in order. Empty if strided shards encode that."""
    if any(isinstance(placement, StridedShard) for placement in tensor.placements):
        return []
    return [entry.mesh_dims for entry in tensor._spec.shard_order or ()]


def dtensor_spec(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> DTensorSpec:
    """The spec of a contiguous DTensor."""
    strides = torch.empty(size=shape, device="meta").stride()
    meta = TensorMeta(torch.Size(shape), strides, dtype)
    spec = DTensorSpec(mesh, tuple(placements), meta)
    if spec.use_strided_shard_as_shard_order and (
        DTensorSpec._maybe_convert_StridedShard_to_shard_order(spec.placements, mesh) is None
    ):
        return DTensorSpec(mesh, spec.placements, meta, use_strided_shard_as_shard_order=False)
    return spec


def make_dtensor(shard: torch.Tensor, spec: DTensorSpec, cls: type[DTensor] = DTensor) -> DTensor:
    # Skip `__init__`, which does nothing but is slow.
    return cls.__new__(cls, shard, spec, requires_grad=False)


@contextlib.contextmanager
def plain_tensors_replicated() -> Iterator[None]:
    """Like PyTorch's `implicit_replication`, but it can be nested."""
    dispatcher = DTensor._op_dispatcher
    outer, dispatcher._allow_implicit_replication = dispatcher._allow_implicit_replication, True
    try:
        yield
    finally:
        dispatcher._allow_implicit_replication = outer


def expression_of(number: Any) -> Any:
    """The sympy expression of a symbolic number, simplified by the guards so far."""
    return number.node.expr


def original_expression_of(number: Any) -> Any:
    return number.node._expr


def example_of(size: Any) -> int:
    return int(size.node.hint)


def spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data, outside autograd and with any collective on it complete."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.trigger_wait() if type(tensor) is AsyncCollectiveTensor else tensor


def split_pytree_node(value: Any) -> tuple[list[Any], Any, Callable[..., Any]] | None:
    """The children, context and unflatten function of a type that is registered with pytree."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
    return None if node is None else (*node.flatten_fn(value), node.unflatten_fn)


def make_wrapper(
    cls: type[_T],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _T:
    """An instance of the tensor subclass `cls` that has metadata but no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )


def has_hooks(node: Any) -> bool:
    """Whether Python hooks are registered on an autograd node."""
    # A node's hooks can only be seen through the handle of one, so register one for a moment.
    for register in node.register_prehook, node.register_hook:
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(local_of(tensor), torch._subclasses.FakeTensor)


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, which include the one that sets a default device."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


has_function_modes = torch._C._is_torch_function_mode_enabled


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema
