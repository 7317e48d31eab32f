"""Every use of Accelerate's and Trainer's private APIs."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

MESH_FOR_BATCHES = "_prepare_device_mesh"
COUNT_ITEMS = "_get_num_items_in_batch"
SAVE_OPTIMIZER, LOAD_OPTIMIZER = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


def prepared(accelerator: Any, kind: str) -> list[Any]:
    """The "models", "optimizers" or "dataloaders" that `accelerator` has prepared."""
    found: list[Any] = getattr(accelerator, f"_{kind}")
    return found


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """Raises a TypeError if `data` holds anything but tensors."""
    utilities = importlib.import_module("accelerate.utils")
    return utilities.recursively_apply(function, data, error_on_other_type=True)


def holds_only_tensors(data: Any) -> bool:
    try:
        map_tensors(lambda tensor: tensor, data)
    except TypeError:
        return False
    return True


def gathering_by(accelerator: Any, gather: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside this context, `gather_for_metrics` gets all ranks' tensors from `gather`."""
    return mock.patch.object(accelerator, "gather", gather)


def draw_alike(loader: Any, replica: int, replicas: int) -> None:
    """Makes a prepared `loader` shuffle and augment alike on the ranks of one replica."""
    base = loader.base_dataloader
    seed_worker = base.worker_init_fn
    # Trainer seeds its workers by rank.
    if isinstance(seed_worker, functools.partial) and "rank" in seed_worker.keywords:
        base.worker_init_fn = functools.partial(seed_worker, rank=replica)
    # Accelerate gives several replicas a shared generator. A single one shuffles as one device
    # would, from the default generator, so each epoch starts with the first rank's state of that.
    if replicas == 1:
        loader.synchronized_generator = base.generator
        loader.rng_types = ["torch", *["generator"] * (base.generator is not None)]


def loading_to_plain_cpu(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    """transformers 5.17 loads an optimizer to "cpu:0" on CPU ranks, which PyTorch refuses."""
    device = trainer.args.device
    device = torch.device("cpu") if device.type == "cpu" else device
    return mock.patch.dict(vars(trainer.args), _setup_devices=device)


def write_model(trainer: Any, folder: str, state: dict[str, Any]) -> None:
    trainer._save(folder, state_dict=state)
