"""Scatters that add, as an embedding's gradient does: their rounding, and their memory."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional as F
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on


@pytest.mark.also_on_double
@pytest.mark.parametrize("count", [5, pytest.param(300, marks=pytest.mark.long)])
def test_a_sum_in_bf16_is_rounded_once(count):
    """Each 1 would be lost if it were added to 256 in bf16."""
    table, rows = torch.full((4, 3), 256.0).bfloat16(), torch.ones(count, 3).bfloat16()
    at = torch.tensor([2] * (count - 1) + [0])
    compiled = dtm.compile(lambda table, at, rows: table.index_add(0, at, rows))
    expected = table.float().index_add(0, at, rows.float()).bfloat16()
    assert_close(compiled(table, at, rows), expected, rtol=0, atol=0)
    with pytest.raises(dtm.Error, match="index out of range"):
        compiled(table, at + 2, rows)


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("words", [10, 11])
@on("two_ranks")
def test_a_shard_of_an_embedding_gets_only_its_own_gradient(words):
    whole = torch.randn(words, 6).bfloat16().requires_grad_()
    table = dtm.redistribute(whole.detach(), Shard(0), mesh_of(tp=2)).requires_grad_()
    tokens, tangent = torch.randint(words, (2, 40)), torch.randint(-2, 3, (2, 40, 6)).bfloat16()
    # This must not reach the row that it would have in the other rank's shard.
    tangent[0, 0] = torch.inf
    dtm.compile(lambda *each: F.embedding(*each).full_tensor())(tokens, table).backward(tangent)
    F.embedding(tokens, whole).backward(tangent)
    assert_close(table.grad.full_tensor(), whole.grad, rtol=0, atol=0)


@pytest.mark.no_gpu
@pytest.mark.parametrize("ranks", [1, 4])
def test_an_embeddings_gradient_needs_no_other_table(ranks):
    words, width, tokens = 60_000, 1024, torch.zeros(3, 500, dtype=torch.int64, device="meta")
    model = nn.Sequential(nn.Embedding(words, width, dtype=torch.bfloat16, device="meta"))
    plan = {"0": dtm.RowwiseParallel(input_layouts=Replicate())}
    graph = dtm.export(model, (tokens,), mesh={"tp": ranks}, plan=plan, backward=True)
    report, rows, shard = dtm.explain(graph, target="gpu"), 1500 * width, words * width // ranks
    (backward,) = (each for each in report.memory if each.phase == "backward")
    # The rows in f32, and their indices.
    assert backward.parts["workspace"] < 5 * rows
    moved = sum(each.bytes for each in report.launches if each.phase == "backward")
    assert moved < 2 * shard + 24 * rows
