"""`make test-gpu` and `make gpu-bundle`, as far as they go with no GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from dtensor_mlir._runtime import native
from gpu import alone

pytestmark = pytest.mark.cpu_only

HERE = Path(__file__).parents[1]


def run(*command, folder=None, **settings):
    """With no GPU, and with nothing that leads to this checkout."""
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DTENSOR_MLIR_BUILD")}
    settings = kept | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable} | settings
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_with_no_gpu_the_tests_say_so_and_fail():
    status, output = run(sys.executable, HERE / "gpu_suite.py")
    assert status == 1 and "these tests need a GPU" in output


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The archive of `make gpu-bundle`, unpacked."""
    archive, folder = native.find("gpu-bundle.tar.xz"), tmp_path_factory.mktemp("far away")
    assert archive.stat().st_size < 50_000_000
    with tarfile.open(archive) as tar:
        subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
        return folder / tar.next().name


@pytest.mark.long
def test_the_bundle_needs_only_common_libraries(bundle):
    binaries = [*bundle.glob("build/bin/*"), *bundle.glob("build/lib/*.so")]
    libraries = "Runtime", "Python.abi3", "Cub", "Cudnn", "Cutlass"
    wanted = {"dtensor-compile", *(f"libDTensor{name}.so" for name in libraries)}
    assert wanted <= {each.name for each in binaries}
    _, listing = run("llvm-readelf-22", "--dynamic", "-V", *binaries)
    needed = set(re.findall(r"Shared library: \[(?:lib)?(.*?)[.-]", listing))
    assert needed <= {"c", "m", "ld", "stdc++", "gcc_s", "z", "zstd", "DTensorRuntime"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 36


@pytest.mark.long
def test_the_bundle_runs_its_tests_with_gnus_linker(bundle):
    chosen = "-k", "test_every_kind_of_partial or test_a_cache_is_updated_as_pytorch_would"
    command = bundle / "test-gpu", "--device=cpu", *chosen
    status, output = run(*command, folder=bundle.parent, DTENSOR_LINKER=shutil.which("ld"))
    assert status == 0 and re.search(r"NO GPU.* (\d+) passed and 0 failed, of \1 tests", output)


@pytest.mark.long
def test_a_failure_counts_and_a_hang_ends_when_the_time_is_up(bundle):
    tests = (
        "def test_fails():\n    assert False\n\n\ndef test_hangs():\n    input_that_never_comes()"
    )
    file = bundle / "test/python/test_trouble.py"
    file.write_text(f"from signal import pause as input_that_never_comes\n\n\n{tests}\n")
    others = [f"--ignore={each}" for each in file.parent.rglob("test_*.py") if each != file]
    status, output = run(bundle / "test-gpu", "--device=cpu", "--seconds=30", *others)
    file.unlink()
    assert status == 1 and "0 passed and 1 failed, of 2 tests" in output
    assert re.search("the time is up, in .*test_hangs", output)


@pytest.mark.long
def test_the_bundle_runs_its_benchmark(bundle):
    chosen = "--only", "train/8", "--systems", "dtensor-mlir", "estimate"
    status, output = run(bundle / "bench-gpu", "--device=cpu", *chosen, folder=bundle.parent)
    assert status == 0, output
    figures = json.loads((bundle.parent / "bench-gpu.json").read_text())["workloads"]["train/8"]
    assert figures["dtensor-mlir"]["error"] < 0.03 and figures["estimate"]["seconds"] > 0.0197
    assert (bundle / "build" / alone.NCCL).is_file()
