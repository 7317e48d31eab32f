"""How a program grows with its model and its mesh, in counts; benchmarks/scaling.py times it."""

import re
import subprocess
from collections import Counter

import pytest
import torch

import dtensor_mlir as dtm
import scaling
from dtensor_mlir._runtime import native

pytestmark = pytest.mark.no_gpu

PIPELINES = {
    "cpu": "--dtensor-to-cpu=entry={}",
    "gpu": "--dtensor-to-gpu=entry={} chip=sm_90 device-code=llvm",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scaling")


@pytest.mark.parametrize(("target", "entry"), [("cpu", "backward"), ("gpu", "forward")])
def test_layers_share_their_kernels_and_ranks_their_code(target, entry, folder):
    def count(layers, ranks):
        graph = scaling.export(layers, ranks, folder)
        command = [native.find("bin/dtensor-opt"), graph, PIPELINES[target].format(entry)]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        kernels = set(re.findall(r"@(kernel_\d+)", text))
        if target == "gpu":
            # Only the manifest names them.
            (listed,) = re.findall(r"\\22kernels\\22:\[(.*?)\]", text)
            kernels = re.findall(r"\\22(\w+)\\22", listed)
        return len(kernels), Counter(re.findall(r"llvm\.call @(\w+?)(?:_\d+)?\(", text))

    (kernels, calls), (deep_kernels, deep_calls) = count(2, 8), count(4, 8)
    assert deep_kernels == kernels > 0
    assert calls.total() < deep_calls.total() <= 2.2 * calls.total()
    # On 8 ranks other layouts are the fastest, which take other calls.
    assert count(2, 1024)[1].total() <= 1.1 * count(2, 256)[1].total()


def test_tensors_that_every_layer_reads_keep_their_values():
    """Bufferization treats these apart, to stay linear."""

    def layers(x, table, cache):
        scale, rows = (table * 2).cos(), table[1:]
        for layer in range(101):
            x = (x * scale[layer % 5] + rows[layer % 4]).softmax(-1)
            if layer % 25 == 0:
                cache[layer // 25] = x
        return x, scale

    x, table, caches = torch.randn(6), torch.randn(5, 6), [torch.zeros(5, 6) for _ in range(2)]
    ours, theirs = dtm.compile(layers)(x, table, caches[0]), layers(x, table, caches[1])
    torch.testing.assert_close((ours, caches[0]), (theirs, caches[1]))
