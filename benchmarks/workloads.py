"""What is timed, and how much faster than each rival it should be."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from decoder import Decoder, decoder_plan
from experts import Experts, experts_plan
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    model: Callable[[], nn.Module]
    plan: Callable[[], dict[str, ParallelStyle]]
    input_shape: tuple[int, ...]
    targets: Mapping[str, float]
    # A step also takes the gradients of the result's mean square.
    trains: bool = False
    # PyTorch's collectives do nothing, so its step is the time that the host takes.
    is_host_cost: bool = False

    def build(self) -> tuple[nn.Module, Tensor]:
        """A new model and its input, the same on every call and every rank."""
        torch.manual_seed(0)
        return self.model().eval(), torch.randn(self.input_shape)

    def split_dimension(self, parameter: str) -> int | None:
        """The dimension by which the plan splits a weight."""
        for pattern, style in self.plan().items():
            if fnmatch.fnmatch(parameter, f"{pattern}.weight"):
                return 0 if isinstance(style, ColwiseParallel) else 1
        return None


def _llama(layers: int) -> Callable[[], nn.Module]:
    return lambda: Decoder(layers, width=512, hidden=1408, heads=8, kv_heads=4)


WORKLOADS = [
    Workload(
        name="moe",
        description="8 experts of width 256, 16 tokens",
        model=lambda: Experts(count=8, width=256, hidden=512),
        plan=experts_plan,
        input_shape=(1, 16, 256),
        targets={"XLA": 1.25},
    ),
    Workload(
        name="decode",
        description="8 layers, 1 token",
        model=_llama(8),
        plan=decoder_plan,
        input_shape=(1, 1, 512),
        targets={"eager DTensor": 5, "torch.compile": 3, "XLA": 1.1},
    ),
    Workload(
        name="prefill",
        description="4 layers, 256 tokens",
        model=_llama(4),
        plan=decoder_plan,
        input_shape=(1, 256, 512),
        targets={"eager DTensor": 1, "torch.compile": 1, "XLA": 1.15},
    ),
    Workload(
        name="train",
        description="4 layers, 2 x 128 tokens, forward and backward",
        model=_llama(4),
        plan=decoder_plan,
        input_shape=(2, 128, 512),
        targets={"XLA": 1.15},
        trains=True,
    ),
    Workload(
        name="host",
        description="8 layers of width 32, 1 token",
        model=lambda: Decoder(layers=8, width=32, hidden=88, heads=8, kv_heads=4),
        plan=decoder_plan,
        input_shape=(1, 1, 32),
        targets={"torch.compile": 15},
        is_host_cost=True,
    ),
]
