"""Fewer, better collectives: what real models get, and that ranks agree on it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close

import dtensor_mlir as dtm
from random_schedules import disabled
from ranks import mesh_of, on
from spreading import assert_matches, spread


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x) * self.up(x))


@pytest.mark.parametrize(
    ("dtype", "switches", "reductions"),
    [
        (torch.bfloat16, "bucket", 1),
        # Each f16 gradient may overflow, so they are summed apart, but sent together.
        (torch.float16, "", 1),
        (torch.float16, "bucket", 2),
    ],
    ids=str,
)
@on("two_ranks")
def test_the_input_gradients_of_bf16_and_f16_are_reduced_once(dtype, switches, reductions):
    model, x = Gated().to(dtype), torch.randint(-1, 2, (3, 8)).to(dtype).requires_grad_()
    # Small integers, which no rounding changes.
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    expected = torch.autograd.grad(model(x).sum(), x)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    dtm.parallelize_module(model, mesh_of(tp=2), plan)
    with disabled(switches):
        assert_close(torch.autograd.grad(model(x).sum(), x), expected, rtol=0, atol=0)
    kinds = [c.kind for c in dtm.explain(model).collectives if c.phase == "backward"]
    assert kinds == ["all_reduce"] * reductions


@on("two_ranks")
def test_ranks_agree_whatever_their_local_maps_read():
    """One rank's body needs the first sum and takes time; the other's does neither."""
    mesh, whole = mesh_of(tp=2), [Replicate()]
    a, b, c = (torch.randn(4, 4, dtype=torch.float64) for _ in range(3))

    def body(summed, other):
        return summed @ other if dist.get_rank() == 0 else other

    def step(a, b, c):
        first = dtm.redistribute(a, whole)
        terms = dtm.local_map(body, [Partial()], (whole, whole))(first, c)
        return dtm.redistribute(terms, whole), dtm.redistribute(b, whole)

    compiled = dtm.compile(step, cost_model=dtm.CostModel(latency=1.0, overlap=True))
    results = compiled(
        spread(a, mesh, Partial()), spread(b, mesh, Partial()), spread(c, mesh, *whole)
    )
    for actual, expected in zip(results, (a @ c + c, b), strict=True):
        assert_matches(actual, expected)
    assert [each.bytes for each in dtm.explain(compiled).collectives] == [128, 256]


@on("two_ranks")
def test_a_bucket_says_whose_it_is():
    class Gate(nn.Module):
        def forward(self, x):
            return x.exp(), x.sin(), x.sum(1)

    model, x = nn.Sequential(Gate()), torch.randn(5, 3)
    expected = model(x)
    leaves = dtm.Leaf(wanted=[Shard(0)]), dtm.Leaf(wanted=[Replicate()], local=True)
    dtm.parallelize_module(model, mesh_of(tp=2), {"0": dtm.Boundary({}, *leaves)})
    assert_close(model(x), expected)
    (bucket,) = dtm.explain(model).collectives
    assert (bucket.kind, bucket.module) == ("all_gather", "0")
    assert bucket.reason == "result 0 of '0'; result 1 of '0'; result 2 of '0' (a bucket of 3)"
    assert bucket.source


@pytest.mark.parametrize("setting", [{"flops": 0}, {"overlap": 1}, {"schedule_memory": -1}])
def test_a_bad_cost_model_is_refused(setting):
    with pytest.raises(dtm.Error, match=f"{next(iter(setting.values()))}$"):
        dtm.export(torch.neg, [torch.ones(2)], mesh={"tp": 2}, cost_model=dtm.CostModel(**setting))
