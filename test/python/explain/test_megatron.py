"""A training step under the plain plan, against Megatron with sequence parallelism on 8 ranks.

Megatron's figures follow its code: `LinearWithGradAccumulationAndAsyncCommunication` in
tensor_parallel/layers.py, and tensor_parallel/cross_entropy.py. Ours are the compiler's counts and
estimates. Nothing here runs.
"""

import functools
from typing import NamedTuple

import pytest
import torch
import transformers

import dtensor_mlir as dtm
from hugging_face import Loss

pytestmark = pytest.mark.no_gpu

RANKS, WORDS, KEY_WIDTH, BF16, F32 = 8, 128256, 8 * 128, 2, 4


class Step(NamedTuple):
    width: int
    hidden: int
    layers: int
    batch: int = 1
    length: int = 8192
    is_symbolic: bool = False

    @property
    def tokens(self):
        return self.batch * self.length


LLAMA_8B, LLAMA_70B = Step(4096, 14336, 32), Step(8192, 28672, 80)
LONG_STEPS = {
    "8B": LLAMA_8B,
    "70B": LLAMA_70B,
    "8B, symbolic": LLAMA_8B._replace(is_symbolic=True),
    "8B, 3 sequences": LLAMA_8B._replace(batch=3, length=4096),
}
WHOLE_MODELS = [
    pytest.param(step, id=name, marks=pytest.mark.long) for name, step in LONG_STEPS.items()
]
STEPS = [pytest.param(LLAMA_8B._replace(layers=2), id="two layers of 8B"), *WHOLE_MODELS]


@functools.cache
def explain(step):
    config = transformers.LlamaConfig(
        hidden_size=step.width,
        intermediate_size=step.hidden,
        num_hidden_layers=step.layers,
        num_attention_heads=step.width // 128,
        num_key_value_heads=8,
        vocab_size=WORDS,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(step.batch, step.length, dtype=torch.int64)
    plan = {f"model.{name}": style for name, style in dtm.transformers_plan(model).items()}
    assert not any("sequence" in style for style in plan.values())
    symbolic = ["ids.1"] * step.is_symbolic
    graph = dtm.export(
        Loss(model), (ids,), mesh={"tp": RANKS}, plan=plan, backward=True, symbolic=symbolic
    )
    return dtm.explain(graph, target="gpu")


def sent(kind, whole_bytes):
    """What a rank sends in a ring."""
    return whole_bytes * (RANKS - 1) / RANKS * (2 if kind == "all_reduce" else 1)


def megatron_sends(step):
    hidden_states = sent("all_gather", step.tokens * step.width * BF16)
    # A column-parallel matmul gathers its input, gathers it again for the weight's gradient, and
    # scatters the input's gradient. A row-parallel one scatters, and gathers the gradient.
    column, row = 3 * hidden_states, 2 * hidden_states
    # The embedding is as a row-parallel matmul, and the head is a column-parallel one.
    matmuls = (2 * step.layers + 1) * (column + row)
    norms = sent("all_reduce", (2 * step.layers + 1) * step.width * F32)
    # The loss reduces each token's maximum, its label's logit and its sum.
    return matmuls + norms + sent("all_reduce", 3 * step.tokens * F32)


def megatron_saves_in_a_layer(step):
    """With fused norms and SwiGLU, flash attention and no dropout, which is the least it saves."""
    norms = 2 * step.width * BF16 + 2 * F32
    columns = 2 * step.width * BF16
    attention = (2 * step.width + 2 * KEY_WIDTH) * BF16 + step.width // 128 * F32
    swiglu_and_down = 3 * step.hidden * BF16
    return step.tokens * (norms + columns + attention + swiglu_and_down) / RANKS


def megatron_saves(step):
    last_norm, head, softmax = step.width * BF16 + F32, step.width * BF16, WORDS * F32
    others = step.tokens * (last_norm + head + softmax) / RANKS
    return step.layers * megatron_saves_in_a_layer(step) + others


def count_saved(step):
    return explain(step).memory[0].parts["saved"]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_sends_no_more_bytes(step):
    collectives = explain(step).collectives
    assert 0 < sum(sent(each.kind, each.bytes) for each in collectives) <= megatron_sends(step)


@pytest.mark.parametrize("step", STEPS)
def test_a_rank_saves_no_more_activations(step):
    assert 0 < count_saved(step) <= megatron_saves(step)


@pytest.mark.parametrize("step", WHOLE_MODELS)
def test_nor_does_a_layer_alone(step):
    layers = count_saved(step) - count_saved(step._replace(layers=2))
    assert 0 < layers / (step.layers - 2) <= megatron_saves_in_a_layer(step)


@pytest.mark.parametrize("step", WHOLE_MODELS)
def test_at_most_a_third_of_the_communication_is_exposed_by_estimate(step):
    estimate = explain(step).estimate
    assert 0 < estimate.exposed_seconds <= estimate.communication_seconds / 3


@pytest.mark.parametrize("step", STEPS)
def test_the_gradients_of_all_norms_share_one_all_reduce(step):
    backward = [each for each in explain(step).collectives if each.phase == "backward"]
    (bucket,) = (each for each in backward if each.kind == "all_reduce")
    assert bucket.bytes == (2 * step.layers + 1) * step.width * BF16
