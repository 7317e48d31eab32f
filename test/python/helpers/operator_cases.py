"""Calls of PyTorch's ops at their edges, by family. Each is a function and its tensors."""

import math

import torch
import torch.nn.functional as F

_generator = torch.Generator().manual_seed(0)


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator, dtype=torch.float64).to(dtype)


def integers(high, *shape, low=0, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator, dtype=dtype)


INF, NAN = math.inf, math.nan
EDGES = torch.tensor([-INF, -100, -2.5, -1, -0.5, -0.0, 0, 1e-20, 0.5, 1, 1.5, 2.5, 100, INF, NAN])
SIGNED = torch.tensor([-7, -6, -1, 0, 1, 6, 7, 2**40])
DIVISORS = torch.tensor([[-3], [-1], [1], [2], [7]])
BYTES = torch.tensor([0, 1, 127, 128, 200, 255], dtype=torch.uint8)
TRUTHS = torch.tensor([True, False, True, True, False])
TIES = torch.tensor([[1, 3, 3, 0, 0], [2, NAN, 5, NAN, 1], [-INF, -INF, -INF, -INF, -INF]])
X, M, EMPTY, SCALAR = floats(3, 5, 4), floats(5, 4), floats(3, 0), torch.tensor(2.5)
NARROW_FLOATS = (torch.bfloat16, torch.float16)

UNARY = """abs neg sign signbit reciprocal exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc floor ceil trunc round
    frac sigmoid relu isnan isinf isfinite logical_not nan_to_num"""
ACTIVATIONS = "silu gelu elu selu leaky_relu hardtanh relu6 hardsigmoid hardswish softplus mish"
BINARY = """add sub mul div maximum minimum fmax fmin eq ne lt le gt ge atan2 copysign pow
    remainder fmod floor_divide logical_and logical_or logical_xor"""
INTEGER_BINARY = """add sub mul div floor_divide remainder fmod maximum lt bitwise_and bitwise_or
    bitwise_xor"""

POINTWISE = {
    **{name: (getattr(torch, name), EDGES) for name in UNARY.split()},
    **{name: (getattr(F, name), EDGES[1:-2]) for name in ACTIVATIONS.split()},
    **{name: (getattr(torch, name), EDGES, EDGES[:, None]) for name in BINARY.split()},
    **{f"{n} of integers": (getattr(torch, n), SIGNED, DIVISORS) for n in INTEGER_BINARY.split()},
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "powers": (lambda x: [x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7)], EDGES),
    "powers of integers": (lambda x: (x**5, 2.0 ** x[:5]), SIGNED[:-1]),
    "truncating division": (lambda x, y: x.div(y, rounding_mode="trunc"), SIGNED, DIVISORS),
    "floor division that rounds": (lambda x: x // 0.1, torch.tensor([1.0, 0.3, -1.0])),
    "shifts": (lambda x, n: (x << n, x >> n), SIGNED, torch.tensor([[0], [3], [63], [64]])),
    "alpha": (lambda x: (x.add(x, alpha=3), x.sub(2, alpha=0.5), 1 - x), X),
    "clamp": (lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0), x.clamp(2, 1)), EDGES),
    "clamp by tensors": (lambda x, y: x.clamp(y, y + 1), X, M),
    "where": (lambda x, n: (torch.where(x > 0, x, n), torch.where(x > 0, 1, 0.5)), X, SIGNED[:4]),
    "masked_fill": (lambda x, m: x.masked_fill(m[:, None], -INF), X, TRUTHS),
    "lerp and addcmul": (lambda x, y: (x.lerp(y, 0.3), x.addcmul(y, y, value=2)), X, M),
    "booleans": (lambda a: (a + a[:, None], a * a[:, None], ~a, a > a[:, None], a + 1), TRUTHS),
    "empty": (lambda x: x.exp() + 1, EMPTY),
    "a number from a constant": (lambda x: x / torch.tensor(9).float().sqrt().item(), X),
    "scalar": (lambda x: x.exp() + 1, SCALAR),
    "not contiguous": (lambda x, y: x + y, X.transpose(0, 2)[::2], X[:, 0, 0].expand(5, 3)),
}

TYPES = {
    "promotion": (lambda n, x: (n + x, n / 2, n * 1.5, n + True, n.sqrt()), SIGNED[:4], M),
    "a scalar tensor does not widen": (torch.add, X, SCALAR.double()),
    "narrow integers wrap": (lambda n: (n * 100, n + n.int()), SIGNED[:-1].to(torch.int8)),
    "uint8": (lambda n: (n + n, n > 127, n // 3, n.float(), n.max(), n.sum(), n.sort()), BYTES),
    "casts": (lambda x: [x.to(t) for t in (torch.int32, torch.bool, *NARROW_FLOATS)], EDGES[1:-2]),
    "casts of integers": (
        lambda n: [n.to(t) for t in (torch.int8, torch.bool, *NARROW_FLOATS)],
        SIGNED,
    ),
    "casts of specials": (
        lambda x: [x.to(t) for t in (torch.bool, torch.double, *NARROW_FLOATS)],
        EDGES,
    ),
    "bit patterns": (lambda x: x.view(torch.int32), X),
    "bit patterns of other sizes": (
        lambda x: (
            x.view(torch.int16),
            x.view(torch.uint8).view(torch.float32),
            x[..., :2].contiguous().bfloat16().view(torch.int32),
            x.double().view(torch.int32).view(torch.int64),
        ),
        X,
    ),
    "f64": (lambda x: ((x @ x.mT).softmax(-1), x.tanh(), x.var(0)), X.double()),
    **{
        f"{what} in {dtype}": (function, tensor.to(dtype))
        for dtype in NARROW_FLOATS
        for what, function, tensor in [
            ("arithmetic", lambda x: (x * 0.1, x + x, F.silu(x), x == 0.1, x.max()), X),
            ("truncation", lambda x: x.div(x[0, 0], rounding_mode="trunc"), X * 10),
            ("long sums", lambda x: (x.sum(), x.mean(), x.cumsum(0), x @ x), torch.ones(3000)),
            ("layers", lambda x: (F.linear(x, x[0, :4], x[1, 0]), F.layer_norm(x, [4])), X),
            ("softmax and top-k", lambda x: (x.softmax(-1), x.topk(2), x.argmax(1)), X),
            ("limits", lambda x: torch.full_like(x, torch.finfo(x.dtype).min), M),
        ]
    },
    "complex product": (
        lambda x, angle: torch.view_as_real(
            torch.view_as_complex(x.view(3, 5, 2, 2)) * torch.polar(torch.ones_like(angle), angle)
        ).flatten(2),
        X,
        floats(5, 2),
    ),
    "complex arguments": (
        lambda z, x: (z[1:3].T * z[0, :, None].conj() + 2j, (z - x).real, z.imag, -z * x),
        torch.complex(M, floats(5, 4)),
        M,
    ),
}


def _over_dimensions(reduce):
    return lambda x: (reduce(x, -1), reduce(x, (0, 2), keepdim=True))


REDUCTIONS = {
    **{
        name: (_over_dimensions(getattr(torch, name)), X)
        for name in ("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "var_mean")
    },
    "of everything": (lambda x: (x.sum(), x.mean(), x.max(), x.min(), x[0].prod(), x.argmax()), X),
    "of a scalar": (lambda x: (x.sum(0), x.mean(), x.max(0), x.argmin(), x.softmax(0)), SCALAR),
    "of nothing": (lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(), x.amax(0)), EMPTY),
    "of integers": (
        lambda n: (n.sum(), n.int().sum(dtype=torch.int32), n.min(), n.cumsum(0)),
        SIGNED,
    ),
    "of booleans": (lambda a: (a.sum(), a.any(), a.all(), a.max(), a.cumsum(0)), TRUTHS),
    "ties and NaN": (lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin(0), x.amax(1)), TIES),
    "variance far from zero": (lambda x: (x.double() + 1e6).var(-1, correction=0), X),
    "norms": (lambda x: [x.norm(p, dim=1) for p in (0, 1, 2, 3, INF)], X),
    "softmax": (lambda x: (x.softmax(1), (x * 1000).log_softmax(-1)), X),
    "softmax of specials": (lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), TIES),
    "layer_norm": (lambda x, w: (F.layer_norm(x, [5, 4], w, w), F.layer_norm(x, [4])), X, M),
    "rms_norm": (lambda x, w: (F.rms_norm(x, [4], w[0]), F.normalize(x, dim=1)), X, M),
    "topk": (lambda x: (x.topk(2), x.topk(3, 1, largest=False), x.topk(0)), X),
    "stable sort": (lambda x: (x.sort(stable=True), x.sort(descending=True, stable=True)), TIES),
    "argsort": (lambda x: x.argsort(1), X),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(-1)), X),
    "histc": (lambda n: n.float().histc(8, 0, 7), integers(10, 40)),
    "cross entropy": (
        lambda x, y: [
            F.cross_entropy(x, y, ignore_index=2, **options)
            for options in ({}, {"reduction": "none"}, {"label_smoothing": 0.1})
        ],
        M,
        torch.tensor([0, 2, 3, 2, 1]),
    ),
    "other losses": (lambda x, y: (F.mse_loss(x[0], y), F.l1_loss(x[0], y)), X, M),
}


def _written(x):
    y = x * 2
    row, flat = y[1], y.view(-1)
    y[:, 1:3] += 1
    y.transpose(0, 2)[0] = 7
    row.relu_()
    y.split(2, dim=1)[1].mul_(3)
    y.diagonal(1, 1, 2).zero_()
    torch.add(x[0], 1, out=y[2])
    return y, row, flat[::7], y.clone().unsqueeze_(1).transpose_(0, 2)


def _written_across_types(x):
    y = x.clone()
    y += x.double()
    y[0].copy_(torch.arange(4))
    y[1].fill_(x.sum())
    return y


VIEWS = {
    "reshapes": (
        lambda x: [x.reshape(s) for s in ([-1], [15, 4], [4, 15], [1, 3, 1, 10, 2, 1])],
        X,
    ),
    "unit dimensions": (lambda x: (x[None, :, None].squeeze(), x[:1, :1, :1].view([])), X),
    "scalar": (lambda x: (x.view(1, 1), x.expand(2, 3), x.t(), x.squeeze(0), x.flip(0)), SCALAR),
    "empty": (lambda x: (x.reshape(0, 7), x.T, x[1], torch.cat([x, x], 1)), EMPTY),
    "permutes": (lambda x: (x.permute(2, 0, -2), x.mT, x.movedim(0, 2), x.mT.flatten(1)), X),
    "slices": (lambda x: (x[1:], x[:, -2:], x[..., ::3], x[-1, 2], x[:, 9:], x[:, -9:2]), X),
    "expand": (lambda x: (x[:, :1].expand(2, -1, 3, 4), x.repeat(2, 1, 1, 3)), X),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, dim=1), X),
    "cat": (lambda x, n: (torch.cat([x, n[None, :4]]), torch.stack([x, x], -1)), M, SIGNED),
    "cat of an empty vector": (lambda x: torch.cat([torch.tensor([]), x], 1), X),
    "splits": (lambda x: (x.split([2, 0, 3], 1), x.chunk(2, 1), x.unbind(-1)), X),
    "pads": (lambda x: (F.pad(x, (1, 2, -1, 1), value=3), F.pad(x, (2, 1), "reflect")), X),
    "flip and roll": (lambda x: (x.flip(0, -1), x.roll(2, 1), x.roll(-7)), X),
    "triangles": (lambda x: (x.tril(), x.triu(1), x.tril(-2), x.diagonal(-1, 1, 2)), X),
    "as_strided": (lambda x: x[1].as_strided((3, 2, 2), (5, 1, 2)), X),
    "take": (lambda x, i: x.take(i), X, SIGNED[:-1]),
    "unfold": (lambda x: x.unfold(1, 3, 2), X),
    "writes through views": (_written, X),
    "writes across types": (_written_across_types, X),
    "factories": (
        lambda x: (
            *(torch.arange(5), torch.arange(1, 2, 0.25), torch.arange(9, 0, -4), torch.eye(3, 4)),
            *(torch.full((2,), 7), x.new_ones(2), torch.zeros_like(x), torch.linspace(0, 1, 5)),
            *(torch.tensor([[1, 2], [3, 4]]), torch.tensor(0.5), torch.ones(0)),
        ),
        X,
    ),
}


def _put(x, index, value, accumulate=False):
    return x.clone().index_put_(index, value, accumulate)


def _assigned(x, rows, columns):
    y = x.clone()
    y[:, rows] = 1.0
    y[columns % 3, :, columns] = x[0, :, 0]
    y[y < -1] = 0
    return y


ROWS, COLUMNS, PICKS = torch.tensor([4, -5, 2]), torch.tensor([0, 1, 2]), integers(5, 3, 2, 4)
INDEXING = {
    "embedding": (F.embedding, integers(5, 2, 3), M),
    "embedding of int32": (F.embedding, integers(5, 7, dtype=torch.int32), M),
    "gather": (lambda x, i: (x.gather(1, i), x.gather(-2, i[:2, :, :3])), X, PICKS),
    "index_select": (lambda x, i: (x.index_select(2, i), x.index_select(0, i[1])), X, COLUMNS),
    "index": (
        lambda x, i, j: (x[:, i], x[:, i, j], x[j, :, j], x[j[:, None], i]),
        X,
        ROWS,
        COLUMNS,
    ),
    "index by a list": (lambda x: x[[2, 0], 1], X),
    "no indices": (lambda x, i: (x[i], x.index_select(1, i)), X, ROWS[:0]),
    "scatter": (lambda x, i: (x.scatter(2, i, x), x.scatter(2, i, 2.0)), X, X.argsort()[..., :2]),
    "masked_scatter": (lambda x, y: x.masked_scatter(x > 0, y.mT), X, floats(20, 4)),
    "masked_scatter of rows": (
        lambda x, m, y: (x.masked_scatter(m, y), (x + 1).masked_scatter_(m.expand_as(x), y)),
        *(X, TRUTHS[:, None], floats(2, 6, 4)),
    ),
    "scatter_add": (lambda x, i: (x.scatter_add(1, i, x), x.scatter_add(1, i[:2], x)), X, PICKS),
    "index_add": (lambda x, i: x.index_add(1, i % 2, x[:, :3], alpha=2), X, COLUMNS),
    "index_copy": (lambda x, i: x.index_copy(2, i + 1, x[..., :3]), X, COLUMNS),
    "index_put": (lambda x, i, j: _put(x, (j, i), x[0, :3]), X, ROWS, COLUMNS),
    "index_put accumulates": (lambda x, j: _put(x, (j // 2,), x[0], True), X, COLUMNS),
    "index_fill": (lambda x, i: x.index_fill(2, i - 1, 7.0), X, COLUMNS),
    "assignment": (_assigned, X, ROWS, COLUMNS),
    "one_hot": (lambda i: F.one_hot(i, 5), PICKS),
}

attend = F.scaled_dot_product_attention
Q, KV = floats(2, 4, 3, 8), floats(2, 2, 5, 8)
ALLOWED = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()
MATMULS = {
    "matmul": (lambda x, m: (x @ m.T, m @ x.mT, x @ m[0], m[0] @ x.mT, m[0] @ m[1]), X, M),
    "broadcast batches": (torch.matmul, floats(2, 1, 3, 4), floats(5, 4, 2)),
    "linear": (lambda x, m: (F.linear(x, m), F.linear(x[0, 0], m, m[:, 0])), X, M),
    "mm and bmm": (lambda x, m: (m.mm(m.T), x.bmm(x.mT), m.mv(m[0]), m[0].outer(m[1])), X, M),
    "addmm": (lambda m: torch.addmm(m[:, 0], m, m.T, beta=0.5, alpha=2), M),
    "beta 0 ignores NaN": (lambda x: torch.baddbmm(x[..., :1] * NAN, x, x.mT, beta=0), X),
    "no terms": (lambda x: x @ x.T, EMPTY),
    "integers": (lambda n: n @ n.T, integers(9, 3, 4, low=-9)),
    "einsum": (
        lambda x, m: (
            torch.einsum("bsk,nk->nbs", x, m),
            torch.einsum("...k,...k", x, m),
            torch.einsum("bsk,nk,nj->bj", x, m, m),
            torch.einsum("ii", m[:4]),
        ),
        X,
        M,
    ),
    "attention": (lambda q: (attend(q, q, q), attend(q, q, q, is_causal=True, scale=0.3)), Q),
    "grouped attention": (lambda q, k: attend(q, k, k, is_causal=True, enable_gqa=True), Q, KV),
    "a row with no key": (lambda q, k, m: attend(q[:, :2], k, k, m), Q, KV, ALLOWED),
    "a mask for each head": (
        lambda q, k, m: attend(q, k, k, m, enable_gqa=True),
        *(Q, KV, floats(1, 4, 3, 5)),
    ),
}

IMAGE, KERNEL = floats(2, 4, 7, 6), floats(6, 4, 3, 2)
WINDOWS = {
    "conv2d": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 2), (1, 2)), IMAGE, KERNEL),
    "groups": (lambda x, w: F.conv2d(x, w[:, :2], groups=2, padding="valid"), IMAGE, KERNEL),
    "patches": (lambda x, w: F.conv2d(x, w, stride=(3, 2)), IMAGE, KERNEL),
    "conv1d": (
        lambda x, w: F.conv1d(x[..., 0], w[:4, :1, :, 0], padding=2, groups=4),
        IMAGE,
        KERNEL,
    ),
    "transposed": (
        lambda x, w: (
            F.conv_transpose2d(x, w[:4], w[0, :, 0, 0], 2, (1, 0), 1, dilation=(1, 2)),
            F.conv_transpose1d(x[..., 0], w[:4, :3, 0], stride=3, groups=2),
        ),
        IMAGE,
        KERNEL,
    ),
    "three dimensions": (
        lambda x, w: (
            F.conv3d(x[:, None], w[:2, None, :2], stride=(1, 2, 2), padding=1),
            F.max_pool3d(x, 2),
            F.avg_pool3d(x, 2, 1),
        ),
        IMAGE,
        KERNEL,
    ),
    "windows that overlap or skip": (lambda x: (x.unfold(1, 3, 1), x.unfold(-2, 2, 3)), IMAGE),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), IMAGE),
    "avg_pool": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, 1, 1, False, False)),
        IMAGE,
    ),
    "adaptive pool": (lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), 4)], IMAGE),
}

VISION = {
    **WINDOWS,
    "batch_norm": (lambda x, s: F.batch_norm(x, s[0], s[1].abs(), s[2], s[3]), IMAGE, M),
    "batch_norm in training": (lambda x: F.batch_norm(x, None, None, training=True), IMAGE),
    "group_norm": (lambda x, s: F.group_norm(x, 2, s[0], s[1]), IMAGE, M),
    "interpolate": (
        lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 9), mode="bilinear")),
        IMAGE,
    ),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
}

FAMILIES = {
    "pointwise": POINTWISE,
    "types": TYPES,
    "reductions": REDUCTIONS,
    "views": VIEWS,
    "indexing": INDEXING,
    "matmuls": MATMULS,
    "vision": VISION,
}
