"""What transformers' `Trainer`, and TRL's trainers, do differently for a planned model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from ..._core.patching import LastingPatches, wrapping
from ..._ranks.writers import written_by_one_rank
from ...errors import Error
from ..transformers.saving import save_state
from . import internals, optimizer_shards
from .accelerator import ONE_WRITER, adopt, replicas_of

_Original = Callable[..., Any]
# These trainers of TRL's seed and sample by rank, so the ranks of a mesh would disagree.
_GENERATING = {"GRPOTrainer", "RLOOTrainer", "DistillationTrainer"}


def _adopt(trainer: Any) -> None:
    adopt(trainer.accelerator, trainer.model)
    if (replicas := replicas_of(trainer.accelerator)) is None:
        return
    if trainer.args.save_on_each_node:
        raise Error(ONE_WRITER)
    if replicas.size > 1 and not _GENERATING.isdisjoint(k.__name__ for k in type(trainer).__mro__):
        raise Error(f"{type(trainer).__name__} cannot train a planned model")
    # The trainer may have taken this method before it was wrapped.
    trainer.gather_function = functools.partial(
        trainer.accelerator.gather_for_metrics,
        use_gather_object=trainer.args.eval_use_gather_object,
    )
    # After a forward with no backward, FSDP holds gathered parameters, which get no gradients.
    for module in trainer.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _construct(original: _Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _adopt(trainer)


def _run(original: _Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _adopt(trainer)
    return original(trainer, *args, **kwargs)


def _count_items(original: _Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    count, replicas = original(trainer, *args, **kwargs), replicas_of(trainer.accelerator)
    is_divided_in_vain = torch.is_tensor(count) and not trainer.args.average_tokens_across_devices
    return count * replicas.size if replicas and is_divided_in_vain else count


def _ranks_of_a_batch(original: _Original, trainer: Any) -> Any:
    replicas = replicas_of(trainer.accelerator)
    return replicas.size if replicas else original(trainer)


def _save_model(
    original: _Original, trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    if replicas_of(trainer.accelerator) is None:
        original(trainer, output_dir, _internal_call)
        return
    folder, model = output_dir or trainer.args.output_dir, trainer.model
    with written_by_one_rank("save_model"):
        if not hasattr(model, "save_pretrained"):
            write = functools.partial(internals.write_model, trainer)
            save_state(model, model.state_dict(), folder, write, "save_model")
        elif trainer.args.should_save:
            original(trainer, output_dir, True)
        else:
            # This rank only sends its shards.
            model.save_pretrained(folder, is_main_process=False)
    # Pushing saves again, so all ranks must do it.
    if trainer.args.push_to_hub and not _internal_call:
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)


def _save_optimizer(original: _Original, trainer: Any, checkpoint: str) -> None:
    if replicas_of(trainer.accelerator) is None:
        original(trainer, checkpoint)
        return
    with optimizer_shards.saving(trainer.optimizer, checkpoint):
        original(trainer, checkpoint)


def _load_optimizer(original: _Original, trainer: Any, checkpoint: str | None) -> None:
    if replicas_of(trainer.accelerator) is None or checkpoint is None:
        original(trainer, checkpoint)
        return
    with (
        optimizer_shards.loading(trainer.optimizer, checkpoint),
        internals.loading_to_plain_cpu(trainer),
    ):
        original(trainer, checkpoint)


PATCHES = LastingPatches("from the first plan, once Trainer is imported")
_METHODS: list[tuple[list[str], _Original, str]] = [
    (["__init__"], _construct, "Its data loaders are prepared before its model."),
    (["train", "evaluate", "predict"], _run, "The model may be planned after the trainer is made."),
    (["get_tp_size"], _ranks_of_a_batch, "It would count each token once for each rank."),
    ([internals.COUNT_ITEMS], _count_items, "It divides by the ranks even with no sum over them."),
    (["save_model"], _save_model, "One rank alone would ask for the others' shards."),
    ([internals.SAVE_OPTIMIZER], _save_optimizer, "It saves only the first rank's shards."),
    ([internals.LOAD_OPTIMIZER], _load_optimizer, "The shards are in a folder of their own."),
]
for _names, _wrapper, _reason in _METHODS:
    _targets = (f"transformers.trainer:Trainer.{name}" for name in _names)
    PATCHES.add(*_targets, replace=wrapping(_wrapper), reason=_reason)
