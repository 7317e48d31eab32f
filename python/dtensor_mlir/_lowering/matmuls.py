"""Matmuls. Each becomes one contraction that keeps its operands' batch dimensions apart.

PyTorch would flatten the batch dimensions first. If two mesh axes shard two of them, no layout can
describe the flattened tensor.
"""

import math
import string
from collections.abc import Sequence

import torch

from .._ir.builder import Builder
from .._ir.graph import Value
from .._ir.types import Number
from .registry import Context, Unsupported, aten, lowers

Labels = Sequence[str | int]


def contract(b: Builder, x: Value, xs: Labels, y: Value, ys: Labels, result: Labels) -> Value:
    """An einsum of two operands, in which a size of 1 broadcasts. Gives the compute type."""
    sizes: dict[str | int, int] = {}
    for label, size in zip([*xs, *ys], x.shape + y.shape, strict=True):
        sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    loops = [*result, *(label for label in sizes if label not in result)]

    def indexed(v: Value, labels: Labels) -> tuple[Value, list[int | None]]:
        dims = zip(labels, v.shape, strict=True)
        return v, [
            loops.index(label) if size != 1 or sizes[label] == 1 else None for label, size in dims
        ]

    left, right = ([sizes[k] for k in result if k in own] for own in (xs, ys))
    if x.dtype in (torch.bfloat16, torch.float16) and len(left) + len(right) == len(result):
        b.graph.on_matmul(math.prod(left), math.prod(right))
    return b.contract(indexed(x, xs), indexed(y, ys), [sizes[label] for label in result])


def batch_labels(count: int) -> list[int]:
    """Labels that line dimensions up from the last, as broadcasting does."""
    return list(range(-count, 0))


def matmul_labels(left: int, right: int) -> tuple[Labels, Labels, Labels]:
    """The einsum labels of two operands with these ranks, and of their matmul."""
    rows, columns = (["m"] if left > 1 else []), (["n"] if right > 1 else [])
    xs: Labels = [*batch_labels(left - 2), *rows, "k"]
    ys: Labels = [*batch_labels(right - 2), "k", *columns]
    return xs, ys, [*batch_labels(max(left, right) - 2), *rows, *columns]


def _matmul(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype != y.dtype:
        raise RuntimeError(f"a matmul needs one dtype, not {x.dtype} and {y.dtype}")
    xs, ys, result = matmul_labels(x.rank, y.rank)
    return contract(b, x, xs, y, ys, result)


@lowers(aten.matmul.default, whole=True)
@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(b: Context, x: Value, y: Value) -> Value:
    return b.round(_matmul(b, x, y), b.dtype)


def add_bias(b: Context, product: Value, bias: Value | None) -> Value:
    if bias is None:
        return b.round(product, b.dtype)
    return b.map(lambda product, bias: product + bias.to(product.dtype), b.dtype, product, bias)


@lowers(aten.linear.default, whole=True)
def linear(b: Context, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"linear needs one dtype, not {x.dtype} and {weight.dtype}")
    batch, columns = batch_labels(x.rank - 1), (["n"] if weight.rank > 1 else [])
    product = contract(b, x, [*batch, "k"], weight, [*columns, "k"], [*batch, *columns])
    return add_bias(b, product, bias)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(
    b: Context, bias: Value, x: Value, y: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    product = _matmul(b, x, y)
    if alpha != 1:
        product = b.map(lambda element: element * alpha, product.dtype, product)
    if beta not in (0, 1):
        bias = b.map(lambda element: element * beta, product.dtype, bias)
    return add_bias(b, product, bias if beta else None)


def _labels(term: str, rank: int) -> list[str | int]:
    before, dots, after = term.partition("...")
    return [*before, *batch_labels(rank - len(before) - len(after) if dots else 0), *after]


def einsum_labels(equation: str, ranks: Sequence[int], rank: int) -> tuple[list[Labels], Labels]:
    """Parses `equation` into the labels of operands with `ranks` and of a result with `rank`."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(c for c in string.ascii_letters if left.count(c) == 1))
    return list(map(_labels, left.split(","), ranks)), _labels(right, rank)


@lowers(aten.einsum.default, whole=True)
def einsum(b: Context, equation: str, operands: Sequence[Value], path: object = None) -> Value:
    terms, wanted = einsum_labels(equation, [x.rank for x in operands], len(b.shape))
    repeats = any(len(set(term)) < len(term) for term in terms)
    if len(operands) < 2 or repeats or any(x.dtype != b.dtype for x in operands):
        raise Unsupported
    x, xs = operands[0], terms[0]
    for i in range(1, len(operands)):
        later = {label for term in (wanted, *terms[i + 1 :]) for label in term}
        kept = [label for label in dict.fromkeys([*xs, *terms[i]]) if label in later]
        result = wanted if i == len(operands) - 1 else kept
        x, xs = b.round(contract(b, x, xs, operands[i], terms[i], result), b.dtype), result
    return x
