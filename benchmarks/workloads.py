"""What is timed, and how much faster than each rival it should be."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from decoder import Decoder, decoder_plan
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    model: Callable[[], nn.Module]
    plan: Callable[[], dict[str, ParallelStyle]]
    input_shape: tuple[int, ...]
    targets: Mapping[str, float]

    def build(self) -> tuple[nn.Module, Tensor]:
        """A new model and its input, the same on every call and every rank."""
        torch.manual_seed(0)
        return self.model().eval(), torch.randn(self.input_shape)


WORKLOADS = [
    Workload(
        name="decode",
        description="8 layers, 1 token",
        model=lambda: Decoder(layers=8, width=512, hidden=1408, heads=8, kv_heads=4),
        plan=decoder_plan,
        input_shape=(1, 1, 512),
        targets={"eager DTensor": 5, "torch.compile": 3},
    ),
    Workload(
        name="prefill",
        description="4 layers, 256 tokens",
        model=lambda: Decoder(layers=4, width=512, hidden=1408, heads=8, kv_heads=4),
        plan=decoder_plan,
        input_shape=(1, 256, 512),
        targets={"eager DTensor": 1, "torch.compile": 1},
    ),
]
