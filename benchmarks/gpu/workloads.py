"""What `make bench-gpu` times: each workload at its full size, and small enough for the double."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import dtensor_mlir as dtm
from decoder import decoder_plan
from gpu import plans
from language_model import LanguageModel, Sizes

LLAMA_3_8B = Sizes(width=4096, hidden=14336, heads=32, kv_heads=8, head_size=128, words=128256)
LLAMA_3_2_1B = Sizes(width=2048, hidden=8192, heads=32, kv_heads=8, head_size=64, words=128256)
# `hidden` is that of one expert.
QWEN3_30B_A3B = Sizes(width=2048, hidden=768, heads=32, kv_heads=4, head_size=128, words=151936)
SMALL = Sizes(width=32, hidden=64, heads=8, kv_heads=8, head_size=8, words=128)
SMALL_TOKENS = 16
# Eager DTensor needs a key head for each rank.
MAX_RANKS = LLAMA_3_8B.kv_heads

Inputs = dict[str, Any]


@dataclass
class Case:
    """A model in bf16 and the arguments of its call."""

    model: nn.Module
    inputs: Inputs
    # The field of a Hugging Face model's output that counts.
    field: str | None = None
    # If not 0, a step is a call of `generate` for so many tokens.
    new_tokens: int = 0
    # Its embedding, its head and its caches are split too.
    is_sharded: bool = False

    def plan(self) -> dict[str, Any]:
        if self.is_sharded:
            return plans.our_plan("labels" in self.inputs, "position" in self.inputs)
        return decoder_plan() if self.field is None else dtm.transformers_plan(self.model)

    def read(self, output: Any) -> Tensor:
        result: Tensor = output if self.field is None else output[self.field]
        return result

    def calls(self) -> Iterator[tuple[int, Inputs]]:
        """The model's calls in one step, as pairs of a repeat count and the arguments."""
        if not self.new_tokens:
            yield 1, self.inputs
            return
        from transformers import DynamicCache

        config: Any = self.model.config
        prompt, cache = self.inputs["input_ids"], DynamicCache(config=config)
        yield 1, {"input_ids": prompt, "logits_to_keep": 1}
        # One step of the mean length stands for all.
        length = prompt.shape[1] + self.new_tokens // 2
        shape = len(prompt), config.num_key_value_heads, length, config.head_dim
        for layer in range(config.num_hidden_layers):
            keys, values = (prompt.new_empty(shape, dtype=torch.bfloat16) for _ in range(2))
            cache.update(keys, values, layer)
        yield self.new_tokens - 1, {"input_ids": prompt[:, :1].clone(), "past_key_values": cache}


def _plain(
    small: bool, layers: int, tokens: int, batch: int = 0, labels: bool = False, share: int = 1
) -> Case:
    """With a `batch`, it decodes one token of each sequence, halfway through caches of `tokens`."""
    sizes = (SMALL if small else LLAMA_3_8B).share(share)
    if small:
        layers, tokens, batch = 1, SMALL_TOKENS, min(batch, 2)
    model = LanguageModel(sizes, layers, tokens, batch).bfloat16()
    inputs = {"tokens": torch.randint(sizes.words, (batch, 1) if batch else (1, tokens))}
    if batch:
        inputs["position"] = torch.tensor([tokens // 2])
    if labels:
        inputs["labels"] = torch.randint(sizes.words, (1, tokens))
    return Case(model, inputs)


def _sharded(small: bool, **options: Any) -> Case:
    case = _plain(small, **options)
    # A plan can split only parameters.
    for layer in case.model.get_submodule("layers").children():
        for name, cache in list(layer.named_buffers()):
            setattr(layer, name, nn.Parameter(cache, requires_grad=False))
    return replace(case, is_sharded=True)


def transformers_model(
    kind: str, sizes: Sizes, layers: int, shape: tuple[int, int], small: bool, **config: Any
) -> tuple[nn.Module, Tensor]:
    """A model with random weights, and tokens for it."""
    import transformers

    if small:
        sizes, layers, shape = SMALL, 1, (min(shape[0], 2), SMALL_TOKENS)
    model_class = getattr(transformers, kind)
    hidden = "moe_intermediate_size" if "num_experts" in config else "intermediate_size"
    described = model_class.config_class(
        hidden_size=sizes.width,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        vocab_size=sizes.words,
        num_hidden_layers=layers,
        max_position_embeddings=8192,
        **{hidden: sizes.hidden, **config},
    )
    model = model_class._from_config(described, dtype=torch.bfloat16)
    return model, torch.randint(sizes.words, shape)


_llama = partial(transformers_model, "LlamaForCausalLM", LLAMA_3_2_1B, tie_word_embeddings=True)


def _generate(small: bool) -> Case:
    model, prompt = _llama(16, (1, 128), small)
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    return Case(model, inputs, "logits", new_tokens=3 if small else 64)


def _hf_train(small: bool) -> Case:
    model, tokens = _llama(4, (4, 2048), small, use_cache=False)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    return Case(model, inputs, "loss")


def _experts(small: bool, tokens: int) -> Case:
    routing = {"num_experts": 4 if small else 128, "num_experts_per_tok": 2 if small else 8}
    model, ids = transformers_model(
        "Qwen3MoeModel", QWEN3_30B_A3B, 2, (1, tokens), small, use_cache=False, **routing
    )
    return Case(model, {"input_ids": ids}, "last_hidden_state")


@dataclass(frozen=True)
class Workload:
    description: str
    # Builds the case, at a small size if its first argument is true.
    make: Callable[..., Case]
    trains: bool = False
    # Launching takes longer than the kernels, so callers replay a CUDA graph of the step.
    is_replayed: bool = False
    # Its model is also written in JAX.
    has_xla: bool = True
    # The most ranks that it is split over.
    ranks: int = 1

    def build(self, device: str, small: bool, **options: Any) -> Case:
        """The same weights and inputs on every call and every rank."""
        torch.manual_seed(0)
        with torch.device(device):
            case = self.make(small, **options)
        case.model.train(self.trains)
        return case


_on_all_ranks = partial(Workload, has_xla=False, ranks=MAX_RANKS)

WORKLOADS = {
    "train/8": _on_all_ranks(
        "8 layers, head and loss, 8192 tokens",
        partial(_sharded, layers=8, tokens=8192, labels=True),
        trains=True,
    ),
    "prefill/8": _on_all_ranks("8 layers, 4096 tokens", partial(_sharded, layers=8, tokens=4096)),
    "decode/8": _on_all_ranks(
        "32 layers, batch 1, position 512 of 1024",
        partial(_sharded, layers=32, tokens=1024, batch=1),
        is_replayed=True,
    ),
    "decode32/8": _on_all_ranks(
        "the same with a batch of 32",
        partial(_sharded, layers=32, tokens=1024, batch=32),
        is_replayed=True,
    ),
    "decode": Workload(
        "all of Llama-3-8B, batch 1",
        partial(_plain, layers=32, tokens=1024, batch=1),
        is_replayed=True,
    ),
    "generate": Workload("transformers' Llama-3.2-1B, 128 + 64 tokens", _generate, has_xla=False),
    "prefill": Workload("8 layers, 4096 tokens", partial(_plain, layers=8, tokens=4096)),
    "train": Workload(
        "4 layers, head and loss, 4096 tokens",
        partial(_plain, layers=4, tokens=4096, labels=True),
        trains=True,
    ),
    "hf-train": Workload(
        "transformers, 4 layers of Llama-3.2-1B, 4 x 2048 tokens, a mask of ones, labels",
        _hf_train,
        trains=True,
        has_xla=False,
    ),
    "moe-train": Workload(
        "transformers, 2 layers of Qwen3-30B-A3B, 4096 tokens",
        partial(_experts, tokens=4096),
        trains=True,
        has_xla=False,
    ),
    "moe-decode": Workload(
        "the same, forward, 8 tokens", partial(_experts, tokens=8), is_replayed=True, has_xla=False
    ),
}
