"""The routing of a mixture of experts: its results, and its launches and memory on a GPU."""

import copy

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional as F
from torch.testing import assert_close

import dtensor_mlir as dtm
from experts import Experts
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

pytestmark = pytest.mark.gpu_first


def unsort_by_copy(rows, order, weights):
    return (
        torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, weights.shape)
        * weights[..., None]
    ).sum(1)


def unsort_by_inverse(rows, order, weights):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return (rows[inverse].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def unsort_by_sorting(rows, order, weights):
    return (rows[order.argsort()].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def unsort_by_adding(rows, order, weights):
    weighted = rows * weights.flatten()[order, None]
    start = rows.new_ones(weights.shape[0], rows.shape[1])
    return start.index_add(0, order // weights.shape[1], weighted)


def route(unsort, k, scores, x, scales):
    """Each expert scales its rows. The order and the counts are results too."""
    weights, chosen = scores.topk(k)
    experts, order = chosen.flatten().sort(stable=True)
    counts = torch.histc(experts.float(), len(scales), 0, len(scales) - 1)
    return unsort(x[order // k] * scales[experts], order, weights), order, counts


def operands(tokens, experts, width=8):
    """Small integers, so that sums are exact in any order. No token chooses expert 0."""
    scores = torch.rand(tokens, experts).argsort().float()
    scores[:, 0] = -1
    others = (torch.randint(-2, 3, (rows, width)).float() for rows in (tokens, experts))
    return [each.requires_grad_() for each in (scores, *others)]


def assert_same(compiled, function, leaves):
    actual, expected = compiled(*leaves), function(*leaves)
    assert_close(actual, expected, rtol=0, atol=0)
    tangent = torch.randint_like(expected[0], -1, 2)
    gradients = (torch.autograd.grad(side[0], leaves, tangent) for side in (actual, expected))
    assert_close(*gradients, rtol=0, atol=0)


UNSORTS = [unsort_by_copy, unsort_by_inverse, unsort_by_sorting, unsort_by_adding]


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    ("unsort", "tokens", "k"),
    [
        (unsort_by_copy, 13, 3),
        pytest.param(unsort_by_inverse, 288, 4, marks=pytest.mark.long),
        pytest.param(unsort_by_sorting, 7, 1, marks=pytest.mark.long),
        (unsort_by_adding, 347, 3),
    ],
)
def test_each_way_to_undo_the_sort_has_the_results_of_pytorch(unsort, tokens, k):
    def function(*leaves):
        return route(unsort, k, *leaves)

    assert_same(dtm.compile(function), function, operands(tokens, 6))


@pytest.mark.long
@pytest.mark.also_on_double
def test_the_number_of_tokens_becomes_symbolic():
    def function(*leaves):
        return route(unsort_by_copy, 2, *leaves)

    compiled = dtm.compile(function)
    for tokens in (7, 9, 64, 65, 2, 300):
        assert_same(compiled, function, operands(tokens, 5))
    assert dtm.explain(compiled).compilations == 2


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("placement", [Shard(0), Shard(1)])
@on("two_ranks")
def test_tokens_or_columns_may_be_sharded_unevenly(placement):
    torch.manual_seed(0)
    wholes = operands(7, 4, width=5)
    placements = [Shard(0) if placement == Shard(0) else Replicate(), placement, Replicate()]
    leaves = [
        dtm.redistribute(whole.detach(), each, mesh_of(tp=2)).requires_grad_()
        for whole, each in zip(wholes, placements, strict=True)
    ]
    compiled = dtm.compile(lambda *each: route(unsort_by_copy, 2, *each)[0].full_tensor())
    actual, expected = compiled(*leaves), route(unsort_by_copy, 2, *wholes)[0]
    assert_close(actual, expected)
    for result in (actual, expected):
        result.backward(expected.detach())
    assert_close([leaf.grad.full_tensor() for leaf in leaves], [whole.grad for whole in wholes])


def test_a_gather_of_sorted_indices_from_too_few_rows_is_still_an_error():
    compiled = dtm.compile(lambda keys, x: x[keys.argsort() // 2])
    with pytest.raises(dtm.Error, match="index out of range"):
        compiled(torch.randn(8), torch.randn(3, 4))


def test_a_sum_of_the_rows_that_each_first_choice_selects():
    x, chosen = torch.arange(12.0).view(6, 2), torch.tensor([[5, 1], [0, 2], [-1, 3]])
    assert dtm.compile(lambda x, chosen: (x + 1)[chosen[:, 0]].sum(0))(x, chosen).tolist() == [
        23,
        26,
    ]


@pytest.mark.no_gpu
@pytest.mark.parametrize("unsort", UNSORTS)
def test_no_rows_are_scattered_and_nothing_is_sorted(unsort):
    def function(scores, x):
        weights, chosen = scores.topk(6)
        order = chosen.flatten().argsort()
        return unsort(F.gelu(x[order // 6]), order, weights)

    args = [torch.empty(700, size, device="meta", requires_grad=True) for size in (40, 1024)]
    graph = dtm.export(function, args, mesh={"tp": 1}, backward=True)
    launches = dtm.explain(graph, target="gpu").launches
    assert sum("top_k" in each.name or "sort" in each.name for each in launches) == 1
    assert all(each.bytes < 700 * 1024 for each in launches if "scatter" in each.name)


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
@on("two_ranks")
def test_sharded_experts_of_transformers_with_skewed_routing_and_changing_lengths(name):
    reference = small(name)
    router = reference.model.layers[0].mlp.gate
    with torch.no_grad():
        # All hidden states point one way, so every token chooses expert 0, and none the last.
        reference.model.embed_tokens.weight.abs_().add_(0.1)
        router.weight[0].add_(0.05)
        router.weight[-1].sub_(0.05)
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    for length in 5, 9, 70:
        tokens = torch.randint(VOCABULARY, (2, length))
        losses = [each(tokens, labels=tokens).loss for each in (model, reference)]
        assert_close(*losses)
        sum(losses).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)
    assert not reference.model.layers[0].mlp.experts.down_proj.grad[-1].any()
    assert dtm.explain(model).compilations == 2


@pytest.mark.long
@pytest.mark.also_on_double
def test_a_gate_that_scatters_its_weights_to_all_experts():
    model, x = Experts(5, 8, 12), torch.randn(2, 7, 8)
    compiled = dtm.compile(model)
    actual, expected = compiled(x), model(x)
    assert_close(actual, expected)
    leaves = list(model.parameters())
    assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (actual, expected)))


WIDTH, HIDDEN = 1536, 640


def explain_layer(name, experts, k, tokens, backward):
    """The report on one layer of experts in bf16, with its router."""
    sizes = {"hidden_size": WIDTH, "num_experts_per_tok": k}
    if name == "mixtral":
        sizes |= {"num_local_experts": experts, "intermediate_size": HIDDEN}
    else:
        sizes |= {"num_experts": experts, "moe_intermediate_size": HIDDEN, "norm_topk_prob": True}
    with torch.device("meta"), torch.set_grad_enabled(backward):
        layer = small(name, **sizes).model.layers[0].mlp.bfloat16()
        x = torch.empty(1, tokens, WIDTH, dtype=torch.bfloat16, requires_grad=backward)
        graph = dtm.export(layer, (x,), mesh={"tp": 1}, backward=backward)
    return dtm.explain(graph, target="gpu")


LAYERS = [("qwen3_moe", 60, 6), pytest.param("mixtral", 10, 2, marks=pytest.mark.long)]


@pytest.mark.no_gpu
@pytest.mark.parametrize(("name", "experts", "k"), LAYERS)
def test_training_takes_a_few_passes_over_the_rows(name, experts, k):
    report = explain_layer(name, experts, k, 3000, backward=True)
    rows = 2 * 3000 * k * WIDTH
    # Reading or writing a row for each token counts 1 / k.
    for phase, most in ("forward", 3.5 + 2 / k), ("backward", 7 + 5 / k):
        kernels = [e for e in report.launches if e.phase == phase and e.kind != "matmul"]
        assert sum(each.bytes for each in kernels) < most * rows
        assert not any("sort" in each.name for each in kernels)
    forward, backward = (each.parts for each in report.memory)
    # The results of the two matmuls are saved, but not the gathered rows.
    assert forward["saved"] < (1.1 + 2 * HIDDEN / WIDTH) * rows
    assert max(forward["workspace"], backward["workspace"]) < 3.5 * rows


@pytest.mark.no_gpu
@pytest.mark.parametrize(("name", "experts", "k"), LAYERS)
def test_decoding_takes_few_launches_and_reads_only_the_chosen_experts(name, experts, k):
    launches = explain_layer(name, experts, k, 3, backward=False).launches
    assert len(launches) <= 5
    assert sum(each.name.startswith("grouped_matmul_") for each in launches) == 2
    assert sum(each.bytes for each in launches) < 1.02 * 3 * k * (2 * 3 * WIDTH * HIDDEN)
