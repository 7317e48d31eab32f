"""Floats that change between calls become scalar arguments of the program."""

import copy
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Replicate
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from dtensor_mlir._execution import compiled as compiled_calls
from ranks import mesh_of, on

X = torch.linspace(-2, 2, 12).view(3, 4)
ODD_VALUES = [1.5, 2.5, -0.0, 0.0, math.inf, -math.inf, math.nan, 1e-300, 1e30, 0.1]


def compilations_for(function, values, x=X):
    """Checks that compiled `function(x, value)` has the bits of the eager one for each value."""
    compiled = dtm.compile(function)
    for value in values:
        actual, expected = compiled(x, value), function(x, value)
        for ours, theirs in zip(actual, expected, strict=True):
            assert type(ours) is type(theirs)
            if isinstance(theirs, torch.Tensor):
                assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
                zeros = theirs == 0
                assert torch.equal(ours[zeros].signbit(), theirs[zeros].signbit())
            else:
                assert repr(ours) == repr(theirs)
    return dtm.explain(compiled).compilations


@pytest.mark.also_on_double
def test_a_float_has_the_type_and_the_precision_of_a_python_scalar():
    def compute(x, t):
        narrow, wide, whole = x.bfloat16(), x.double(), x.long()
        filled = x.masked_fill(x > 0, t), torch.full((2,), t), torch.where(x > 0, x, t)
        return x * t, t - x, narrow * t, narrow < t, wide + t, whole * t, whole >= t, *filled

    assert compilations_for(compute, ODD_VALUES) == 2


def test_python_arithmetic_rounds_as_it_does_in_python():
    def compute(x, t):
        assert isinstance(t, float)
        u = (t + 1e16) - 1e16 + abs(-t) ** 0.5 * 3 % 2 + 1 / t // 0.01
        return x.double() * u, u, t * 0.1 * 10

    assert compilations_for(compute, [0.3, 0.7, 1.1, 2.9]) == 2
    assert compilations_for(compute, np.linspace(0.3, 5, 4)) == 2


def test_a_branch_on_a_float_is_a_guard():
    def compute(x, t):
        try:
            inverse = 1 / t
        except ZeroDivisionError:
            inverse = 7.0
        return [x * inverse if t > 1 else x + inverse]

    assert compilations_for(compute, [2.0, 3.0, 0.5, 0.0, 4.0, 0.25, -0.0, math.nan]) == 4


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, t: [x * math.log(t), f"{t:.1f}", {t: 1}[t]],
        lambda x, t: [torch.arange(0, t), x[: int(t)]],
        lambda x, t: [x * float(np.sqrt(t))],
    ],
)
def test_a_float_that_cannot_vary_is_specialized_on(compute):
    assert compilations_for(compute, [1.5, 2.5, 3.5, 2.5, 1.5]) == 3


def test_floats_and_sizes_vary_together():
    def compute(x, t):
        return x * t + x.shape[0], x * (x.shape[0] * t) if t > 4 else x

    compiled = dtm.compile(compute)
    for rows, t in [(2, 1.5), (3, 2.5), (4, 3.5), (5, 0.5), (6, 5.5), (7, 5.5)]:
        assert_close(compiled(x := torch.randn(rows, 2), t), compute(x, t))
    assert dtm.explain(compiled).compilations == 3


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(4, 6), nn.Linear(6, 4), 1.0

    def forward(self, x, temperature):
        self.gain *= 0.9
        hidden = checkpoint(
            lambda h, gain: h.tanh() * gain, self.up(x), self.gain, use_reentrant=False
        )
        return F.leaky_relu(
            torch.add(x, self.down(hidden) / temperature, alpha=self.gain), self.gain
        )


@pytest.mark.also_on_double
@on("two_ranks")
def test_twenty_steps_with_a_changing_argument_and_attribute():
    ours = copy.deepcopy(theirs := Annealed())
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    dtm.parallelize_module(ours, mesh_of(tp=2), plan)
    for step in range(10):
        if step == 2:
            descriptors = len(os.listdir("/proc/self/fd"))
        for model in ours, theirs:
            model.zero_grad()
            # Each backward must see the floats of its own forward.
            (model(X, 1.5 + step) * model(X, 0.25 + step)).sum().backward()
        assert_close(ours.up.weight.grad.full_tensor(), theirs.up.weight.grad)
        assert ours.gain == theirs.gain and type(ours.gain) is float
    assert dtm.explain(ours).compilations == 2
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@on("two_ranks")
def test_ranks_may_differ_in_a_float_only_inside_a_local_map():
    mesh, rank = mesh_of(tp=2), torch.distributed.get_rank()
    compiled = dtm.compile(lambda x, t: x * t, mesh=mesh)
    for t in 1.0, 2.0:
        assert_close(compiled(X, t), X * t)
    with pytest.raises(dtm.Error, match="'t'"):
        compiled(X, 3.0 + rank)
    terms = dtm.compile(
        lambda x, t: dtm.local_map(lambda x: x * t, [Partial()], ([Replicate()],))(x), mesh=mesh
    )
    for t in 1.0, 2.0:
        assert_close(terms(X, t + rank).full_tensor(), X * (2 * t + 1))


def test_a_function_keeps_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr(compiled_calls, "_PROGRAMS_KEPT", 3)
    compiled, counts = dtm.compile(lambda x, name: x * len(name)), []
    for name in "abcdefgha":
        assert_close(compiled(X, name), X)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert max(counts[3:]) <= counts[2]
