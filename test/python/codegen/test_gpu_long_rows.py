"""Sorts, scans, softmax and transposes on the test double, in each way that threads share them."""

import math

import pytest
import torch

import cuda_double
import dtensor_mlir as dtm
from per_rank import Program, sample

pytestmark = pytest.mark.no_gpu

BOTH = {"shifts": (0, 1)}


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def count_launches(program):
    """Checks `program`, and returns how many kernels and how many of CUB's sorts it ran."""
    names = "cudaLaunchKernel", "dtensorCubSort"
    before = [cuda_double.count_calls(name) for name in names]
    program.check()
    return tuple(cuda_double.count_calls(name) - n for name, n in zip(names, before, strict=True))


def with_ties(shape, element):
    x = sample(shape, element)
    if x.is_floating_point():
        x = x.where(noise(*shape) > 0, noise(*shape).to(x.dtype))
        special = [math.nan, -math.nan, -0.0, math.inf, -math.inf]
        x.view(-1)[[3, 30, 31, 32, 33]] = x.new_tensor(special)
    return x << 33 if element == "i64" else x


def expect_top_k(program, x, dim, k, smallest):
    value = program.argument(x)
    sizes = [k if d == dim else size for d, size in enumerate(x.shape)]
    outputs = [program.empty(sizes, value.element), program.empty(sizes, "i64")]
    results = program.compute(f"top_k {'smallest' * smallest} dim {dim}", [value], outputs)
    ranked = x.sort(dim=dim, descending=not smallest, stable=True)
    for result, expected in zip(results, ranked, strict=True):
        program.expect(result, expected.narrow(dim, 0, k))


@pytest.mark.parametrize("element", ["f32", "bf16", "i64", "i1"])
def test_top_k_of_short_rows_is_one_launch(tmp_path, element):
    program = Program(tmp_path)
    expect_top_k(program, with_ties((37, 128), element), 1, 8, False)
    expect_top_k(program, with_ties((2, 1100), element), 1, 150, True)
    expect_top_k(program, with_ties((70, 3), element), 0, 70, False)
    assert count_launches(program) == (3, 0)


@pytest.mark.parametrize(
    ("shape", "element", "k", "launches"),
    [
        ((2, 9000), "bf16", 50, (2, 0)),  # Several blocks select from each row.
        ((1, 4500), "i32", 4500, (2, 0)),  # Sorted runs, and their merge.
        ((2, 70_000), "f32", 70_000, (2, 1)),
        pytest.param((3, 70_000), "f64", 2049, (2, 1), marks=pytest.mark.long),
        pytest.param((3, 1_500_000), "i8", 3000, (4, 2), marks=pytest.mark.long),
        pytest.param((1, 32_768), "i64", 32_768, (2, 0), marks=pytest.mark.long),
        pytest.param((1, 70_000), "f64", 1025, (2, 0), marks=pytest.mark.long),
        pytest.param((600, 2100), "f16", 1, (1, 0), marks=pytest.mark.long),
        pytest.param((130, 2048), "f32", 2048, (1, 0), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_top_k_of_long_rows_is_a_stable_sort(tmp_path, shape, element, k, launches):
    program = Program(tmp_path)
    expect_top_k(program, with_ties(shape, element), 1, k, smallest=k % 2 == 1)
    assert count_launches(program) == launches


@pytest.mark.parametrize(
    "length", [9, 2049, *(pytest.param(n, marks=pytest.mark.long) for n in (8191, 131_073))]
)
def test_rows_whose_length_is_known_only_at_run_time(tmp_path, length):
    """The two shards lie on either side of a length at which the host chooses other launches."""
    program, x = Program(tmp_path, ranks=2), sample((length,), "i64").abs()
    value, shards = program.argument(x, shard=0), x.chunk(2)
    outputs = [program.empty([program.size(value, 0)], "i64") for _ in range(3)]
    totals = program.compute("scan <sum> dim 0", [value], outputs[:1])
    program.expect(*totals, torch.cat([shard.cumsum(0) for shard in shards]), shard=0)
    orders = [shard.argsort(stable=True) for shard in shards]
    _, order = program.compute("top_k smallest dim 0", [value], outputs[1:])
    program.expect(order, torch.cat(orders), shard=0)
    few = [program.empty([3], "i64") for _ in range(2)]
    _, first = program.compute("top_k smallest dim 0", [value], few)
    program.expect(first, torch.cat([each[:3] for each in orders]), shard=0)
    program.check()


def expect_scan(program, x, reduction, dim, **tolerances):
    value = program.argument(x)
    output = program.empty(x.shape, value.element)
    expected = (torch.cumsum if reduction == "sum" else torch.cumprod)(x.double(), dim)
    result = program.compute(f"scan <{reduction}> dim {dim}", [value], [output])
    program.expect(*result, expected.to(x.dtype), **tolerances)


def test_scans_have_the_same_bits_in_both_variants(tmp_path):
    program = Program(tmp_path)
    expect_scan(program, sample((37, 50)), "sum", 1)
    expect_scan(program, sample((2, 2500), "i64") << 33, "sum", 1)
    expect_scan(program, sample((300, 2)).sign().where(noise(300, 2) > 3, -1), "product", 0)
    expect_scan(program, sample((1104,), "bf16"), "sum", 0)
    expect_scan(program, sample((2, 150, 37)), "sum", 1)
    expect_scan(program, noise(2, 9000), "sum", 1, rtol=1e-6, atol=1e-4)
    program.check(**BOTH)


def test_a_scan_of_one_long_row_takes_two_launches(tmp_path):
    program = Program(tmp_path)
    expect_scan(program, sample((20_001,)), "sum", 0)
    assert count_launches(program) == (2, 0)


def against_the_extremum(x, y, z):
    return x.softmax(1), y.logsumexp(1), *z.max(1), z.clamp(-2, 2).nan_to_num().int().argmin(1)


@pytest.mark.parametrize("length", [20_000, pytest.param(20_001, marks=pytest.mark.long)])
def test_what_needs_the_extremum_of_a_streamed_row_is_corrected_as_it_changes(length):
    x = noise(9, length).round()
    x[0], x[1] = torch.linspace(-60, 60, length), torch.linspace(60, -60, length)
    x[2:6, :-9], x[3], x[6] = -math.inf, -math.inf, x[6] - 1000
    x[4, -1], x[5, 3], x[7, [9000, 19_000]], x[8, 17_000] = math.inf, math.inf, math.nan, 1000
    actual = dtm.compile(against_the_extremum)(x, x.clone(), x.clone())
    exact = against_the_extremum(*[x.double()] * 3)
    expected = [each.float() if each.is_floating_point() else each for each in exact]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-37, equal_nan=True)


def test_an_extremum_and_what_needs_it_read_a_long_row_once():
    x = torch.empty(4096, 50_257, device="meta")
    for function, passes in (torch.softmax, 3), (torch.logsumexp, 1), (torch.max, 1):
        graph = dtm.export(lambda x, function=function: function(x, 1), (x,), mesh={"tp": 1})
        (launch,) = dtm.explain(graph, target="gpu").launches
        assert launch.bytes // x.nbytes == passes


@pytest.mark.parametrize("element", ["i1", "bf16", "f64"])
def test_transposes_go_through_tiles(tmp_path, element):
    program, copy = Program(tmp_path), f"linalg.yield %a : {element}"
    for shape, order in ((2, 72, 136), "ikj"), ((67, 2, 64), "kji"), ((1, 1100, 4), "ikj"):
        x = sample(shape, element)
        moved = program.generic(f"ijk->{order}", [program.argument(x)], [element], copy)
        program.expect(moved, torch.einsum(f"ijk->{order}", x))
    program.check(**BOTH)


def test_a_tile_stages_any_number_of_inputs_and_outputs(tmp_path):
    program, x, y = Program(tmp_path, ranks=2), sample((80, 145), "bf16"), noise(80, 145)
    z = sample((145, 80))
    body = """%w = arith.extf %a : bf16 to f32
        %s = arith.addf %w, %b : f32
        %p = arith.mulf %s, %c : f32
        linalg.yield %p, %s : f32, f32"""
    inputs = [program.argument(x, shard=1), program.argument(y, shard=1), program.argument(z, 0)]
    product, total = program.generic("ij,ij,ji->ji,ij", inputs, ["f32", "f32"], body)
    program.expect(product, (x + y).T * z, shard=0)
    program.expect(total, x + y, shard=1)
    program.check(**BOTH)
