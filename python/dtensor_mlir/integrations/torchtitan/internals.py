"""torchtitan's private attributes, and what differs between its releases."""

import contextlib
import contextvars
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._compat.versions import torchtitan_version


def forward_has_collectives() -> bool:
    """In 0.5 a module's `forward` has its collectives. In 0.3 its config declares them."""
    return torchtitan_version() >= (0, 5)


def config_of(module: nn.Module) -> Any:
    """The module's `ShardingConfig`, or None."""
    return getattr(module, "_sharding_config", None)


def arriving_layouts(config: Any) -> Mapping[str, Any]:
    """The layouts in which a module gets its arguments, by name."""
    return (config.input_shardings if forward_has_collectives() else config.in_src_shardings) or {}


def types_by_axis(layout: Any) -> dict[str, Any]:
    from torchtitan.distributed import spmd_types

    if forward_has_collectives():
        kinds = spmd_types._per_axis_types(layout)
    else:
        kinds = layout.per_axis_spmd_types()
    return {axis.value: kind for axis, kind in kinds.items()}


def backend_of(dims: Any) -> str:
    """How torchtitan holds shards. Under "spmd_types" they are plain tensors."""
    return "spmd_types" if forward_has_collectives() else str(dims.spmd_backend)


def is_parallelized(module: nn.Module) -> bool:
    return getattr(module, "_parallelized", False)


def _parallelize_name() -> str:
    return "_parallelize" if forward_has_collectives() else "parallelize"


def parallelize(module: nn.Module, dims: Any) -> None:
    """Applies torchtitan's own tensor and expert parallelism."""
    getattr(module, _parallelize_name())(dims)


def parallelizes_itself(module: nn.Module) -> bool:
    """Whether a module of 0.5 has a step of its own that we would skip, as quantized ones do."""
    owners = [kind for kind in type(module).__mro__ if "_parallelize" in vars(kind)]
    return len(owners) > 1


def replace_parallelize(module: nn.Module, by: Callable[[Any], object]) -> None:
    """Makes the next request to parallelize this one module call `by`, with the parallel dims."""

    def once(dims: Any) -> None:
        del vars(module)[_parallelize_name()]
        by(dims)

    vars(module)[_parallelize_name()] = once


def shard_state(module: nn.Module, dims: Any, layouts: Mapping[str, Any]) -> None:
    """Cuts the module's own state to plain shards, which FSDP takes to have these layouts."""
    config = dataclasses.replace(config_of(module), state_shardings=dict(layouts))
    vars(module).update(_sharding_config=config, _parallelized=True)
    module._distribute_states(dims)  # type: ignore[operator]


def is_called_by_trainer() -> bool:
    trainers = "torchtitan.trainer", "torchtitan.training_engine"
    return any(
        frame.f_globals.get("__name__") in trainers for frame, _ in traceback.walk_stack(None)
    )


@contextlib.contextmanager
def _with_attributes(owner: object, **values: Any) -> Iterator[None]:
    attributes = vars(owner)
    saved = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(saved)


class OnlyMesh:
    """Hides all other meshes from torchtitan's modules, which then skip the collectives on them."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        from spmd_types import _state, set_current_mesh

        # Compiled code reads these stacks, so new ones in each call would compile it again.
        self._meshes, self._entries = [mesh], []
        if mesh is not None:
            with set_current_mesh(mesh):
                self._entries.append(_state._tls.mesh_stack[-1])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from spmd_types._state import _tls
        from torchtitan.distributed.spmd_types import _MESH_TLS

        hidden = {"sparse_mesh": None, "dense_sp_enabled": False}
        with (
            _with_attributes(_MESH_TLS, mesh_stack=self._meshes, **hidden),
            _with_attributes(_tls, mesh_stack=self._entries),
        ):
            yield


def is_rematerialized(module: nn.Module) -> bool:
    """Whether the module is in a block that 0.5 has put under activation checkpointing."""
    return bool(getattr(module, "_remat_block_fqn", "") or getattr(module, "_remat_module_fqn", ""))


@contextlib.contextmanager
def outside_remat() -> Iterator[None]:
    """Hides the running checkpoint. It is new in each call, so reading it would recompile."""
    if not forward_has_collectives():
        yield
        return
    from torch_remat._region import _state

    with contextlib.ExitStack() as stack:
        if hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
            # The checkpoint's own hook still needs it.
            run: Any = contextvars.copy_context().run
            pack = functools.partial(run, hooks[0])
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]))
        stack.callback(_state.reset, _state.set(None))
        yield
