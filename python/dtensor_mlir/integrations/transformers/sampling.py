"""Makes the ranks of a mesh choose the same tokens when `generate` samples.

Every rank runs the decoding loop and samples from the same logits, with PyTorch's default
generators. So for the length of a `generate` call, each rank uses the first rank's generator
states. That takes one exchange on the host for the whole call, and covers every decoding method.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._plans.matching import rules_of
from ..._ranks.generators import borrowed, torch_streams
from ..._ranks.worlds import world_of
from ..._tracing.trace import current
from ...parallelize import region_of
from .masks import is_model


class _Thread(threading.local):
    is_generating = False


_thread = _Thread()


def _input_axes(module: nn.Module) -> Iterator[int]:
    """The mesh axes along which the plan declares that the inputs of `module` are sharded."""
    for rule in rules_of(module):
        for setting in filter(None, (rule.inputs.every, *rule.inputs.each.values())):
            yield from (
                i for i, place in enumerate(setting.declared or ()) if place.kind == "shard"
            )


def meshes_of(models: Iterable[nn.Module]) -> dict[DeviceMesh, set[int]]:
    """The meshes that `models` are planned on, each with its data-parallel axes.

    An axis is data-parallel if the ranks along it pass different tokens. The plan says so on a
    module that takes the tokens, which is a model or an embedding.
    """
    found: dict[DeviceMesh, set[int]] = {}
    for module in (each for model in models for each in model.modules()):
        if region := region_of(module):
            axes = found.setdefault(region.mesh, set())
            if is_model(module) or isinstance(module, nn.Embedding):
                axes.update(_input_axes(module))
    return found


def _sampling_together(
    mesh: DeviceMesh, data_axes: set[int]
) -> contextlib.AbstractContextManager[object]:
    world = world_of(mesh)
    first = tuple(at if axis in data_axes else 0 for axis, at in enumerate(world.coordinates))
    rank = list(world.mesh.coordinates()).index(first)
    # A model on a GPU samples on the CPU if its prompt or its assistant is there.
    return borrowed(torch_streams(world), world, "generate()", rank)


def generate_together(
    model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `generate`, with the same random numbers on the ranks of each mesh of `model`."""
    # An assistant's `generate` runs once for every few tokens, within that of the main model.
    if _thread.is_generating or current():
        return generate(*args, **kwargs)
    assistants = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "is_generating", False)
        meshes = meshes_of([model, *assistants])
        for mesh, data_axes in meshes.items():
            stack.enter_context(_sampling_together(mesh, data_axes))
            _thread.is_generating = True
        generated = generate(*args, **kwargs)
    for mesh in meshes:
        world_of(mesh).confirm_replicas()
    return generated


@functools.cache
def _wrap_method(kind: Any) -> None:
    original = kind.generate

    @functools.wraps(original)
    def generate(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return generate_together(self, functools.partial(original, self), *args, **kwargs)

    kind.generate = generate


def enable(module: nn.Module) -> None:
    """Wraps transformers' `generate`, and each override of it in `module`.

    The base class is wrapped because `module` may be a part of a model, such as one layer, from
    which we cannot reach the model. A model with no planned part generates as it did.
    """
    if (library := sys.modules.get("transformers.generation.utils")) is None:
        return
    _wrap_method(library.GenerationMixin)
    for model in filter(is_model, module.modules()):
        for kind in type(model).__mro__:
            if inspect.isfunction(vars(kind).get("generate")):
                _wrap_method(kind)
        # A checkpoint that has its own decoding loop puts it on the instance.
        own = vars(model).get("generate")
        if own is not None and getattr(own, "func", None) is not generate_together:
            vars(model)["generate"] = functools.partial(generate_together, model, own)
