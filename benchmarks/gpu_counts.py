"""Compiles a training step of Llama-3-8B for 8 GPUs, and counts what the programs hold.

It needs no GPU and no weights, and it times nothing. A layer's figures are the difference that the
last layer makes.

    python benchmarks/gpu_counts.py [--layers 32] [--tokens 8192] [--chip sm_80,sm_90,sm_100]
"""

import argparse
import ctypes
import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor_mlir as dtm
from dtensor_mlir.execution import native

LLAMA_3_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "use_cache": False,
}
RANKS = 8
CALLS = {
    "cudaLaunchKernel": "kernel launches",
    "cublasLtMatmul": "cuBLASLt products",
    "dtensorAttention": "attention calls",
    "dtensorFallback": "fallbacks",
}
PHASES = "forward", "backward"


def export_step(layers: int, tokens: int) -> dtm.Exported:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_3_8B, num_hidden_layers=layers))
        ids = torch.zeros(1, tokens, dtype=torch.int64)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    plan = dtm.transformers_plan(model)
    return dtm.export(model, (ids,), {"labels": ids}, mesh={"tp": RANKS}, plan=plan, backward=True)


def count(program: Path) -> Counter[str]:
    text = ctypes.c_char.in_dll(ctypes.CDLL(str(program)), "dtensor_manifest")
    manifest = json.loads(ctypes.string_at(ctypes.addressof(text)))
    counts = Counter({"distinct kernels": len(manifest["kernels"])})
    counts.update(dict.fromkeys(CALLS.values(), 0))
    counts.update(CALLS[site["what"]] for site in manifest["sites"] if site["what"] in CALLS)
    counts.update(collective["kind"] for collective in manifest["collectives"])
    counts["MiB of collectives"] = sum(each["bytes"] for each in manifest["collectives"]) >> 20
    counts["MiB of workspace"] = manifest["workspace_bytes"] >> 20
    return counts


def count_step(layers: int, tokens: int, *flags: str) -> dict[str, Counter[str]]:
    """The counts of each phase, compiled with `flags`."""
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.mlir")
        export_step(layers, tokens).save(graph)
        compiler = [str(native.find("bin/dtensor-compile")), str(graph), "--target=gpu", *flags]
        for phase in PHASES:
            subprocess.run([*compiler, f"--entry={phase}", "-o", f"{folder}/{phase}"], check=True)
        return {phase: count(Path(folder, phase)) for phase in PHASES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--chip", default="sm_80,sm_90,sm_100")
    options = parser.parse_args()
    if options.layers < 2 or options.tokens < 1:
        parser.error("there must be at least two layers and one token")
    whole = count_step(options.layers, options.tokens, f"--chip={options.chip}")
    fewer = count_step(options.layers - 1, options.tokens, "--device-code=llvm")

    print("| | A layer, forward | A layer, backward | In all, forward | In all, backward |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in dict.fromkeys(name for phase in PHASES for name in whole[phase]):
        row = [whole[phase][name] - fewer[phase][name] for phase in PHASES]
        row += [whole[phase][name] for phase in PHASES]
        print(f"| {name} | {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
