"""Single ops give the single-device answer: random types, strides, placements and sizes.

The random models are too small for the kernels that share a row among blocks or stage tiles, and
too precise for cuDNN. DTENSOR_MLIR_SEEDS=first:last runs other seeds, or more.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtensor_mlir as dtm
from ranks import mesh_of, on
from spreading import assert_matches, spread

pytestmark = [pytest.mark.also_on_double, pytest.mark.long]

SEEDS = range(*map(int, os.environ.get("DTENSOR_MLIR_SEEDS", "0:7").split(":")))
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIALS = [math.nan, -math.nan, math.inf, -math.inf, -0.0]


def random_length(rng, most):
    """Lengths of all magnitudes, many of them at or beside a power of two."""
    length = 2 ** rng.uniform(math.log2(most) / 2, math.log2(most))
    power = 2 ** math.floor(math.log2(length))
    return rng.choice([int(length), int(length) // 8 * 8, power - 1, power, power + 1])


def random_rows(rng, most):
    """The shapes of three calls, and the dimension along which their rows lie."""
    length = random_length(rng, most)
    others = [rng.randint(1, 1 + math.isqrt(most // length)) for _ in range(rng.randint(0, 2))]
    dim = rng.choice([len(others), rng.randint(0, len(others))])
    lengths = length, length + 1, random_length(rng, 2 * length)
    return [(*others[:dim], each, *others[dim:]) for each in lengths], dim


def with_ties(shape, dtype, specials=()):
    x = torch.randint(-4, 5, shape).to(dtype)
    if dtype.is_floating_point and x.numel():
        for special in specials:
            x.view(-1)[torch.randint(x.numel(), (2,))] = special
    return x


def random_view(rng, dim):
    def every_other(x):
        return x[(slice(None),) * dim + (slice(1, None, 2),)]

    return rng.choice([every_other, *[lambda x: x] * 3])


def compare(rng, function, calls, reference=None, rtol=0, atol=0):
    """The later calls have other sizes, so they run a program with symbolic ones."""
    mesh = mesh_of(tp=2)
    placements = [rng.choice([Replicate(), *map(Shard, range(x.ndim))]) for x in calls[0]]
    compiled = dtm.compile(function, mesh=mesh)
    for inputs in calls:
        placed = [spread(x.detach(), mesh, p) for x, p in zip(inputs, placements, strict=True)]
        leaves = [
            (ours.requires_grad_(), x)
            for ours, x in zip(placed, inputs, strict=True)
            if x.requires_grad
        ]
        actual, expected = compiled(*placed), (reference or function)(*inputs)
        if leaves:
            ours, theirs = zip(*leaves, strict=True)
            tangent = torch.randint_like(expected[0], -1, 2)
            whole = actual[0].full_tensor() if isinstance(actual[0], DTensor) else actual[0]
            actual += torch.autograd.grad(whole, ours, tangent)
            expected += torch.autograd.grad(expected[0], theirs, tangent)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_matches(ours, theirs.detach(), equal_nan=True, rtol=rtol, atol=atol)
    assert dtm.explain(compiled).fallbacks == []


def seeded(seed, kind):
    torch.manual_seed(seed)
    return random.Random(f"{kind} {seed}")


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_sorts_and_extrema(seed):
    rng = seeded(seed, "sorts")
    (shapes, dim), dtype = random_rows(rng, 150_000), rng.choice(FLOATS + INTEGERS)
    view, descending = random_view(rng, dim), rng.random() < 0.5
    k = min(random_length(rng, 4096) // rng.choice([1, 64]), min(s[dim] for s in shapes) // 2)

    def run(x, top):
        x = view(x)
        ranked = x.sort(dim=dim, descending=descending, stable=True)
        return *ranked, *top(x, ranked), *(x.max if descending else x.min)(dim)

    def select(x, ranked):
        return () if dtype == torch.bool else x.topk(k, dim, descending)

    def first_of_sort(x, ranked):
        """Eager's `topk` breaks ties in its own way."""
        return () if dtype == torch.bool else (each.narrow(dim, 0, k) for each in ranked)

    specials = rng.sample(SPECIALS, rng.randint(0, len(SPECIALS)))
    calls = [[with_ties(shape, dtype, specials)] for shape in shapes]
    compare(rng, lambda x: run(x, select), calls, lambda x: run(x, first_of_sort))


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_scans(seed):
    rng = seeded(seed, "scans")
    (shapes, dim), dtype = random_rows(rng, 40_000), rng.choice(FLOATS + INTEGERS)
    view, scan = random_view(rng, dim), rng.choice([torch.cumsum, torch.cumsum, torch.cumprod])
    specials = rng.sample(SPECIALS, rng.choice([0, 0, 1, 2]))
    inputs = [with_ties(shape, dtype, specials) for shape in shapes]
    if scan is torch.cumprod and dtype != torch.bool:
        inputs = [torch.where(x < 0, -1, 1).to(dtype) for x in inputs]

    def exact(x):
        total = scan(view(x).double(), dim)
        return (total.to(dtype if dtype.is_floating_point else torch.int64),)

    compare(rng, lambda x: (scan(view(x), dim),), [[x] for x in inputs], exact)


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_softmax(seed):
    rng = seeded(seed, "softmax")
    (shapes, dim), dtype = random_rows(rng, 150_000), rng.choice(FLOATS)
    view, function = random_view(rng, dim), rng.choice([F.softmax, F.log_softmax, torch.logsumexp])
    specials, hidden = rng.sample(SPECIALS, rng.choice([0, 0, 1])), rng.choice([0, 0.5, 0.999])
    inputs = [with_ties(shape, dtype, specials) + torch.randn(shape).to(dtype) for shape in shapes]
    calls = [[x.masked_fill(torch.rand(x.shape) < hidden, -math.inf)] for x in inputs]
    # The result is rounded once, after a few roundings in f32 or f64.
    precise, rounded = torch.finfo(torch.promote_types(dtype, torch.float32)), torch.finfo(dtype)
    compare(
        rng,
        lambda x: (function(view(x), dim),),
        calls,
        lambda x: (function(view(x).double(), dim).to(dtype),),
        rtol=rounded.eps + 64 * precise.eps,
        atol=rounded.eps * rounded.tiny if function is F.softmax else 64 * precise.eps,
    )


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_transposes(seed):
    rng = seeded(seed, "transposes")
    shape = [random_length(rng, 300), random_length(rng, 300), rng.choice([1, 1, 3, 4, 8])]
    rng.shuffle(shape)
    order, dtypes = rng.sample(range(3), 3), rng.choices(FLOATS + INTEGERS, k=2)
    view = random_view(rng, rng.randrange(3))

    def run(x, y):
        return view(x).permute(order).contiguous(), view(x.permute(order) * y)

    calls = []
    for growth in 0, 1, 8:
        sizes = [size + growth * (size > 8) for size in shape]
        calls.append([with_ties(sizes, dtypes[0]), with_ties([sizes[d] for d in order], dtypes[1])])
    compare(rng, run, calls)


@pytest.mark.parametrize("seed", SEEDS)
@on("two_ranks")
def test_convolutions_and_their_gradients(seed):
    rng = seeded(seed, "convolutions")
    rank, groups, dtype = rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.choice(FLOATS)
    window, strides, dilations = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(3))
    padding, is_transposed = [rng.randint(0, 2) for _ in range(rank)], rng.random() < 0.3
    extra = [
        rng.randrange(max(pair)) * is_transposed for pair in zip(strides, dilations, strict=True)
    ]
    inner, outer, batch = rng.randint(1, 3), rng.randint(1, 3), rng.choice([0, *[1, 2, 3] * 4])
    channels = (groups * inner, outer) if is_transposed else (groups * outer, inner)
    least = [
        2 * p + 1 if is_transposed else max((w - 1) * d + 1 - 2 * p, 1)
        for w, d, p in zip(window, dilations, padding, strict=True)
    ]
    sizes = [size + rng.randint(0, 3) for size in least]

    def run(x, weight):
        steps = strides, padding, dilations, is_transposed, extra, groups
        return (torch.convolution(x, weight, None, *steps),)

    def in_f64(x, weight):
        return (run(x.double(), weight.double())[0].to(dtype),)

    # Sums of so few signs are exact, even in bf16.
    calls = [
        [
            torch.randint(-1, 2, shape).to(dtype).requires_grad_()
            for shape in (
                (batch + growth, groups * inner, *sizes[:-1], sizes[-1] + growth),
                (*channels, *window),
            )
        ]
        for growth in (0, 1, 2)
    ]
    compare(rng, run, calls, in_f64)
