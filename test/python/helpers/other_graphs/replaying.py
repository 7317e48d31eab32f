"""Enqueues a program of one rank many times on the test double, through the C interface.

Its arguments are the runtime, the program, and a .npz with the program's buffers in order. It
prints the number of replays and what a capture gives, and writes the buffers back.
"""

import ctypes
import json
import os
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np

TO_DEVICE, TO_HOST = 1, 2


def main(runtime, path, file):
    ours = ctypes.CDLL(runtime)
    cuda = ctypes.CDLL(os.environ["DTENSOR_CUDA_LIBRARY_PATH"] + "/libcudart.so.13")
    ours.dtensorLastError.restype = ctypes.c_char_p

    def create(function, *before, after=()):
        handle = c_void_p()
        assert function(*before, byref(handle), *after) == 0, ours.dtensorLastError()
        return handle

    def copy(to, source, array, kind):
        assert cuda.cudaMemcpyAsync(to, source, c_size_t(array.nbytes), kind, stream) == 0

    program = create(ours.dtensorProgramLoad, path.encode())
    instance = create(ours.dtensorInstanceCreate, program, None)
    stream = create(cuda.cudaStreamCreateWithPriority, after=[1, 0])
    arrays = list(np.load(file).values())
    buffers = [create(cuda.cudaMalloc, after=[c_size_t(each.nbytes)]) for each in arrays]
    for array, buffer in zip(arrays, buffers, strict=True):
        copy(buffer, c_void_p(array.ctypes.data), array, TO_DEVICE)
    size = ours.dtensorInstanceWorkspaceBytes(instance)
    workspace = create(cuda.cudaMalloc, after=[c_size_t(size)])
    launch = (c_int64 * 5)(stream.value, workspace.value, size, 0, 1)
    run = instance, (c_void_p * len(buffers))(*buffers), c_int64(len(buffers)), launch

    for _ in range(16):
        assert ours.dtensorInstanceEnqueue(*run) == 0, ours.dtensorLastError()
    for array, buffer in zip(arrays, buffers, strict=True):
        copy(c_void_p(array.ctypes.data), buffer, array, TO_HOST)
    assert ours.dtensorInstanceSynchronize(instance, stream) == 0, ours.dtensorLastError()
    np.savez(file, *arrays)

    assert cuda.cudaStreamBeginCapture(stream, 0) == 0
    refusal = ours.dtensorLastError().decode() if ours.dtensorInstanceEnqueue(*run) else None
    create(cuda.cudaStreamEndCapture, stream)
    print(json.dumps([ours.dtensorInstanceNumReplays(instance), refusal]))


if __name__ == "__main__":
    main(*sys.argv[1:])
