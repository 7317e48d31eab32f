"""Watches and steers the collectives that go over peer memory, on a rank of the test double."""

import contextlib
import os
import tempfile
from typing import ClassVar
from unittest import mock

import torch.distributed as dist
from torch import nn

import cuda_double
import dtensor_mlir as dtm

NCCL_CALLS = (
    *("ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclAlltoAll"),
    *("ncclSend", "ncclRecv"),
)


class Layers(nn.Module):
    """Each ends in a skinny matmul that pushes, and the next begins with an exchange."""

    PLAN: ClassVar = {"ups.*": dtm.ColwiseParallel(), "downs.*": dtm.RowwiseParallel()}

    def __init__(self, count=3):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(64) for _ in range(count))
        self.ups = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(count))
        self.downs = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(count))

    def forward(self, x):
        for norm, up, down in zip(self.norms, self.ups, self.downs, strict=True):
            x = x + down(up(norm(x)).relu())
        return x


def count_nccl_calls():
    return sum(map(cuda_double.count_calls, NCCL_CALLS))


def count_words_sent():
    """How many words this rank's kernels have stored to other ranks."""
    return cuda_double.count_calls("peerStores")


@contextlib.contextmanager
def only_over_peers():
    calls, words = count_nccl_calls(), count_words_sent()
    yield
    assert count_nccl_calls() == calls
    assert count_words_sent() > words


def turns(folder, ranks, seed):
    """The environment variables that make ranks take turns in the order of `seed`."""
    settings = {"TURNS": f"{folder}/turns", "DEVICES": ranks, "SEED": seed}
    return {f"CUDA_DOUBLE_{name}": str(value) for name, value in settings.items()}


@contextlib.contextmanager
def taking_turns(seed):
    """Every rank must enter it."""
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        with mock.patch.dict(os.environ, turns(folder[0], dist.get_world_size(), seed)):
            yield
        dist.barrier()
