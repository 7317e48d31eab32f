"""A stack of Llama layers, written plainly so that no framework's overhead is in the figures."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
)
from torch.nn import functional as F


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Cache(NamedTuple):
    """One layer's keys and values, the position of the new token, and which keys it sees."""

    keys: Tensor
    values: Tensor
    position: Tensor
    mask: Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, cache: Cache | None) -> Tensor:
    if cache is None:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    keys = cache.keys.index_copy_(2, cache.position, key)
    values = cache.values.index_copy_(2, cache.position, value)
    return F.scaled_dot_product_attention(query, keys, values, cache.mask, enable_gqa=True)


class Layer(nn.Module):
    def __init__(
        self, width: int, hidden: int, heads: int, kv_heads: int, head_size: int | None = None
    ) -> None:
        super().__init__()
        self.head_size = head_size or width // heads
        self.attention_norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, heads * self.head_size, bias=False)
        self.key = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.output = nn.Linear(heads * self.head_size, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None = None) -> Tensor:
        h = self.attention_norm(x)
        query, key, value = (
            project(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = attend(rotate(query, cos, sin), rotate(key, cos, sin), value, cache)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        result: Tensor = x + self.down(F.silu(self.gate(h)) * self.up(h))
        return result


class Decoder(nn.Module):
    """Takes and gives hidden states; it has no embedding, head or key/value cache."""

    def __init__(self, layers: int, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, hidden, heads, kv_heads) for _ in range(layers))
        frequencies = 10_000 ** -torch.arange(0, 1, 2 * heads / width)
        angles = torch.outer(torch.arange(1024.0), frequencies).repeat(1, 2)
        self.cos = nn.Buffer(angles.cos())
        self.sin = nn.Buffer(angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        cos, sin = self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x


def decoder_plan() -> dict[str, ParallelStyle]:
    return {
        **{
            f"layers.*.{name}": ColwiseParallel()
            for name in ("query", "key", "value", "gate", "up")
        },
        **{f"layers.*.{name}": RowwiseParallel() for name in ("output", "down")},
    }


def sequence_parallel_plan() -> dict[str, ParallelStyle]:
    """Each projection gathers its own input, as a plain plan would have it."""
    return {
        "": PrepareModuleInputOutput(
            input_layouts=Replicate(),
            desired_input_layouts=Shard(1),
            use_local_input=True,
            output_layouts=Shard(1),
            desired_output_layouts=Replicate(),
        ),
        "layers.*.*_norm": SequenceParallel(),
        **{
            key: ColwiseParallel(input_layouts=Shard(1))
            if isinstance(style, ColwiseParallel)
            else RowwiseParallel(output_layouts=Shard(1))
            for key, style in decoder_plan().items()
        },
    }
