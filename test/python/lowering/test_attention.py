"""Attention against PyTorch's definition in float64, with gradients, on one rank and sharded."""

import functools
import math

import pytest
import torch
from torch._functorch import config as aot_config
from torch.distributed.tensor import Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on

pytestmark = pytest.mark.gpu_first

attend = torch.nn.functional.scaled_dot_product_attention


def operands(dtype, heads=4, key_heads=2, queries=5, keys=7, width=6):
    """As models have them, with the tokens before the heads. Values are narrower than keys."""
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, width - 2)
    tensors = (torch.randn(3, *shape, generator=generator).to(dtype) for shape in shapes)
    bias = torch.randn(3, heads, queries, keys, generator=generator).to(dtype)
    bias[0, 0, 1] = bias[:, :, 2, ::2] = -math.inf
    return *(x.requires_grad_() for x in tensors), bias


def calls(q, k, v, bias):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def grouped(*args, **options):
        return attend(q, k, v, *args, **options, enable_gqa=True)

    return {
        "plain": attend(q[:, :2], k, v, scale=-0.3).transpose(1, 2),
        "causal, with more keys": grouped(is_causal=True),
        "causal, with more queries": attend(k, q[:, :2], q[:, 2:], is_causal=True),
        "additive mask": grouped(bias),
        "boolean mask": grouped(bias[:, :1] > 0),
        "mask of keys": grouped(bias[:, :1, :1] > -1),
        "mask of queries": grouped(bias[0, 0, :, :1] > -9),
        "mask of heads": grouped(bias[0, :, :1]),
        "one token": attend(q[:, :, -1:], k, v, enable_gqa=True),
        "one key head": attend(q, k[:, :1], v[:, :1]),
        "repeated heads": attend(
            q, *(x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        ),
        "strided width": attend(q[:, :2, :, ::2], k[..., 1::2], v),
        "three dimensions": attend(q[:, 0], k[:, 0], v[:, 0], bias[:, 0]),
        "two dimensions": attend(q[0, 0], k[0, 0], v[0, 0], is_causal=True),
        "no keys": attend(q[:, :2], k[:, :, :0], v[:, :, :0]),
    }


def assert_matches_definition(compiled, function, tensors, tolerance):
    """Each result has its own gradients, so that no error hides in a sum."""
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    with sdpa_kernel(SDPBackend.MATH):
        expected = function(*exact)
    actual = compiled(*tensors)
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    assert_close(actual, expected, **close)
    tangents = {name: torch.randn_like(result) for name, result in actual.items()}
    for chosen in actual:
        gradients = [
            torch.autograd.grad(
                list(results.values()),
                [leaf for leaf in leaves if leaf.requires_grad],
                [tangents[name].to(x.dtype) * (name == chosen) for name, x in results.items()],
                retain_graph=True,
            )
            for results, leaves in ((actual, tensors), (expected, exact))
        ]
        assert_close(*gradients, **close, msg=lambda why, name=chosen: f"{name}: {why}")


# A few units in the last place of results near 1.
@pytest.mark.also_on_double
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 4e-6), (torch.bfloat16, 2**-5), (torch.float16, 2**-8), (torch.double, 1e-14)],
)
def test_masks_groups_and_shapes(dtype, tolerance):
    compiled = dtm.compile(calls)
    assert_matches_definition(compiled, calls, operands(dtype), tolerance)
    assert dtm.explain(compiled).fallbacks == []


def test_only_calls_that_the_op_cannot_take_are_decomposed():
    def decomposed(q, k, v, bias):
        q, k, v = (x.transpose(1, 2) for x in (q[:, :, :2], k, v))
        return {
            "a mask that needs a gradient": attend(q, k, v, q[..., :1] * k[..., :1].mT),
            "keys that broadcast": attend(q, k[:1], v[:1]),
            "five dimensions": attend(q[None], k[None], v[None], is_causal=True),
        }

    tensors = operands(torch.float32)
    assert_matches_definition(dtm.compile(decomposed), decomposed, tensors, 4e-6)
    graphs = [str(dtm.export(f, tensors, mesh={"tp": 1})) for f in (decomposed, calls)]
    assert [graph.count("compute.attention ") for graph in graphs] == [0, len(calls(*tensors))]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-6), (torch.double, 1e-14)])
def test_the_kernel_in_torch_compiles_graphs_is_lowered_too(dtype, tolerance):
    def step(q, k, _, bias):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return {
            "causal": attend(q, k, k.sin(), is_causal=True, enable_gqa=True),
            "masked": attend(q[:, :2], k, k.cos(), bias[0, 0] > 0, scale=0.2),
        }

    q, k, v, bias = operands(dtype)
    compiled = torch.compile(step, backend="dtensor_mlir", dynamic=False)
    tensors = q, k, v.detach(), bias
    report = dtm.backend.explain(assert_matches_definition, compiled, step, tensors, tolerance)
    assert (report.compilations, report.fallbacks) == (2, [])


# With symbolic sizes, AOTAutograd otherwise allows only one backward for each forward.
@aot_config.patch(donated_buffer=False)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cuda_kernels_in_torch_compiles_graphs_become_ours(dynamic):
    """They are replaced before anything runs, so the graphs need no GPU."""
    aten = torch.ops.aten
    torch.compiler.reset()

    def flash(q, k, v, bias, is_causal):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=0.3)[0]

    def with_bias(kernel):
        return lambda q, k, v, bias, causal: kernel(q, k, v, bias, True, 0.0, causal, scale=0.3)[0]

    def step(kernels, q, k, _, bias):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        bias = bias[:, :1].expand_as(bias)
        return {
            # The view relies on the strides of the kernel's output.
            f"{name}, {is_causal}": kernel(q, k, k.sin(), mask, is_causal)
            .transpose(1, 2)
            .view(3, -1)
            for name, kernel in kernels.items()
            for mask, is_causal in [(None, True), (None if name == "flash" else bias, False)]
        }

    def definition(q, k, v, bias, is_causal):
        output = attend(q, k, v, bias, is_causal=is_causal, scale=0.3)
        return output.transpose(1, 2).contiguous().transpose(1, 2)

    kernels = {
        "flash": flash,
        "efficient": with_bias(aten._scaled_dot_product_efficient_attention),
        "cudnn": with_bias(aten._scaled_dot_product_cudnn_attention),
    }
    q, k, v, bias = operands(torch.float32, heads=2, keys=5, width=8)
    compiled = torch.compile(
        lambda *xs: step(kernels, *xs), backend="dtensor_mlir", dynamic=dynamic
    )
    expected = functools.partial(step, dict.fromkeys(kernels, definition))
    tensors = q, k, v.detach(), bias
    report = dtm.backend.explain(assert_matches_definition, compiled, expected, tensors, 4e-6)
    assert (report.compilations, report.fallbacks) == (2, [])
    with torch.inference_mode():
        assert_close(compiled(*tensors), expected(*tensors))


def layer(q, k, v, bias, is_causal):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if is_causal else bias
    return attend(q, k, v, mask, is_causal=is_causal, enable_gqa=True).transpose(1, 2)


R, BATCH, TOKENS, HEADS = Replicate(), Shard(0), Shard(1), Shard(2)


@pytest.mark.parametrize(
    ("heads", "key_heads", "is_causal", "of_queries", "of_keys", "backward"),
    [
        (4, 2, False, HEADS, HEADS, []),
        (3, 3, True, HEADS, HEADS, []),
        (1, 1, False, HEADS, HEADS, []),
        (4, 2, False, BATCH, BATCH, []),
        # The keys' and values' gradients share a bucket.
        (3, 1, False, HEADS, R, ["all_reduce"]),
        (4, 2, False, TOKENS, R, ["all_reduce"]),
        (4, 2, True, TOKENS, TOKENS, None),
        (9, 3, True, HEADS, HEADS, None),
    ],
)
@on("two_ranks")
def test_sharded(heads, key_heads, is_causal, of_queries, of_keys, backward):
    """`backward` lists its collectives where the forward needs none."""
    *wholes, bias = operands(torch.float32, heads, key_heads)
    leaves = [
        dtm.redistribute(whole.detach(), placement, mesh_of(tp=2)).requires_grad_()
        for whole, placement in zip(wholes, (of_queries, of_keys, of_keys), strict=True)
    ]
    compiled = dtm.compile(layer)
    actual, expected = compiled(*leaves, bias, is_causal), layer(*wholes, bias, is_causal)
    assert_close(actual.full_tensor(), expected)
    for result in (actual, expected):
        result.backward(result.detach())
    assert_close([leaf.grad.full_tensor() for leaf in leaves], [whole.grad for whole in wholes])
    if backward is not None:
        collectives = [(c.kind, c.phase) for c in dtm.explain(compiled).collectives]
        assert collectives == [(kind, "backward") for kind in backward]


@pytest.mark.also_on_double
@on("two_ranks")
def test_lengths_become_symbolic():
    compiled = dtm.compile(layer)
    for queries, keys in [(5, 7), (3, 9), (70, 71), (3, 2)]:
        *wholes, bias = operands(torch.float32, 3, 3, queries, keys)
        leaves = [
            dtm.redistribute(x.detach(), HEADS, mesh_of(tp=2)).requires_grad_() for x in wholes
        ]
        actual, expected = compiled(*leaves, bias, False), layer(*wholes, bias, False)
        for result in (actual, expected):
            result.backward(result.detach())
        assert_close(
            [x.full_tensor() for x in (actual, *(leaf.grad for leaf in leaves))],
            [expected, *(whole.grad for whole in wholes)],
        )
    assert dtm.explain(compiled).compilations == 2


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.variation)]
)
def test_decoding_gives_the_same_bits_wherever_its_tensors_are(dtype):
    """Otherwise replicas could choose different tokens."""

    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)

    torch.manual_seed(0)
    tensors = [torch.randn(2, 8, length, 64).to(dtype) for length in (1, 70, 70)]
    compiled = dtm.compile(lambda *operands: attend(*operands))
    expected = compiled(*tensors)
    assert_close(expected.float(), attend(*(x.float() for x in tensors)), rtol=0.01, atol=0.01)
    for moved in range(3):
        operands = [shifted(x) if index == moved else x for index, x in enumerate(tensors)]
        assert torch.equal(compiled(*operands), expected)
