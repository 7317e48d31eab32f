"""Each kind and variant of GPU kernel, run on the test double for CUDA, against PyTorch.

Aligned buffers get the vector kernels and shifted ones the general kernels. `BOTH` runs a program
on each, and demands the same bits.
"""

import math

import pytest
import torch

import cuda_double
from per_rank import DTYPES, Program, contract, reduce, sample
from row_sweeps import apply, subtract_and_add_places

pytestmark = pytest.mark.no_gpu

BOTH = {"shifts": (0, 1)}
NEGATIVE_INFINITY = "0xFF800000"


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)


def launches(manifest):
    return [site["what"] for site in manifest["sites"]].count("dtensorLaunchKernel")


def noise(*shape):
    """Numbers whose sum depends on the order of its terms."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def convert(program, value, op, element):
    return program.pointwise(f"%r = {op} %a : {value.element} to {element}", element, value)


@pytest.mark.parametrize("element", ["i1", "bf16", "f32", "i64"])
def test_copies_in_vectors_with_tails_transposes_and_broadcasts(tmp_path, element):
    program, copy = Program(tmp_path), f"linalg.yield %a : {element}"
    for length in [1024, 1031]:
        x = sample((length,), element)
        program.expect(program.argument(x), x)
    for shape in [(3, 16, 24), (2, 33, 18), (2, 32, 17)]:
        x, column = sample(shape, element), sample((shape[1], 1), element)
        value = program.argument(x)
        for order in ["jik", "ikj"]:
            moved = program.generic(f"ijk->{order}", [value], [element], copy)
            program.expect(moved, torch.einsum(f"ijk->{order}", x))
        spread = program.generic("j0,ijk->ijk", [program.argument(column), value], [element], copy)
        program.expect(spread, column.expand_as(x))
    program.check(**BOTH)


def test_more_work_than_the_largest_grid_takes_at_once(tmp_path):
    program, x = Program(tmp_path), sample((65536 * 256 // 3 + 700, 3), "i8")
    moved = program.generic("ij->ji", [program.argument(x)], ["i8"], "linalg.yield %a : i8")
    program.expect(moved, x.T)
    program.check()


@pytest.mark.parametrize("width", [2, 71, 72])
def test_sizes_that_differ_between_ranks_choose_the_variant_at_run_time(tmp_path, width):
    program = Program(tmp_path, ranks=3)
    x = sample((40, width + 23 * (width > 2)))  # Shards of 1, 1 and 0, or of 32, 32 and the rest.
    value = program.argument(x, shard=1)
    program.expect(apply(program, "ij->ij", "arith.negf", value), -x, shard=1)
    program.expect(apply(program, "ij->ji", "arith.negf", value), -x.T, shard=0)
    program.expect(reduce(program, "ij->j", value, "arith.addf", "1.0"), x.sum(0) + 1, shard=0)
    for kept in ["i", ""]:
        part = reduce(program, f"ij->{kept}", value, "arith.addf", "1.0")
        total = program.collective("all_reduce <sum>", part, part.shape)
        program.expect(total, torch.einsum(f"ij->{kept}", x) + 3)
    largest = reduce(program, "ij->i", value, "arith.maximumf", NEGATIVE_INFINITY)
    shards = [part - part.amax(1, keepdim=True) for part in x.chunk(3, 1)]
    shifted = apply(program, "ij,i->ij", "arith.subf", value, largest)
    program.expect(shifted, torch.cat(shards, 1), shard=1)
    program.check(**BOTH)


@pytest.mark.parametrize(
    ("equation", "shape", "count"),
    [
        ("ij->i", (37, 40), 1),  # Several thread groups in a warp.
        ("ij->i", (3, 1100), 1),  # A block for each.
        ("ij->i", (2, 40000), 2),
        ("i->", (9001,), 2),
        ("ij->j", (70, 264), 1),
        ("ij->j", (1100, 36), 2),
        ("ij->j", (3000, 3), 2),
        ("ij->j", (5, 256), 1),  # A thread for each.
        ("ijk->j", (9, 5, 64), 1),
        ("ijk->ki", (4, 50, 8), 1),
    ],
)
def test_sums_have_the_same_bits_in_both_variants(tmp_path, equation, shape, count):
    program, x = Program(tmp_path), noise(*shape)
    total = reduce(program, equation, program.argument(x), "arith.addf", "10.0")
    expected = torch.einsum(equation, x.double()) + 10
    program.expect(total, expected.float(), rtol=1e-6, atol=1e-4)
    assert launches(program.check(**BOTH)) <= count


def test_whether_to_split_a_sum_is_decided_at_run_time(tmp_path):
    program = Program(tmp_path, ranks=2)
    x = sample((1023, 36))  # 512 rows are split in two, and 511 are not.
    part = reduce(program, "ij->j", program.argument(x, shard=0), "arith.addf", "0.0")
    program.expect(program.collective("all_reduce <sum>", part, part.shape), x.sum(0))
    assert launches(program.check()) <= 2


@pytest.mark.parametrize("equation", ["ij->i", "ij->j", "ij->"])
def test_thread_groups_combine_every_type(tmp_path, equation):
    program, shape = Program(tmp_path), (40, 264)
    dims = [dim for dim, index in enumerate("ij") if index not in equation[4:]]
    negative = -1 - sample(shape).abs()
    negative[1, 20] = math.nan
    flags = torch.ones(shape, dtype=torch.bool)
    flags[39, 263] = False
    wide, small = sample(shape, "i64") << 33, sample(shape, "i8")
    for x, op, initial, expected in [
        (negative.bfloat16(), "arith.maximumf", "0xFF80", negative.bfloat16().amax(dims)),
        (wide.double(), "arith.addf", "0.0", wide.double().sum(dims)),
        (wide + 1, "arith.addi", "0", (wide + 1).sum(dims)),
        (small, "arith.addi", "0", small.sum(dims).to(torch.int8)),
        (flags, "arith.andi", "1", flags.all(dims)),
    ]:
        program.expect(reduce(program, equation, program.argument(x), op, initial), expected)
    body = """%s = arith.addi %a, %x : i64
        %m = arith.minsi %a, %y : i64
        linalg.yield %s, %m : i64, i64"""
    both = program.generic(
        f"{equation},{equation[4:]}", [program.argument(wide)], [("i64", "0")] * 2, body
    )
    program.expect(both[0], wide.sum(dims))
    program.expect(both[1], wide.amin(dims))
    program.check(**BOTH)


@pytest.mark.parametrize(
    "shape", [(1, 5), (37, 12), (5, 83), (9, 128), (3, 1160), (2, 4096), (2, 9000)]
)
def test_softmax_is_one_kernel(tmp_path, shape):
    program, x = Program(tmp_path), noise(*shape).bfloat16()
    x[:, 1:3] = -math.inf
    wide = convert(program, program.argument(x), "arith.extf", "f32")
    largest = reduce(program, "ij->i", wide, "arith.maximumf", NEGATIVE_INFINITY)
    shifted = apply(program, "ij,i->ij", "arith.subf", wide, largest)
    powers = apply(program, "ij->ij", "math.exp", shifted)
    total = reduce(program, "ij->i", powers, "arith.addf", "0.0")
    expand = f"tensor.expand_shape {total} [[0, 1]] output_shape [{shape[0]}, 1]"
    column = program.op(f"{expand} : {total.type} into $type", (shape[0], 1), "f32")
    result = apply(program, "ij,i0->ij", "arith.divf", powers, column)
    program.expect(result, x.double().softmax(1).float(), rtol=2e-6, atol=0)
    program.expect(largest, x.float().amax(1))
    assert launches(program.check(**BOTH)) <= 1


def test_rows_are_fused_around_an_op_that_needs_all_of_them(tmp_path):
    """As in a norm's gradient. The sweeps also differ in the order of their loops."""
    program, x, weight = Program(tmp_path), sample((3, 5, 96)), sample((96,))
    value = program.argument(x)
    scaled = apply(program, "ijk,k->ijk", "arith.mulf", value, program.argument(weight))
    total = reduce(program, "ijk->ij", scaled, "arith.addf", "0.0")
    columns = reduce(program, "ijk->k", scaled, "arith.addf", "0.0")
    result = subtract_and_add_places(program, scaled, total)
    y = x * weight
    places = torch.arange(96) - torch.arange(5)[:, None, None]
    program.expect(result, (y - y.sum(2, keepdim=True)).transpose(0, 1) + places)
    program.expect(columns, y.sum((0, 1)))
    assert launches(program.check(**BOTH)) <= 2


def test_a_row_that_needs_other_rows_is_not_fused(tmp_path):
    program, x = Program(tmp_path), sample((40, 40))
    value = program.argument(x)
    total = reduce(program, "ij->i", value, "arith.addf", "0.0")
    body = "%d = arith.subf %a, %b : f32\n%r = arith.mulf %d, %c : f32\nlinalg.yield %r : f32"
    result = program.generic("ij,i,j->ij", [value, total, total], ["f32"], body)
    program.expect(result, (x - x.sum(1, keepdim=True)) * x.sum(1))
    assert launches(program.check(**BOTH)) <= 2


@pytest.mark.parametrize("width", [64, 68])
def test_lookups_of_whole_rows_and_of_single_elements(tmp_path, width):
    program, table = Program(tmp_path), sample((9, width), "bf16")
    indices, like = sample((20, 64), "i64"), sample((20, 64), "bf16")
    source = program.argument(table)
    body = f"""%row = arith.index_cast %a : i64 to index
        %j = linalg.index 1 : index
        %r = tensor.extract {source}[%row, %j] : {source.type}
        linalg.yield %r : bf16"""
    for equation, index in [("i,ij->ij", indices[:, 0].clone()), ("ij,ij->ij", indices)]:
        inputs = [program.argument(index), program.argument(like)]
        index = index.view(20, -1).expand(20, 64)
        expected = table.gather(0, index.clamp(min=0)).where(index >= 0, 0)
        program.expect(program.generic(equation, inputs, ["bf16"], body), expected)
    program.check(**BOTH)


def scatter_in_order(x, indices, updates, accumulate):
    x, columns = x.clone(), torch.arange(x.shape[1])
    for index, update in zip(indices, updates, strict=True):
        x[index, columns] = update + x[index, columns] * accumulate
    return x


@pytest.mark.parametrize("accumulate", [False, True])
def test_scatters_apply_many_updates_in_order(tmp_path, accumulate):
    program, x, updates = Program(tmp_path), noise(30, 6), noise(100, 6)
    indices = (noise(100, 6) * 8).abs().long().clamp(max=29)
    values, copy = program.argument(updates), "linalg.yield %a : i64"
    repeated = program.argument(indices[:, 0].clone())
    spread = program.generic("i,ij->ij", [repeated, values], ["i64"], copy)
    for index, expected in [
        (program.argument(indices), indices),
        (spread, indices[:, :1].expand(100, 6)),
    ]:
        op = f"scatter {'accumulate' * accumulate} dim 0"
        result = program.compute(op, [index, values], [program.argument(x)])
        program.expect(*result, scatter_in_order(x, expected, updates, accumulate))
    program.check()


def test_a_scatter_whose_length_is_known_only_at_run_time(tmp_path):
    program, x = Program(tmp_path, ranks=2), sample((2049,), "i64").abs()
    value = program.argument(x, shard=0)
    sums = program.compute("scatter accumulate dim 0", [value] * 2, [program.init([5], ("i64", 0))])
    program.expect(
        program.collective("all_reduce <sum>", *sums, [5]), x.bincount() * torch.arange(5)
    )
    program.check()


def test_a_sorted_scatter_out_of_range_is_an_error(tmp_path):
    program, indices = Program(tmp_path), torch.arange(40) - 1
    inputs, x = [program.argument(indices), program.argument(torch.ones(40))], sample((40,))
    program.expect(*program.compute("scatter dim 0", inputs, [program.argument(x)]), x)
    with pytest.raises(RuntimeError, match="scatter index out of range"):
        program.check()


@pytest.mark.parametrize("start", [2, 5])
def test_scalars_that_are_read_outside_a_generic(tmp_path, start):
    program, x = Program(tmp_path), sample((8, 3))
    value, position = program.argument(x), program.argument(torch.tensor(start))
    whole = program.op(f"tensor.extract {position}[] : {position.type}")
    index = program.op(f"arith.index_cast {whole} : i64 to index")
    limit = program.op("arith.constant 3 : index")
    fits = program.op(f"arith.cmpi ult, {index}, {limit} : index")
    program.lines.append(f'cf.assert {fits}, "the start is too late"')
    scalar = program.op(f"tensor.extract {value}[{index}, {index}] : {value.type}")
    filled = program.op(f"tensor.splat {scalar} : $type", (3,), "f32")
    window = f"[{index}, 0] [3, 3] [2, 1]"
    rows = program.op(
        f"tensor.extract_slice {value}{window} : {value.type} to $type", (3, 3), "f32"
    )
    program.expect(apply(program, "ij,j->ij", "arith.addf", rows, filled), x[2::2] + x[2, 2])
    insert = f"tensor.insert_slice {filled} into {value}[{index}, 1] [3, 1] [2, 1]"
    expected = x.clone()
    expected[2::2, 1] = x[2, 2]
    program.expect(program.op(f"{insert} : {filled.type} into $type", x.shape, "f32"), expected)
    if start == 2:
        program.check()
    else:
        with pytest.raises(RuntimeError, match="the start is too late"):
            program.check()


GELU = """%c = arith.constant 0.044715 : f32
    %k = arith.constant 0.7978845608 : f32
    %half = arith.constant 0.5 : f32
    %three = arith.constant 3.0 : f32
    %cube = math.powf %s, %three : f32
    %term = arith.mulf %cube, %c : f32
    %sum = arith.addf %s, %term : f32
    %inner = arith.mulf %k, %sum : f32
    %tanh = math.tanh %inner : f32
    %h = arith.mulf %s, %half : f32
    %ht = arith.mulf %h, %tanh : f32
    %t = arith.addf %h, %ht : f32"""
ACTIVATIONS = {
    "relu": ("%zero = arith.constant 0.0 : f32\n%t = arith.maxnumf %s, %zero : f32", torch.relu),
    "gelu": (GELU, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    "nearly gelu": (
        GELU.replace("0.044715", "0.05"),
        lambda x: x / 2 * (1 + (0.7978845608 * (x + 0.05 * x**3)).tanh()),
    ),
}


def linear(program, x, weight, bias, activation, equation="mn,n->mn", shards=(None, None)):
    element = (left := program.argument(x, shards[0])).element
    matmul = contract(program, "mk,nk->mn", left, program.argument(weight, shards[1]))
    body = f"%s = arith.addf %a, %b : f32\n{activation}\nlinalg.yield %t : f32"
    if element != "f32":
        body = f"""%wide = arith.extf %b : {element} to f32
            %s = arith.addf %a, %wide : f32
            {activation}
            %r = arith.truncf %t : f32 to {element}
            linalg.yield %r : {element}"""
    return program.generic(equation, [matmul, program.argument(bias)], [element], body)


@pytest.mark.parametrize("element", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_bias_and_an_activation_are_the_librarys(tmp_path, element, name):
    program, (body, function) = Program(tmp_path), ACTIVATIONS[name]
    x, weight, bias = (
        sample((19, 13), element) / 16,
        sample((21, 13), element),
        sample((21,), element),
    )
    expected = function(x.double() @ weight.double().T + bias).to(x.dtype)
    tolerances = {"rtol": max(torch.finfo(x.dtype).eps, 1e-5), "atol": 1e-6}
    program.expect(linear(program, x, weight, bias, body), expected, **tolerances)
    assert launches(program.check(**BOTH)) <= (name == "nearly gelu")


def test_a_relu_that_keeps_nan_is_not_the_librarys(tmp_path):
    program, body = Program(tmp_path), ACTIVATIONS["relu"][0].replace("maxnumf", "maximumf")
    x, weight, bias = sample((9, 13)), sample((11, 13)), sample((11,))
    x[2, 3] = math.nan
    program.expect(linear(program, x, weight, bias, body), (x @ weight.T + bias).relu())
    assert launches(program.check()) <= 1


def test_a_bias_along_the_rows_of_the_result_needs_a_kernel(tmp_path):
    program, (body, _) = Program(tmp_path), ACTIVATIONS["relu"]
    x, weight, bias = sample((11, 13)), sample((11, 13)).flip(0), sample((11,))
    expected = (x @ weight.T + bias).relu()
    program.expect(linear(program, x, weight, bias, body, "mn,n->nm"), expected.T)
    program.expect(linear(program, x, weight, bias, body, "mn,m->nm"), (weight @ x.T + bias).relu())
    assert launches(program.check()) <= 1


def test_an_epilogue_also_runs_on_a_rank_with_no_terms(tmp_path):
    program, (body, _) = Program(tmp_path, ranks=3), ACTIVATIONS["relu"]
    x, weight, bias = sample((9, 4), "bf16"), sample((11, 4), "bf16"), sample((11,), "bf16")
    shards = zip(x.split([2, 2, 0], 1), weight.split([2, 2, 0], 1), strict=True)
    expected = torch.cat([(left @ right.T + bias).relu() for left, right in shards])
    program.expect(linear(program, x, weight, bias, body, shards=(1, 1)), expected, shard=0)
    program.check()


@pytest.mark.parametrize("batch", [1, 3])
def test_batched_matmuls_of_bf16_give_bf16(tmp_path, batch):
    program = Program(tmp_path)
    a, b = sample((batch, 9, 13), "bf16"), sample((batch, 13, 11), "bf16")
    for equation in ["bmk,bkn->bmn", "bmk,bkn->mbn"]:
        matmul = contract(program, equation, program.argument(a), program.argument(b))
        rounded = convert(program, matmul, "arith.truncf", "bf16")
        negated = program.pointwise("%r = arith.negf %a : bf16", "bf16", rounded)
        program.expect(negated, -torch.einsum(equation, a.float(), b.float()).bfloat16())
    assert launches(program.check(**BOTH)) <= 2


@pytest.mark.parametrize("element", ["bf16", "f32", "f64"])
def test_extremes_across_ranks_propagate_nan(tmp_path, element):
    program = Program(tmp_path, ranks=2)
    special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, 1.5, -1.5, -2.0]
    x = torch.cartesian_prod(*[torch.tensor(special, dtype=DTYPES[element])] * 2).T
    value = program.argument(x.reshape(4, 32), shard=0)
    for op, expected in [("max", x.amax(0)), ("min", x.amin(0))]:
        reduced = program.collective(f"all_reduce <{op}>", value, (2, 32))
        program.expect(reduced, expected.view(2, 32))
        program.expect(
            program.collective(f"reduce_scatter <{op}>", value, (32,)), expected, shard=0
        )
    program.check()


def test_collectives_that_start_together_are_one_group(tmp_path):
    program, x = Program(tmp_path, ranks=2), sample((2, 5))
    value = apply(program, "ij->ij", "arith.negf", program.argument(x, shard=0))
    cases = [
        ("all_reduce <sum>", (1, 5), -x.sum(0, keepdim=True), None),
        ("permute [1, 0]", (1, 5), -x.flip(0), 0),
        ("all_gather", (2, 1, 5), -x[:, None], None),
    ]
    futures = [
        program.op(f'collective.{op} {value} over ["tp"] : {value.type} -> $type', shape, "f32")
        for op, shape, *_ in cases
    ]
    for future, (_, shape, expected, shard) in zip(futures, cases, strict=True):
        result = program.op(f"collective.wait {future} : $type", shape, "f32")
        program.expect(result, expected, shard)
    assert program.check()["events"] == 1
