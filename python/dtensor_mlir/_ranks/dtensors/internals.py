"""The private parts of DTensor, autograd and FSDP that the corrections need."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.distributed.tensor import DTensor, _redistribute

from ..._core import placed_parameters, torch_internals
from ..._core.patching import LastingPatches, wrapping

DTENSOR = "torch.distributed.tensor:DTensor"
_DISPATCHER = "torch.distributed.tensor._dispatch:OpDispatcher"
_LOCAL = vars(DTensor)["_local_tensor"]
# The property behind `tensor.data`.
DATA = vars(torch._C.TensorBase)["data"]


def stored_local(tensor: DTensor) -> torch.Tensor:
    """The local tensor as it is, even if a subclass would bring it up to date."""
    return torch_internals.local_of(_LOCAL.__get__(tensor))


def set_local(tensor: DTensor, local: torch.Tensor) -> None:
    _LOCAL.__set__(tensor, local)


def call_before_reads(kind: type[DTensor], update: Callable[[Any], None]) -> None:
    """Has `update(tensor)` run whenever code takes the local tensor of an instance of `kind`."""

    def read(tensor: DTensor) -> Any:
        update(tensor)
        return _LOCAL.__get__(tensor)

    kind._local_tensor = property(read, _LOCAL.__set__)  # type: ignore[assignment]


def version_of(tensor: torch.Tensor) -> int | None:
    """Counts the writes to `tensor` and its views. An inference tensor has no such count."""
    return None if tensor.is_inference() else tensor._version


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors use the memory of `tensor`, itself included."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The parameters registered on `module` itself. It may be still under construction."""
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]


def name_computed_by(hook: Any) -> str:
    """The name of the tensor that a hook for pruning or for a norm sets on its module."""
    return str(getattr(hook, "_tensor_name", None) or hook.name)


def has_node_hooks(leaf: torch.Tensor) -> bool:
    """Whether Python hooks are registered on the autograd node that accumulates `leaf.grad`."""
    # A tensor does not keep that node alive, and a live node holds the tensor.
    if leaf._use_count() == 1 or not (leaf.requires_grad and leaf.is_leaf):  # type: ignore[attr-defined]
        return False
    with torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    return torch_internals.has_hooks(node)


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def set_data(tensor: DTensor, value: DTensor) -> None:
    """Gives `tensor` the data, type and placements of `value`, and keeps its place in autograd."""
    local, spec = torch_internals.local_of(value).detach(), torch_internals.spec_of(value)
    DATA.__set__(tensor, torch_internals.make_dtensor(local, spec))
    tensor._local_tensor, tensor._spec = local, spec
    placed_parameters.note_replaced(tensor)


def _fsdp_groups() -> Iterator[Any]:
    for reference in list(_composable_state._module_state_mapping.values()):
        state = reference()
        # Older versions have one group.
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, groups or [getattr(state, "_fsdp_param_group", None)])


def _fsdp_parameters() -> Iterator[Any]:
    return (each for group in _fsdp_groups() for each in group.fsdp_params)


def is_freed_after_forward(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a parameter that FSDP has gathered, and frees when the forward ends."""
    return any(
        tensor is each._unsharded_param
        for group in _fsdp_groups()
        if group.is_unsharded and group._reshard_after_forward
        for each in group.fsdp_params
    )


def is_managed_by_fsdp(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and any(
        tensor is each.sharded_param or tensor is getattr(each, "_unsharded_param", None)
        for each in _fsdp_parameters()
    )


def redistribution_targets() -> list[str]:
    """Each name of the function that redistributes a local tensor, for ops and for `full_tensor`.

    That function is given the local tensor, its spec and the wanted spec.
    """
    name = "redistribute_local_tensor"
    return [
        f"{path}:{name}"
        for path, module in list(sys.modules.items())
        if path.startswith("torch.distributed.tensor.")
        and vars(module).get(name) is getattr(_redistribute, name)
    ]


_ADOPT = "_dtensor_mlir_adopt"


def catch_gathering_views(
    patches: LastingPatches,
    applies: Callable[[DTensor], bool],
    adopt: Callable[[DTensor, Any, Sequence[Any], int], None],
) -> None:
    """Calls `adopt(result, op, args, index)` for each result of a view op that had to copy.

    An op that redistributes its operands takes the dispatcher's slow path. That gives local
    tensors, which the dispatcher then passes to `wrap`.
    """

    def run(original: Any, dispatcher: Any, op: Any, args: Sequence[Any], info: Any) -> Any:
        results = original(dispatcher, op, args, info)
        if op.is_view and applies(base := args[0]):
            each = results if isinstance(results, list | tuple) else [results]
            for index, local in enumerate(each):
                if not share_memory(local, base._local_tensor):
                    vars(local)[_ADOPT] = op, args, index
        return results

    def wrap_and_adopt(wrap: Any, local: Any, spec: Any) -> Any:
        result = wrap(local, spec)
        if type(local) is torch.Tensor and hasattr(local, _ADOPT):
            adopt(result, *vars(local).pop(_ADOPT))
        return result

    patches.add(
        f"{_DISPATCHER}._dispatch_get_local_results_slow_path",
        replace=wrapping(run),
        reason="A view along a sharded dimension is a view of a gathered copy, with no sign of it.",
    )
    patches.add(
        f"{_DISPATCHER}.wrap",
        replace=lambda wrap, _: staticmethod(wrapping(wrap_and_adopt)(wrap, None)),
        reason="Such a view must know its source, to pass writes on and to see the source's.",
    )
