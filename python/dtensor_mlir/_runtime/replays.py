"""Counts the replays of the caller's CUDA graphs, which may write to any tensor unseen."""

import functools
import itertools
from typing import Any

import torch

_clock = itertools.count(1)
_latest = 0


@functools.cache
def _start_counting() -> None:
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def counted(*arguments: Any) -> None:
        global _latest
        _latest = next(_clock)
        replay(*arguments)

    torch.cuda.CUDAGraph.replay = counted  # type: ignore[method-assign, assignment]


def count() -> int:
    """A number that changes with each replay after the first call of this function."""
    _start_counting()
    return _latest
