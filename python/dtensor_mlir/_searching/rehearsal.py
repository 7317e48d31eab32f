"""Runs a model as it was on one device, and undoes what that does to it."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import module_internals, placed_parameters, torch_internals, trees


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> "Example":
        """A copy that the model may change, as it does a cache. It has no autograd history."""
        tensors = trees.tensors((self.args, self.kwargs))
        return copy.deepcopy(self, {id(each): each.detach().clone() for each in tensors})


def _contents(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


@contextlib.contextmanager
def _restored(table: Any) -> Iterator[None]:
    before = dict(table) if isinstance(table, dict) else list(table)
    try:
        yield
    finally:
        # A table that has not changed may be one that refuses to, such as a frozen config.
        if list(map(id, _contents(table))) != list(map(id, _contents(before))):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(before)


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the attributes that it had, and so do its lists and dicts.

    Meanwhile, a parameter that no plan has placed is a plain one, so that the search may place it.
    """
    plain: dict[int, nn.Parameter] = {}
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for table in (vars(module), *vars(module).values()):
                if isinstance(table, dict | list | set):
                    stack.enter_context(_restored(table))
            parameters = module_internals.module_tables(module).parameters
            for name, each in parameters.items():
                if isinstance(each, DTensor) and placed_parameters.is_unplanned(each):
                    local = nn.Parameter(
                        torch_internals.local_of(each).detach(), each.requires_grad
                    )
                    parameters[name] = plain.setdefault(id(each), local)
        yield


def record_calls(model: nn.Module, example: Example) -> dict[nn.Module, Example]:
    """Runs `model` with no gradients, and returns the first call of each module below it."""
    calls: dict[nn.Module, Example] = {}

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in calls:
            calls[module] = Example(args, kwargs).copy()

    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(borrowed(model))
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.no_grad())
        stack.callback(random.setstate, random.getstate())
        # The model may write to its parameters too. Their copies wait in the host's memory.
        for each in model.parameters():
            stack.callback(each.data.copy_, each.detach().to("cpu", copy=True))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
            if next(module.parameters(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        args, kwargs = example.copy()
        model(*args, **kwargs)
    return calls
