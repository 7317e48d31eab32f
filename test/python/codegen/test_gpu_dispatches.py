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


def check(function, shapes, dtype=torch.float32, tolerance=1e-5, **options):
    """Compares the results and the gradients, and returns the launches."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    compiled = dtm.compile(function, **options)
    result, expected = compiled(*inputs), function(*exact)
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
    ("shape", "symbolic"),
    [((2, 67, 48), []), ((130, 33), []), ((129, 4104), []), ((3, 50, 40), ["x.1"])],
    ids=["resident", "odd", "wide", "symbolic"],
)
def test_a_norms_backward_leaves_its_column_sums(shape, symbolic):
    def norm(x, weight, bias):
        return F.layer_norm(x + x.tanh(), weight.shape, weight, bias)

    launches = check(norm, [shape, shape[-1:], shape[-1:]], symbolic=symbolic)
    assert (count(launches, "forward"), count(launches, "backward")) == (1, 2)


def test_a_heads_norm_goes_with_its_rope():
    def rotate(x, weight, cos, sin):
        x = F.rms_norm(x, weight.shape, weight, 1e-6)
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    launches = check(rotate, [(35, 4, 64), (64,), (35, 1, 64), (35, 1, 64)])
    assert count(launches, "forward") == 1


def test_summed_gradients_accumulate_in_the_matmuls():
    def project(x, a, b, c):
        return torch.cat([F.linear(x, a), F.linear(x, b), F.linear(x, c)], 1)

    shapes = [(40, 32), (32, 32), (16, 32), (16, 32)]
    launches = check(project, shapes, torch.bfloat16, tolerance=2**-6)
    assert count(launches, "backward") == 0


def test_kernels_of_different_kinds_share_a_launch():
    def each(x, y, z):
        return x.softmax(1), y.exp(), z.sum(0), z.shape[0] * y.amax()

    inputs = torch.randn(5, 300), torch.randn(70, 33), torch.randn(40, 50)
    compiled = dtm.compile(each)
    torch.testing.assert_close(compiled(*inputs), each(*inputs))
    assert len(dtm.explain(compiled).launches) == 1
