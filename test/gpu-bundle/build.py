"""Writes the GPU bundle: compiled programs, expected results, and the script that checks them."""

import argparse
import hashlib
import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template
from typing import Any

import torch
from cases import CASES, DTYPES, Case, Collectives, CommunicatorOfOne, piece_of
from seals import resealed
from torch.distributed.tensor import Replicate, Shard

import dtensor_mlir as dtm
import dtensor_mlir_tools
from dtensor_mlir import layouts
from dtensor_mlir.execution import devices, native
from dtensor_mlir.execution.instance import Instance

HERE = Path(__file__).parent
MAX_BYTES = 40_000_000
SCRIPTS = ("check.py", "cases.py", "plain_rank.py", "torch_rank.py", "reporting.py")
# The call path, which needs neither the compiler nor PyTorch's private APIs for tracing.
MODULES = ("native.py", "devices.py", "instance.py", "attention")
# Of an error's root mean square, relative to the tensor's.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def export(case: Case) -> str:
    if case.model is CommunicatorOfOne:
        return (HERE / "communicator_of_one.mlir").read_text()
    if case.model is Collectives:
        n = case.ranks
        return Template((HERE / "collectives.mlir").read_text()).substitute(
            ranks=n,
            rows=n * n,
            elements=48 * n,
            sources=[(rank + 1) % n for rank in range(n)],
        )

    def style(entry: str | dict[str, int]) -> Any:
        if isinstance(entry, str):
            return {"colwise": dtm.ColwiseParallel, "rowwise": dtm.RowwiseParallel}[entry]()
        shards = {name: Shard(dim) for name, dim in entry.items()}
        return dtm.Boundary(shards, outputs=dtm.Leaf(wanted=Replicate(), local=True))

    model, inputs = case.make(torch.device("meta"))
    plan = {path: style(entry) for path, entry in case.plan.items()}
    options: dict[str, Any] = {"backward": case.backward, "symbolic": case.symbolic}
    with torch.set_grad_enabled(case.backward):
        graph = dtm.export(
            model, (*inputs.values(),), mesh={"tp": case.ranks}, plan=plan.get("", plan), **options
        )
    return str(graph)


def compile_program(graph: str, case: Case, entry: str, flags: Sequence[str]) -> bytes:
    options = ["--target=gpu", f"--entry={entry}", *flags]
    options += ["--decompose-attention"] * (not case.in_torch)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, f"{case.name}.mlir"), Path(folder, "program.so")
        source.write_text(graph)
        tool = native.find("bin/dtensor-compile")
        subprocess.run([tool, source, *options, "-o", program], check=True)
        binary = program.read_bytes()
    if case.model is CommunicatorOfOne:
        return resealed(binary.replace(b'"name":"tp","size":3', b'"name":"tp","size":1'))
    return binary


def buffer_names(manifest: dict[str, Any], forward: dict[str, Any]) -> Iterator[str]:
    """A backward program finds the forward's tensors under the same names."""
    arguments = [record["name"] for record in forward["arguments"]]
    for record in manifest["arguments"]:
        if "saved" in record:
            yield f"result {record['saved']}"
        elif "tangent_of" in record:
            yield f"tangent {record['tangent_of']}"
        else:
            yield arguments[record["primal"]] if "primal" in record else record["name"]
    for index, record in enumerate(manifest["results"]):
        of = record.get("gradient_of")
        yield f"result {index}" if of is None else f"gradient {arguments[of]}"


def store(folder: Path, data: bytes, suffix: str) -> str:
    """Ranks and cases share equal files."""
    name = f"data/{hashlib.sha256(data).hexdigest()[:16]}{suffix}"
    (folder / name).write_bytes(data)
    return name


def describe(case: Case, binaries: Sequence[bytes], folder: Path) -> dict[str, Any]:
    cpu = torch.device("cpu")
    programs = [Instance(binary, devices.of(cpu)) for binary in binaries]
    forward, mesh = programs[0].manifest, layouts.Mesh.of({"tp": case.ranks})
    if fallbacks := [name for program in programs for name in program.manifest["fallbacks"]]:
        raise dtm.Error(f"{case.name} would need PyTorch for {fallbacks}")
    sizes = [size["typical"] for size in forward.get("sizes", [])]
    values = {} if case.in_torch else case.evaluate(*case.make(cpu))
    steps, tensors = [], {}
    for binary, program in zip(binaries, programs, strict=True):
        manifest, names = program.manifest, list(buffer_names(program.manifest, forward))
        steps.append({"program": store(folder, binary, ".so"), "buffers": names})
        records = manifest["arguments"] + manifest["results"]
        for index, (name, record) in enumerate(zip(names, records, strict=True)):
            if name in tensors:
                continue
            layout = tuple(layouts.Place(**place) for place in record["placements"])
            shape = program.shapes(sizes)[index]
            tensors[name] = entry = {key: record[key] for key in ("dtype", "placements")}
            entry["is_given"] = index < len(manifest["arguments"])
            entry["bytes"] = [
                math.prod(layouts.piece_shape(shape, layout or mesh.replicated(), mesh, at))
                * DTYPES[record["dtype"]].itemsize
                for at in mesh.coordinates()
            ]
            if name in values:
                pieces = (piece_of(values[name], record, case.ranks, r) for r in range(case.ranks))
                entry["files"] = [store(folder, to_bytes(piece), ".bin") for piece in pieces]
    if missing := [name for name in values if name not in tensors]:
        raise dtm.Error(f"the programs of {case.name} lack {missing}")
    return {
        **{"ranks": case.ranks, "in_torch": case.in_torch, "tolerance": TOLERANCES[case.dtype]},
        **{"sizes": sizes, "steps": steps, "tensors": tensors},
    }


def to_bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.flatten().view(torch.uint8).numpy().tobytes())


def copy_code(folder: Path) -> None:
    for name in SCRIPTS:
        shutil.copy(HERE / name, folder)
    for library, place in (("libDTensorRuntime.so", "lib"), ("libnccl.so.2", "lib/staged")):
        (folder / place).mkdir()
        shutil.copy(native.find(f"lib/gpu-bundle/{library}"), folder / place)
    shutil.copy(dtensor_mlir_tools.__file__, folder / "dtensor_mlir_tools.py")
    package, source = folder / "dtensor_mlir", Path(native.__file__).parent
    (package / "execution").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "errors.py").write_text("class Error(RuntimeError):\n    pass\n")
    for name in ("__init__.py", *MODULES):
        if (source / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source / name, package / "execution" / name, ignore=ignore)
        else:
            shutil.copy(source / name, package / "execution")


def build(folder: Path, names: Sequence[str], flags: Sequence[str]) -> int:
    """Gives the bundle's size."""
    if (folder / "check.py").exists() and (folder / "dtensor_mlir").exists():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise dtm.Error(f"{folder} is neither empty nor an earlier bundle")
    (folder / "data").mkdir(parents=True)
    copy_code(folder)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiling = {}
        for case in (CASES[name] for name in names):
            graph, entries = export(case), ["forward", "backward"][: 1 + case.backward]
            compiling[case.name] = [
                pool.submit(compile_program, graph, case, entry, flags) for entry in entries
            ]
        index = {
            name: describe(CASES[name], [future.result() for future in futures], folder)
            for name, futures in compiling.items()
        }
    (folder / "cases.json").write_text(json.dumps(index))
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MAX_BYTES:
        raise dtm.Error(f"the bundle has {size} bytes, and may have {MAX_BYTES}")
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--device-code", default="fatbin", help="llvm, for the test double")
    options = parser.parse_args()
    try:
        size = build(options.folder, options.cases, [f"--device-code={options.device_code}"])
    except (dtm.Error, subprocess.CalledProcessError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"Wrote {size / 1e6:.1f} MB; on a machine with a GPU, run {options.folder}/check.py")


if __name__ == "__main__":
    main()
