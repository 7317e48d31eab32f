"""Dispatches of several ops, run on the test double for CUDA, against PyTorch in f64."""

import pytest
import torch
from torch.nn import functional as F

import cuda_double
import dtensor_mlir as dtm

pytestmark = pytest.mark.no_gpu


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)


def check(compiled, function, shapes, dtype=torch.float32, tolerance=1e-5, constants=()):
    """Compares the results and the gradients, and returns the launches."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    result, expected = compiled(*inputs, *constants), function(*exact, *constants)
    tangent = torch.randn(result.shape).to(dtype)
    results = result, *torch.autograd.grad(result, inputs, tangent)
    references = expected, *torch.autograd.grad(expected, exact, tangent.double())
    for actual, reference in zip(results, references, strict=True):
        bound = tolerance * reference.abs().max().item()
        torch.testing.assert_close(actual.double(), reference, rtol=0, atol=bound)
    return dtm.explain(compiled).launches


def count(launches, phase):
    return sum(each.phase == phase and each.kind != "matmul" for each in launches)


@pytest.mark.parametrize(
    "shapes",
    [[(2, 67, 48)], [(130, 33)], [(129, 4104)], [(3, 50, 40), (3, 61, 40), (3, 2, 40)]],
    ids=["resident", "odd", "wide", "symbolic"],
)
def test_a_norms_backward_leaves_its_column_sums(shapes):
    def norm(x, weight, bias):
        return F.layer_norm(x + x.tanh(), weight.shape, weight, bias)

    compiled = dtm.compile(norm)
    for shape in shapes:
        launches = check(compiled, norm, [shape, shape[-1:], shape[-1:]])
        assert (count(launches, "forward"), count(launches, "backward")) == (1, 2)


def test_a_heads_norm_goes_with_its_rope():
    def rotate(x, weight, angles):
        x = F.rms_norm(x, weight.shape, weight, 1e-6)
        low, high = x.chunk(2, -1)
        return x * angles[0] + torch.cat([-high, low], -1) * angles[1]

    angles = torch.randn(2, 35, 1, 64)
    launches = check(dtm.compile(rotate), rotate, [(35, 4, 64), (64,)], constants=[angles])
    assert count(launches, "forward") == 1


def test_summed_gradients_accumulate_in_the_matmuls():
    def project(x, a, b, c):
        return torch.cat([F.linear(x, a), F.linear(x, b), F.linear(x, c)], 1)

    shapes = [(40, 32), (32, 32), (16, 32), (16, 32)]
    launches = check(dtm.compile(project), project, shapes, torch.bfloat16, tolerance=2**-6)
    assert count(launches, "backward") == 0


def test_kernels_of_different_kinds_share_a_launch():
    def each(x, y, z):
        return x.softmax(1), y.exp(), z.sum(0), y.amax()

    inputs = torch.randn(5, 300), torch.randn(70, 33), torch.randn(40, 50)
    compiled = dtm.compile(each)
    torch.testing.assert_close(compiled(*inputs), each(*inputs))
    assert len(dtm.explain(compiled).launches) == 1
