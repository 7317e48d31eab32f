"""The compiler engineer's path: cmake --install, and then docs/guides/embedding.md."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from places import ROOT, checkout, example, hiding, run, toolchains

# The matmul of layer.h's x and w, computed on one device.
EXPECTED = [sum((i + k) * (k - j) for k in range(8)) for i in range(2) for j in range(3)]


@pytest.fixture
def follow(prefix):
    """Runs a block of the page, beside a copy of the examples and with no checkout."""
    shutil.copytree(ROOT / "examples", "examples")
    toolkit = run(ROOT / "scripts/install-cuda.sh").splitlines()[-1]
    folders = prefix / "bin", Path(sys.executable).parent, os.environ["PATH"]
    settings = {"PREFIX": str(prefix), "PATH": os.pathsep.join(map(str, folders))}
    settings |= {"CUDA_ROOT": toolkit}

    def follow(containing, without=()):
        shell = "sh", "-ec", example("guides/embedding.md", "sh", containing)
        return run(*hiding([*checkout(), *without]), *shell, env=os.environ | settings, timeout=900)

    return follow


def has_expected_result(output):
    lines = {f"rank {rank}: {' '.join(map(str, EXPECTED))}" for rank in range(2)}
    return lines <= set(output.splitlines())


def test_the_tree_names_neither_the_checkout_nor_its_first_place(prefix):
    binaries = [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]
    texts = [path.read_text() for path in prefix.glob("lib/cmake/DTensor/*")]
    for text in [run("llvm-readelf-22", "--dynamic", *binaries), *texts]:
        assert str(ROOT) not in text and str(prefix.parent / "first") not in text


def test_the_plugin_loads_in_a_stock_mlir_opt(follow):
    assert "collective.all_reduce" in follow("mlir-opt-22")


def test_a_tool_of_ones_own_shards_an_op_of_its_own(follow):
    assert "Passed: 2" in follow("examples/custom-op")


def test_c_runs_a_program_on_the_cpu_and_on_the_double(follow, prefix):
    follow("dtensor-compile examples/c-runtime")
    llvm = [path for path in toolchains() if "cuda" not in path.name]
    assert has_expected_result(follow("layer-cpu", without=llvm))

    flags = "--target=gpu", "--device-code=llvm"
    run(prefix / "bin/dtensor-compile", "examples/c-runtime/layer.mlir", *flags, "-o", "gpu.so")
    settings = os.environ | {"LD_LIBRARY_PATH": str(ROOT / "build/lib/cuda-double")}
    settings["DTENSOR_CUDA_PEER_ROUNDS"] = "8"
    command = "layer/layer-gpu", "./gpu.so", uuid.uuid4().hex
    with subprocess.Popen([*command, "1"], stdout=subprocess.PIPE, text=True, env=settings) as peer:
        output = run(*command, "0", env=settings, timeout=300) + peer.communicate(timeout=300)[0]
    assert peer.returncode == 0 and has_expected_result(output)
