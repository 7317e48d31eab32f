"""A mixture of experts in which all experts run, and a top-2 gate mixes them."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.nn import functional as F

CHOSEN = 2


class Expert(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return result


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(Expert(width, hidden) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        best, chosen = logits.topk(CHOSEN)
        weights = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
        first, *rest = (weights[..., i, None] * expert(x) for i, expert in enumerate(self.experts))
        total: Tensor = sum(rest, first)
        return total


def experts_plan() -> dict[str, ParallelStyle]:
    return {
        "experts.*.gate": ColwiseParallel(),
        "experts.*.up": ColwiseParallel(),
        "experts.*.down": RowwiseParallel(),
    }
