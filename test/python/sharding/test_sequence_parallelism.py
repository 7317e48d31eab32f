"""The sequence parallelism that the compiler adds to a plain plan changes no answer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from networks import kinds
from random_schedules import disabled
from ranks import mesh_of, on
from spreading import assert_matches

pytestmark = pytest.mark.also_on_double

WIDTH = 8
# Sharding the rows pays at any size, and so does chunking their collectives.
SLOW = dtm.CostModel(
    latency=0, peer_latency=1.0, bandwidth=1e5, flops=4e5, memory_bandwidth=1e6, overlap=True
)
PLAN = {"*.up": dtm.ColwiseParallel(), "*.down": dtm.RowwiseParallel()}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


def blocks(dropout=0.0):
    return nn.Sequential(Block(dropout), Block(dropout)).double()


def planned(reference, mesh=None, plan=PLAN):
    mesh = mesh or mesh_of(tp=2)
    return dtm.parallelize_module(copy.deepcopy(reference), mesh, plan, cost_model=SLOW)


def differentiate(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_same_step(model, reference, *shape):
    x = torch.randn(*shape, WIDTH, dtype=torch.float64, requires_grad=True)
    for ours, theirs in zip(differentiate(model, x), differentiate(reference, x), strict=True):
        assert_matches(ours, theirs.detach(), rtol=1e-9, atol=1e-9)


def assert_rows_are_sharded(model):
    """The last sum may stay an all-reduce, since only an addition follows it."""
    for phase in "forward", "backward":
        assert {"reduce_scatter", "all_gather"} <= set(kinds(model, phase))
    assert kinds(model, "forward").count("all_reduce") <= 1


@pytest.mark.parametrize(
    "shape",
    [
        (3, 5),
        pytest.param((1, 16), marks=pytest.mark.long),
        pytest.param((16,), marks=pytest.mark.long),
        pytest.param((2, 3, 4), marks=pytest.mark.long),
    ],
    ids=str,
)
@on("two_ranks")
def test_any_batch_gives_the_single_device_step(shape):
    reference = blocks()
    model = planned(reference)
    assert_same_step(model, reference, *shape)
    assert_rows_are_sharded(model)
    assert any("(chunk 1 of" in each.reason for each in dtm.explain(model).collectives)


@pytest.mark.long
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 24), (1, 37), (1, 2), (1, 3), (1, 5), (1, 64)],
        [(3, 24), (3, 37), (3, 2), (3, 7)],
        [(3, 24), (5, 13), (2, 2), (7, 3), (4, 8)],
    ],
    ids=["one sequence", "lengths", "batches and lengths"],
)
@on("four_ranks")
def test_one_program_serves_all_sizes_even_with_ranks_that_have_no_rows(shapes):
    reference = blocks()
    model = planned(reference, mesh_of(tp=4))
    for shape in shapes:
        assert_same_step(model, reference, *shape)
    assert_rows_are_sharded(model)
    report = dtm.explain(model)
    assert report.compilations == 2
    assert any("(chunk 1 of" in each.reason for each in report.collectives)


@pytest.mark.long
@pytest.mark.parametrize("axes", [("dp", "tp"), ("tp", "dp")], ids=str)
@on("four_ranks")
def test_rows_that_another_axis_splits_are_split_again(axes):
    def on_axes(**placements):
        return [placements.get(axis, Replicate()) for axis in axes]

    whole, rows = (dtm.Leaf(wanted=on_axes(**each), local=True) for each in ({}, {"dp": Shard(0)}))
    plan = {
        "": dtm.Boundary(inputs=rows, outputs=whole),
        "*.up": dtm.Boundary({"*": on_axes(tp=Shard(0))}),
        "*.down": dtm.Boundary({"weight": on_axes(tp=Shard(1))}, outputs=rows),
    }
    reference = blocks()
    model = planned(reference, mesh_of(**dict.fromkeys(axes, 2)), plan)
    for length in 7, 12, 5:
        assert_same_step(model, reference, 2, length)
        scattered = [each for each in dtm.explain(model).collectives if "scatter" in each.kind]
        assert {each.phase for each in scattered if each.axes == ["tp"]} == {"forward", "backward"}


@pytest.mark.long
@on("two_ranks")
def test_dropout_drops_the_same_elements_as_without_it():
    reference = blocks(dropout=0.5)
    inputs = [torch.randn(3, n, WIDTH, dtype=torch.float64, requires_grad=True) for n in (5, 9)]

    def run(switches):
        model = planned(reference)
        torch.manual_seed(1)
        with disabled(switches):
            return model, [differentiate(model, x) for x in inputs]

    (model, actual), (plain, expected) = run(""), run("sequence-parallel")
    assert_rows_are_sharded(model)
    assert set(kinds(plain, "forward")) == {"all_reduce"}
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.long
@on("two_ranks")
def test_replicas_have_equal_bits_in_bf16():
    reference = blocks().bfloat16()
    model, x = planned(reference), torch.randn(3, 11, WIDTH).bfloat16().requires_grad_()
    actual = differentiate(model, x)
    assert_rows_are_sharded(model)
    expected = differentiate(reference.double(), x.detach().double().requires_grad_())
    for ours, theirs in zip(actual, expected, strict=True):
        error = 12 * 2**-8 * theirs.abs().max().item()
        assert_matches(ours.double(), theirs.detach(), rtol=0, atol=error)
        if getattr(ours, "placements", (Replicate(),)) == (Replicate(),):
            copies = [None, None]
            dist.all_gather_object(copies, getattr(ours, "_local_tensor", ours).detach().cpu())
            assert torch.equal(*copies)


@pytest.mark.long
@on("two_ranks")
def test_hooks_and_local_maps_see_the_layouts_of_the_plan():
    whole = [Replicate()]

    class Observed(nn.Sequential):
        def forward(self, x):
            normed = self[1].norm(self[0](x))
            # It would give another answer on a shard of the rows.
            return dtm.local_map(lambda rows: rows.cumsum(1), whole, (whole,))(normed), normed

    reference, x = blocks(), torch.randn(3, 6, WIDTH, dtype=torch.float64)
    model = planned(Observed(*reference))
    with torch.no_grad():
        normed = reference[1].norm(reference[0](x))
        for ours, theirs in zip(model(x), (normed.cumsum(1), normed), strict=True):
            assert_matches(ours, theirs)
        assert "reduce_scatter" in kinds(model, "forward")

        # Each rank would sum only its own rows if the hook saw a shard.
        reference[0].down.register_forward_hook(lambda _, __, output: output + output.sum(1, True))
        assert_close(planned(reference)(x), reference(x))
