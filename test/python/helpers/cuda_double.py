"""Runs the GPU target's call path on the test double for CUDA, with tensors of the host.

`DoubleGpu` replaces the few calls to `torch.cuda`. PyTorch's own ops then run at once and not on
the double's stream, so the stream is waited for before they may see a program's memory.
"""

import contextlib
import ctypes
import functools
import math
import os
from unittest import mock

import torch

from dtensor_mlir._core import layouts
from dtensor_mlir._runtime import devices, extension, native
from dtensor_mlir._runtime.instance import Instance

# The double poses as an H100, so that it checks the launches that overlap.
CAPABILITY = 9, 0
_ONE_OF_EACH_LIBRARY = (
    *("cudaGetLastError", "cublasLtCreate", "cudnnCreate"),
    *("dtensorCubSort", "dtensorCutlassMultiply", "ncclGroupEnd"),
)


def environment():
    """The environment variables that make a process use the double."""
    folder = native.find("lib/libCudaDouble.so").parent / "cuda-double"
    chip = "".join(map(str, CAPABILITY))
    return {"DTENSOR_CUDA_LIBRARY_PATH": str(folder), "CUDA_DOUBLE_CHIP": chip}


@functools.cache
def _find(name, result=ctypes.c_int):
    return ctypes.CFUNCTYPE(result)(extension.find_cuda_function(name))


def call(name, *arguments):
    status = _find(name)(*arguments)
    assert not status, _find("cudaGetErrorString", ctypes.c_char_p)(status).decode()


def count_calls(name):
    return _find("cudaDoubleCountCalls", ctypes.c_int64)(name.encode())


registered = []


@contextlib.contextmanager
def device_memory(ranges):
    """Lets the device touch exactly these `(address, bytes)`."""
    merged = []
    for begin, end in sorted((address, address + size) for address, size in ranges if size):
        if merged and begin < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        # A fallback may run another program on buffers that are already registered.
        elif not any(low <= begin and end <= high for low, high in registered):
            merged.append([begin, end])
    for begin, end in merged:
        call("cudaHostRegister", ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), 0)
    registered.extend(merged)
    try:
        yield
    finally:
        for span in merged:
            registered.remove(span)
            call("cudaHostUnregister", ctypes.c_void_p(span[0]))


class DoubleGpu(devices.Gpu):
    ordinal = 0

    def _capability(self):
        return CAPABILITY

    def _uuid(self):
        return f"GPU-double-{self.ordinal}"

    def _stream(self):
        return 0

    def _is_capturing(self):
        return False

    def _made_current(self):
        call("cudaSetDevice", self.ordinal)
        return contextlib.nullcontext()

    def compile_flags(self):
        return *super().compile_flags(), "--device-code=llvm"

    def empty(self, shape, dtype):
        """Aligned as PyTorch's CUDA allocator does it, and full of NaN."""
        size = math.prod(shape) * dtype.itemsize
        storage = torch.UntypedStorage(size + 512, device="cpu").fill_(255)
        start = -storage.data_ptr() % 512
        return torch.empty(0, dtype=dtype, device="cpu").set_(
            storage[start : start + size], 0, shape
        )

    def _bytes_at(self, address, count):
        call("cudaStreamSynchronize", None)
        return devices.Device._bytes_at(self, address, count)

    def _enqueue(self, instance, buffers, stream, workspace, size):
        # A workspace that is kept must not pass anything on from one run to the next.
        ctypes.memset(workspace, 255, size)
        with device_memory([(workspace, size)]):
            try:
                super()._enqueue(instance, buffers, stream, workspace, size)
            except BaseException:
                _find("cudaStreamSynchronize")(None)
                raise
            instance.synchronize(stream)


def _bytes_of_shards(program):
    world, records = program.world, program.manifest["arguments"] + program.manifest["results"]
    for record, shape in zip(records, program.shapes(program.sizes), strict=True):
        layout = tuple(layouts.Place(**place) for place in record["placements"])
        layout = layout or world.mesh.replicated()
        shard = layouts.shard_shape(shape, layout, world.mesh, world.coordinates)
        bits = 8 if record["dtype"] == "bool" else int(record["dtype"].lstrip("bfi"))
        yield math.prod(shard) * bits // 8


_running = []
# The stage, the address and the bytes of each region that was provided for the next run.
_provided = []


def _provide_region(program, index, size, provide=Instance.provide_region):
    memory = provide(program, index, size)
    _provided.append((program.manifest["regions"][index]["stage"], memory.data_ptr(), size))
    return memory


def _run(program, buffers, run=Instance.run):
    if not isinstance(program.device, DoubleGpu):
        return run(program, buffers)
    sizes, arguments = list(_bytes_of_shards(program)), program.manifest["arguments"]
    regions, _provided[:] = _provided[:], []

    def allow_only(stage):
        """Lets the device touch only what has been allocated and not yet released."""
        allowed.close()
        gone = {i for i, each in enumerate(arguments) if each.get("stage", math.inf) <= stage}
        spans = [(at, sizes[i]) for i, at in enumerate(buffers) if at and i not in gone]
        spans += [(at, size) for released, at, size in regions if released > stage]
        allowed.enter_context(device_memory(spans))

    with contextlib.ExitStack() as allowed:
        allow_only(0)
        _running.append(allow_only)
        try:
            return run(program, buffers)
        finally:
            _running.pop()


def _set_stage_handler(program, begin, set_handler=Instance.set_stage_handler):
    def begin_on_double(stage):
        call("cudaStreamSynchronize", None)
        begin(stage)
        _running[-1](stage)

    is_on_double = begin and isinstance(program.device, DoubleGpu)
    set_handler(program, begin_on_double if is_on_double else begin)


def select(on_double, ordinal=0):
    """Chooses whether code compiled from here on, for "cpu" tensors, runs on the double."""
    devices._KINDS["cpu"] = DoubleGpu if on_double else devices.Device
    if on_double:
        # A round over peer memory is slow on the double.
        os.environ.setdefault("DTENSOR_CUDA_PEER_ROUNDS", "8")
        # The runtime looks for each library once, so the variables are needed only here. Child
        # processes then still get the real libraries.
        with mock.patch.dict(os.environ, environment()):
            for name in _ONE_OF_EACH_LIBRARY:
                _find(name)
        call("cudaSetDevice", ordinal)
        DoubleGpu.ordinal, Instance.run = ordinal, _run
        Instance.set_stage_handler, Instance.provide_region = _set_stage_handler, _provide_region
