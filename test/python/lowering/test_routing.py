"""The routing of a mixture of experts: its results, and its launches and memory on a GPU."""

import pytest
import torch
import transformers
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional as F
from torch.testing import assert_close

import dtensor_mlir as dtm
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
