"""Each kind of GPU kernel and library call, through PyTorch, at sizes that reach it.

These are for a real GPU, where `make test-gpu` runs them first. With no GPU they are rehearsed on
the test double, where quicker tests cover the same code.
"""

import copy
import re

import pytest
import torch
from torch.nn import functional as F

import cuda_double
import dtensor_mlir as dtm
from language_model import LanguageModel, Sizes
from ranks import DEVICE

pytestmark = [pytest.mark.gpu_first, *([pytest.mark.long] if DEVICE == "cpu" else [])]


@pytest.fixture(autouse=True)
def on_double_without_a_gpu(on_double):
    cuda_double.select(DEVICE == "cpu")


def linears(x, *weights):
    return [F.linear(x, weight) for weight in weights]


def gated(x, gain, gate, up, down):
    gates, values = linears(F.rms_norm(x, gain.shape, gain, 1e-5), gate, up)
    return x + F.linear(F.silu(gates) * values, down)


def attend(query, key, value, mask=None):
    mask = None if mask is None else mask > 0
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def experts(x, weights):
    ends = torch.tensor([0, 24, 24, 64], dtype=torch.int32, device=x.device)
    return torch._grouped_mm(x, weights, ends)


GATED = (512,), (264, 512), (264, 512), (512, 264)

# The pattern of a launch's name, a function that should make that launch, and its inputs' shapes.
CASES = {
    "skinny, 1 token": ("norm_matmul", gated, [(1, 512), *GATED]),
    "skinny, 13 tokens": ("norm_matmul", gated, [(13, 512), *GATED]),
    "skinny, odd sizes": ("matmul_bf16", linears, [(3, 131), (37, 131)]),
    "batch": ("matmul_batch", linears, [(32, 256), (128, 256), (128, 256)]),
    "side by side": ("matmul_side_by_side", linears, [(32, 256), (128, 256), (64, 256)]),
    "decoding": ("attention", attend, [(2, 8, 1, 128), *2 * [(2, 2, 700, 128)]]),
    "masked decoding": ("attention", attend, [(1, 4, 1, 64), *2 * [(1, 4, 99, 64)], (1, 99)]),
    "decoding in cuDNN": ("attention", attend, [(2, 16, 1, 64), *2 * [(2, 1, 99, 64)]]),
    "convolution": ("convolution", convolve, [(2, 16, 12, 12), (8, 16, 3, 3)]),
    "experts": ("grouped_matmul", experts, [(64, 32), (4, 32, 16)]),
    "top-k": ("top_k", lambda x: x.topk(50).values, [(2, 9000)]),
    "merge sort": ("sort_merge", lambda x: x.sort(stable=True), [(1, 4500)]),
    "radix sort": ("radix_sort", lambda x: x.sort(stable=True), [(2, 70_000)]),
    "scan": ("scan", lambda x: x.float().cumsum(0), [(20_001,)]),
    "transpose": ("transpose", lambda x: x.T.contiguous(), [(200, 136)]),
    "long softmax": ("reduce|rows", lambda x: x.softmax(1), [(3, 50_000)]),
    "long maximum": ("reduce|rows", lambda x: x.max(1), [(3, 32_000)]),
}


def assert_near(actual, expected):
    """Indices are exact, and floats are within bf16's rounding over a few ops."""
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        assert ours.shape == theirs.shape
        if ours.is_floating_point():
            assert (ours.float() - theirs).norm() <= 2**-6 * theirs.norm()
        else:
            assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_a_launch_is_right_directly_and_in_a_replay(name):
    launch, function, shapes = CASES[name]
    torch.manual_seed(0)
    # Three copies make a run long enough to be replayed.
    copies = [[torch.empty(shape, dtype=torch.bfloat16) for shape in shapes] for _ in range(3)]
    compiled = dtm.compile(lambda copies: [function(*each) for each in copies])
    for _ in range(3):
        for inputs in copies:
            for x in inputs:
                x.normal_()
        expected = [function(*(x.float() for x in inputs)) for inputs in copies]
        assert_near(compiled(copies), expected)
    assert any(re.search(launch, each.name) for each in dtm.explain(compiled).launches)


@pytest.mark.parametrize("batch", [1, 5, 20])
def test_decoding_sees_what_the_caller_has_just_written(batch):
    """Kernels load weights before they wait, and the caller's kernels write those here."""
    torch.manual_seed(0)
    sizes = Sizes(width=128, hidden=256, heads=4, kv_heads=2, head_size=64, words=64)
    model = LanguageModel(sizes, layers=2, length=96, cached_batch=batch).bfloat16()
    reference = copy.deepcopy(model).float()
    compiled = dtm.compile(model)
    with torch.no_grad():
        for position in range(60, 68):
            inputs = torch.randint(sizes.words, (batch, 1)), torch.tensor([position])
            for weight in (*reference.parameters(), *model.parameters()):
                weight.neg_()
            assert_near(compiled(*inputs), reference(*inputs))
