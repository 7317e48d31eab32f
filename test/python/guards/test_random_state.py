"""Models that read and change random kinds of Python state give what one device gives.

DTENSOR_MLIR_SEEDS=0:500 runs more seeds.
"""

import contextlib
import os
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from dtensor_mlir._compiling.tracer import Tracer
from dtensor_mlir._guards.snapshots import Snapshot
from dtensor_mlir._tracing.recording.accesses import Accesses
from dtensor_mlir._tracing.recording.log import Log
from dtensor_mlir._tracing.recording.opaque_calls import OpaqueCalls
from dtensor_mlir._tracing.recording.places import Contents, Item, Query
from python_state import KINDS
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

SEEDS = range(*map(int, os.environ.get("DTENSOR_MLIR_SEEDS", "0:12").split(":")))
PLAN = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get):
        ctx.get = get
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.get(), None


class Factor:
    def __init__(self, get):
        self.factor = get()


def in_a_tensor_hook(x, get):
    (y := x * 1).register_hook(lambda gradient: gradient * get())
    return y


# Where the model uses the number.
USES = {
    "forward": lambda x, get: x * get(),
    "branch": lambda x, get: x.sin() if get() > 1 else x,
    "constructor": lambda x, get: x * Factor(get).factor,
    "generator": lambda x, get: sum(x * each() for each in [get]),
    "backward": ScaledGradient.apply,
    "tensor hook": in_a_tensor_hook,
    "checkpoint": lambda x, get: checkpoint(lambda x: x.sin() * get(), x, use_reentrant=False),
}


def behaviour(name, read, put, log):
    """A function that gives the number, and may change something too."""
    generator = random.Random(0)

    def counting():
        put(read() % 3 + 1)
        return read()

    def once():
        if not log:
            log.append("first")
            put(3)
        return read()

    def for_a_while():
        old = read()
        put(2)
        new = read()
        put(old)
        return old + new

    return {
        "reads": read,
        "counts": counting,
        "sets once": once,
        "sets for a while": for_a_while,
        "logs": lambda: (log.append(read()), read())[1],
        "draws": lambda: read() + generator.randrange(3),
    }[name]


BEHAVIOURS = ["reads"] * 6 + ["counts", "sets once", "sets for a while", "logs", "draws"]


class Step(nn.Module):
    def __init__(self, use, get):
        super().__init__()
        self.use, self.get, self.gain = use, get, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.use(x * self.gain, self.get)


class Model(nn.Module):
    def __init__(self, choices):
        super().__init__()
        self.up, self.steps, self.down = nn.Linear(3, 4), nn.Sequential(), nn.Linear(4, 3)
        for use, get, is_hook in choices:
            self.steps.append(nn.Identity() if is_hook else Step(use, get))
            if is_hook:
                self.steps[-1].register_forward_hook(lambda _, x, y, u=use, g=get: u(y, g))

    def forward(self, x):
        return self.down(self.steps(self.up(x)))


def observe(seed, mesh):
    """Runs the model and the script of `seed`, and returns what was run and all that was seen."""
    choose = random.Random(seed)
    choices, states, log, described = [], [], [], []
    for _ in range(3):
        names = [choose.choice(list(each)) for each in (KINDS, USES, BEHAVIOURS)]
        states.append(KINDS[names[0]]())
        # A checkpoint's forward must give the same result twice.
        get = behaviour("reads" if names[1] == "checkpoint" else names[2], *states[-1], log)
        choices.append((USES[names[1]], get, choose.random() < 0.3))
        described.append(names)
    torch.manual_seed(seed)
    model, x, seen = Model(choices), torch.randn(2, 3), []
    if mesh:
        dtm.parallelize_module(model, mesh, PLAN)
    for _ in range(4):
        # The third call of a program is checked by a snapshot, and not by the guards themselves.
        for _ in range(choose.choice((1, 3))):
            y = model(x)
            (gradient,) = torch.autograd.grad(y.square().sum(), model.up.bias)
            gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            seen += y.detach(), gradient, torch.tensor([len(log), *(read() for read, _ in states)])
        choose.choice(states)[1](choose.randint(1, 3))
    return described, seen


def check(seed, size):
    with warnings.catch_warnings(action="ignore", category=dtm.PlanWarning):
        (described, expected), (_, seen) = observe(seed, None), observe(seed, mesh_of(tp=size))
    assert_close(seen, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"{described}: {text}")


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_a_random_model(seed):
    check(seed, 2)


def without_reads_of(kind):
    log = Log._log
    return mock.patch.object(
        Log, "_log", lambda self, key, at, *more: type(at) is kind or log(self, key, at, *more)
    )


def ignoring(owner, name):
    return mock.patch.object(owner, name, lambda *_, **__: None)


REMOVALS = {
    "items": lambda: without_reads_of(Item),
    "contents": lambda: without_reads_of(Contents),
    "queries": lambda: without_reads_of(Query),
    "cells": lambda: ignoring(Accesses, "cell"),
    "functions": lambda: ignoring(Accesses, "function"),
    "polling in snapshots": lambda: ignoring(Snapshot, "poll"),
    "dicts in snapshots": lambda: ignoring(Snapshot, "add_dicts"),
    "effects": lambda: ignoring(Log, "_log_write"),
    "making the changes": lambda: ignoring(Tracer, "make_changes"),
    "purity": lambda: ignoring(OpaqueCalls, "_require_pure"),
}


@pytest.mark.long
@pytest.mark.parametrize("removal", REMOVALS)
@on("two_ranks")
def test_the_random_models_notice_a_guard_that_is_removed(removal):
    with REMOVALS[removal](), pytest.raises(AssertionError, match=r"not (close|equal)"):
        for seed in range(200):
            with contextlib.suppress(dtm.Error):
                check(seed, 2)
