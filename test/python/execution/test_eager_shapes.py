"""Eager code that was adapted to each rank's shapes gets the errors that compiled code gets."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on


class Heads(nn.Module):
    """A region that splits, since it has a parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, q, heads):
        return (q * self.gain).view(*q.shape[:2], heads, -1)


class Attention(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.split, self.heads = split, 4
        self.q, self.out = nn.Linear(8, 32), nn.Linear(32, 8)
        self.norm, self.splitter = nn.RMSNorm(8), Heads()
        self.register_buffer("table", torch.randn(8))

    def forward(self, x):
        x.sum().item()
        q = self.split(self, self.q(x)).transpose(1, 2)
        return self.out(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2))


def quietly(model, x):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*run eagerly")
        return model(x)


def planned(split):
    theirs, plan = Attention(split), {"q": dtm.ColwiseParallel(), "out": dtm.RowwiseParallel()}
    return dtm.parallelize_module(copy.deepcopy(theirs), mesh_of(tp=2), plan), theirs


def inferred(m, q):
    return q.view(*q.shape[:2], m.heads, -1)


def computed(m, q):
    return q.view(*q.shape[:2], m.heads, q.shape[-1] // m.heads)


def in_a_region(m, q):
    return m.splitter(q, m.heads)


@pytest.mark.parametrize("split", [inferred, computed, in_a_region])
@on("two_ranks")
def test_a_split_that_nothing_confirms_is_refused_in_every_call(split):
    ours, _ = planned(split)
    ours.heads = 2
    for _ in range(2):
        with pytest.raises(dtm.Error, match=r"test_eager_shapes.py:\d+.*nothing confirms.* 'q' "):
            quietly(ours, torch.ones(2, 3, 8))


def meets_a_table(m, q):
    return inferred(m, q) * m.table


def meets_a_regions_weight(m, q):
    return m.norm(inferred(m, q)) + inferred(m, q)


def meets_a_table_after_a_region(m, q):
    return in_a_region(m, q) * m.table


@pytest.mark.parametrize(
    "split", [meets_a_table, meets_a_regions_weight, meets_a_table_after_a_region]
)
@on("two_ranks")
def test_a_width_may_be_confirmed_on_either_side_of_a_region(split):
    ours, theirs = planned(split)
    with torch.no_grad():
        for _ in range(2):
            assert_close(quietly(ours, x := torch.randn(2, 3, 8)), theirs(x))
        ours.heads = 2
        with pytest.raises(dtm.Error, match=r"(?s)nothing confirms.*A later op failed"):
            quietly(ours, x)


@on("two_ranks")
def test_a_stated_width_needs_nothing_but_must_fit_the_whole_tensor():
    ours, theirs = planned(lambda m, q: q.view(*q.shape[:2], m.heads, 8))
    assert_close(quietly(ours, x := torch.randn(2, 3, 8)), theirs(x))
    ours.heads = 2
    with pytest.raises(dtm.Error, match="one rank's share"):
        quietly(ours, x)


@on("two_ranks")
def test_asking_for_the_number_of_ranks():
    mesh, (ours, _) = mesh_of(tp=2), planned(None)
    for size in (lambda: mesh.size(), lambda: mesh.shape[0], lambda: dist.get_world_size()):
        ours.split = lambda m, q, size=size: q.view(2, 3, -1, 8)[:, :, : 4 // size()]
        with pytest.raises(dtm.Error, match=r"test_eager_shapes.py:\d+.*the number of ranks"):
            quietly(ours, torch.ones(2, 3, 8))
    assert mesh.size() == mesh.shape[0] == dist.get_world_size() == 2
