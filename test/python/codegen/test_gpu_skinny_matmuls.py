"""The GPU's generated matmuls of a few tokens, run on the test double for CUDA, against PyTorch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

import cuda_double
import dtensor_mlir as dtm
from explained import is_skinny
from hugging_face import VOCABULARY, small
from per_rank import Program, contract, sample
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

long = pytest.mark.long


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)
    torch.manual_seed(0)


def uses_library(manifest):
    return any(site["what"].startswith("dtensorMatmul") for site in manifest["sites"])


@pytest.mark.parametrize(
    ("element", "equation", "m", "n", "k"),
    [
        ("bf16", "mk,nk->mn", 3, 37, 264),
        ("f16", "mk,kn->mn", 11, 22, 136),  # As in GPT-2.
        pytest.param("f16", "mk,nk->nm", 16, 5, 131, marks=long),
        pytest.param("bf16", "mk,kn->mn", 1, 17, 24, marks=long),
        pytest.param("bf16", "mk,nk->mn", 9, 16, 4232, marks=long),  # Three rounds for one warp.
        pytest.param("bf16", "nk,mk->mn", 2, 40, 2, marks=long),
    ],
)
def test_sums_are_exact_at_any_size_and_alignment(tmp_path, element, equation, m, n, k):
    program, sizes = Program(tmp_path), {"m": m, "n": n, "k": k}
    a, b = (sample([sizes[i] for i in term], element) for term in equation[:5].split(","))
    result = contract(program, equation, program.argument(a), program.argument(b))
    program.expect(result, torch.einsum(equation, a.float(), b.float()))
    assert not uses_library(program.check(shifts=(0, 1)))


@long
def test_a_nan_stays_in_its_row_and_column(tmp_path):
    program, x, weight = Program(tmp_path), sample((3, 40), "bf16"), sample((21, 40), "bf16")
    x[2, 39], weight[20, 39] = math.inf, math.nan
    result = contract(program, "mk,nk->mn", program.argument(x), program.argument(weight))
    program.expect(result, x.float() @ weight.float().T)
    assert not uses_library(program.check(shifts=(0, 1)))


@long
@pytest.mark.parametrize("size", [2, 47])
def test_tokens_columns_and_terms_may_differ_between_ranks_or_be_absent(tmp_path, size):
    program = Program(tmp_path, ranks=3)
    x, weight = sample((min(size, 16), size), "bf16"), sample((size + 48, size), "bf16")[:size]
    whole, few = program.argument(weight), program.argument(x[:2])
    expected = x.float() @ weight.float().T
    program.expect(contract(program, "mk,nk->mn", program.argument(x, 0), whole), expected, 0)
    columns = contract(program, "mk,nk->mn", few, program.argument(weight, 0))
    program.expect(columns, expected[:2], 1)
    part = contract(program, "mk,nk->mn", program.argument(x[:2], 1), program.argument(weight, 1))
    program.expect(program.collective("all_reduce <sum>", part, part.shape), expected[:2])
    assert not uses_library(program.check(shifts=(0, 1)))


def test_the_targets_of_a_scatter_are_broadcast(tmp_path):
    program, x, weight = Program(tmp_path), sample((3, 16), "bf16"), sample((20, 16), "bf16")
    rows, cache = torch.tensor([[4], [0], [4]]), sample((5, 20))
    result = contract(program, "mk,nk->mn", program.argument(x), program.argument(weight))
    inputs, expected = [program.argument(rows), result], cache.clone()
    expected[[0, 4]] = x[1:].float() @ weight.float().T  # The last update of a row wins.
    program.expect(*program.compute("scatter dim 0", inputs, [program.argument(cache)]), expected)
    assert any("matmul_scatter" in name for name in program.check()["kernels"])


def test_a_chip_without_the_instruction_uses_the_library(tmp_path):
    program, x, weight = Program(tmp_path), sample((2, 16), "f16"), sample((8, 16), "f16")
    result = contract(program, "mk,nk->mn", program.argument(x), program.argument(weight))
    program.expect(result, x.float() @ weight.float().T)
    assert uses_library(program.check("--chip=sm_75"))


def noise(*shape):
    return torch.randn(shape).bfloat16()


def weights(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()


def assert_rounds_alike(ours, theirs):
    """A few roundings to 8 bits may go the other way."""
    assert_close(ours, theirs, rtol=0, atol=3 * 2**-8 * theirs.abs().max().item())


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def swiglu(x, gain, gate, up):
    x = F.rms_norm(x, gain.shape, gain, 1e-5)
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def packed_geglu_after_a_residual(x, residual, gain, packed):
    x = x + residual
    gate, up = F.linear(F.rms_norm(x, gain.shape, gain, 1e-5), packed).chunk(2, -1)
    return x, F.gelu(gate) * up


def layer_norm_bias_gelu(x, gain, shift, weight, bias):
    x = F.layer_norm(x, gain.shape, gain, shift)
    return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")


def softmax_of_a_router(x, weight):
    return F.linear(x, weight).float().softmax(-1)


def head_of_the_last_token(x, gain, weight):
    return F.linear(F.rms_norm(x[:, -1], gain.shape, gain, 1e-5), weight)


def slices_of_weights(x, weight, residual):
    return residual + F.linear(x, weight[1::2, 3:43]), F.linear(x, weight[:5, :80:2])


def attention_inputs(x, wq, wk, wv, cos, sin, keys, values, position, norm=lambda x: x):
    q, k, v = (F.linear(x, w).unflatten(-1, (-1, cos.shape[-1])) for w in (wq, wk, wv))
    keys.index_copy_(2, position, rotate(norm(k).transpose(1, 2), cos, sin))
    values.index_copy_(2, position, v.transpose(1, 2))
    return rotate(norm(q).transpose(1, 2), cos, sin)


def with_rms_norms(gain, *args):
    return attention_inputs(*args, norm=lambda x: F.rms_norm(x, gain.shape, gain, 1e-5))


def with_layer_norms(gain, *args):
    return attention_inputs(*args, norm=lambda x: F.layer_norm(x, gain.shape, gain))


def attention_arguments(batch, position, heads, key_heads, size, width=136):
    projections = (weights(count * size, width) for count in (heads, key_heads, key_heads))
    tables = (noise(len(position), size) for _ in range(2))
    caches = (noise(batch, key_heads, 7, size) for _ in range(2))
    x = noise(batch, len(position), width)
    return [x, *projections, *tables, *caches, torch.tensor(position)]


CASES = [
    (swiglu, lambda: [noise(2, 5, 136), noise(136), weights(27, 136), weights(27, 136)], []),
    (with_rms_norms, lambda: [noise(48), *attention_arguments(2, [5, 1], 3, 1, 48)], []),
    (with_layer_norms, lambda: [noise(32), *attention_arguments(11, [6], 4, 2, 32, 50)], [long]),
    (attention_inputs, lambda: attention_arguments(3, [2, 4, 3], 4, 2, 20), [long]),
    (
        packed_geglu_after_a_residual,
        lambda: [noise(3, 75), noise(3, 75), noise(75), weights(38, 75)],
        [long],
    ),
    (
        layer_norm_bias_gelu,
        lambda: [noise(13, 72), noise(72), noise(72), weights(72, 50), noise(50)],
        [long],
    ),
    (softmax_of_a_router, lambda: [noise(3, 40), weights(21, 40)], [long]),
    (head_of_the_last_token, lambda: [noise(3, 1, 40), noise(40), weights(21, 40)], [long]),
    (slices_of_weights, lambda: [noise(4, 40), weights(38, 81), noise(4, 19)], [long]),
]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [pytest.param(f, arguments, marks=marks, id=f.__name__) for f, arguments, marks in CASES],
)
@torch.no_grad()
def test_the_ops_around_matmuls_share_their_launch(function, arguments):
    compiled = dtm.compile(function)
    # The second call finds the counters as the first has left them.
    for _ in range(2):
        ours = arguments()
        theirs = copy.deepcopy(ours)
        results = compiled(*ours), function(*theirs)
        results = (each if isinstance(each, tuple) else (each,) for each in results)
        for actual, expected in [*zip(*results, strict=True), *zip(ours, theirs, strict=True)]:
            assert_rounds_alike(actual, expected)
    (launch,) = dtm.explain(compiled).launches
    assert is_skinny(launch)


@pytest.mark.parametrize("position", [[5], pytest.param([2, 6, 2], marks=long)])
@torch.no_grad()
def test_after_a_librarys_matmuls_rope_and_both_cache_writes_are_one_launch(position):
    ours = attention_arguments(17, position, 2, 1, 32, width=8)
    theirs = copy.deepcopy(ours)
    compiled = dtm.compile(attention_inputs)
    for pair in (compiled(*ours), attention_inputs(*theirs)), *zip(ours, theirs, strict=True):
        assert_rounds_alike(*pair)
    kinds = [each.kind for each in dtm.explain(compiled).launches]
    assert kinds[kinds.index("matmul") :] == [*["matmul"] * 3, "kernel"]


@torch.no_grad()
def test_a_prologue_does_not_write_over_what_other_blocks_still_read():
    def block(x, up, down):
        x = x.cumsum(0) + x.cumsum(1)
        return x + F.linear(F.linear(x, up), down)

    arguments = noise(2, 24), weights(80, 24), weights(24, 80)
    assert_rounds_alike(dtm.compile(block)(*arguments), block(*arguments))


def read_between_writes(x, first, second, buffer):
    buffer[:, :16] = F.linear(x, first)
    seen = buffer * 2
    buffer[:, 16:] = F.linear(x, second)
    return seen


def write_over_an_operand(x, first, second, buffer):
    buffer[:, :16] = F.linear(x, first)
    buffer[:, 8:24] = buffer[:, 16:] + F.linear(x, second)
    return buffer


@pytest.mark.parametrize(
    "function", [read_between_writes, pytest.param(write_over_an_operand, marks=long)]
)
@torch.no_grad()
def test_a_read_does_not_see_a_later_write_to_a_slice(function):
    ours = [noise(2, 64), weights(16, 64), weights(16, 64), noise(2, 32)]
    theirs = copy.deepcopy(ours)
    assert_rounds_alike(dtm.compile(function)(*ours), function(*theirs))
    assert_rounds_alike(ours[-1], theirs[-1])


@long
@torch.no_grad()
def test_weights_that_the_program_writes_are_read_after_that():
    def step(x, weight):
        weight.mul_(2)
        return F.linear(x, weight)

    x, weight = sample((2, 128), "bf16"), sample((24, 128), "bf16")
    compiled, expected = dtm.compile(step), step(x, weight.clone())
    assert_close(compiled(x, weight), expected, rtol=0, atol=0)
    assert is_skinny(dtm.explain(compiled).launches[-1])


@pytest.mark.parametrize(
    ("shapes", "programs"),
    [
        ([(3, 1), (5, 1), (16, 1), (17, 1), (2, 1), (40, 1), (9, 1)], 3),
        pytest.param([(30, 1), (20, 1), (4, 1), (50, 1), (12, 1)], 3, marks=long),
        pytest.param([(2, 2), (2, 3), (3, 2), (4, 4), (4, 5), (2, 4)], 4, marks=long),
    ],
)
@torch.no_grad()
def test_a_symbolic_count_of_tokens_has_one_program_for_few_and_one_for_many(shapes, programs):
    compiled, rest = dtm.compile(swiglu), [noise(40), weights(24, 40), weights(24, 40)]
    for shape in shapes:
        x, before = noise(*shape, 40), cuda_double.count_calls("cublasLtMatmul")
        assert_rounds_alike(compiled(x, *rest), swiglu(x, *rest))
        assert (cuda_double.count_calls("cublasLtMatmul") > before) == (math.prod(shape) > 16)
    assert dtm.explain(compiled).compilations == programs


def decoder(name, key_heads=2):
    """Its sizes are no multiples of a tile or of a round of the sum."""
    sizes = {"hidden_size": 120, "intermediate_size": 203, "head_dim": 48}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": key_heads, "num_hidden_layers": 3}
    if name == "gpt2":
        sizes = {"n_embd": 120, "n_head": 3, "n_layer": 3}
    model = small(name, **sizes).bfloat16()
    for parameter in model.parameters():
        # Biases start at 0 and gains at 1, which would hide a wrong index.
        if parameter.ndim == 1:
            parameter.data += noise(len(parameter)) / 8
    return model


def decode(model, reference, cache, batch):
    """Compares a prompt and two steps, and returns the names of the last step's launches."""
    static = {"max_cache_len": 9} if cache is StaticCache else {}
    ours, theirs = (cache(config=reference.config, **static) for _ in range(2))
    for length in (3, 1, 1):
        tokens = torch.randint(VOCABULARY, (batch, length))
        expected = reference(tokens, past_key_values=theirs).logits
        assert_rounds_alike(model(tokens, past_key_values=ours).logits, expected)
    return ["skinny" if is_skinny(each) else each.kind for each in dtm.explain(model).launches]


def second_layer(launches):
    """The launches from one attention up to the next."""
    places = [place for place, kind in enumerate(launches) if kind == "attention"]
    return launches[places[1] : places[2]]


@long
@pytest.mark.parametrize(("cache", "batch"), [(StaticCache, 1), (DynamicCache, 5)])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma", "gpt2"])
@torch.no_grad()
def test_a_decoding_layer_is_five_launches(name, cache, batch):
    reference = decoder(name)
    launches = decode(dtm.compile(copy.deepcopy(reference)), reference, cache, batch)
    assert second_layer(launches) == ["attention", *["skinny"] * 4]
    assert launches.count("skinny") == 3 * 4 + 1 and "matmul" not in launches


def decode_on_two_ranks(reference, cache):
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    return decode(model, reference, cache, batch=2)


@long
@on("two_doubles")
@torch.no_grad()
def test_sharding_adds_no_launch():
    launches = second_layer(decode_on_two_ranks(decoder("qwen3"), StaticCache))
    assert launches == ["attention", *["skinny"] * 4]


@long
@on("two_doubles")
@torch.no_grad()
def test_a_head_may_lie_on_two_ranks():
    launches = decode_on_two_ranks(decoder("llama", key_heads=3), DynamicCache)
    assert launches.count("skinny") == 3 * 4 + 1
