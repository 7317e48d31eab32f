"""Replaces torchtitan's `model.parallelize()`, by reading its modules' `ShardingConfig`s.

torchtitan's overrides of that method build the rank into `forward`. We do not run them, so its
modules remain single-device code that we can trace.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..._compat.versions import torchtitan_version
from ...errors import Error
from ...options import CostModel
from ...parallelize import parallelize_module
from . import internals
from .blocks import parallelize_blocks
from .plans import dispatches, plan_of, prepare_for_tracing

_M = TypeVar("_M", bound=nn.Module)


def _without_dispatchers(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of `module` in which no tokens are sent to experts."""
    if dispatches(module):
        return
    is_called = type(module).forward is not nn.Module.forward
    if is_called and not any(map(dispatches, module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _without_dispatchers(child)


def parallelize_torchtitan(
    model: _M,
    parallel_dims: Any,
    *,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> _M:
    """Shards a torchtitan model in place. Call it instead of `model.parallelize(parallel_dims)`.

    The plan is read from the `ShardingConfig` of each module, and the parameters become DTensors.
    But if torchtitan's trainer is calling, and expects plain shards, it gets those, as under
    `configure_torchtitan`.

    Args:
        model: a torchtitan module whose configs have their `sharding_config` set.
        parallel_dims: torchtitan's `ParallelDims` or `ParallelismContext`, or just the
            tensor-parallel mesh.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.

    Returns:
        `model` itself.

    Raises:
        Error: if the model has no `ShardingConfig` or is already sharded, or `parallel_dims` has
            no tensor parallelism or asks for context parallelism, or torchtitan is not 0.3 or 0.5.

    Example:
        >>> model = dtm.parallelize_torchtitan(config.build(), parallel_dims)
    """
    torchtitan_version()
    kind = type(model).__name__
    if not isinstance(model, nn.Module) or not any(map(internals.config_of, model.modules())):
        raise Error(
            f"a {kind} has no ShardingConfig; its config needs one before it is built, which in "
            "torchtitan 0.3 comes from update_from_config or the model's set_..._sharding_config"
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()) or any(
        map(internals.is_parallelized, model.modules())
    ):
        raise Error(f"this {kind} is already parallelized")
    options: Any = {"strict": strict, "cost_model": cost_model, "reduce_dtype": reduce_dtype}
    if isinstance(parallel_dims, DeviceMesh) and parallel_dims.ndim == 1:
        return _parallelize_whole(model, parallel_dims, options)
    _check(dims := parallel_dims)
    backend, in_trainer = internals.backend_of(dims), internals.is_called_by_trainer()
    if backend == "spmd_types" and in_trainer:
        parallelize_blocks(model, dims, options)
        return model
    if backend != "partial_dtensor" and (dims.dp_enabled or in_trainer):
        raise Error(
            "parameters become DTensors on the tensor-parallel mesh, which torchtitan's data and "
            f"expert parallelism do not take under {backend!r}; use its trainer with "
            "dtm.configure_torchtitan and the default backend, or 0.3's "
            "spmd_backend='partial_dtensor'"
        )
    if in_trainer and dims.ep == dims.tp:
        raise Error(
            "under spmd_backend='partial_dtensor' the trainer cannot clip the gradients of experts "
            "on the tensor-parallel mesh; use the default backend"
        )
    mesh = dims.get_mesh("tp")
    if dims.ep <= dims.tp or not any(map(dispatches, model.modules())):
        return _parallelize_whole(model, mesh, options)
    # The experts span data-parallel ranks, so tokens travel in numbers that are known only at run
    # time. torchtitan therefore keeps its dispatchers and the modules above them, and we compile
    # the rest.
    for part, plan in [(part, plan_of(part)) for part in _without_dispatchers(model)]:
        parallelize_module(part, mesh, plan, **options)
        internals.replace_parallelize(part, lambda _: None)
    internals.parallelize(model, dims)
    return model


def _parallelize_whole(model: _M, mesh: DeviceMesh, options: Any) -> _M:
    parallelize_module(model, mesh, plan_of(model), **options)
    prepare_for_tracing(model)
    if internals.forward_has_collectives():
        model.register_forward_pre_hook(_require_no_collectives)
    return model


def _require_no_collectives(model: nn.Module, _: object) -> None:
    from torchtitan.distributed.spmd_types import spmd_mesh_size

    if spmd_mesh_size("tp") > 1:
        raise Error(
            f"this {type(model).__name__} sees whole tensors, so torchtitan must not add its own "
            "collectives; call it outside activate_spmd(), or use dtm.configure_torchtitan"
        )


def _check(dims: Any) -> None:
    if not hasattr(dims, "tp_enabled"):
        raise Error(
            "give torchtitan's ParallelDims or ParallelismContext, or a mesh of one axis, "
            f"not {dims!r}"
        )
    if not dims.tp_enabled:
        raise Error("tp is 1, so there is no tensor parallelism to compile; use model.parallelize")
    if dims.cp_enabled:
        raise Error("context parallelism is not supported")
    if dims.ep_enabled and dims.ep < dims.tp:
        raise Error(f"ep ({dims.ep}) cannot be less than tp ({dims.tp})")
