"""Hand-written graphs with loops, branches, TOSA and constant weights, against PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cuda_double
from command_line import empty_folder, run_graph  # noqa: F401
from dtensor_mlir._runtime.native import find
from other_graphs import replaying
from other_graphs.random_control_flow import Graph

pytestmark = pytest.mark.no_gpu

GRAPHS = Path(replaying.__file__).parent
variation = pytest.mark.variation


def floats(dtype=torch.float32, **shapes):
    torch.manual_seed(0)
    return {name: (torch.randn(shape) / 2).to(dtype) for name, shape in shapes.items()}


@pytest.fixture(params=["cpu", pytest.param("double", marks=variation)])
def flags(request, monkeypatch):
    if request.param == "cpu":
        return []
    for name, value in (cuda_double.environment() | {"DTENSOR_CUDA_PEER_ROUNDS": "8"}).items():
        monkeypatch.setenv(name, value)
    return ["--target=gpu", "--device-code=llvm"]


@pytest.fixture
def check(flags):
    """Runs the graph that has a function's name, and compares it with that function."""

    def check(function, inputs, **tolerances):
        results = run_graph(*flags, graph=GRAPHS / f"{function.__name__}.mlir", **inputs)
        expected = {str(index): each for index, each in enumerate(function(**inputs))}
        torch.testing.assert_close(results, expected, **tolerances)

    return check


def layers(x, up, down):
    for first, second in zip(up, down, strict=True):
        x = x + (x @ first).tanh() @ second
    return [x]


def test_a_loop_repeats_a_planned_layer(check):
    check(layers, floats(x=(3, 6), up=(4, 6, 9), down=(4, 9, 6)))


def halving(x):
    count = 0
    while x.square().sum() >= 1:
        x, count = x / 2, count + 1
    return x, torch.tensor(count, dtype=torch.int32)


@pytest.mark.parametrize("scale", [100, pytest.param(0.01, marks=variation)])
def test_the_data_decides_how_often_a_loop_runs(check, scale):
    check(halving, {"x": floats(x=(7, 4))["x"] * scale})


def nested(a, b, count):
    p, q, total, rows = a, b, torch.zeros(5, 5), torch.zeros(6, 5)
    for i in range(count):
        first, second = (p, q) if i % 2 == 0 else (q, (p @ q).tanh())
        for _ in range(i if i % 2 == 0 else 0):
            first = first.cos()
        rows[i] = p[1]
        p, q, total = first, p, total + a @ second
    return p, q, total, rows


@variation
def test_loops_and_branches_nest(check):
    check(nested, floats(a=(5, 5), b=(5, 5)) | {"count": torch.tensor(5)})


@variation
def test_a_loop_that_runs_past_a_tensor_fails(check):
    with pytest.raises(RuntimeError, match="the offset of a slice is out of range"):
        check(nested, floats(a=(5, 5), b=(5, 5)) | {"count": torch.tensor(7)})


def guarded(x):
    return [x[:4] if len(x) >= 3 else F.pad(x, (0, 0, 0, 4 - len(x)))]


@variation
def test_only_the_side_that_is_taken_must_fit_the_sizes(check):
    for length in 2, 9:
        check(guarded, floats(x=(length, 3)))
    with pytest.raises(RuntimeError, match="a slice is out of range"):
        check(guarded, floats(x=(3, 3)))


def attention(x, queries, outs, keys, flag):
    for query, out in zip(queries, outs, strict=True) if flag else ():
        heads = (x @ query).view(1, 2, 1, 16)
        x = x + F.scaled_dot_product_attention(heads, keys, keys).view(1, 32) @ out
    return [x]


@variation
def test_a_branch_holds_a_loop_of_decoding_layers(check):
    stack = 2, 32, 32
    inputs = floats(torch.bfloat16, x=(1, 32), queries=stack, outs=stack, keys=(1, 2, 8, 16))
    check(attention, inputs | {"flag": torch.tensor(True)}, atol=3e-2, rtol=3e-2)


def tosa(images, filter, w, count):
    bias = torch.tensor([0.5, -0.5, 0.25])
    h = F.conv2d(images.permute(0, 3, 1, 2), filter.permute(0, 3, 1, 2), bias, padding=1)
    h = F.max_pool2d(h, 2).permute(0, 2, 3, 1).reshape(1, 4, 12)
    for _ in range(count):
        h = (h @ w).tanh()
    return [h - h.sum(2, keepdim=True) if count > 2 else h.sigmoid()]


@variation
@pytest.mark.parametrize("count", [1, 3])
def test_tosa_runs_with_its_control_flow(check, count):
    inputs = floats(images=(4, 4, 4, 2), filter=(3, 3, 3, 2), w=(1, 12, 12))
    check(tosa, inputs | {"count": torch.tensor(count, dtype=torch.int32)})


def constants(x):
    def weight(k, *shape):
        return (torch.arange(torch.Size(shape).numel()).view(shape) * k % 7 - 3) / 4

    return [x + (x @ weight(1, 3, 5) + weight(2, 2, 5)) @ weight(3, 2, 5, 3).sum(0)]


def test_each_rank_computes_on_its_shards_of_the_constants(check):
    check(constants, floats(x=(2, 3)))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=variation if n < 3 else pytest.mark.long) for n in range(60)]
)
def test_random_nests_give_numpys_results(flags, seed):
    graph = Graph(seed)
    Path("graph.mlir").write_text(graph.text())
    inputs, expected = (
        {name: torch.from_numpy(each) for name, each in side.items()} for side in graph.example()
    )
    torch.testing.assert_close(run_graph(*flags, "--tolerance=1e-7", **inputs), expected)


def enqueue_often(function, *inputs):
    """The number of replays of the unsharded graph, and why it cannot be captured."""
    graph, expected = GRAPHS / f"{function.__name__}.mlir", function(*inputs)
    flags = "--unsharded", "--target=gpu", "--device-code=llvm", "-o", "a.so"
    subprocess.run([find("bin/dtensor-compile"), graph, *flags], check=True)
    np.savez("buffers.npz", *inputs, *map(torch.zeros_like, expected))
    runtime = find("lib/libDTensorRuntime.so")
    printed = subprocess.check_output(
        [sys.executable, replaying.__file__, runtime, "./a.so", "buffers.npz"],
        env=os.environ | cuda_double.environment(),
    )
    results = list(map(torch.from_numpy, np.load("buffers.npz").values()))[len(inputs) :]
    torch.testing.assert_close(results, list(expected))
    return json.loads(printed)


@variation
def test_a_loop_of_known_length_is_replayed_and_captured():
    replays, refusal = enqueue_often(constants, floats(x=(2, 3))["x"])
    assert replays > 0
    assert refusal is None


@variation
def test_a_loop_on_data_is_neither_replayed_nor_captured():
    replays, refusal = enqueue_often(halving, floats(x=(7, 4))["x"])
    assert replays == 0
    assert "a loop or a branch in it depends on a tensor" in refusal
