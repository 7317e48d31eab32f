"""Lets a rank of the pool use Accelerate and Trainer, as one of the ranks or as a lone device."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState


@contextlib.contextmanager
def _fresh_state(**ranks):
    environment = {name: str(value) for name, value in ranks.items()}
    with mock.patch.dict(os.environ, environment, OMP_NUM_THREADS="1", MASTER_ADDR="localhost"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def as_under_torchrun():
    rank, size = dist.get_rank(), dist.get_world_size()
    return _fresh_state(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


@contextlib.contextmanager
def as_one_device():
    with _fresh_state(), mock.patch.object(dist, "is_initialized", lambda: False):
        yield
