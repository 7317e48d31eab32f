"""Plans for diffusers' models, and what their pipelines and `save_pretrained` do once planned.

Importing this module does not import diffusers.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from .._core.late_imports import when_imported
from .._core.patching import LastingPatches, wrapping
from .._plans.matching import escape
from ..errors import Error
from ..parallelize import Integration, outermost_regions, register_integration
from ..styles import Boundary, Leaf, Split, Style
from .transformers.internals import split_into_files
from .transformers.sampling import generate_together
from .transformers.saving import save_state

_MODELS, _PIPELINES = "diffusers.models.modeling_utils", "diffusers.pipelines.pipeline_utils"
_INTO_HEADS = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")
_OUT_OF_HEADS = ("to_out.0", "to_add_out")

# A linear layer, and how to shard it.
_Entry = tuple[nn.Module | None, Split]


def _parts(blocks: list[int]) -> int:
    """The fewest equal parts that `blocks`, the sizes of some packed matrices, consist of."""
    return sum(blocks) // math.gcd(*blocks)


def _entries_of(module: nn.Module) -> Iterator[_Entry]:
    """The entries for those of diffusers' shared layers that `module` is."""
    below = dict(module.named_modules())
    if "to_q" in below:
        yield from ((below.get(name), Split(by_outputs=True)) for name in _INTO_HEADS)
        yield from ((below.get(name), Split(by_outputs=False)) for name in _OUT_OF_HEADS)
    up, down = below.get("net.0.proj"), below.get("net.2")
    if isinstance(up, nn.Linear) and isinstance(down, nn.Linear):
        # A gated activation has its gate in the same matrix.
        yield up, Split(by_outputs=True, parts=up.out_features // down.in_features)
        yield down, Split(by_outputs=False)


def _own_entries(model: Any) -> Iterator[_Entry]:
    """The entries of the model's `_tp_plan`, which few models have."""
    if not getattr(model, "_tp_plan", None):
        return
    from diffusers.hooks import tensor_parallel as library

    for block, styles in library._resolve_tp_plan(model, model._tp_plan):
        for path, style in styles.items():
            layer = block.get_submodule(path)
            if isinstance(style, str):
                yield layer, Split(by_outputs=style.startswith("colwise"))
                continue
            blocks = library._packed_blocks(style, layer, path)
            yield layer, Split(isinstance(style, library.PackedColwiseParallel), _parts(blocks))
            # Flux joins its heads and its MLP's columns, which must then be split alike.
            if path == "proj_out" and hasattr(block, "proj_mlp"):
                yield block.proj_mlp, Split(True, blocks[-1] // math.gcd(*blocks))


def _style(layer: nn.Module, split: Split) -> Boundary:
    columns, weights = split.shard(-1), split.weights(layer, "diffusers_plan")
    if split.by_outputs:
        # The attention processors compute a head's width from the global shape.
        return Boundary(weights, Leaf(wanted=Replicate()), Leaf(wanted=columns))
    return Boundary(weights, Leaf(wanted=columns), Leaf(wanted=Replicate(), local=True))


def diffusers_plan(model: nn.Module) -> dict[str, Style]:
    """Returns a tensor-parallel plan for a model of diffusers.

    It shards attention by heads and feed-forward layers by columns. A model that has a plan for
    diffusers' own tensor parallelism also gets the layers that only that plan names.

    Args:
        model: a pipeline's denoiser, such as `pipe.transformer`, which is not sharded yet.

    Returns:
        A new dict of styles by module path, to edit or to give to `parallelize_module`.

    Raises:
        Error: if `model` is no module, is already sharded, or has no such layers.

    Example:
        >>> dtm.parallelize_module(pipe.transformer, mesh, dtm.diffusers_plan(pipe.transformer))
    """
    kind = type(model).__name__
    if not isinstance(model, nn.Module):
        raise Error(f"dtm.diffusers_plan takes a model such as pipe.transformer, not a {kind}")
    if any(isinstance(each, DTensor) for each in model.parameters()):
        raise Error(f"this {kind} is already sharded; load it without a parallel_config")
    splits = dict(entry for each in model.modules() for entry in _entries_of(each))
    splits |= _own_entries(model)
    plan: dict[str, Style] = {
        escape(path): _style(layer, splits[layer])
        for path, layer in model.named_modules()
        if layer in splits and isinstance(layer, nn.Linear)
    }
    if not plan:
        raise Error(f"a {kind} has no attention or feed-forward layer of diffusers; write a plan")
    return plan


@functools.cache
def _wrap_call(kind: Any) -> None:
    """Each class of pipeline has a `__call__` of its own, which draws the noise."""
    if not inspect.isfunction(original := vars(kind).get("__call__")):
        return

    @functools.wraps(original)
    def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        models = nn.ModuleList(e for e in vars(pipeline).values() if isinstance(e, nn.Module))
        return generate_together(models, functools.partial(original, pipeline), *args, **kwargs)

    kind.__call__ = call


def _wrap_calls_below(kind: Any) -> None:
    _wrap_call(kind)
    for subclass in kind.__subclasses__():
        _wrap_calls_below(subclass)


def _register(original: Callable[..., None], pipeline: Any, **modules: Any) -> None:
    _wrap_calls_below(sys.modules[_PIPELINES].DiffusionPipeline)
    original(pipeline, **modules)


def _save(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    if not any(outermost_regions(model)):
        original(model, *args, **kwargs)
        return
    if call.arguments.get("use_flashpack") or not call.arguments.get("safe_serialization", True):
        raise Error("a planned model can be saved only as safetensors")

    def write(folder: str, lazy: dict[str, Any]) -> None:
        call.arguments["save_directory"] = folder
        with mock.patch.dict(vars(model), state_dict=lambda: lazy):
            original(*call.args, **call.kwargs)

    state, folder = model.state_dict(), call.arguments["save_directory"]
    save_state(model, state, folder, write, "save_pretrained")


MODELS = LastingPatches("from the first plan, once diffusers' models are imported")
MODELS.add(
    f"{_MODELS}:ModelMixin.save_pretrained",
    replace=wrapping(_save),
    reason="safetensors cannot write DTensors.",
)
MODELS.add(
    f"{_MODELS}:split_torch_state_dict_into_shards",
    replace=wrapping(split_into_files),
    reason="It would put all lazy tensors in one file.",
)
PIPELINES = LastingPatches("from the first plan, once diffusers' pipelines are imported")
PIPELINES.add(
    f"{_PIPELINES}:DiffusionPipeline.register_modules",
    replace=wrapping(_register),
    reason="A pipeline whose class is imported later would draw other noise on each rank.",
)


def _adopt_pipelines() -> None:
    PIPELINES.install()
    _wrap_calls_below(sys.modules[_PIPELINES].DiffusionPipeline)


def _after_planning(_: nn.Module) -> None:
    when_imported(_MODELS, MODELS.install)
    when_imported(_PIPELINES, _adopt_pipelines)


register_integration(Integration(_after_planning))
