"""The search against brute force, on small random graphs. Both use the same estimate."""

import itertools
import random

import pytest
import torch
from torch import nn

import dtensor_mlir as dtm
from plan_estimates import estimates

pytestmark = [pytest.mark.no_gpu, pytest.mark.cpu_only]

LAYOUTS = "replicate", "shard(0)", "shard(1)"
BETWEEN = torch.relu, lambda x: x.softmax(-1), lambda x: x.cumsum(0), lambda x: x * x.mean(0)


class Pair(nn.Module):
    """Two matmuls, in a row or side by side."""

    def __init__(self, draw):
        super().__init__()
        self.is_forked, self.has_skip = draw.random() < 0.3, draw.random() < 0.5
        self.between = draw.choice(BETWEEN)
        self.width, hidden = draw.choice([48, 768, 6144]), draw.choice([48, 768, 6144, 24576])
        self.a = nn.Linear(self.width, hidden, bias=False)
        sizes = (self.width, hidden) if self.is_forked else (hidden, self.width)
        self.b = nn.Linear(*sizes, bias=False)

    def forward(self, x):
        hidden = self.between(self.a(x))
        if self.is_forked:
            return (hidden * self.b(x)).sum(-1)
        return self.b(hidden) + x if self.has_skip else self.b(hidden)


def entries_of(module):
    for weight, given, taken in itertools.product(LAYOUTS, repeat=3):
        yield (
            f'dtensor.boundary "{module}" parameters {{weight = [{weight}]}} '
            f"inputs <wanted [{given}]> outputs <wanted [{taken}]>\n"
        )


def random_case(seed):
    """A graph with no plan, its target, and the costs of all 729 plans."""
    draw = random.Random(seed)
    with torch.device("meta"):
        model = Pair(draw)
        x = torch.empty(draw.choice([6, 192, 6144, 49152]), model.width)
    mesh, target = {"tp": draw.choice([2, 3, 8])}, draw.choice(["cpu", "gpu"])
    trains = draw.random() < 0.5
    with torch.set_grad_enabled(trains):
        graph = dtm.export(model, (x,), mesh=mesh, backward=trains).text
    start, whole = (
        "dtensor.plan #mesh {\n",
        'dtensor.boundary "" outputs <wanted [replicate] local>\n',
    )
    plans = itertools.product(entries_of("a"), entries_of("b"))
    planned = [graph.replace(start, start + a + b + whole) for a, b in plans]
    return graph, target, estimates(planned, target=target)


def seeds(quick, total):
    return [
        pytest.param(s, marks=pytest.mark.long if s >= quick else pytest.mark.variation)
        for s in range(total)
    ]


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_no_plan_is_faster_than_the_one_that_is_found(seed):
    graph, target, costs = random_case(seed)
    assert len({cost.seconds for cost in costs}) > 10
    sizes = sorted({cost.bytes for cost in costs})
    for limit in (sizes[-1], sizes[len(sizes) // 2], sizes[len(sizes) // 4], sizes[0]):
        (found,) = estimates([graph], f"--dtensor-auto-plan=memory-limit={limit}", target=target)
        assert found.bytes <= limit
        best = min(cost.seconds for cost in costs if cost.bytes <= limit)
        assert found.seconds <= best * (1 + 1e-4), f"with a limit of {limit} among {sizes}"
