"""Training steps through NVIDIA's own assembler and libraries. Nothing here runs a kernel."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dtensor_mlir as dtm
from dtensor_mlir._runtime import native

pytestmark = pytest.mark.no_gpu

ROOT = Path(__file__).parents[3]
CHIPS = "sm_80", "sm_90", "sm_100"
# Wide enough for vector kernels, and for thread groups that span warps.
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 256,
    "vocab_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def output_of(*command, **options):
    run = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert run.returncode == 0, run.stderr
    return run.stdout + run.stderr


def assert_no_spills(program):
    toolkit = os.environ.get("CUDA_ROOT") or output_of(ROOT / "scripts/install-cuda.sh").split()[0]
    code = ctypes.c_char.in_dll(ctypes.CDLL(str(program)), "dtensor_device_code")
    ptx = program.with_suffix(".ptx")
    ptx.write_bytes(ctypes.string_at(ctypes.addressof(code)))
    kernels = re.findall(r"\.entry (\w+)", ptx.read_text())
    assert kernels
    for chip in CHIPS:
        log = output_of(f"{toolkit}/bin/ptxas", "-v", "-arch", chip, ptx, "-o", f"{ptx}.cubin")
        spills = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log)
        assert {name: int(size) for name, size in spills if name in kernels or int(size)} == (
            dict.fromkeys(kernels, 0)
        ), chip


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_training_step_has_no_spills_and_all_its_calls_resolve(tmp_path, family):
    import transformers

    config = getattr(transformers, f"{family}Config")(**SIZES)
    with torch.device("meta"):
        model = getattr(transformers, f"{family}ForCausalLM")(config).bfloat16()
        ids = torch.zeros(2, 128, dtype=torch.int64)
    plan, graph = dtm.transformers_plan(model), tmp_path / "graph.mlir"
    dtm.export(model, (ids,), {"labels": ids}, mesh={"tp": 2}, plan=plan, backward=True).save(graph)

    real = {name: value for name, value in os.environ.items() if "DTENSOR_CUDA" not in name}
    for entry in ("forward", "backward"):
        program = tmp_path / f"{entry}.so"
        flags = "--target=gpu", "--device-code=ptx", f"--entry={entry}"
        output_of(native.find("bin/dtensor-compile"), graph, *flags, "-o", program)
        assert_no_spills(program)
        resolved = output_of(native.find("bin/dtensor-run"), "--resolve", program, env=real)
        libraries = dict(re.findall(r"(\w+) => .*/lib(\w+)\.so", resolved))
        assert libraries["cudaEventRecord"] == "cudart"
        assert libraries["dtensorMatmul"] == "cublasLt"
        assert {library for name, library in libraries.items() if "nccl" in name} == {"nccl"}
        assert "dtensorFallback" not in libraries and "double" not in resolved.lower()


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("symbolic", [[], ["x.0", "x.1"]], ids=["static", "symbolic"])
def test_single_ops_have_no_spills_and_their_calls_resolve(tmp_path, dtype, symbolic):
    def ops(x, image, weight):
        rows = x, x[:2], x[:, :2048], x[:1, :20_000]
        return (
            [(y.sort(), y.cumsum(1), y.max(1), y.softmax(1)) for y in rows],
            [y.topk(k) for y in rows[:2] for k in (1, 50, 2048)],
            (x.cumsum(0), x.T.contiguous(), torch.conv2d(image, weight)),
        )

    x, image = torch.empty(512, 65536, dtype=dtype, device="meta"), torch.empty(2, 8, 32, 32)
    graph, program = tmp_path / "graph.mlir", tmp_path / "forward.so"
    arguments = x, image, torch.empty(8, 8, 3, 3)
    dtm.export(ops, arguments, mesh={"tp": 1}, symbolic=symbolic).save(graph)
    flags = "--target=gpu", "--device-code=ptx"
    output_of(native.find("bin/dtensor-compile"), graph, *flags, "-o", program)
    assert_no_spills(program)
    real = {name: value for name, value in os.environ.items() if "DTENSOR_CUDA" not in name}
    resolved = output_of(native.find("bin/dtensor-run"), "--resolve", program, env=real)
    libraries = dict(re.findall(r"(\w+) => .*/lib(\w+)\.so", resolved))
    assert libraries["dtensorRadixSort"] == "DTensorCub"
    assert libraries["dtensorConvolution"] == "cudnn"


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "batch"),
    [("Llama", 1), ("Qwen3", 8), ("Gemma3Text", 16), ("GPT2", 9), ("Qwen3Moe", 8), ("Mixtral", 16)],
)
@pytest.mark.parametrize("ranks", [1, 8])
def test_skinny_matmuls_have_no_spills(tmp_path, family, batch, ranks):
    import transformers

    # At these widths a block has all its 16 warps, which leaves a thread the fewest registers.
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 7168}
    sizes["num_key_value_heads"] = 8
    config = getattr(transformers, f"{family}Config")(**SIZES | sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
        ids = torch.zeros(batch, 1, dtype=torch.int64)
    graph, program = tmp_path / "graph.mlir", tmp_path / "program.so"
    # On several ranks these kernels also carry the all-reduces.
    plan = dtm.transformers_plan(model)
    dtm.export(model, (ids,), mesh={"tp": ranks}, plan=plan).save(graph)
    flags = "--target=gpu", "--device-code=ptx"
    output_of(native.find("bin/dtensor-compile"), graph, *flags, "-o", program)
    assert_no_spills(program)
    ptx = program.with_suffix(".ptx").read_text()
    assert "mma.sync" in ptx and ("_after_all_reduce" in ptx) == (ranks > 1)


@pytest.mark.long
def test_the_kernel_of_decoding_experts_has_no_spills(tmp_path):
    def experts(x, w, offs):
        return torch._grouped_mm(torch._grouped_mm(x, w.mT, offs), w, offs)

    with torch.device("meta"):
        args = torch.empty(64, 4096).bfloat16(), torch.empty(128, 1536, 4096).bfloat16()
        args += (torch.empty(128, dtype=torch.int32),)
    graph, program = tmp_path / "graph.mlir", tmp_path / "forward.so"
    dtm.export(experts, args, mesh={"tp": 1}).save(graph)
    flags = "--target=gpu", "--device-code=ptx"
    output_of(native.find("bin/dtensor-compile"), graph, *flags, "-o", program)
    assert_no_spills(program)
    assert ".entry grouped_matmul_bf16x8" in program.with_suffix(".ptx").read_text()


def test_every_function_of_the_double_is_in_the_real_libraries():
    """Then every call that works on the double also resolves in NVIDIA's libraries."""
    names = output_of("llvm-nm-22", "-DUj", native.find("lib/libCudaDouble.so")).split()
    names = [name for name in names if not re.search("Double|dtensor", name)]
    assert {"cudaGraphLaunch", "cublasLtMatmul", "ncclCommAbort"} <= set(names)
    script = (
        "import ctypes, sys; find = ctypes.CDLL(sys.argv[1]).dtensorFindCudaFunction; "
        "found = ctypes.byref(ctypes.c_void_p()); "
        "print([name for name in sys.argv[2:] if find(name.encode(), found)])"
    )
    real = {name: value for name, value in os.environ.items() if "DTENSOR_CUDA" not in name}
    runtime = native.find("lib/libDTensorRuntime.so")
    assert output_of(sys.executable, "-S", "-c", script, runtime, *names, env=real) == "[]\n"
