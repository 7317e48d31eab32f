"""Scaled dot-product attention: a contraction, the mask, a softmax and a contraction."""

import math

import torch

from ..ir.builder import broadcast
from ..ir.graph import Value
from ..ir.scalars import Body, Scalar
from .normalization import softmax
from .products import batch_labels, contract
from .random import dropout
from .registry import Context, Unsupported, aten, lowers


@lowers(aten.scaled_dot_product_attention.default, whole=True)
def attention(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    factor = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    batch = batch_labels(len(b.shape) - 2)
    group: list[str] = []
    queries = batch_labels(q.rank - 2)
    if enable_gqa and q.shape[-3] != k.shape[-3]:
        if k.shape[-3] != v.shape[-3]:
            raise Unsupported
        # The heads that share keys get a dimension of their own, which the keys lack.
        group, heads = ["group"], (k.shape[-3], q.shape[-3] // k.shape[-3])
        q = b.reshape(q, (*q.shape[:-3], *heads, *q.shape[-2:]))
        if mask is not None and mask.rank > 2:
            split = (1, 1) if mask.shape[-3] == 1 else heads
            mask = b.reshape(mask, (*mask.shape[:-3], *split, *mask.shape[-2:]))

    scored: list[str | int] = [*batch_labels(max(len(queries), k.rank - 2)), *group, "query", "key"]
    keys: list[str | int] = [*batch_labels(k.rank - 2), "key", "width"]
    scores = contract(b, q, [*queries, *group, "query", "width"], k, keys, scored)
    last = scores.rank - 1

    def masked(ops: Body, score: Scalar, allowed: Scalar | None = None) -> Scalar:
        score = score * factor
        if is_causal:
            score = (ops.position(last) <= ops.position(last - 1)).where(score, -math.inf)
        if allowed is None:
            return score
        if allowed.dtype == torch.bool:
            return allowed.where(score, -math.inf)
        return score + allowed.to(score.dtype)

    inputs = [broadcast(x, scores.shape) for x in (scores, mask) if x is not None]
    scores = b.generic(scores.shape, scores.dtype, inputs, masked)
    weights = softmax(b, scores, [last], b.dtype, safe=True)
    if dropout_p:
        weights = dropout(b, weights, dropout_p)[0]
    values: list[str | int] = [*batch_labels(v.rank - 2), "key", "width"]
    mixed = contract(b, weights, scored, v, values, [*batch, *group, "query", "width"])
    return b.reshape(b.cast(mixed, b.dtype), b.shape)
