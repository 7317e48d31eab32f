"""What an `Accelerator` does differently once it has been given a planned model.

The ranks of the model's mesh count as one replica. They get the same batches, and a metric counts
their results once. If there are more ranks, the replicas are data-parallel.
"""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._core.patching import LastingPatches, wrapping
from ..._training.clipping import clip_grad_norm_
from ...errors import Error
from ...parallelize import outermost_regions
from ..transformers.saving import gather_state
from . import internals, optimizer_shards
from .replicas import Replicas

_Original = Callable[..., Any]
_adopters: "weakref.WeakKeyDictionary[Any, Replicas]" = weakref.WeakKeyDictionary()
ONE_WRITER = "only rank 0 writes a planned model; unset save_on_each_node, and share a folder"


def replicas_of(accelerator: Any) -> Replicas | None:
    """None unless `accelerator` has adopted a planned model."""
    return _adopters.get(accelerator)


def _is_planned(model: object) -> bool:
    return isinstance(model, nn.Module) and any(outermost_regions(model))


def adopt(accelerator: Any, model: object) -> None:
    """Makes `accelerator` follow the mesh of `model`, if that is a planned module."""
    if not isinstance(model, nn.Module) or not (region := next(outermost_regions(model), None)):
        return
    if known := replicas_of(accelerator):
        if known.size != region.mesh.size():
            raise Error("the models of one Accelerator must be planned on meshes of one size")
        return
    kind = accelerator.distributed_type.value
    if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM") or accelerator.parallelism_config:
        raise Error(
            f"Accelerate cannot shard a planned model again; launch without {kind} and without a "
            "parallelism_config, and for FSDP call fully_shard on the model after planning it"
        )
    if accelerator.num_processes != dist.get_world_size():
        raise Error(
            f"Accelerate sees {accelerator.num_processes} of the {dist.get_world_size()} ranks; "
            "start them with torchrun, and on CPUs pass use_cpu=True to TrainingArguments or "
            "cpu=True to Accelerator"
        )
    if accelerator.project_configuration.save_on_each_node:
        raise Error(ONE_WRITER)
    if internals.prepared(accelerator, "dataloaders") and region.mesh.size() > 1:
        raise Error(
            "a data loader was prepared before the planned model, and would give each rank of the "
            "mesh another batch; prepare the model first, or both in one call"
        )
    _adopters[accelerator] = Replicas(region.mesh)
    # A dispatcher would give each rank a part of the batch.
    accelerator.dataloader_config.dispatch_batches = False


def _prepare(original: _Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    for each in args:
        adopt(accelerator, each)
    return original(accelerator, *args, **kwargs)


def _prepare_model(
    original: _Original,
    accelerator: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    adopt(accelerator, model)
    if (replicas := replicas_of(accelerator)) is None or not _is_planned(model):
        return original(accelerator, model, device_placement, evaluation_mode)
    if model not in internals.prepared(accelerator, "models"):
        replicas.start_alike(model)
    # For evaluation, Accelerate adds mixed precision but no DistributedDataParallel.
    return original(accelerator, model, False, True)


def _mesh_for_batches(original: _Original, accelerator: Any) -> Any:
    replicas = replicas_of(accelerator)
    return replicas.mesh if replicas else original(accelerator)


def _prepare_loader(original: _Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loader = original(accelerator, *args, **kwargs)
    if replicas := replicas_of(accelerator):
        internals.draw_alike(loader, replicas.index, replicas.count)
    return loader


def _step_for_each(step: _Original, replicas: int, *args: Any, **kwargs: Any) -> None:
    for _ in range(replicas):
        step(*args, **kwargs)


def _prepare_scheduler(original: _Original, accelerator: Any, scheduler: Any) -> Any:
    """Accelerate takes a step of the schedule for each batch, which it takes to be each rank."""
    prepared, replicas = original(accelerator, scheduler), replicas_of(accelerator)
    if replicas and prepared.step_with_optimizer and not prepared.split_batches:
        prepared.split_batches = True
        prepared.step = functools.partial(_step_for_each, prepared.step, replicas.count)
    return prepared


def _backward(original: _Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    original(accelerator, *args, **kwargs)
    if (replicas := replicas_of(accelerator)) and accelerator.sync_gradients:
        for model in filter(_is_planned, internals.prepared(accelerator, "models")):
            replicas.average_gradients(model)


def _clip(
    original: _Original, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    if replicas_of(accelerator) is None or not float(norm_type) > 0:
        return original(accelerator, parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm, norm_type)


def _gather_for_metrics(
    original: _Original, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    if (replicas := replicas_of(accelerator)) is None:
        return original(accelerator, input_data, use_gather_object)
    # Objects are gathered by joining the ranks' lists, so all but one rank of a mesh give none.
    if use_gather_object or not internals.holds_only_tensors(input_data):
        is_first = dist.get_rank() % replicas.size == 0
        return original(accelerator, input_data if is_first else [], True)

    def first_of_each_mesh(gathered: torch.Tensor) -> torch.Tensor:
        by_rank = torch.unflatten(gathered, 0, (replicas.count, replicas.size, -1))
        return by_rank[:, 0].flatten(0, 1)

    gather = accelerator.gather
    with internals.gathering_by(
        accelerator, lambda data: internals.map_tensors(first_of_each_mesh, gather(data))
    ):
        return original(accelerator, input_data)


def _get_state_dict(
    original: _Original, accelerator: Any, model: Any, *args: Any, **kw: Any
) -> Any:
    state = original(accelerator, model, *args, **kw)
    if not _is_planned(model):
        return state
    return {key: whole for key, whole in gather_state(model, state).items() if whole is not None}


def _load_model(
    original: _Original, model: nn.Module, filename: Any, strict: bool = True, **kwargs: Any
) -> Any:
    if not _is_planned(model):
        return original(model, filename, strict, **kwargs)
    state = importlib.import_module("safetensors.torch").load_file(filename)
    # The file has a tied parameter under one of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    stored = {id(named[name]): value for name, value in state.items() if name in named}
    state |= {name: stored[id(each)] for name, each in named.items() if id(each) in stored}
    return model.load_state_dict(state, strict)


def _is_adopted(optimizer: Any) -> bool:
    """Whether the accelerator that has prepared `optimizer` has a planned model."""
    return any(optimizer in internals.prepared(each, "optimizers") for each in _adopters)


def _with_shards(context: Any) -> Callable[..., Any]:
    """A wrapper for a function that saves or loads the models and optimizers in a folder."""

    def wrapper(
        original: _Original, folder: Any, models: Any, optimizers: Any, *rest: Any, **named: Any
    ) -> Any:
        with contextlib.ExitStack() as stack:
            for number, optimizer in enumerate(optimizers):
                if _is_adopted(optimizer):
                    stack.enter_context(context(optimizer, folder, number))
            return original(folder, models, optimizers, *rest, **named)

    return wrapper


PATCHES = LastingPatches("from the first plan, once Accelerate is imported")
_METHODS: list[tuple[str, _Original, str]] = [
    ("prepare", _prepare, "A data loader may come before the model among its arguments."),
    ("prepare_model", _prepare_model, "It wraps the model in DistributedDataParallel."),
    (internals.MESH_FOR_BATCHES, _mesh_for_batches, "Each rank would get another batch."),
    ("prepare_data_loader", _prepare_loader, "Each rank would draw its own random numbers."),
    ("prepare_scheduler", _prepare_scheduler, "The schedule would take a step for each rank."),
    ("backward", _backward, "Nothing else averages the gradients of replicas."),
    ("clip_grad_norm_", _clip, "Each sharded gradient's norm would take a collective."),
    ("gather_for_metrics", _gather_for_metrics, "Each sample would count once for each rank."),
    ("get_state_dict", _get_state_dict, "The rank that saves has only its own shards."),
]
for _name, _wrapper, _reason in _METHODS:
    PATCHES.add(f"accelerate:Accelerator.{_name}", replace=wrapping(_wrapper), reason=_reason)
for _name, _context in ("save", optimizer_shards.saving), ("load", optimizer_shards.loading):
    PATCHES.add(
        f"accelerate.accelerator:{_name}_accelerator_state",
        replace=wrapping(_with_shards(_context)),
        reason="The rank that saves an optimizer has only its own shards.",
    )
PATCHES.add(
    "accelerate.checkpointing:load_model",
    replace=wrapping(_load_model),
    reason="It looks for tied parameters by their addresses, which DTensors lack.",
)
