"""What transformers' `Trainer`, and TRL's trainers, do differently for a planned model."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..._core.patching import LastingPatches, wrapping
from ..._ranks.writers import WRITER, written_by_one_rank
from . import internals, optimizer_shards
from .accelerator import adopt, replicas_of

_Original = Callable[..., Any]


def _construct(original: _Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    adopt(trainer.accelerator, trainer.model)


def _run(original: _Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    adopt(trainer.accelerator, trainer.model)
    return original(trainer, *args, **kwargs)


def _ranks_of_a_batch(original: _Original, trainer: Any) -> Any:
    replicas = replicas_of(trainer.accelerator)
    return replicas.size if replicas else original(trainer)


def _save_model(
    original: _Original, trainer: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> None:
    if replicas_of(trainer.accelerator) is None:
        original(trainer, output_dir, *args, **kwargs)
        return
    folder, model = output_dir or trainer.args.output_dir, trainer.model
    if not hasattr(model, "save_pretrained"):
        state = trainer.accelerator.get_state_dict(model)
        with written_by_one_rank("save_model"):
            if dist.get_rank() == WRITER:
                internals.write_model(trainer, folder, state)
    elif trainer.args.should_save:
        original(trainer, output_dir, *args, **kwargs)
    else:
        # This rank only sends its shards.
        model.save_pretrained(folder, is_main_process=False)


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
    with optimizer_shards.loading(trainer.optimizer, checkpoint):
        original(trainer, checkpoint)


PATCHES = LastingPatches("from the first plan, once Trainer is imported")
_METHODS: list[tuple[list[str], _Original, str]] = [
    (["__init__"], _construct, "Its data loaders are prepared before its model."),
    (["train", "evaluate", "predict"], _run, "The model may be planned after the trainer is made."),
    (["get_tp_size"], _ranks_of_a_batch, "It would count each token once for each rank."),
    (["save_model"], _save_model, "One rank alone would ask for the others' shards."),
    ([internals.SAVE_OPTIMIZER], _save_optimizer, "It saves only the first rank's shards."),
    ([internals.LOAD_OPTIMIZER], _load_optimizer, "The shards are in a folder of their own."),
]
for _names, _wrapper, _reason in _METHODS:
    _targets = (f"transformers.trainer:Trainer.{name}" for name in _names)
    PATCHES.add(*_targets, replace=wrapping(_wrapper), reason=_reason)
