"""Lets one rank write files for all."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from ..errors import Error

# The only rank on which Hugging Face's libraries write a model.
WRITER = 0


@contextlib.contextmanager
def written_by_one_rank(what: str) -> Iterator[None]:
    """All ranks leave this context once the writer has, so the files exist or they raise too."""
    failure: list[str | None] = [None]
    try:
        yield
    except Exception as error:
        failure = [repr(error)]
        raise
    finally:
        dist.broadcast_object_list(failure, WRITER)
    if failure[0]:
        raise Error(f"{what} failed on rank {WRITER}: {failure[0]}")
