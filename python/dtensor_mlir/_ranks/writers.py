"""Lets one rank write files for all, so that a failure on any rank is an error on every rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..errors import Error

# The only rank on which Hugging Face's libraries write a model.
WRITER = 0

# The attribute of an exception that all ranks have heard of.
_SHARED = "_dtensor_mlir_shared"


def _exchange(value: Any, failure: str) -> list[Any]:
    heard: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(heard, (value, failure))
    return heard


def from_writer(value: Any, what: str) -> Any:
    """Waits for all ranks, and returns the writer's `value`. Raises if one has failed instead."""
    heard = _exchange(value, "")
    for rank, (_, failure) in enumerate(heard):
        if failure:
            setattr(error := Error(f"{what} failed on rank {rank}: {failure}"), _SHARED, True)
            raise error
    return heard[WRITER][0]


@contextlib.contextmanager
def written_by_one_rank(what: str) -> Iterator[None]:
    """All ranks leave this context together, so the files exist or every rank raises.

    A rank that fails tells the others at their next `from_writer`. Such contexts may nest.
    """
    try:
        yield
    except Exception as error:
        if not hasattr(error, _SHARED):
            setattr(error, _SHARED, True)
            with contextlib.suppress(RuntimeError):  # The cause may be that a rank has died.
                _exchange(None, repr(error))
        raise
    from_writer(None, what)
