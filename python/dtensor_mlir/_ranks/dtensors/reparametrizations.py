"""Makes pruning, `weight_norm`, `spectral_norm` and parametrizations work on sharded parameters.

They compute a module's weight from other tensors. A compiled call traces that like any other code.
But they also compute outside the forward, as when they are applied or removed. There they get
whole tensors, since DTensor lacks some of their ops and each rank would draw its own mask.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm

from ..._core import module_internals, trees
from ..._core.patching import LastingPatches, wrapping
from ..broadcasts import from_source
from . import internals

Slot = tuple[dict[str, Any], str]


def _sharded(module: nn.Module, name: str = "") -> list[Slot]:
    """The DTensors of `module` that make up the tensor `name`, or else all that it has."""
    tables = module_internals.module_tables(module)
    return [
        (table, key)
        for table in (tables.parameters, tables.buffers, tables.attributes)
        for key, value in table.items()
        if isinstance(value, DTensor) and (not name or name in (key, key.rpartition("_")[0]))
        # An eager module reads its parameters whole already.
        if isinstance(getattr(module, key), DTensor)
    ]


def _whole(value: Any) -> Any:
    return value.full_tensor().contiguous() if isinstance(value, DTensor) else value


def _computed_whole(slots: Sequence[Slot], compute: Callable[[], Any]) -> Any:
    """Runs `compute` on whole parameters, and shards its result like the one of that shape."""
    given = [(table, key, table[key]) for table, key in slots]
    given = [each for each in given if isinstance(each[-1], nn.Parameter)]
    try:
        for table, key, parameter in given:
            table[key] = parameter.full_tensor()
        result = compute()
    finally:
        for table, key, parameter in given:
            table[key] = parameter
    if not given or isinstance(result, DTensor):
        return result
    result = DTensor.from_local(result, given[0][-1].device_mesh)
    alike = (each.placements for *_, each in given if each.shape == result.shape)
    return result.redistribute(placements=next(alike, result.placements))


def _compute_in_hook(
    original: Callable[..., Any], hook: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return original(hook, module, *args, **kwargs)
    slots = _sharded(module, internals.name_computed_by(hook))
    return _computed_whole(slots, lambda: original(hook, module, *args, **kwargs))


def _compute_parametrized(original: Callable[..., Any], steps: nn.Module) -> Any:
    if torch.compiler.is_compiling():
        return original(steps)
    slots = [slot for module in steps.modules() for slot in _sharded(module)]
    return _computed_whole(slots, lambda: original(steps))


def _agree_on(buffers: Iterable[torch.Tensor], mesh: DeviceMesh) -> None:
    """Gives all ranks the first one's `buffers`, which may have been drawn at random."""
    for buffer in buffers:
        buffer.detach().copy_(from_source(buffer.detach(), mesh, 0))


@contextlib.contextmanager
def _applying_to(targets: Sequence[tuple[nn.Module, str]]) -> Iterator[None]:
    """Lets the enclosed code reparametrize each module's named tensor as if it were not sharded."""
    meshes: dict[nn.Module, DeviceMesh] = {}
    # Each whole tensor by its id, with the DTensor that it stands for.
    stand_ins: dict[int, tuple[torch.Tensor, DTensor]] = {}
    old_buffers = {id(each): each for module, _ in targets for each in module.buffers(False)}
    try:
        for module, name in targets:
            for table, key in _sharded(module, name):
                tensor, meshes[module] = table[key], table[key].device_mesh
                whole = tensor.detach().full_tensor().contiguous()
                if isinstance(tensor, nn.Parameter):
                    whole = nn.Parameter(whole, tensor.requires_grad)
                table[key], stand_ins[id(whole)] = whole, (whole, tensor)
        yield
    finally:
        # A parameter may have got another name, such as "weight_orig".
        for module in meshes:
            for table in module_internals.module_tables(module)[:3]:
                table.update(
                    {k: stand_ins[id(v)][1] for k, v in table.items() if id(v) in stand_ins}
                )
    for module, mesh in meshes.items():
        new = (each for each in module.buffers(False) if id(each) not in old_buffers)
        _agree_on(new, mesh)
        # The weights that the enclosed code left as attributes come from the whole tensors.
        for hook in module_internals.module_tables(module).pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                hook(module, ())
            elif isinstance(hook, SpectralNorm):
                setattr(module, hook.name, getattr(module, f"{hook.name}_orig").detach())


def _apply(
    original: Callable[..., Any], module: nn.Module, name: str, *args: Any, **kwargs: Any
) -> Any:
    given = args, kwargs
    args, kwargs = trees.replace(given, map(_whole, trees.tensors(given)))
    with _applying_to([(module, name)]):
        return original(module, name, *args, **kwargs)


def _pruning(apply: Any, _: None) -> Any:
    def method(kind: type, *args: Any, **kwargs: Any) -> Any:
        return _apply(apply.__func__.__get__(kind), *args, **kwargs)

    return classmethod(method)


def _prune_globally(
    original: Callable[..., None],
    parameters: Any,
    pruning_method: type,
    importance_scores: Any = None,
    **kwargs: Any,
) -> None:
    if isinstance(importance_scores, dict):
        importance_scores = {key: _whole(each) for key, each in importance_scores.items()}
    parameters = list(parameters)
    with _applying_to(parameters):
        original(parameters, pruning_method, importance_scores, **kwargs)


def _start_power_iteration(
    original: Callable[..., None], norm: nn.Module, weight: Any, *args: Any, **kwargs: Any
) -> None:
    original(norm, _whole(weight), *args, **kwargs)
    if isinstance(weight, DTensor):
        _agree_on(norm.buffers(), weight.device_mesh)


def _replicated_norm(original: Callable[..., Any], weight: torch.Tensor, *args: Any) -> Any:
    norm = original(_whole(weight), *args)
    return DTensor.from_local(norm, weight.device_mesh) if isinstance(weight, DTensor) else norm


def _norm_and_direction(original: Callable[..., Any], norm: Any, weight: torch.Tensor) -> Any:
    return _replicated_norm(lambda whole: original(norm, whole)[0], weight), weight


def _set_original(original: Callable[..., None], target: torch.Tensor, value: Any) -> None:
    if isinstance(target, DTensor):
        target.data = value
    else:
        original(target, value)


PATCHES = LastingPatches("from the first plan")
PATCHES.add(
    "torch.nn.utils.prune:BasePruningMethod.apply_mask",
    "torch.nn.utils.spectral_norm:SpectralNorm.compute_weight",
    "torch.nn.utils.weight_norm:WeightNorm.compute_weight",
    replace=wrapping(_compute_in_hook),
    reason="Outside compiled code, these mix sharded parameters with plain buffers.",
)
PATCHES.add(
    "torch.nn.utils.parametrize:ParametrizationList.forward",
    replace=wrapping(_compute_parametrized),
    reason="Reading a parametrized weight runs code that was written for one device.",
)
PATCHES.add(
    "torch.nn.utils.prune:BasePruningMethod.apply",
    replace=_pruning,
    reason="A mask depends on the whole weight, and all ranks must have the same one.",
)
PATCHES.add(
    "torch.nn.utils.prune:global_unstructured",
    replace=wrapping(_prune_globally),
    reason="It flattens the weights, which DTensor cannot do to most shards.",
)
PATCHES.add(
    "torch.nn.utils.spectral_norm:SpectralNorm.apply",
    replace=lambda apply, _: staticmethod(wrapping(_apply)(apply, None)),
    reason="It draws the power iteration's vectors, which all ranks must share.",
)
PATCHES.add(
    "torch.nn.utils.parametrizations:_SpectralNorm.__init__",
    replace=wrapping(_start_power_iteration),
    reason="It draws the power iteration's vectors, and normalizes them in place.",
)
PATCHES.add(
    "torch.nn.utils.weight_norm:norm_except_dim",
    replace=wrapping(_replicated_norm),
    reason="The norms of a sharded weight may be partial, which a parameter cannot be.",
)
PATCHES.add(
    "torch.nn.utils.parametrizations:_WeightNorm.right_inverse",
    replace=wrapping(_norm_and_direction),
    reason="The norms of a sharded weight may be partial, which a parameter cannot be.",
)
PATCHES.add(
    "torch.nn.utils.parametrize:_maybe_set",
    replace=wrapping(_set_original),
    reason="It would swap the DTensor with another, which has none of its hooks and attributes.",
)
