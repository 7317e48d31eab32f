"""`varlen_attn` against attention on each sequence, since PyTorch has no kernel for the CPU."""

import functools
import itertools
import math

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._compat.versions import TORCH
from ranks import mesh_of, on

pytestmark = pytest.mark.variation

# The third sequence is empty, as those are that pad a list to a fixed length.
QUERY_STARTS = [0, 3, 4, 4, 9]


def on_each_sequence(q, k, v, key_starts, window):
    left, right = (math.inf if each < 0 else each for each in window)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs, sums = [], []
    for queries, keys in zip(*map(itertools.pairwise, (QUERY_STARTS, key_starts)), strict=True):
        scores = torch.einsum("ihd,jhd->hij", q[slice(*queries)], k[slice(*keys)]) / math.sqrt(8)
        ahead = (torch.arange(*keys) - keys[1]) - (torch.arange(*queries) - queries[1])[:, None]
        scores = scores.masked_fill((ahead > right) | (ahead < -left), -math.inf)
        outputs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), v[slice(*keys)]))
        sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(sums, 1)


@pytest.mark.parametrize(
    ("window", "key_starts"), [((-1, 0), None), ((1, 2), [0, 5, 7, 7, 13]), ((-1, -1), None)]
)
@on("two_ranks")
def test_each_rank_attends_with_its_own_heads(window, key_starts):
    mesh, options = mesh_of(tp=2), {"enable_gqa": True} if TORCH >= (2, 14) else {}
    q = torch.randn(9, 4, 8, requires_grad=True)
    shape = (key_starts or QUERY_STARTS)[-1], 2 if options else 4, 8
    k, v = (torch.randn(shape, requires_grad=True) for _ in range(2))
    starts = torch.tensor(QUERY_STARTS, dtype=torch.int32)
    both = starts, torch.tensor(key_starts, dtype=torch.int32) if key_starts else starts

    @functools.partial(dtm.compile, mesh=mesh)
    def attend(qkv, both):
        qkv = [dtm.redistribute(x, Shard(1)) for x in qkv]
        aux = AuxRequest(lse=True)
        return varlen_attn(*qkv, *both, 5, 6, window_size=window, return_aux=aux, **options)

    output, sums = attend((q, k, v), both)
    assert output.placements == (Shard(1),) and dtm.explain(attend).fallbacks == []
    actual = output.full_tensor(), sums.full_tensor()
    expected = on_each_sequence(q, k, v, key_starts or QUERY_STARTS, window)
    assert_close(actual, expected)
    weights = torch.randn_like(q)
    assert_close(*(torch.autograd.grad(each[0], (q, k, v), weights) for each in (actual, expected)))
