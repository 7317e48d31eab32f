"""Where PyTorch keeps a tensor's gradient hooks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

_TABLES = "_backward_hooks", "_post_accumulate_grad_hooks"

Hooks = dict[int, Callable[..., Any]]


def hooks_of(tensor: torch.Tensor) -> list[Hooks | None]:
    """The tensor's gradient hooks, and its post-accumulate hooks."""
    return [getattr(tensor, name) for name in _TABLES]


def set_hooks(tensor: torch.Tensor, tables: Sequence[Hooks | None]) -> None:
    """Has autograd call these very tables, so that the handles of the hooks still remove them."""
    for name, table in zip(_TABLES, tables, strict=True):
        if table is not None:
            setattr(tensor, name, table)


@contextlib.contextmanager
def without_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keeps autograd from calling the hooks of `tensors`, for the length of the context."""
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            for table in filter(None, hooks_of(tensor)):
                stack.callback(table.update, dict(table))
                table.clear()
        yield
