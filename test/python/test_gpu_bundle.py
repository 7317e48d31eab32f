"""The GPU bundle's own script, on the test double for CUDA."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import build
import pytest
import torch

import cuda_double
from dtensor_mlir.execution import devices, native
from dtensor_mlir.execution.instance import Instance

HERE = Path(__file__).parent
CASES = ["collectives-1", "collectives-2", "mlp-symbolic-2", "torch-llama-f32-2"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    build.build(folder, CASES, ["--device-code=llvm"])
    return folder


def check(bundle, *cases, gpus=2, **settings):
    settings = os.environ | cuda_double.environment() | settings
    settings |= {"CUDA_DOUBLE_DEVICES": str(gpus), "OMP_NUM_THREADS": "1"}
    wrapper = HERE / "bundle_rank_on_double.py"
    command = [sys.executable, "check.py", "--torch-rank", wrapper, "--cases", *cases]
    run = subprocess.run(command, cwd=bundle, env=settings, capture_output=True, text=True)
    results = json.loads((bundle / "results.json").read_text())
    assert run.returncode == bool(results["failed"]), run.stdout + run.stderr
    return results


def outcomes(results):
    return {(c["case"], c["check"], c["transport"]): c.get("problem") for c in results["checks"]}


def test_every_check_passes_with_a_gpu_for_each_rank(bundle):
    results = check(bundle, *CASES)
    kinds = ("launch", "replay", "caller's capture")
    expected = {(case, kind, "NCCL"): None for case in CASES[:3] for kind in kinds}
    expected |= {(CASES[3], kind, "NCCL"): None for kind in ("launch", "torch.cuda.graph")}
    assert expected.items() <= outcomes(results).items() and results["failed"] == 0
    assert results["machine"]["gpus"][0]["name"] == "test double, not a GPU"


def test_one_gpu_makes_each_of_nccls_calls(bundle):
    (step,) = json.loads((bundle / "cases.json").read_text())["collectives-1"]["steps"]
    program = Instance((bundle / step["program"]).read_bytes(), devices.of(torch.device("cpu")))
    calls = "AllReduce", "ReduceScatter", "AllGather", "AlltoAll", "Send", "Recv"
    assert program.manifest["mesh"] == [{"name": "tp", "size": 1}]
    assert {f"nccl{call}" for call in calls} <= set(program.manifest["imports"])


def test_ranks_share_a_single_gpu_and_the_experiment_may_fail(bundle):
    results = check(bundle, *CASES[1:3], gpus=1)
    *staged, experiment = outcomes(results).items()
    assert staged == [((case, "launch", "staged through the host"), None) for case in CASES[1:3]]
    assert "two ranks of a communicator use the same GPU" in experiment[1]
    assert results["failed"] == 0


def test_a_wrong_result_or_a_fault_is_reported_and_the_rest_still_run(bundle, tmp_path):
    broken = shutil.copytree(bundle, tmp_path / "bundle")
    cases = json.loads((broken / "cases.json").read_text())
    cases["collectives-2"]["steps"][0]["program"] = "check.py"
    cases["mlp-symbolic-2"]["tensors"]["gradient down.weight"]["files"][0] = "zeros"
    size = cases["mlp-symbolic-2"]["tensors"]["gradient down.weight"]["bytes"][0]
    (broken / "zeros").write_bytes(bytes(size))
    (broken / "cases.json").write_text(json.dumps(cases))
    found = outcomes(check(broken, *CASES[1:3]))
    assert "is not a compiled program" in found["collectives-2", "finish", "NCCL"]
    assert "rank 0: 'gradient down.weight' is off by" in found["mlp-symbolic-2", "launch", "NCCL"]


def test_a_machine_with_no_gpu_fails_with_the_reason(bundle):
    results = check(bundle, CASES[0], DTENSOR_CUDA_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="")
    assert "cudaGetDeviceCount failed" in results["checks"][0]["problem"]


@pytest.mark.parametrize("name", ["libDTensorRuntime.so", "libnccl.so.2"])
def test_its_libraries_need_only_the_c_library_of_2021(name):
    command = ["llvm-readelf-22", "--dynamic", "-V", native.find(f"lib/gpu-bundle/{name}")]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"Shared library: \[(.*?)[.-]", listing))
    assert needed <= {"libc", "libm", "ld", "libDTensorRuntime"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 35


def test_every_function_of_the_double_is_in_the_real_libraries(bundle):
    """So whatever runs on the double, the runtime's own calls included, resolves there."""
    command = ["llvm-nm-22", "-DUj", native.find("lib/libCudaDouble.so")]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    names.remove("cudaDoubleCountCalls")
    assert {"cudaGraphLaunch", "cublasLtMatmul", "ncclCommAbort"} <= set(names)
    script = f"import plain_rank; list(map(plain_rank.find, {names}))"
    subprocess.run([sys.executable, "-S", "-c", script], cwd=bundle, check=True)
