"""The private APIs of PyTorch that the whole package uses."""

import contextlib
import operator
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch._decomp
import torch.distributed as dist
from torch._C._dynamo import guards as _guards
from torch._compile import _disable_dynamo
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils import _pytree
from torch.utils._mode_utils import no_dispatch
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
_Key = torch._C.DispatchKey

no_torch_function = torch._C._disabled_torch_function_impl
# A decorator, which unlike torch.compiler.disable does not import Dynamo before the first call.
opaque_to_torch_compile = _disable_dynamo


# Its `_is_profiler_enabled` is the quickest way to tell, and holds in all threads.
profiler = torch.autograd.profiler


def profiler_range(name: str, details: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    """As `record_function`, with a tenth of its overhead in the time that it records."""
    return torch._C._profiler._RecordFunctionFast(name, (), details)


def current_mesh() -> DeviceMesh | None:
    return _mesh_resources.mesh_stack[-1] if _mesh_resources.mesh_stack else None


def timeout_seconds(group: dist.ProcessGroup) -> float:
    backend: Any = group._get_backend(group._device_types[0])
    return float(backend.options._timeout.total_seconds())


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def gloo_backend(group: dist.ProcessGroup) -> dist.ProcessGroupGloo | None:
    """What `group` uses for CPU tensors, if that is Gloo."""
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def shard_orders(tensor: DTensor) -> list[Sequence[int]]:
    """The mesh axes of each sharded dimension in order, unless strided shards say so."""
    if any(isinstance(placement, StridedShard) for placement in tensor.placements):
        return []
    return [entry.mesh_dims for entry in tensor._spec.shard_order or ()]


def dtensor_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype
) -> DTensorSpec:
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype)
    spec = DTensorSpec(mesh, tuple(placements), meta)
    if spec.use_strided_shard_as_shard_order and (
        DTensorSpec._maybe_convert_StridedShard_to_shard_order(spec.placements, mesh) is None
    ):
        return DTensorSpec(mesh, spec.placements, meta, use_strided_shard_as_shard_order=False)
    return spec


def make_dtensor(piece: torch.Tensor, spec: DTensorSpec, cls: type[DTensor] = DTensor) -> DTensor:
    # `__init__` does nothing, slowly.
    return cls.__new__(cls, piece, spec, requires_grad=False)


@contextlib.contextmanager
def plain_tensors_replicated() -> Iterator[None]:
    """As `implicit_replication`, but it nests."""
    dispatcher = DTensor._op_dispatcher
    outer, dispatcher._allow_implicit_replication = dispatcher._allow_implicit_replication, True
    try:
        yield
    finally:
        dispatcher._allow_implicit_replication = outer


def spec_without_shape(spec: DTensorSpec) -> Hashable:
    return spec.mesh, spec.placements, spec.shard_order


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


_LOCAL = operator.attrgetter("_local_tensor")


def locals_of(dtensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Their data as quickly as it can be had, with no collective waited for."""
    return list(map(_LOCAL, dtensors))


def versions_of(tables: Iterable[dict[Any, Any]]) -> list[int]:
    """A dict gets a new number whenever it gains, loses or replaces an item."""
    return list(map(_guards.dict_version, tables))


def metadata_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Given tensors, says in one call whether they have all the metadata that these have now.

    It also says no to a tensor that is given twice, and under other dispatch modes.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class ModuleTables(NamedTuple):
    """The dicts in which a module keeps its state."""

    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    pre_hooks: dict[Any, Any]
    hooks: dict[Any, Any]
    backward_pre_hooks: dict[Any, Any]
    backward_hooks: dict[Any, Any]


def module_tables(m: torch.nn.Module) -> ModuleTables:
    return ModuleTables(
        vars(m),
        m._parameters,
        m._buffers,
        m._modules,
        m._forward_pre_hooks,
        m._forward_hooks,
        m._backward_pre_hooks,
        m._backward_hooks,
    )


_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)


def _is_observer(hook: Callable[..., Any]) -> bool:
    """PyTorch's global hooks, and that of a thread that traces, only follow which module runs."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "dtensor_mlir."))


def _users_hooks() -> dict[int, Callable[..., Any]]:
    # Copied at once, since another thread may change them.
    every = [item for hooks in _GLOBAL_HOOKS for item in list(hooks.items())]
    return {number: hook for number, hook in every if not _is_observer(hook)}


def global_hooks() -> tuple[int, ...]:
    """The numbers of the user's hooks that are registered for all modules."""
    if not any(_GLOBAL_HOOKS):
        return ()
    return tuple(_users_hooks())


def users_global_hooks() -> list[Callable[..., Any]]:
    return list(_users_hooks().values())


@contextlib.contextmanager
def without_observers() -> Iterator[None]:
    """In here, the global hooks that are not the user's do nothing."""
    with contextlib.ExitStack() as stack:
        for hooks in _GLOBAL_HOOKS:
            for number, hook in list(hooks.items()):
                if _is_observer(hook):
                    stack.callback(hooks.__setitem__, number, hook)
                    hooks[number] = lambda *_: None
        yield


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
    """A tensor with no data."""
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )


def restride(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a tensor from `make_wrapper` the shape and strides of another."""
    geometry = like.storage_offset(), like.shape, like.stride()
    with no_dispatch(), no_python_dispatcher(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(
            wrapper, like.untyped_storage(), *geometry
        )


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines `op` by other ops, which `op.decompose` calls."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd)


def decompositions(more: Sequence[OpOverloadPacket]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into the core ATen ops, and those of `more`."""
    core = torch._decomp._core_aten_decompositions_post_autograd()
    return {**core, **torch._decomp.get_decompositions(more)}


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_logging() -> bool:
    """Whether PyTorch's loggers are running, which ask for the rank."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch._logging") for name in modules)


def is_transforming() -> bool:
    """Whether this runs under forward-mode differentiation or a transform of `torch.func`."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


def is_inferring_pipeline_shapes() -> bool:
    """Whether a pipeline stage is calling its module on uninitialized memory."""
    running = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    return "PipelineStage._forward_metadata_inference" in running


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` hold for a subclass."""
    tensor._is_param = True


def version(tensor: torch.Tensor) -> int:
    """Grows with each in-place write, unless the tensor was made in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def autograd_nodes_made() -> int:
    """The number that this thread's next node gets."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    """The number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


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
    except RuntimeError:  # It refuses leaves under torch.autograd.grad.
        return False
    # A node shows its hooks only to the handle of another.
    for register in node.register_prehook, node.register_hook:
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return False
    return True
