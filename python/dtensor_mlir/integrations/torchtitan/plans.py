"""Makes a plan from the `ShardingConfig`s of torchtitan's modules."""

import inspect
from typing import Any

from torch import nn
from torch.distributed.tensor import Placement, Replicate

from ..._plans.matching import escape
from ...errors import Error
from ...styles import Boundary, Leaf, Leaves
from . import internals


def placement_of(layout: Any) -> Placement | None:
    """The placement of `layout` along the tensor-parallel axis, which experts are split on too."""
    from spmd_types import spmd_type_to_dtensor_placement

    if layout is None:
        return None
    kinds = internals.types_by_axis(layout)
    kind = kinds.get("ep", kinds.get("tp"))
    placement: Placement = Replicate() if kind is None else spmd_type_to_dtensor_placement(kind)
    return placement


def _wanted(layout: Any) -> Placement | None:
    """The placement to ask for. A partial one is dropped, as the compiler places reductions."""
    placement = placement_of(layout)
    return None if placement is None or placement.is_partial() else placement


def dispatches(module: nn.Module) -> bool:
    return hasattr(module, "token_dispatcher")


def _inputs(config: Any, module: nn.Module) -> Leaves:
    if dispatches(module):
        # The config shards the tokens for an all-to-all. We replicate them, and each rank picks
        # those for its own experts.
        return Leaf(wanted=Replicate())
    if internals.forward_has_collectives():
        # The config only asserts the layouts that the modules before this one give.
        return None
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
    if internals.forward_has_collectives():
        layouts = config.output_shardings
    else:
        layouts = config.out_dst_shardings or config.out_src_shardings
    if isinstance(layouts, tuple):
        return {at: Leaf(wanted=_wanted(layout)) for at, layout in enumerate(layouts) if layout}
    return Leaf(wanted=_wanted(layouts))


def _boundary(path: str, module: nn.Module) -> Boundary:
    config, parameters = internals.config_of(module), {}
    for name, _ in module.named_parameters(recurse=False):
        if (placement := placement_of(config.state_shardings.get(name))) is None:
            raise Error(f"the ShardingConfig of {path!r} does not place its parameter {name!r}")
        parameters[name] = placement
    return Boundary(parameters, _inputs(config, module), _outputs(config))


def plan_of(root: nn.Module) -> dict[str, Boundary]:
    return {escape(p): _boundary(p, m) for p, m in root.named_modules() if internals.config_of(m)}


def prepare_for_tracing(root: nn.Module) -> None:
    """A linear layer of 0.5 adds to `weight.grad` in its own backward, and raises if traced so."""
    for module in root.modules():
        if getattr(module, "inplace_wgrad_accum", False):
            vars(module)["inplace_wgrad_accum"] = False
