"""What the bundle runs, in plain PyTorch, whose eager results are the expected ones.

The builder evaluates the small cases on the CPU. Where the bundle finds a torch, it evaluates the
others on the GPU.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Tensors = dict[str, Tensor]


class Layer(nn.Module):
    """A Llama layer, with two query heads for each key head."""

    def __init__(self, width: int, hidden: int, head_size: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.head_size = head_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query, self.output = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, width // 2), linear(width, width // 2)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def rotate(self, x: Tensor) -> Tensor:
        half = torch.arange(self.head_size // 2, device=x.device) / (self.head_size // 2)
        angles = torch.arange(x.shape[2], device=x.device)[:, None] * 10_000**-half
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            project(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        q, k = self.rotate(q), self.rotate(k)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        result: Tensor = x + self.down(F.silu(self.gate(h)) * self.up(h))
        return result


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, *layer: int, layers: int = 1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Layer(width, *layer) for _ in range(layers)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor, labels: Tensor) -> Sequence[Tensor]:
        logits = self.head(self.layers(self.embedding(tokens)))
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


class Experts(nn.Module):
    """Top-2 routing, with the tokens sorted by expert for grouped products."""

    def __init__(self, experts: int, width: int, hidden: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        # In float32, so that rounding does not change the choice.
        scores = F.linear(x.float(), self.router.weight.float(), self.router.bias.float())
        weights, chosen = scores.softmax(-1).topk(2)
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.up), device=x.device)
        ends = (experts[:, None] == numbers).sum(0).cumsum(0).int()
        hidden = F.silu(F.grouped_mm(x[order // 2], self.up, offs=ends))
        terms = F.grouped_mm(hidden, self.down, offs=ends) * weights.flatten()[order, None]
        return x.index_add(0, order // 2, terms.to(x.dtype)), chosen


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, relu: bool) -> None:
        super().__init__()
        self.activation = nn.ReLU() if relu else nn.GELU(approximate="tanh")
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return (self.down(self.activation(self.up(self.norm(x)))),)


class Reductions(nn.Module):
    """Shapes that take many blocks, or many turns of one."""

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        extremes = (*x.max(1), x.amin(0), x.square().sum(), x.logsumexp(1))
        return (*extremes, x.softmax(1)[:, ::64], x[:, :300].cumsum(1), *x.topk(5))


class Collectives(nn.Module):
    """What collectives.mlir computes from each rank's block, a square matrix of vectors."""

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        ranks = round(len(x) ** 0.5)
        blocks = x.unflatten(0, (ranks, ranks))
        moved = blocks.transpose(0, 1).flatten(0, 1), blocks.roll(-1, 0).flatten(0, 1)
        return blocks.sum(0), blocks.sum(0).flatten(), blocks, *moved


class CommunicatorOfOne(nn.Module):
    """What communicator_of_one.mlir computes."""

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return x, x[0], x, x[0], x


class MaskedAttention(nn.Module):
    def __init__(self, queries: int, keys: int) -> None:
        super().__init__()
        self.q = nn.Parameter(torch.randn(2, 4, queries, 32))
        self.k, self.v = (nn.Parameter(torch.randn(2, 2, keys, 32)) for _ in range(2))

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return (F.scaled_dot_product_attention(self.q, self.k, self.v, x > -1, enable_gqa=True),)


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[[], nn.Module]
    # An input's shape, with a vocabulary if it has tokens.
    inputs: dict[str, tuple[tuple[int, ...], int | None]]
    ranks: int = 1
    dtype: torch.dtype = torch.float32
    backward: bool = True
    # "colwise" or "rowwise" for a module, or the sharded dimension of each of its parameters.
    plan: dict[str, str | dict[str, int]] = field(default_factory=dict)
    symbolic: tuple[str, ...] = ()
    # Whether it runs through PyTorch's allocator, stream and attention, and is timed.
    in_torch: bool = False

    def make(self, device: torch.device) -> tuple[nn.Module, Tensors]:
        """The same on every rank."""
        torch.manual_seed(0)
        with device:
            inputs = {
                name: torch.randint(limit, shape) if limit else torch.randn(shape).to(self.dtype)
                for name, (shape, limit) in self.inputs.items()
            }
            return self.model().to(self.dtype), inputs

    def evaluate(self, model: nn.Module, inputs: Tensors) -> Tensors:
        """Every whole tensor by the name that `buffer_names` gives it, in at least float32."""

        def widen(tensor: Tensor) -> Tensor:
            return tensor.to(wide) if tensor.is_floating_point() else tensor

        wide = torch.promote_types(self.dtype, torch.float32)
        model, inputs = copy.deepcopy(model).to(wide), {k: widen(t) for k, t in inputs.items()}
        results = model(**inputs)
        values = inputs | dict(model.named_parameters())
        values |= {f"result {index}": result for index, result in enumerate(results)}
        if self.backward:
            tangents = {
                index: widen((torch.randn_like(result) / result.numel() ** 0.5).to(self.dtype))
                for index, result in enumerate(results)
                if result.requires_grad
            }
            torch.autograd.backward([results[index] for index in tangents], [*tangents.values()])
            values |= {f"tangent {index}": tangent for index, tangent in tangents.items()}
            gradients = {name: p.grad for name, p in model.named_parameters()}
            values |= {f"gradient {name}": g for name, g in gradients.items() if g is not None}
        return {name: value.detach() for name, value in values.items()}


DTYPES = {
    **{"bool": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32},
    **{"i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"f32": torch.float32, "f64": torch.float64},
}


def piece_of(whole: Tensor, record: dict[str, Any], ranks: int, rank: int) -> Tensor:
    """For the plain layouts that these cases' arguments and results have."""
    for place in record["placements"]:
        if place["kind"] != "replicate":
            assert place["kind"] == "shard" and place["outer"] == 1, place
            size, unit = whole.shape[place["dim"]], place["unit"]
            length = -(-size // unit // ranks) * unit
            start = min(rank * length, size)
            whole = whole.narrow(place["dim"], start, min(length, size - start))
    return whole.to(DTYPES[record["dtype"]]).contiguous()


_LAYERS: dict[str, str | dict[str, int]] = {
    **{f"layers.*.{name}": "colwise" for name in ("query", "key", "value", "gate", "up")},
    **{f"layers.*.{name}": "rowwise" for name in ("output", "down")},
}
_BF16 = torch.bfloat16


def _language(
    name: str, tokens: tuple[int, int], *sizes: int, layers: int = 1, **rest: Any
) -> Case:
    model = functools.partial(LanguageModel, *sizes, layers=layers)
    inputs = dict.fromkeys(("tokens", "labels"), (tokens, sizes[0]))
    return Case(name, model, {**inputs}, plan=_LAYERS, **rest)


def _mlp(name: str, width: int = 40, relu: bool = False, **rest: Any) -> Case:
    plan: dict[str, str | dict[str, int]] = {"up": "colwise", "down": "rowwise"}
    return Case(name, lambda: Mlp(width, 75, relu), {"x": ((37, width), None)}, plan=plan, **rest)


def _masked(name: str, queries: int, **rest: Any) -> Case:
    model, shape = functools.partial(MaskedAttention, queries, 37), (2, 1, queries, 37)
    return Case(name, model, {"x": (shape, None)}, dtype=_BF16, in_torch=True, **rest)


def _collectives(ranks: int) -> Case:
    inputs = {"x": ((ranks * ranks, 48), None)}
    return Case(f"collectives-{ranks}", Collectives, {**inputs}, ranks, backward=False)


_TINY, _LARGE = ((2, 12), 51, 64, 88, 16), ((2, 1024), 8192, 2048, 5632, 128)
CASES = {
    case.name: case
    for case in (
        Case("collectives-1", CommunicatorOfOne, {"x": ((3, 48), None)}, backward=False),
        *map(_collectives, (2, 4)),
        Case("reductions", Reductions, {"x": ((9, 40_000), None)}, backward=False),
        _mlp("mlp-f16", dtype=torch.float16),
        _mlp("mlp-f64", dtype=torch.float64, backward=False),
        # Odd widths leave rows aligned only to their elements.
        _mlp("mlp-bf16-odd-gelu", 41, dtype=_BF16),
        # A backward needs the value before the activation, which then is no epilogue.
        _mlp("mlp-f32-gelu", backward=False),
        _mlp("mlp-bf16-odd-relu", 41, relu=True, dtype=_BF16, backward=False),
        Case("experts-bf16", lambda: Experts(4, 32, 48), {"x": ((24, 32), None)}, dtype=_BF16),
        _mlp("mlp-symbolic-2", ranks=2, symbolic=("x.0",)),
        _language("llama-f32", *_TINY),
        _language("llama-bf16-2", *_TINY, ranks=2, dtype=_BF16),
        _language("llama-f32-8", (1, 8), 51, 128, 88, 8, ranks=8, backward=False),
        Case(
            "experts-2",
            lambda: Experts(4, 32, 48),
            {"x": ((24, 32), None)},
            ranks=2,
            plan={"": {"up": 2, "down": 1}},
        ),
        _masked("torch-masked-attention", 24),
        _masked("torch-one-query", 1, backward=False),
        _language("torch-llama-f32-2", *_TINY, ranks=2, in_torch=True),
        _language(
            "torch-llama-small", (1, 16), 512, 256, 704, 64, layers=8, dtype=_BF16, in_torch=True
        ),
        _language("torch-llama-large", *_LARGE, layers=2, dtype=_BF16, in_torch=True),
        _language("torch-llama-large-2", *_LARGE, layers=2, dtype=_BF16, ranks=2, in_torch=True),
    )
}
