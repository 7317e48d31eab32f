"""The GPU bundle's torch_rank.py, with the test double in place of torch.cuda."""

import ctypes
import functools
import sys
from pathlib import Path
from unittest import mock

# The test runs check.py from the bundle's folder.
sys.path.insert(0, str(Path.cwd()))

import torch
import torch_rank

import cuda_double


class Gpu(cuda_double.DoubleGpu):
    """Here `empty` makes every buffer, so all that it makes stays device memory."""

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        if tensor.nbytes:
            size = ctypes.c_size_t(tensor.nbytes)
            cuda_double.call("cudaHostRegister", ctypes.c_void_p(tensor.data_ptr()), size, 0)
            cuda_double.registered.append([tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes])
            kept.append(tensor)
        return tensor


@functools.cache
def choose_device(gpu):
    Gpu.ordinal = gpu
    return Gpu(torch.device("cpu"))


kept = []
torch_rank.choose_device = choose_device
# This only shows that the checks of streams and graphs run; they and the times mean nothing.
torch_rank.ROUNDS = torch_rank.STEPS = 1
for name in ("synchronize", "stream", "Stream", "default_stream", "set_sync_debug_mode", "graph"):
    setattr(torch.cuda, name, mock.MagicMock())
torch.cuda.CUDAGraph = mock.MagicMock()
torch_rank.serve(torch_rank.check)
