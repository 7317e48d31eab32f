"""Makes `resize_token_embeddings` work on a planned model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from ..._core.patching import LastingPatches, wrapping
from ..._plans import matching
from ..._ranks.whole_parameters import whole_parameters
from ...parallelize import parallelize_module, region_of
from ...styles import Boundary


def _plan_like(new: nn.Module, old: nn.Module) -> None:
    if new is old or (region := region_of(old)) is None:
        return
    placements = {n: p.placements for n, p in old.named_parameters() if isinstance(p, DTensor)}
    parallelize_module(new, region.mesh, Boundary(placements))
    for rule in matching.rules_of(old):
        matching.attach(new, rule)


def _resize(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    def tables() -> list[nn.Module]:
        found = model.get_input_embeddings(), model.get_output_embeddings()
        return [each for each in found if each is not None]

    old = tables()
    if not any(map(region_of, old)):
        return original(model, *args, **kwargs)
    with whole_parameters(nn.ModuleList(old), within=model):
        result = original(model, *args, **kwargs)
    for new, earlier in zip(tables(), old, strict=True):
        _plan_like(new, earlier)
    return result


PATCHES = LastingPatches("from the first plan, once transformers' models are imported")
PATCHES.add(
    "transformers.modeling_utils:PreTrainedModel.resize_token_embeddings",
    replace=wrapping(_resize),
    reason="It mixes plain tensors with DTensors, and makes a new head that has no plan.",
)
