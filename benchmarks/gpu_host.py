"""Times our own host code in a decoding call, on the test double with every launch skipped.

No driver runs, so its time is an estimate from the number of launches.
See docs/reference/performance.md.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import dtensor_mlir as dtm
from decoder import decoder_plan
from dtensor_mlir._runtime import devices
from gpu.workloads import transformers_model
from language_model import LanguageModel, Sizes

LAYERS, CALLS = 32, 200
# The host's work does not depend on the widths.
SIZES = Sizes(width=64, hidden=128, heads=4, kv_heads=2, head_size=16, words=256)
# Generous guesses at the seconds that NVIDIA's libraries take for each.
LAUNCH_SECONDS = {
    "cudaGraphLaunch": 10e-6,
    "cudaGraphExecKernelNodeSetParams": 2e-6,
    "cudaLaunchKernel": 3e-6,
    "cublasLtMatmul": 8e-6,
    "cudnnBackendExecute": 15e-6,
}


def _start_double() -> Any:
    os.environ["CUDA_DOUBLE_IDLE"] = "1"
    sys.path.append(str(Path(__file__).parents[1] / "test/python/helpers"))
    double = __import__("cuda_double")
    double.select(True)
    aligned = double.DoubleGpu.empty

    def empty(device: devices.Gpu, shape: Any, dtype: torch.dtype) -> Any:
        """Only a workspace needs more alignment than the host's allocator gives."""
        return (aligned if dtype == torch.uint8 else devices.Gpu.empty)(device, shape, dtype)

    # The tests' checks of memory would be timed too.
    double.DoubleGpu.empty, double.DoubleGpu._enqueue = empty, devices.Gpu._enqueue
    double.Instance.run = double._run.__defaults__[0]
    return double


def _plain(mesh: DeviceMesh) -> Callable[[], object]:
    model = LanguageModel(SIZES, LAYERS, length=1024, cached_batch=1).bfloat16()
    dtm.parallelize_module(model, mesh, decoder_plan())
    return lambda: model(torch.tensor([[3]]), torch.tensor([512]))


def _hugging_face(mesh: DeviceMesh, is_static: bool) -> Callable[[], object]:
    import transformers

    library: Any = transformers
    model, _ = transformers_model("LlamaForCausalLM", SIZES, LAYERS, (1, 1), small=False)
    config = model.eval().config
    dtm.parallelize_module(model, mesh, dtm.transformers_plan(model))
    cache = library.StaticCache(config, 1024) if is_static else library.DynamicCache(config=config)
    model(torch.zeros(1, 300, dtype=torch.int64), past_key_values=cache)
    return lambda: model(torch.tensor([[3]]), past_key_values=cache)


def _measure(step: Callable[[], object], double: Any) -> list[str]:
    for _ in range(30):
        step()
    before, seconds, results = {name: double.count_calls(name) for name in LAUNCH_SECONDS}, [], []
    for _ in range(CALLS):
        start = time.perf_counter()
        results.append(step())  # They stay alive, so each call has new addresses.
        seconds.append(time.perf_counter() - start)
    launches = {name: (double.count_calls(name) - before[name]) / CALLS for name in before}
    ours = statistics.median(seconds)
    driver = sum(count * LAUNCH_SECONDS[name] for name, count in launches.items())
    graphs = launches.pop("cudaGraphLaunch")
    updates = launches.pop("cudaGraphExecKernelNodeSetParams")
    counts = [f"{count:.0f}" for count in (graphs, updates, sum(launches.values()))]
    return [f"{ours * 1e3:.2f}", *counts, f"{(ours + driver) * 1e3:.2f}"]


def main() -> None:
    double = _start_double()
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("tp",))
    with torch.no_grad():
        rows = [
            ["decode", *_measure(_plain(mesh), double)],
            ["transformers, static cache", *_measure(_hugging_face(mesh, True), double)],
            ["transformers, growing cache", *_measure(_hugging_face(mesh, False), double)],
        ]
    counts = "graphs", "node updates", "other launches"
    headers = [f"{LAYERS} layers", "ours, ms", *counts, "estimate in all, ms"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
