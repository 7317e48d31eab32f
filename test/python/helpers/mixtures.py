"""A hand-written mixture of experts, with its grouped matmuls as a loop to compare with."""

import itertools

import torch
from torch.nn import functional as F


def looped(a, b, offs=None):
    """Unlike PyTorch's, this takes any strides and defines what lies past the last offset."""
    if offs is None:
        return a @ b
    if a.ndim == 3:
        return looped(b.mT, a.mT, offs).mT
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
    if b.ndim == 2:
        return torch.stack([a[:, terms] @ b[terms] for terms in groups])
    rest = a.new_zeros(len(a) - groups[-1].stop, b.shape[-1])
    return torch.cat([*(a[rows] @ matrix for rows, matrix in zip(groups, b, strict=True)), rest])


def mixture(multiply, k, x, scores, gate, up, down, scales_inputs=False):
    """Each token visits the `k` experts with the best scores. Weights are [expert, out, in]."""
    weights, chosen = scores.float().softmax(-1).topk(k)
    chosen = chosen.flatten()
    order = chosen.argsort(stable=True)
    offs = chosen.bincount(minlength=scores.shape[1]).cumsum(0).int()
    weights = weights.to(x.dtype).flatten()[order, None]
    rows = x[order // k] * weights if scales_inputs else x[order // k]
    hidden = F.silu(multiply(rows, gate.mT, offs=offs)) * multiply(rows, up.mT, offs=offs)
    rows = multiply(hidden, down.mT, offs=offs)
    return x.index_add(0, order // k, rows if scales_inputs else rows * weights)


def mixture_operands(tokens, experts, width, hidden, dtype):
    """No two scores of a token are equal, so all devices choose the same experts."""
    shapes = (hidden, width), (hidden, width), (width, hidden)
    matrices = (torch.randn(experts, *shape) / shape[1] ** 0.5 for shape in shapes)
    scores = torch.rand(tokens, experts).argsort() / 8
    return [each.to(dtype) for each in (torch.randn(tokens, width), scores, *matrices)]
