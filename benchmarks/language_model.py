"""decoder.py's layers between an embedding and a head, with a cache of a fixed length."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from decoder import Cache, Layer

# PyTorch's default depends on the type, and the check compares bf16 with f32.
EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    words: int

    def share(self, ranks: int) -> "Sizes":
        """The weights that one rank holds under tensor parallelism."""
        split = "hidden", "heads", "kv_heads", "words"
        return replace(self, **{name: getattr(self, name) // ranks for name in split})


class LanguageModel(nn.Module):
    """It takes sequences of up to `length` tokens, and has caches for `cached_batch` of them."""

    def __init__(self, sizes: Sizes, layers: int, length: int, cached_batch: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.words, sizes.width)
        self.layers = nn.ModuleList(
            Layer(sizes.width, sizes.hidden, sizes.heads, sizes.kv_heads, sizes.head_size)
            for _ in range(layers)
        )
        self.norm = nn.RMSNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.words, bias=False)
        for module in self.modules():
            if isinstance(module, nn.RMSNorm):
                module.eps = EPSILON

        frequencies = 500_000 ** -torch.arange(0, 1, 2 / sizes.head_size)
        angles = torch.outer(torch.arange(float(length)), frequencies).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        shape = cached_batch, sizes.kv_heads, length, sizes.head_size
        for layer in self.layers if cached_batch else ():
            layer.register_buffer("keys", torch.randn(shape))
            layer.register_buffer("values", torch.randn(shape))

    def forward(
        self, tokens: Tensor, position: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """The loss if there are `labels`, or else the last token's logits.

        With a `position`, each sequence has one new token, which goes into the caches there.
        """
        x = self.embedding(tokens)
        if position is None:
            cos, sin = self.cos[: tokens.shape[1]], self.sin[: tokens.shape[1]]
            for layer in self.layers:
                x = layer(x, cos, sin)
        else:
            cos, sin = self.cos[position], self.sin[position]
            mask = torch.arange(len(self.cos), device=x.device) <= position[:, None]
            for layer in self.layers:
                keys, values = cast(Tensor, layer.keys), cast(Tensor, layer.values)
                x = layer(x, cos, sin, Cache(keys, values, position, mask))
        logits: Tensor = self.head(self.norm(x[:, -1] if labels is None else x))
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
