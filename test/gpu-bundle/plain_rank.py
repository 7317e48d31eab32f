"""One rank of the bundle's checks against stored results, with the standard library alone."""

import array
import contextlib
import ctypes
import functools
import json
import math
import struct
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from reporting import FOLDER, Job, Record, serve, verdict

from dtensor_mlir.errors import Error
from dtensor_mlir.execution import native

# Bytes on either side of each buffer, which must stay as they are.
MARGIN = 256
TO_DEVICE, TO_HOST, NON_BLOCKING, CAPABILITY_MAJOR, CAPABILITY_MINOR = 1, 2, 1, 75, 76
FORMATS = {"bool": "B", "i8": "b", "i16": "h", "i32": "i", "i64": "q"}
FORMATS |= {"f16": "e", "f32": "f", "f64": "d"}
TF32_TOLERANCE = 5e-3


@functools.cache
def find(name: str, result: Any = ctypes.c_int) -> Any:
    address = c_void_p()
    native.check(native.runtime().dtensorFindCudaFunction(name.encode(), address))
    return ctypes.cast(address, ctypes.CFUNCTYPE(result))


def cuda(name: str, *arguments: Any) -> None:
    if status := find(name)(*arguments):
        reason = find("cudaGetErrorString", ctypes.c_char_p)(status).decode()
        raise Error(f"{name} failed: {reason}")


def create(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    cuda(name, byref(handle), *arguments)
    return handle


def describe_machine() -> Record:
    def query(name: str, *arguments: int) -> int:
        value = ctypes.c_int()
        cuda(name, byref(value), *arguments)
        return value.value

    gpus = []
    for gpu in range(query("cudaGetDeviceCount")):
        properties = ctypes.create_string_buffer(1 << 14)  # The name comes first.
        cuda("cudaGetDeviceProperties", properties, gpu)
        chip = (
            query("cudaDeviceGetAttribute", a, gpu) for a in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        gpus.append({"name": properties.value.decode(), "chip": "sm_{}{}".format(*chip)})
    versions: Record = {"cuda": query("cudaRuntimeGetVersion")}
    try:
        versions["cublasLt"] = find("cublasLtGetVersion", c_size_t)()
        versions["nccl"] = query("ncclGetVersion")
    except Error as error:
        versions["problem"] = str(error)
    return {"gpus": gpus, "versions": versions}


def decode(data: bytes, dtype: str) -> Sequence[float]:
    if dtype == "bf16":
        return array.array(
            "f", array.array("I", (x << 16 for x in array.array("H", data))).tobytes()
        )
    return struct.unpack(f"{len(data) // struct.calcsize(FORMATS[dtype])}{FORMATS[dtype]}", data)


def measure(actual: bytes, expected: bytes, dtype: str) -> tuple[float, float]:
    if actual == expected:
        return 0, 0
    if "f" not in dtype:
        return math.inf, math.inf
    ours, theirs = decode(actual, dtype), decode(expected, dtype)
    scale = math.hypot(*theirs) / len(theirs) ** 0.5 or 1
    errors = [abs(a - b) / (abs(b) + scale) for a, b in zip(ours, theirs, strict=True)]
    return math.hypot(*errors) / len(errors) ** 0.5, max(errors)


class Run:
    """A case's programs and buffers on this rank."""

    def __init__(self, job: Job, world: c_void_p, case: Record) -> None:
        runtime, self.rank, self.case = native.runtime(), job.rank, case
        cuda("cudaSetDevice", job.gpu)
        self.stream = create("cudaStreamCreateWithPriority", NON_BLOCKING, 0)
        self.memory = {
            name: create("cudaMalloc", c_size_t(tensor["bytes"][job.rank] + 2 * MARGIN))
            for name, tensor in case["tensors"].items()
        }
        self.steps, sizes = [], (ctypes.c_int64 * len(case["sizes"]))(*case["sizes"])
        for step in case["steps"]:
            program, instance = c_void_p(), c_void_p()
            native.check(runtime.dtensorProgramLoad(bytes(FOLDER / step["program"]), program))
            native.check(runtime.dtensorInstanceCreate(program, world, instance))
            native.check(runtime.dtensorInstanceSetSizes(instance, sizes, len(sizes)))
            addresses = [(self.memory[name].value or 0) + MARGIN for name in step["buffers"]]
            self.steps.append((instance, (c_void_p * len(addresses))(*addresses)))
        self.workspace_bytes = max(runtime.dtensorInstanceWorkspaceBytes(i) for i, _ in self.steps)
        self.workspace = create("cudaMalloc", c_size_t(self.workspace_bytes))

    def copy(self, target: Any, source: Any, size: int, direction: int) -> None:
        cuda("cudaMemcpyAsync", target, source, c_size_t(size), direction, self.stream)
        cuda("cudaStreamSynchronize", self.stream)

    def stored(self, name: str) -> bytes:
        file: str = self.case["tensors"][name]["files"][self.rank]
        return (FOLDER / file).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        padded = data.center(len(data) + 2 * MARGIN, b"\xff")
        self.copy(self.memory[name], padded, len(padded), TO_DEVICE)

    def reset(self) -> None:
        for name, tensor in self.case["tensors"].items():
            unwritten = b"\xff" * tensor["bytes"][self.rank]
            self.write(name, self.stored(name) if tensor["is_given"] else unwritten)

    def enqueue(self, tf32: bool = False, replay: bool = False) -> None:
        launch = native.Launch(self.stream, self.workspace, self.workspace_bytes, tf32, replay)
        for instance, buffers in self.steps:
            status = native.runtime().dtensorInstanceEnqueue(
                instance, buffers, len(buffers), launch
            )
            native.check(status)

    def synchronize(self) -> None:
        native.check(native.runtime().dtensorInstanceSynchronize(self.steps[0][0], self.stream))

    def compare(self, tolerance: float) -> Record:
        """Arguments too, which must not have changed."""
        self.synchronize()
        errors = {}
        for name, tensor in self.case["tensors"].items():
            host = ctypes.create_string_buffer(tensor["bytes"][self.rank] + 2 * MARGIN)
            self.copy(host, self.memory[name], len(host), TO_HOST)
            data = host.raw
            if set(data[:MARGIN] + data[-MARGIN:]) != {0xFF}:
                return {"problem": f"there was a write beside '{name}'"}
            if "files" in tensor:
                errors[name] = measure(data[MARGIN:-MARGIN], self.stored(name), tensor["dtype"])
        return verdict(errors, tolerance)


def check_bad_token(run: Run) -> Record:
    run.reset()
    run.write("tokens", struct.pack("q", 1 << 40) + run.stored("tokens")[8:])
    try:
        run.enqueue()
        run.synchronize()
    except Error as error:
        # The backward may have been enqueued too, and have failed the same check.
        with contextlib.suppress(Error):
            run.synchronize()
        return {} if "cases.py:" in str(error) else {"problem": f"the wrong error: {error}"}
    return {"problem": "a token that is out of range gave no error"}


def check_graphs(run: Run, tolerance: float) -> Iterator[Record]:
    for _ in range(2):
        run.reset()
        run.enqueue(replay=True)
    record = run.compare(tolerance)
    if not all(native.runtime().dtensorInstanceNumReplays(each) for each, _ in run.steps):
        record["problem"] = "a run that repeats its addresses was not replayed"
    yield {"check": "replay", **record}

    graph = c_void_p()
    cuda("cudaStreamBeginCapture", run.stream, 0)
    run.enqueue()
    cuda("cudaStreamEndCapture", run.stream, byref(graph))
    executable = create("cudaGraphInstantiateWithFlags", graph, ctypes.c_uint64())
    run.reset()
    cuda("cudaGraphLaunch", executable, run.stream)
    yield {"check": "caller's capture", **run.compare(tolerance)}


def check(job: Job, world: c_void_p, name: str, case: Record) -> Iterator[Record]:
    run, tolerance = Run(job, world, case), case["tolerance"]
    run.reset()
    run.enqueue()
    yield {"check": "launch", **run.compare(tolerance)}
    if not job.is_staged:
        yield from check_graphs(run, tolerance)
    # Elsewhere, rounding could change which elements are chosen.
    if "tokens" in case["tensors"]:
        run.reset()
        run.enqueue(tf32=True)
        yield {"check": "tf32", **run.compare(max(tolerance, TF32_TOLERANCE))}
        yield {"check": "bad token", **check_bad_token(run)}


if __name__ == "__main__":
    if sys.argv[1:] == ["--describe"]:
        try:
            print(json.dumps(describe_machine()))
        except Error as problem:
            sys.exit(str(problem))
    else:
        serve(check)
