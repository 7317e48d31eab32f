"""Convolutions and both their gradients: as matmuls on the CPU, and through cuDNN on a GPU."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.nn import functional as F
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on

pytestmark = pytest.mark.also_on_double

# A function, the shapes of its image and weight, and the length of its bias.
CASES = {
    "1d": (partial(F.conv1d, padding=3, groups=4), (2, 4, 9), (4, 1, 4), 4),
    "2d": (
        partial(F.conv2d, stride=(2, 1), padding=1, dilation=(1, 2)),
        (3, 3, 7, 6),
        (5, 3, 3, 2),
        5,
    ),
    "3d": (partial(F.conv3d, padding=(1, 0, 1), groups=2), (1, 4, 3, 4, 5), (6, 2, 2, 3, 3), 6),
    "transposed": (
        partial(F.conv_transpose2d, stride=(2, 1), dilation=(1, 3), output_padding=(1, 2)),
        *((2, 4, 3, 5), (4, 3, 3, 2), 3),
    ),
}


def make_inputs(names, dtype):
    """Small integers, whose sums are exact even in bf16."""
    shapes = [[image, weight, (bias,)] for _, image, weight, bias in map(CASES.get, names)]
    return {
        name: [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in each]
        for name, each in zip(names, shapes, strict=True)
    }


def convolve(inputs):
    return [CASES[name][0](*tensors) for name, tensors in inputs.items()]


def assert_right(compiled, inputs):
    leaves = [x for tensors in inputs.values() for x in tensors]
    expected = convolve(inputs)
    tangents = [torch.randint_like(y, -1, 2) for y in expected]
    wanted = expected, torch.autograd.grad(expected, leaves, tangents)
    actual = compiled(inputs)
    assert_close((actual, torch.autograd.grad(actual, leaves, tangents)), wanted)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.long)]
)
def test_each_kind_and_its_gradients(dtype):
    compiled = dtm.compile(convolve)
    assert_right(compiled, make_inputs(CASES, dtype))
    assert dtm.explain(compiled).fallbacks == []


@pytest.mark.long
@on("four_ranks")
@pytest.mark.parametrize("dim", [0, 1])
def test_uneven_and_empty_shards(dim):
    def sharded(inputs):
        placed = {
            name: [dtm.redistribute(x, Shard(dim)), *rest] for name, (x, *rest) in inputs.items()
        }
        return [y.full_tensor() for y in convolve(placed)]

    torch.manual_seed(0)
    assert_right(dtm.compile(sharded, mesh=mesh_of(tp=4)), make_inputs(CASES, torch.bfloat16))


def test_symbolic_batches_and_lengths_and_a_misaligned_image():
    compiled, weight = dtm.compile(partial(F.conv1d, stride=2, padding=1)), torch.randn(4, 1, 3)
    for batch, length in (2, 9), (3, 12), (4, 7):
        x = torch.randn(batch * length + 1)[1:].view(batch, 1, length)
        assert_close(compiled(x, weight), F.conv1d(x, weight, stride=2, padding=1))


def test_an_infinite_weight_does_not_reach_the_output_padding():
    spread = partial(F.conv_transpose1d, padding=1, dilation=3, output_padding=2)
    x, weight = torch.ones(1, 1, 3), torch.tensor([[[torch.inf, 2]]])
    assert dtm.compile(spread)(x, weight).tolist() == [[[torch.inf, torch.inf, 2, 2, 2, 0]]]


@pytest.mark.no_gpu
def test_no_transpose_is_left_between_two_convolutions():
    def block(x, weight, bias):
        return F.conv2d(F.conv2d(x, weight, bias, padding=1).relu(), weight, padding=1)

    shapes = (8, 64, 32, 32), (64, 64, 3, 3), (64,)
    args = tuple(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    launches = dtm.explain(dtm.export(block, args, mesh={"tp": 1}), target="gpu").launches
    first, second = (i for i, each in enumerate(launches) if each.name == "convolution")
    assert launches[first].flops == 2 * args[0].numel() * 64 * 9
    large = [each for each in launches[first + 1 : second] if each.bytes > args[0].nbytes]
    assert [each.bytes // args[0].nbytes for each in large] == [2]
