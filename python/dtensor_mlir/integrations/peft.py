"""Lets PEFT add, merge and save adapters in a planned model, and lays the adapters out.

PEFT's own code runs as it would on one device: it sees one layer's whole parameters at a time.
Importing this module does not import PEFT.
"""

import collections
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._core import layouts, placed_parameters
from .._core.late_imports import when_imported
from .._core.layouts import Layout, Mesh
from .._core.patching import LastingPatches, wrapping
from .._plans import matching
from .._plans.matching import Rule, Setting, Settings, escape, join, rules_of
from .._ranks.whole_parameters import whole_parameters
from .._ranks.writers import WRITER, written_by_one_rank
from ..parallelize import (
    Integration,
    outermost_regions,
    parallelize_module,
    region_of,
    register_integration,
    remove_region,
)

_TUNERS = "peft.tuners.tuners_utils"

# For the adapters that follow their base layer, the dimension that matches the base layer's
# outputs, and the one that matches its inputs. All others are replicated.
_DIMS: dict[str, tuple[int | None, int | None]] = {
    "lora_A": (None, 1),
    "lora_B": (0, None),
    "lora_magnitude_vector": (0, None),
}
_wrapped_kinds: set[type] = set()


def _is_a(module: nn.Module, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def _is_adapted(module: nn.Module) -> bool:
    """Whether `module` is PEFT's replacement for a layer, which it holds as `base_layer`."""
    return _is_a(module, _TUNERS, "BaseTunerLayer")


def is_wrapper(module: nn.Module) -> bool:
    """Whether `module` is one of the two that PEFT puts around a model."""
    return _is_a(module, _TUNERS, "BaseTuner") or _is_a(module, "peft.peft_model", "PeftModel")


def _is_placed(parameter: Any) -> bool:
    return isinstance(parameter, DTensor) and not placed_parameters.is_unplanned(parameter)


def _layouts(layer: Any, places: Layout) -> Iterator[tuple[str, Layout]]:
    """The layout of each adapter's parameter that follows a base weight with the layout `places`.

    A column-wise layer's adapter then needs no collective in the forward, and a row-wise layer's
    none in the backward.
    """
    is_transposed = getattr(layer, "fan_in_fan_out", False)
    for name, parameter in layer.named_parameters():
        dims = _DIMS.get(name.partition(".")[0])
        if dims is None or _is_placed(parameter):
            continue
        layout = tuple(
            place._replace(dim=dim)
            if place.kind == "shard" and (dim := dims[place.dim != is_transposed]) is not None
            else layouts.Place()
            for place in layouts.normalized(places, 2)
        )
        fits = not layouts.misfit(layout, parameter.shape, parameter.dtype)
        if fits and not layouts.is_replicated(layout):
            yield name, layout


def _weight_layout(base: nn.Module, wanted: dict[int, Layout], mesh: Mesh) -> Layout | None:
    """The layout on `mesh` that a linear layer's weight has, or is about to get."""
    weight = getattr(base, "weight", None)
    if isinstance(base, nn.Embedding) or not isinstance(weight, Tensor) or weight.ndim != 2:
        return None
    if not (isinstance(weight, DTensor) and _is_placed(weight)):
        return wanted.get(id(weight))
    if (region := region_of(base)) is None or Mesh.of(region.mesh) != mesh:
        return None
    # FSDP's axes come first.
    return layouts.from_placements(weight.placements[-len(mesh.shape) :], mesh, 2)


def _rules_of_adapters(
    root: nn.Module, rules: matching.Rules, mesh: Mesh
) -> Iterator[tuple[nn.Module, Rule]]:
    """Makes each adapted layer follow its base layer, which is planned or which `rules` plan."""
    if not (layers := [each for each in root.modules() if _is_adapted(each)]):
        return
    wanted, new = matching.wanted_layouts(rules), collections.defaultdict(list)
    for module, rule in rules:
        new[module].append(rule)
    for layer in layers:
        base = cast(Any, layer).get_base_layer()
        known = [*rules_of(base), *new[base]]
        key = known[-1].key if known else "*"
        places = _weight_layout(base, wanted, mesh)
        for name, layout in _layouts(layer, places) if places else ():
            owner, _, leaf = name.rpartition(".")
            if id(layer.get_parameter(name)) not in wanted:
                rule = Rule(join(key, escape(owner)), {leaf: layout}, Settings(), Settings())
                yield layer.get_submodule(owner), rule
        # Otherwise a sharded adapter would make DTensors of the results, and of all that follows.
        region = region_of(base)
        is_on_mesh = new[base] or (region and Mesh.of(region.mesh) == mesh)
        last = next((each.outputs.every for each in reversed(known) if any(each.outputs)), None)
        if last and is_on_mesh and not (rules_of(layer) or new[layer]):
            outputs = Settings(Setting(wanted=last.wanted, local=last.local))
            yield layer, Rule(key, {}, Settings(), outputs)


def _layers_inside(module: Any) -> list[nn.Module]:
    if _is_adapted(module):
        return [module.get_base_layer()]
    if _is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        copies = module.modules_to_save.values() if hasattr(module, "modules_to_save") else ()
        return [module.original_module, *copies]
    return []


def _on_whole_layer(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    if region_of(layer.get_base_layer()) is None:
        return original(layer, *args, **kwargs)
    with whole_parameters(layer):
        return original(layer, *args, **kwargs)


def _merge_on_whole_layers(kind: type) -> None:
    """Each kind of adapter has methods of its own, so they are wrapped as the kinds turn up."""
    for name in () if kind in _wrapped_kinds else ("merge", "unmerge"):
        setattr(kind, name, wrapping(_on_whole_layer)(getattr(kind, name), None))
    _wrapped_kinds.add(kind)


def _inject(original: Callable[..., Any], tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(outermost_regions(model)):
        return original(tuner, model, *args, **kwargs)
    create = tuner._create_and_replace

    def create_from_whole(config: Any, name: str, target: Any, *rest: Any, **named: Any) -> Any:
        given = inspect.signature(create).bind(config, name, target, *rest, **named).arguments
        with whole_parameters(target, within=given["parent"]):
            return create(config, name, target, *rest, **named)

    with mock.patch.object(tuner, "_create_and_replace", create_from_whole):
        result = original(tuner, model, *args, **kwargs)
    for region in list(outermost_regions(model)):
        parallelize_module(region.module, region.mesh)
    return result


def _add_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    region = next(outermost_regions(model.base_model), None)
    if region and (prompts := getattr(model, "prompt_encoder", None)):
        parallelize_module(prompts, region.mesh)
    return result


def _save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    if not any(outermost_regions(model)):
        original(model, *args, **kwargs)
        return
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.arguments.setdefault("is_main_process", dist.get_rank() == WRITER)
    with written_by_one_rank("save_pretrained"):
        original(*call.args, **call.kwargs)


PATCHES = LastingPatches("from the first plan, once PEFT is imported")
PATCHES.add(
    f"{_TUNERS}:BaseTuner.inject_adapter",
    replace=wrapping(_inject),
    reason="It sizes adapters by a rank's shard, and leaves them as plain tensors.",
)
PATCHES.add(
    "peft.peft_model:PeftModel.add_adapter",
    replace=wrapping(_add_adapter),
    reason="Learned prompts would be plain tensors, which each rank draws for itself.",
)
PATCHES.add(
    "peft.peft_model:PeftModel.save_pretrained",
    replace=wrapping(_save),
    reason="All ranks would write the same files at once.",
)


def _after_planning(module: nn.Module) -> None:
    when_imported("peft", PATCHES.install)
    if _TUNERS not in sys.modules:
        return
    for layer in filter(_is_adapted, module.modules()):
        _merge_on_whole_layers(type(layer))
    # The model inside is compiled, just as if PEFT had wrapped it after planning.
    for wrapper in filter(is_wrapper, module.modules()):
        remove_region(wrapper)


register_integration(Integration(_after_planning))
matching.unwrappers.append(_layers_inside)
matching.completers.append(_rules_of_adapters)
