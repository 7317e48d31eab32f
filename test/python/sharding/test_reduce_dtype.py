"""The type in which ranks send the terms of a sum, and what that may not change."""

import re

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir.exporting import run_opt
from hugging_face import small
from ranks import mesh_of, on
from spreading import assert_matches, spread

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
MLP = {"0": dtm.ColwiseParallel(), "2": dtm.RowwiseParallel()}


def mlp(dtype, width=8, bias=True):
    linears = [nn.Linear(width, width, bias=bias) for _ in range(2)]
    return nn.Sequential(linears[0], nn.ReLU(), linears[1]).to(dtype)


def sent(compiled):
    return [(each.kind, each.dtype) for each in dtm.explain(compiled).collectives]


@pytest.mark.parametrize(
    ("dtype", "reduce_dtype", "wire"),
    [
        (BF16, None, "bf16"),
        (BF16, F32, "f32"),
        (BF16, F64, "f64"),
        (F16, None, "f32"),
        (F16, F16, "f16"),
        (F32, BF16, "f32"),
    ],
    ids=str,
)
@on("two_ranks")
def test_a_rowwise_matmul_and_its_gradient(dtype, reduce_dtype, wire):
    # Small integers, which no rounding changes.
    model, x = mlp(dtype), torch.randint(-1, 2, (3, 8)).to(dtype).requires_grad_()
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    expected = model(x)
    dtm.parallelize_module(model, mesh_of(tp=2), MLP, reduce_dtype=reduce_dtype)
    actual = model(x)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (actual, expected)]
    assert_close((actual, gradients[0]), (expected, gradients[1]), rtol=0, atol=0)
    assert sent(model) == [("all_reduce", wire)] * 2
    size = x.numel() * int(wire.lstrip("bf")) // 8
    assert [each.bytes for each in dtm.explain(model).collectives] == [size] * 2


def rowwise(terms, dtype):
    """The factors of a matmul in which each of two ranks computes one of `terms`."""
    mesh, x = mesh_of(tp=2), torch.full((1, 2), 4, dtype=dtype)
    weight = (torch.tensor(terms)[:, None].expand(2, 64) / 4).to(dtype)
    return (x, weight), (spread(x, mesh, Shard(1)), spread(weight, mesh, Shard(0)))


@on("two_ranks")
def test_f16_terms_may_overflow_where_their_sum_does_not():
    _, shards = rowwise([2.0**17, 128 - 2.0**17], F16)
    assert_matches(dtm.compile(torch.matmul)(*shards), torch.full((1, 64), 128, dtype=F16))


@pytest.mark.parametrize("terms", [[60000.0, 60000.0], [1.0, 2.0**-12]])
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@on("two_ranks")
def test_a_cast_in_the_model_applies_to_the_whole_sum(half, terms):
    def step(x, weight):
        y, z = x @ weight, x @ -weight
        return y.to(half).float() + z

    wholes, shards = rowwise(terms, F32)
    compiled = dtm.compile(step)
    assert step(*wholes).all()
    assert_matches(compiled(*shards), step(*wholes), rtol=0, atol=0)
    assert {dtype for _, dtype in sent(compiled)} == {"f32"}


@on("two_ranks")
def test_an_f16_matmul_that_overflows_is_infinite_in_a_wider_sum():
    def step(x, weight):
        return (x @ weight).float() + x.float() @ weight.float()

    wholes, shards = rowwise([60000.0, 60000.0], F16)
    assert step(*wholes).isinf().all()
    assert_matches(dtm.compile(step)(*shards), step(*wholes))


F16_USES = {
    "sum": lambda y, z: y + z,
    "scaled": lambda y, z: y * 0.25 + z,
    "row sum": lambda y, z: torch.cat([y, z]).sum(0),
    "converted": lambda y, z: y.float() + z.float(),
    "slice": lambda y, z: y[:, :3],
}


@pytest.mark.parametrize("name", F16_USES)
@on("two_ranks")
def test_an_f16_matmul_that_overflows_stays_infinite(name):
    def step(x, weight):
        return F16_USES[name](x @ weight, x @ (weight * -0.5))

    wholes, shards = rowwise([40000.0, 40000.0], F16)
    assert step(*wholes).isposinf().all()
    assert_matches(dtm.compile(step)(*shards), step(*wholes))


@on("two_ranks")
def test_a_partial_f16_argument_overflows_before_it_is_converted():
    term = torch.full((8,), 40000.0, dtype=F16)
    x = DTensor.from_local(term, mesh_of(tp=2), [Partial()])
    assert_matches(dtm.compile(lambda x: x.float().sum())(x), (term + term).float().sum())


@on("two_ranks")
def test_an_infinite_weight_meets_the_completed_sum():
    def step(x, weight, experts, ends):
        y = (x @ weight).expand(4, 64)
        return (x @ weight) @ experts[0], torch._grouped_mm(y.contiguous(), experts, ends)

    _, shards = rowwise([2.0, -1.0], F32)
    others = torch.full((2, 64, 4), torch.inf), torch.tensor([1, 4], dtype=torch.int32)
    for actual, rows in zip(dtm.compile(step)(*shards, *others), (1, 4), strict=True):
        assert_matches(actual, torch.full((rows, 4), torch.inf))


# Each scales `y`, given a tensor `s` with zeros and large numbers, and says whether the compiler
# can tell that the factor is small.
SCALINGS = {
    "infinity": (lambda y, s: y * torch.inf, False),
    "masked": (lambda y, s: y * s.sigmoid().masked_fill(s == 0, -torch.inf), False),
    "exp": (lambda y, s: y * s.exp(), False),
    "divisor": (lambda y, s: y / s, False),
    "overflow": (lambda y, s: y * (s.sigmoid() * 1e6).half(), False),
    "huge": (lambda y, s: y * 4 * 3e38, False),
    "tiny divisor": (lambda y, s: y / 2e-39, False),
    "matmul": (lambda y, s: y @ s.exp()[:, None].expand(64, 64), False),
    "softmax": (lambda y, s: y * s.softmax(0), True),
    "normalized": (lambda y, s: y * ((w := s.sigmoid()) / (w.sum() + 1e-20) * 2.5), True),
    "mask": (lambda y, s: y * (s > 0) / 8, True),
    "integer mask": (lambda y, s: y * (s > 0).long(), True),
}


@pytest.mark.parametrize("name", SCALINGS)
@on("two_ranks")
def test_only_a_finite_factor_multiplies_the_terms_of_a_sum(name):
    scale, is_finite = SCALINGS[name]

    def step(x, weight, s):
        return scale(x @ weight, s) + x @ -weight

    (wholes, shards), s = rowwise([2.0, -1.0], F32), torch.arange(64.0) * 2
    compiled, expected = dtm.compile(step), step(*wholes, s)
    assert expected.isfinite().all() == is_finite
    assert_matches(compiled(*shards, s), expected)
    # With a finite factor, the two sums share one reduction.
    moved = sum(each.bytes for each in dtm.explain(compiled).collectives)
    assert moved == expected.nbytes * (1 if is_finite else 2)


@pytest.mark.parametrize("wanted", [Replicate(), Shard(0)], ids=str)
@on("four_ranks")
def test_reduce_dtype_widens_terms_that_arrive_narrow(wanted):
    x = torch.randint(-9, 9, (5, 3)).to(BF16)
    compiled = dtm.compile(lambda x: dtm.redistribute(x, [wanted]), reduce_dtype=F32)
    assert_matches(compiled(spread(x, mesh_of(tp=4), Partial())), x, rtol=0, atol=0)
    assert [dtype for _, dtype in sent(compiled)] == ["f32"]


@pytest.mark.parametrize(("reduce_dtype", "wire"), [(None, "bf16"), (F32, "f32")], ids=str)
def test_a_llama_layer_takes_two_all_reduces_each_way(reduce_dtype, wire):
    model, ids = small("llama").bfloat16(), torch.zeros(2, 16, dtype=torch.int64)
    options = {"plan": dtm.transformers_plan(model), "reduce_dtype": reduce_dtype}
    graph = dtm.export(
        model, (ids,), {"use_cache": False}, mesh={"tp": 2}, backward=True, **options
    )
    found = [each for each in dtm.explain(graph).collectives if ".layers." in each.module]
    assert [(each.phase, each.kind, each.dtype) for each in found] == [
        (phase, "all_reduce", wire) for phase in ("forward", "backward") for _ in range(4)
    ]


def test_the_cost_model_prices_the_bytes_that_are_sent(monkeypatch):
    # Otherwise the sums would be scattered in f32, and gathered in bf16.
    monkeypatch.setenv("DTENSOR_MLIR_DISABLE", "sequence-parallel")
    model = nn.Linear(128, 96, bias=False).bfloat16()
    x = torch.zeros(64, 128, dtype=BF16)
    plan = dtm.RowwiseParallel()

    def seconds(reduce_dtype):
        costs = dtm.CostModel(latency=0, bandwidth=1)
        options = {"cost_model": costs, "reduce_dtype": reduce_dtype}
        graph = dtm.export(model, (x,), mesh={"tp": 2}, plan=plan, **options)
        (alternative,) = dtm.explain(graph).next_best
        return alternative.chosen_seconds

    assert seconds(None) == pytest.approx(64 * 96 * 2, rel=0.01)
    assert seconds(F32) == pytest.approx(64 * 96 * 4, rel=0.01)


@pytest.mark.parametrize("value", [torch.int32, "float32", torch.complex64, 0], ids=str)
def test_a_bad_reduce_dtype_is_refused(value):
    with pytest.raises(dtm.Error, match=r"reduce_dtype takes torch\.float16, .* or None, not"):
        dtm.export(torch.neg, [torch.ones(2)], mesh={"tp": 2}, reduce_dtype=value)


class Pair(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x):
        return self.first(x), self.second(x)


SCHEDULES = {
    "(a bucket of 2)": (Replicate(), dtm.CostModel(latency=1.0)),
    "(chunk 1 of": (Shard(1), dtm.CostModel(latency=0, bandwidth=1e6, flops=2e7)),
    "of 'first'": (Replicate(), dtm.CostModel(latency=0)),
}


@pytest.mark.parametrize("reason", SCHEDULES, ids=["bucket", "chunk", "overlap"])
@on("two_doubles")
@torch.no_grad()
def test_cublaslt_writes_what_is_sent(reason):
    layout, costs = SCHEDULES[reason]
    model, x = Pair(20).bfloat16(), torch.randint(-1, 2, (1, 16, 20)).bfloat16()
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    expected, mesh = model(x), mesh_of(tp=2)
    plan = {"*": dtm.RowwiseParallel(output_layouts=layout, use_local_output=False)}
    graph = dtm.export(model, (x,), mesh={"tp": 2}, plan=plan, cost_model=costs)
    dtm.parallelize_module(model, mesh, plan, cost_model=costs)
    for actual, whole in zip(model(spread(x, mesh, Shard(2))), expected, strict=True):
        assert_matches(actual, whole, rtol=0, atol=0)
    assert any(reason in each.reason for each in dtm.explain(model).collectives)

    program = run_opt(["--dtensor-spmd=gpu", "--dtensor-to-buffers=gpu"], str(graph)).decode()
    views = re.findall(r"(%\w+) = memref\.(?:subview|\w+_shape) (%\w+)", program)

    def buffer_of(name):
        return buffer_of(dict(views)[name]) if name in dict(views) else name

    def written_in(text):
        lists = re.findall(r"outs\(([^:]*): memref", text)
        return {buffer_of(name) for name in re.findall(r"%\w+", " ".join(lists))}

    # A matmul and its epilogue are one call.
    matmul = re.compile(r"kernel\.dispatch as <(?:library|skinny_matmul|side_by_side)>.*")
    inputs = set(map(buffer_of, re.findall(r"<sum> (%\w+) into .*xbf16", program)))
    assert inputs
    assert inputs <= written_in("\n".join(matmul.findall(program)))
    assert not inputs & written_in(matmul.sub("", program))
