"""Replaces torchtitan's `model.parallelize()`, by reading its modules' `ShardingConfig`s.

torchtitan's overrides of that method build the rank into `forward`. We do not run them, so its
modules remain single-device code that we can trace.
"""

import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from .._plans.matching import escape
from ..errors import Error
from ..options import CostModel
from ..parallelize import parallelize_module
from ..styles import Boundary, Leaf, Leaves

_M = TypeVar("_M", bound=nn.Module)


def _config_of(module: nn.Module) -> Any:
    return getattr(module, "_sharding_config", None)


def _placement(layout: Any) -> Placement | None:
    """The placement of `layout` along the tensor-parallel axis, which experts are split on too."""
    from spmd_types import spmd_type_to_dtensor_placement  # type: ignore[import-untyped]

    if layout is None:
        return None
    kinds = {axis.value: kind for axis, kind in layout.per_axis_spmd_types().items()}
    kind = kinds.get("ep", kinds.get("tp"))
    placement: Placement = Replicate() if kind is None else spmd_type_to_dtensor_placement(kind)
    return placement


def _wanted(layout: Any) -> Placement | None:
    """The placement to ask for. A partial one is dropped, as the compiler places reductions."""
    placement = _placement(layout)
    return None if placement is None or placement.is_partial() else placement


def _dispatches(module: nn.Module) -> bool:
    return hasattr(module, "token_dispatcher")


def _inputs(config: Any, module: nn.Module) -> Leaves:
    if _dispatches(module):
        # The config shards the tokens for an all-to-all. We replicate them, and each rank picks
        # those for its own experts.
        return Leaf(wanted=Replicate())
    # torchtitan ignores a name that `forward` does not take, such as its norms' "input".
    known = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    sources, targets = config.in_src_shardings or {}, config.in_dst_shardings or {}
    return {
        name: Leaf(_wanted(sources.get(name)), _wanted(targets.get(name)))
        for name in {**sources, **targets}
        if takes_any or name in known
    }


def _outputs(config: Any) -> Leaves:
    layouts = config.out_dst_shardings or config.out_src_shardings
    if isinstance(layouts, tuple):
        return {at: Leaf(wanted=_wanted(layout)) for at, layout in enumerate(layouts) if layout}
    return Leaf(wanted=_wanted(layouts))


def _boundary(path: str, module: nn.Module) -> Boundary:
    config, parameters = _config_of(module), {}
    for name, _ in module.named_parameters(recurse=False):
        if (placement := _placement(config.state_shardings.get(name))) is None:
            raise Error(f"the ShardingConfig of {path!r} does not place its parameter {name!r}")
        parameters[name] = placement
    return Boundary(parameters, _inputs(config, module), _outputs(config))


def _plan(root: nn.Module) -> dict[str, Boundary]:
    return {escape(p): _boundary(p, m) for p, m in root.named_modules() if _config_of(m)}


def _without_dispatchers(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of `module` in which no tokens are sent to experts."""
    if _dispatches(module):
        return
    is_called = type(module).forward is not nn.Module.forward
    if is_called and not any(map(_dispatches, module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _without_dispatchers(child)


def _keep_as_planned(_: Any) -> None:
    """Replaces `parallelize` on a module that we have planned, so that torchtitan skips it."""


def parallelize_torchtitan(
    model: _M,
    parallel_dims: Any,
    *,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> _M:
    """Shards a torchtitan model in place. Call it instead of `model.parallelize(parallel_dims)`.

    The plan is read from the `ShardingConfig` of each module.

    Args:
        model: a torchtitan module whose configs have their `sharding_config` set.
        parallel_dims: torchtitan's `ParallelDims`, or just the tensor-parallel mesh.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.

    Returns:
        `model` itself.

    Raises:
        Error: if the model has no `ShardingConfig` or is already sharded, or `parallel_dims` has
            no tensor parallelism or asks for context parallelism.

    Example:
        >>> model = dtm.parallelize_torchtitan(config.build(), parallel_dims)
    """
    kind = type(model).__name__
    if not isinstance(model, nn.Module) or not any(map(_config_of, model.modules())):
        raise Error(
            f"a {kind} has no ShardingConfig; call update_from_config, or the model's "
            "set_..._sharding_config, on its config before building it"
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()) or any(
        getattr(module, "_parallelized", False) for module in model.modules()
    ):
        raise Error(f"this {kind} is already parallelized")
    mesh, experts_go_beyond = _mesh_of(parallel_dims)
    options: Any = {"strict": strict, "cost_model": cost_model, "reduce_dtype": reduce_dtype}
    if not (experts_go_beyond and any(map(_dispatches, model.modules()))):
        return parallelize_module(model, mesh, _plan(model), **options)
    # The experts span data-parallel ranks, so tokens travel in numbers that are known only at run
    # time. torchtitan therefore keeps its dispatchers and the modules above them, and we compile
    # the rest.
    for part, plan in [(part, _plan(part)) for part in _without_dispatchers(model)]:
        parallelize_module(part, mesh, plan, **options)
        vars(part)["parallelize"] = _keep_as_planned
    model.parallelize(parallel_dims)  # type: ignore[operator]
    return model


def _mesh_of(dims: Any) -> tuple[DeviceMesh, bool]:
    """The tensor-parallel mesh, and whether experts are spread beyond it."""
    if isinstance(dims, DeviceMesh) and dims.ndim == 1:
        return dims, False
    if not hasattr(dims, "spmd_backend"):
        raise Error(f"give torchtitan's ParallelDims or a mesh of one axis, not {dims!r}")
    if not dims.tp_enabled:
        raise Error("tp is 1, so there is no tensor parallelism to compile; use model.parallelize")
    if dims.cp_enabled:
        raise Error("context parallelism is not supported")
    if dims.ep_enabled and dims.ep < dims.tp:
        raise Error(f"ep ({dims.ep}) cannot be less than tp ({dims.tp})")
    if dims.spmd_backend != "partial_dtensor" and dims.dp_enabled:
        raise Error(
            "parameters become DTensors on the tensor-parallel mesh, so torchtitan's data and "
            f"expert parallelism need spmd_backend='partial_dtensor', not {dims.spmd_backend!r}"
        )
    return dims.get_mesh("tp"), dims.ep > dims.tp
