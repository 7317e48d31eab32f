"""Loads a Hugging Face checkpoint so that each rank reads only its own shards."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from ..._compat.versions import require_transformers
from ..._core import torch_internals
from ..._core.boxes import boxes_of, whole_box
from ..._plans.matching import Plan
from ...errors import Error
from ...options import CostModel
from ...parallelize import parallelize_module
from . import internals
from .deferred import Deferred, reader
from .plans import transformers_plan

Checkpoint = str | os.PathLike[str]

_PLACING_OPTIONS = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size")
_PROBLEMS_SHOWN = 8


def _defer(stored: torch.Tensor) -> torch.Tensor:
    """Makes a matrix lazy. Vectors are small, and transformers may do more than convert them."""
    return Deferred(stored, reader(stored)) if stored.ndim > 1 else stored


def _check(checkpoint: Checkpoint, allow_missing: bool, problems: internals.Problems) -> None:
    lines = [
        f"{name!r} is {tuple(theirs)} there, but {tuple(ours)} in the model"
        for name, (theirs, ours) in problems.misshapen.items()
    ]
    lines += [f"{name!r} cannot be assembled:\n{e}" for name, e in problems.inconvertible.items()]
    missing = [] if allow_missing else problems.missing
    lines += [f"{name!r} is missing" for name in missing]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
    if missing:
        lines.append("pass allow_missing=True if new weights are wanted, as for a new head")
    if lines:
        heading = f"the checkpoint {os.fspath(checkpoint)!r} does not fit the model:"
        raise Error("\n  ".join([heading, *lines]))


def _open(kind: Any, checkpoint: Checkpoint, allow_missing: bool, options: dict[str, Any]) -> Any:
    """The model as transformers loads it, but with no weight matrix read yet."""
    if not hasattr(kind, "from_pretrained"):
        raise Error(f"{kind!r} is not a class of transformers, such as AutoModelForCausalLM")
    require_transformers()
    for option in _PLACING_OPTIONS:
        if options.get(option) is not None:
            raise Error(f"{option}= cannot be given, since our mesh and plan place the weights")
    if options.get("output_loading_info"):
        raise Error("output_loading_info= cannot be given; weights that do not fit are errors")
    check = functools.partial(_check, checkpoint, allow_missing)
    with internals.LOADING.applied(internals.Loading(_defer, check)):
        return kind.from_pretrained(checkpoint, **options)


def _state(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """All parameters and buffers, including non-persistent ones and each name of a tied one."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _move_to_meta(model: nn.Module) -> None:
    """Gives the model new tensors on `meta`, and keeps its ties."""
    blanks: dict[int, torch.Tensor] = {}
    for name, source in list(_state(model)):
        blank = torch.empty(source.shape, dtype=source.dtype, device="meta")
        if isinstance(source, nn.Parameter):
            blank = nn.Parameter(blank, source.requires_grad)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, blanks.setdefault(id(source), blank))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if not isinstance(target, DTensor):
        target.copy_(reader(source)(whole_box(source.shape)))
    elif (at := (mesh := target.device_mesh).get_coordinate()) is not None:
        if not isinstance(source, Deferred):
            # `source` may have been initialized at random, so all ranks take the first rank's.
            source = distribute_tensor(source.detach(), mesh, [Replicate()] * mesh.ndim).to_local()
        for in_whole, in_shard in boxes_of(target, at):
            torch_internals.local_of(target)[in_shard].copy_(reader(source)(in_whole))


@torch.no_grad()
def _fill(model: nn.Module, sources: Mapping[str, torch.Tensor]) -> None:
    first_names: dict[int, str] = {}
    for name, target in _state(model):
        if name not in sources or sources[name].shape != target.shape:
            raise Error(f"the model's config does not describe its {name!r} {tuple(target.shape)}")
        if sources[name] is not sources[first := first_names.setdefault(id(target), name)]:
            raise Error(f"{first!r} and {name!r} are tied in the model, but not in the checkpoint")
    if any(target.is_meta for _, target in _state(model)):
        meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
        model.to_empty(device=next((mesh.device_type for mesh in meshes), "cpu"))
    for name, target in (*model.named_parameters(), *model.named_buffers()):
        _copy(target, sources[name])


def from_pretrained(
    model_class: Any,
    checkpoint: Checkpoint,
    device_mesh: DeviceMesh | None = None,
    plan: Plan = None,
    *,
    allow_missing: bool = False,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Loads a Hugging Face model and shards it. Each rank reads only its own shards.

    The result is that of `model_class.from_pretrained` followed by `parallelize_module`.

    Args:
        model_class: a class of transformers, such as `AutoModelForCausalLM`.
        checkpoint: a folder, or a model's name on the Hugging Face Hub.
        device_mesh: the mesh. By default it is that of the enclosing `with mesh:`.
        plan: the plan, or "auto". By default it is `transformers_plan` of the model.
        allow_missing: initializes the weights that the checkpoint lacks, instead of raising.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.
        options: keyword arguments for transformers, such as `dtype` or `revision`.

    Returns:
        The sharded model, in eval mode.

    Raises:
        Error: if the checkpoint is quantized or does not fit the model, or an option such as
            `device_map` would place the weights in another way.

    Example:
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> model = dtm.from_pretrained(AutoModelForCausalLM, name, mesh, dtype=torch.bfloat16)
    """
    model = _open(model_class, checkpoint, allow_missing, options)
    sources = dict(_state(model))
    _move_to_meta(model)
    plan = transformers_plan(model) if plan is None else plan
    parallelize_module(model, device_mesh, plan, None, strict, cost_model, reduce_dtype)
    _fill(model, sources)
    return model


def load_pretrained(
    model: Any, checkpoint: Checkpoint, *, allow_missing: bool = False, **options: Any
) -> None:
    """Loads a checkpoint into a Hugging Face model that is already sharded, in place.

    Args:
        model: a `PreTrainedModel` that a plan, FSDP2 or both have sharded. It may be on `meta`.
        checkpoint: a folder, or a model's name on the Hugging Face Hub.
        allow_missing: initializes the weights that the checkpoint lacks, instead of raising.
        options: keyword arguments for transformers, such as `revision`.

    Raises:
        Error: if the checkpoint is quantized or does not fit the model.

    Example:
        >>> with torch.device("meta"):
        ...     model = AutoModelForCausalLM.from_config(config)
        >>> dtm.parallelize_module(model, mesh["tp"], dtm.transformers_plan(model))
        >>> fully_shard(model, mesh=mesh["dp"])
        >>> dtm.load_pretrained(model, "path/to/checkpoint")
    """
    kinds = (k for k in type(model).__mro__ if not k.__module__.startswith("torch.distributed."))
    if not hasattr(model, "config"):
        raise Error(f"dtm.load_pretrained takes a PreTrainedModel, not a {type(model).__name__}")
    options = {"config": model.config, "dtype": model.dtype, **options}
    _fill(model, dict(_state(_open(next(kinds), checkpoint, allow_missing, options))))
