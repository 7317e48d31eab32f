"""The GPU bundle's torch_rank.py, with the test double in place of torch.cuda."""

import collections
import ctypes
import functools
import math
import sys
import weakref
from pathlib import Path
from unittest import mock

# The test runs check.py from the bundle's folder.
sys.path.insert(0, str(Path.cwd()))

import torch
import torch_rank

import cuda_double


class Gpu(cuda_double.DoubleGpu):
    """Here `empty` makes every buffer, so it is a caching allocator of device memory."""

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if size and not free[size]:
            free[size].append(block := super().empty([size], torch.uint8).untyped_storage())
            address = block.data_ptr()
            cuda_double.call("cudaHostRegister", ctypes.c_void_p(address), ctypes.c_size_t(size), 0)
            cuda_double.registered.append([address, address + size])
        if not size:
            return super().empty(shape, dtype)
        free[size].sort(key=torch.UntypedStorage.data_ptr)
        tensor = torch.empty(0, dtype=dtype).set_(block := free[size].pop(), 0, shape)
        weakref.finalize(tensor, free[size].append, block)
        return tensor


@functools.cache
def choose_device(gpu):
    Gpu.ordinal = gpu
    return Gpu(torch.device("cpu"))


free = collections.defaultdict(list)
torch_rank.choose_device = choose_device
# This only shows that the checks of streams and graphs run; they and the times mean nothing.
torch_rank.ROUNDS, torch_rank.STEPS = 1, 2
for name in ("synchronize", "stream", "Stream", "default_stream", "set_sync_debug_mode", "graph"):
    setattr(torch.cuda, name, mock.MagicMock())
torch.cuda.CUDAGraph = mock.MagicMock()
torch_rank.serve(torch_rank.check)
