"""Sharded experts reduce a row for each token, however many experts a token visits."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional as F
from torch.testing import assert_close

import dtensor_mlir as dtm
from hugging_face import small
from mixtures import looped, mixture, mixture_operands
from ranks import mesh_of, on

long = pytest.mark.long

BY_EXPERT, BY_COLUMN = (Shard(0), Shard(0)), (Shard(1), Shard(2))


def sent_bytes(report, phase):
    """A reduce-scatter and an all-gather together count as one all-reduce."""
    collectives = [each for each in report.collectives if each.phase == phase]
    return sum(each.bytes / (1 if each.kind == "all_reduce" else 2) for each in collectives)


@pytest.mark.parametrize(
    ("split", "scales_inputs"),
    [
        (BY_EXPERT, False),
        pytest.param(BY_COLUMN, False, marks=long),
        pytest.param(BY_EXPERT, True, marks=long),
        pytest.param(BY_COLUMN, True, marks=long),
    ],
)
@on("two_ranks")
def test_a_hand_written_mixture(split, scales_inputs):
    torch.manual_seed(0)
    tokens, k, width = 9, 3, 64
    wholes = [
        each.requires_grad_() for each in mixture_operands(tokens, 5, width, 7, torch.float32)
    ]
    placements = Replicate(), Replicate(), split[0], *split
    leaves = [
        dtm.redistribute(whole.detach(), placement, mesh_of(tp=2)).requires_grad_()
        for whole, placement in zip(wholes, placements, strict=True)
    ]
    layer = partial(mixture, scales_inputs=scales_inputs)
    compiled = dtm.compile(lambda *each: layer(F.grouped_mm, k, *each).full_tensor())
    actual, expected = compiled(*leaves), layer(looped, k, *wholes)
    assert_close(actual, expected)
    tangent = torch.randn(tokens, width)
    for result in actual, expected:
        result.backward(tangent)
    assert_close([leaf.grad.full_tensor() for leaf in leaves], [whole.grad for whole in wholes])
    report = dtm.explain(compiled)
    assert sent_bytes(report, "forward") == 4 * tokens * width
    # The gradient of the router's weights adds a number for each visit.
    assert sent_bytes(report, "backward") == 4 * tokens * (width + k)


PLANS = {
    "by expert": {"gate_up_proj": "grouped_gemm", "down_proj": "grouped_gemm"},
    "by column": {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"},
}


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "split", "reduce_dtype"),
    [
        ("qwen3_moe", "by column", None),
        pytest.param("qwen3_moe", "by expert", None, marks=long),
        pytest.param("qwen3_moe", "by expert", torch.float32, marks=long),
        pytest.param("mixtral", "by expert", None, marks=long),
        pytest.param("mixtral", "by column", torch.float32, marks=long),
    ],
)
def test_the_experts_of_transformers(name, split, reduce_dtype):
    tokens, k, width = 1000, 4, 512
    plan = {f"experts.{key}": style for key, style in PLANS[split].items()}
    sizes = {"num_local_experts" if name == "mixtral" else "num_experts": 8, "hidden_size": width}
    with torch.device("meta"):
        layer = small(name, num_experts_per_tok=k, **sizes).model.layers[0].mlp.bfloat16()
        x = torch.empty(1, tokens, width, dtype=torch.bfloat16, requires_grad=True)
    options = {"plan": plan | {"experts": "moe_tp_experts"}, "reduce_dtype": reduce_dtype}
    graph = dtm.export(layer, (x,), mesh={"tp": 4}, backward=True, **options)
    report = dtm.explain(graph, target="gpu")
    # Mixtral weighs its rows in f32, and its cast applies to the completed sum.
    narrow = 4 if reduce_dtype else 2
    wide = 4 if name == "mixtral" else narrow
    assert sent_bytes(report, "forward") == tokens * width * wide
    assert sent_bytes(report, "backward") == tokens * (width * narrow + k * wide)
