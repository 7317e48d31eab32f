"""Compiles a model's blocks inside torchtitan's trainer, where shards are plain tensors.

A compiled block takes and returns the shards that torchtitan's own would, and stores its parameters
in the same way. So FSDP, pipelines, the loss, the optimizers and checkpoints need not know of us.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils.checkpoint import checkpoint

from ..._core.module_internals import module_tables
from ...errors import Error
from ...parallelize import parallelize_module
from ...styles import Boundary, Leaf
from . import internals
from .plans import dispatches, placement_of, plan_of, prepare_for_tracing

# The arguments after the hidden states that all tensor-parallel ranks have whole, and that need no
# gradient. torchtitan does not declare that, so a module that takes any other is left to it.
_WHOLE_ARGUMENTS = {
    *("attention_masks", "attention_metadata", "positions"),
    *("padding_mask", "padding_mask_T", "aux_loss_denominator"),
}
# With no mesh, these sort the tokens as on one device.
_PLAIN_DISPATCHERS = "LocalTokenDispatcher", "AllToAllTokenDispatcher"

# A module's dict of parameters or buffers, and a key in it.
_Slot = tuple[dict[str, Any], str]


@contextlib.contextmanager
def _holding(slots: Sequence[_Slot], tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (table, name), tensor in zip(slots, tensors, strict=True):
            stack.callback(table.__setitem__, name, table[name])
            table[name] = tensor
        yield


class _OnShards:
    """The `forward` of a planned module whose parameters and hidden states are plain shards."""

    def __init__(self, module: nn.Module, dims: Any, layout: Placement) -> None:
        from torchtitan.models.common.rope import RoPE

        self.__wrapped__, self._module, self._layout = module.forward, module, layout
        self._mesh: DeviceMesh = dims.get_mesh("tp")
        self._replicas = internals.OnlyMesh(
            dims.spmd_dense_mesh()["dp"] if dims.dp_enabled else None
        )
        self._parameters = [
            (module_tables(each).parameters, name)
            for each in module.modules()
            for name, _ in each.named_parameters(recurse=False)
        ]
        self._placements = [table[name].placements for table, name in self._parameters]
        self._statistics = [
            (module_tables(each).buffers, name)
            for each in module.modules()
            if not isinstance(each, RoPE)
            for name, _ in each.named_buffers(recurse=False)
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_rematerialized(self._module):
            return self._run(*args, **kwargs)
        import torch_remat

        # A program cannot be recomputed in part. If the policy saves every region, the compiler
        # chooses what to save, and otherwise all of the module is recomputed.
        module: Any = self._module
        run = self._run_twice if module.remat_should_recompute("compiled") else self._run
        name = module.remat_region_name("compiled")
        return torch_remat.region(run, name, recompute=False)(*args, **kwargs)

    def _run(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        import spmd_types

        if spmd_types.is_type_checking():
            raise Error("compiled blocks cannot be type-checked; turn off debug.spmd_typechecking")
        parameters = [
            DTensor.from_local(table[name], self._mesh, placements)
            for (table, name), placements in zip(self._parameters, self._placements, strict=True)
        ]
        whole = DTensor.from_local(hidden, self._mesh, [self._layout])
        with (
            _holding(self._parameters, parameters),
            self._replicas.applied(),
            internals.outside_remat(),
        ):
            result: DTensor = self.__wrapped__(whole, *args, **kwargs)
        return result.to_local()

    def _run_twice(self, *args: Any, **kwargs: Any) -> Any:
        """Runs now and again in the backward, on copies of the buffers, to count tokens once."""
        copies = [table[name].clone() for table, name in self._statistics]

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), _holding(self._statistics, copies)

        return checkpoint(self._run, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def _hidden_layout(module: nn.Module) -> Placement | None:
    """The layout that `module` declares for its first argument, unless its gradient is partial."""
    import spmd_types

    if (config := internals.config_of(module)) is None:
        return None
    first = next(iter(inspect.signature(module.forward).parameters), "")
    layout = internals.arriving_layouts(config).get(first)
    if layout is None or internals.types_by_axis(layout).get("tp") in (spmd_types.R, spmd_types.P):
        return None
    return placement_of(layout)


def _needs_torchtitan(module: Any, dims: Any) -> bool:
    """Whether the module communicates in a way that a program on the tp mesh cannot replace."""
    if dispatches(module):
        # If the experts span other ranks, tokens travel in numbers that are known only at run time.
        is_plain = type(module.token_dispatcher).__name__ in _PLAIN_DISPATCHERS
        return not is_plain or dims.ep not in (1, dims.tp)
    sums_over_replicas = type(module).__name__ == "BatchWiseLoadBalanceLoss" and dims.dp_enabled
    return sums_over_replicas or internals.parallelizes_itself(module)


def _can_compile(module: nn.Module, dims: Any) -> bool:
    _, *others = inspect.signature(module.forward).parameters.values()
    is_known = all(e.name in _WHOLE_ARGUMENTS or e.kind is e.VAR_KEYWORD for e in others)
    return is_known and not any(_needs_torchtitan(each, dims) for each in module.modules())


def _parts(model: nn.Module, dims: Any) -> Iterator[tuple[nn.Module, Placement]]:
    """Each block, or else its attention and feed-forward, with the layout of its hidden states."""
    from torchtitan.models.common.decoder import TransformerBlock

    for block in (each for each in model.modules() if isinstance(each, TransformerBlock)):
        children = dict(block.named_children())
        branches = [children[name] for name in ("attention", "feed_forward") if name in children]
        layouts = {branch: layout for branch in branches if (layout := _hidden_layout(branch))}
        if layouts and _can_compile(block, dims):
            yield block, next(iter(layouts.values()))
        else:
            yield from (each for each in layouts.items() if _can_compile(each[0], dims))


def _stored_layouts(path: str, module: nn.Module) -> Mapping[str, Any]:
    """The layouts in which FSDP is to store the module's own state."""
    import spmd_types
    from torchtitan.models.common.decoder_sharding import dense_param_placement

    layouts = dict(internals.config_of(module).state_shardings)
    for name, _ in module.named_buffers(recurse=False):
        if (placement := placement_of(layouts.get(name))) and placement.is_shard():
            raise Error(f"{path!r} shards its buffer {name!r}, which is not supported")
    for name, _ in module.named_parameters(recurse=False):
        if placement_of(layouts[name]) == Replicate():
            if "ep" in internals.types_by_axis(layouts[name]):
                raise Error(f"{path!r} replicates {name!r} among experts, which is not supported")
            # FSDP would sum the gradients of a replicated parameter, but ours are complete.
            layouts[name] = dense_param_placement(tp=spmd_types.I)
    return layouts


def _store_shards(part: nn.Module, dims: Any, forward: Callable[..., Any], _: object) -> None:
    for path, module in part.named_modules(prefix=type(part).__name__):
        if internals.config_of(module) is None:
            continue
        for name, planned in list(module.named_parameters(recurse=False)):
            whole = torch.empty(planned.shape, dtype=planned.dtype, device="meta")
            module_tables(module).parameters[name] = nn.Parameter(whole, planned.requires_grad)
        internals.shard_state(module, dims, _stored_layouts(path, module))
    vars(part)["forward"] = forward


def parallelize_blocks(model: nn.Module, dims: Any, options: Mapping[str, Any]) -> None:
    """Compiles the blocks of a model on `meta`, and lets torchtitan parallelize the rest."""
    kind, parts = type(model).__name__, list(_parts(model, dims))
    # A stage of a pipeline may have only the embedding or the head.
    if not parts and (getattr(model, "layers", None) or not dims.pp_enabled):
        raise Error(f"a {kind} has no block, attention or feed-forward that we can compile")
    if not all(parameter.is_meta for parameter in model.parameters()):
        raise Error(f"torchtitan's trainer must parallelize this {kind} while it is on 'meta'")
    for part, layout in parts:
        for path, module in part.named_modules(prefix=type(part).__name__):
            if internals.config_of(module) is None and list(module.parameters(recurse=False)):
                raise Error(f"{path!r} has parameters, but no ShardingConfig")
        prepare_for_tracing(part)
        plan = plan_of(part)
        plan[""] = dataclasses.replace(plan.get("", Boundary()), outputs=Leaf(wanted=layout))
        parallelize_module(part, dims.get_mesh("tp"), plan, src_data_rank=None, **options)
        forward = _OnShards(part, dims, layout)
        internals.replace_parallelize(part, functools.partial(_store_shards, part, dims, forward))
    internals.parallelize(model, dims)
