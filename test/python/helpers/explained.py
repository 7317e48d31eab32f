"""A small mixture of experts, for the tests of `dtm.explain`."""

import re

import torch
from torch import nn

import dtensor_mlir as dtm

WIDTH, HIDDEN, EXPERTS, LAYERS, TOKENS = 16, 25, 4, 3, 6


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(WIDTH, EXPERTS, bias=False)

    def forward(self, x):
        logits = self.score(x)
        best, experts = logits.topk(2)
        return logits, best.softmax(-1), experts


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.act = nn.SiLU()
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = Gate(), nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x):
        logits, weights, experts = self.gate(x)
        mix = torch.zeros_like(logits).scatter(-1, experts, weights)
        return x + sum(mix[:, i, None] * expert(x) for i, expert in enumerate(self.experts))


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, x):
        return self.layers(x)


PLAN = {
    "layers.*.gate": dtm.NoParallel(use_local_output=True),
    "layers.*.experts.*.up": dtm.ColwiseParallel(),
    "layers.*.experts.*.down": dtm.RowwiseParallel(),
}


def exported(ranks=2, **options):
    with torch.device("meta"):
        model, x = Moe(), torch.empty(TOKENS, WIDTH)
    return dtm.export(model, (x,), mesh={"tp": ranks}, plan=PLAN, **options)


def is_skinny(launch):
    """Whether `launch` is a generated matmul. Those are numbered, and the libraries' are not."""
    return launch.kind == "matmul" and bool(re.search(r"_\d+$", launch.name))
