"""The GPU's generated grouped matmuls with the ops around them, run on the test double for CUDA."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional as F
from torch.testing import assert_close

import cuda_double
import dtensor_mlir as dtm
from explained import is_skinny
from hugging_face import VOCABULARY, small
from mixtures import looped, mixture, mixture_operands
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

long = pytest.mark.long


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)
    torch.manual_seed(0)


def assert_rounds_alike(ours, theirs):
    """A few roundings to 8 bits may go the other way."""
    assert_close(ours, theirs, rtol=0, atol=3 * 2**-8 * theirs.abs().max().item())


def from_first_matmul(compiled):
    """Whether each launch, from the first matmul on, is a generated matmul."""
    kinds = [is_skinny(each) for each in dtm.explain(compiled).launches]
    return kinds[kinds.index(True) :]


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "width", "hidden", "dtype"),
    [
        (5, 2, 3, 24, 16, torch.bfloat16),
        pytest.param(11, 3, 3, 45, 13, torch.bfloat16, marks=long),  # Two passes, no vectors.
        pytest.param(2, 3, 40, 264, 24, torch.float16, marks=long),  # More groups than rows.
        pytest.param(1, 2, 2, 16, 8, torch.bfloat16, marks=long),
    ],
)
@torch.no_grad()
def test_the_gather_the_activation_and_the_weighted_sum_have_no_launches(
    tokens, k, experts, width, hidden, dtype
):
    compiled = dtm.compile(partial(mixture, F.grouped_mm, k))
    # The second call finds the counters as the first has left them.
    for _ in range(2):
        operands = mixture_operands(tokens, experts, width, hidden, dtype)
        assert_rounds_alike(compiled(*operands), mixture(looped, k, *operands))
    assert from_first_matmul(compiled) == [True, True]
    assert not any("scan" in each.name for each in dtm.explain(compiled).launches)


def small_integers(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


def biased(multiply, x, w, offs, picks, bias):
    return (multiply(x, w, offs=offs) + bias).relu()


def gathered(multiply, x, w, offs, picks, bias):
    y = multiply(x, w, offs=offs) + bias
    return y, y[picks] - y[picks.flip(0)]


def by_pairs(multiply, x, w, offs, picks, bias):
    y = multiply(x.neg(), w, offs=offs).unflatten(0, (-1, 2))
    return y[..., ::2] * y[..., 1::2], y.transpose(0, 1).contiguous(), y[:, 0] + y[:, 1]


def across_columns(multiply, x, w, offs, picks, bias):
    y = multiply(x / x.abs().amax(1, keepdim=True).clamp(min=2), w, offs=offs)
    return y[:, picks], y.sum(0)


@pytest.mark.parametrize(
    "function",
    [biased, *(pytest.param(f, marks=long) for f in (gathered, by_pairs, across_columns))],
)
@torch.no_grad()
def test_rows_in_no_group_go_through_the_epilogue_too(function):
    compiled = dtm.compile(partial(function, F.grouped_mm))
    for ends in (3, 3, 13), (0, 0, 0), (0, 14, 14):
        operands = small_integers(14, 8), small_integers(3, 8, 18), torch.tensor(ends).int()
        operands += torch.randint(14, (5,)), small_integers(18)
        assert_close(compiled(*operands), function(looped, *operands), rtol=0, atol=0)
    assert len(dtm.explain(compiled).launches) == 1 or function is not biased


@long
@torch.no_grad()
def test_a_symbolic_count_of_tokens_is_fused_too():
    router = torch.eye(20, 24).bfloat16()

    def layer(multiply, x, *weights):
        return mixture(multiply, 2, x, F.linear(x, router), *weights)

    compiled = dtm.compile(partial(layer, F.grouped_mm))
    for tokens in 3, 5, 16, 2:
        x, scores, *weights = mixture_operands(tokens, 20, 24, 8, torch.bfloat16)
        x[:, :20] = scores
        assert_rounds_alike(compiled(x, *weights), layer(looped, x, *weights))
    names = [each.name for each in dtm.explain(compiled).launches]
    assert sum(name.startswith("grouped_matmul_gather") for name in names) == 1


@long
@pytest.mark.parametrize(
    ("experts", "first", "second"),
    [(3, Shard(0), Shard(0)), (1, Shard(0), Shard(0)), (3, Shard(1), Shard(2))],
    ids=["uneven experts", "a rank with no expert", "uneven columns"],
)
@on("two_doubles")
@torch.no_grad()
def test_sharded_experts_sum_their_rows_before_the_all_reduce(experts, first, second):
    torch.manual_seed(0)
    k = min(experts, 2)
    wholes = mixture_operands(6, experts, 136, 9, torch.bfloat16)
    placements = Replicate(), Replicate(), first, first, second
    shards = [
        dtm.redistribute(*each, mesh_of(tp=2)) for each in zip(wholes, placements, strict=True)
    ]
    compiled = dtm.compile(lambda *each: mixture(F.grouped_mm, k, *each).full_tensor())
    assert_rounds_alike(compiled(*shards), mixture(looped, k, *wholes))
    assert [each.bytes for each in dtm.explain(compiled).collectives] == [wholes[0].nbytes]
    assert from_first_matmul(compiled)[:2] == [True, True]


@long
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
@torch.no_grad()
def test_a_decoding_layer_of_transformers_is_eight_launches(name):
    sizes = {"moe_intermediate_size" if name == "qwen3_moe" else "intermediate_size": 24}
    reference = small(name, num_hidden_layers=3, hidden_size=64, head_dim=32, **sizes).bfloat16()
    model = dtm.compile(copy.deepcopy(reference))
    tokens = torch.randint(VOCABULARY, (2, 1))
    assert_rounds_alike(*(each(tokens, use_cache=False).logits for each in (model, reference)))
    launches = dtm.explain(model).launches
    places = [place for place, each in enumerate(launches) if each.kind == "attention"]
    assert places[2] - places[1] == 8
