"""What is particular to the GPU target, on the test double for CUDA. No GPU runs these."""

import threading
from unittest import mock

import pytest
import torch
from torch import nn

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._runtime import device_waits, devices
from mutants import Mutants
from ranks import on

pytestmark = pytest.mark.no_gpu

PLAN = {"0": dtm.ColwiseParallel(), "2": dtm.RowwiseParallel()}


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 24), nn.LayerNorm(24))


@on("two_doubles")
def test_a_wait_for_the_device_on_another_thread_never_meets_a_recording():
    statuses, stop = [], threading.Event()
    wait = device_waits._pausing(cuda_double._find("cudaDeviceSynchronize"))

    def keep_waiting():
        while not stop.wait(0.001):
            statuses.append(wait())

    x, recordings = torch.randn(16, 24), cuda_double.count_calls("cudaStreamEndCapture")
    compiled = dtm.compile(nn.Sequential(*(mlp() for _ in range(40))))
    with torch.no_grad():
        compiled(x)
        (thread := threading.Thread(target=keep_waiting)).start()
        for _ in range(6):
            compiled(x)
    stop.set()
    thread.join()
    assert cuda_double.count_calls("cudaStreamEndCapture") > recordings
    assert set(statuses) == {0}
    assert torch._C._cuda_synchronize.__code__ is wait.__code__


@on("two_doubles")
def test_what_a_callers_capture_cannot_hold_is_refused():
    x, compiled = torch.ones(8), dtm.compile(lambda x: nn.functional.dropout(x))
    capturing = mock.patch.object(cuda_double.DoubleGpu, "_is_capturing", lambda _: True)
    with capturing, pytest.raises(dtm.Error, match="once before capturing"):
        compiled(x)
    compiled(x)
    with capturing, pytest.raises(dtm.Error, match="replays would all draw the same"):
        compiled(x)


def test_a_cuda_device_gets_the_gpu_target_for_its_chip_on_the_current_stream():
    stream = mock.Mock(cuda_stream=1234)
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 3,
        get_device_capability=lambda where: (9, where.index),
        current_stream=lambda where: stream,
    ):
        device = devices.of(torch.device("cuda"))
        assert device.where == torch.device("cuda", 3)
        assert device.compile_flags() == ("--target=gpu", "--chip=sm_93")
        assert device._stream() == 1234
    with pytest.raises(dtm.Error, match="not on 'meta'"):
        devices.of(torch.device("meta"))


@on("two_doubles")
def test_matmuls_follow_pytorchs_tf32_setting():
    a, b = torch.full((16, 16), 1 + 2**-15), torch.eye(16)
    compiled = dtm.compile(torch.mm)
    assert torch.equal(compiled(a, b), a)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert torch.equal(compiled(a, b), torch.ones(16, 16))
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert dtm.explain(compiled).compilations == 1


@pytest.mark.parametrize("wait", [1, 2])
def test_removing_an_event_wait_is_caught(tmp_path, wait):
    mutants = Mutants(tmp_path, mlp(), torch.ones(16, 24), PLAN)
    # Only NCCL's calls are on a stream of their own.
    failure = mutants.run(CUDA_DOUBLE_DROP=f"cudaStreamWaitEvent:{wait}", DTENSOR_CUDA_PEERS="0")
    assert "no event orders them" in failure


def chain_of_kernels(x):
    return x.cumsum(0).cumsum(1)


def chain_of_skinny_matmuls():
    return nn.Sequential(nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, 64)).bfloat16()


class ChainOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 16, 16).bfloat16())

    def forward(self, x):
        offs = torch.tensor([1, 4], dtype=torch.int32)
        return torch._grouped_mm(torch._grouped_mm(x, self.weight.mT, offs), self.weight.mT, offs)


WAIT = rb"call void @llvm\.nvvm\.griddepcontrol\.wait\(\)[^\n]*\n"


@pytest.mark.parametrize("kernels", ["plain", "skinny", "grouped"])
def test_a_missing_or_late_wait_for_the_kernel_before_is_caught(tmp_path, kernels):
    if kernels == "plain":
        mutants = Mutants(tmp_path, chain_of_kernels, torch.ones(8, 40), None)
    elif kernels == "grouped":
        mutants = Mutants(tmp_path, ChainOfExperts(), torch.ones(4, 16).bfloat16(), None)
    else:
        mutants = Mutants(tmp_path, chain_of_skinny_matmuls(), torch.ones(2, 64).bfloat16(), None)
    # Only the grouped kernels lose their waits, and not those that make their offsets.
    start = rb"(?s)(define ptx_kernel void @%s.*?)" % (b"grouped" if kernels == "grouped" else b"")
    late = mutants.replacing(start + rb"(%s)(.*?)(?=ret void)" % WAIT, lambda m: m[1] + m[3] + m[2])
    assert "it has not yet waited for its inputs" in late
    assert "never waits for its inputs" in mutants.replacing(start + WAIT, lambda m: m[1])
    # Kernels that do not overlap need no wait.
    assert mutants.run(DTENSOR_CUDA_OVERLAP="0") == ""


def test_removing_a_barrier_is_caught(tmp_path):
    mutants = Mutants(tmp_path, lambda x: x.sum(1), torch.ones(3, 4000), None)
    problem = mutants.replacing(rb"call void @llvm\.nvvm\.barrier[^\n]*", lambda _: b"")
    assert "races in shared memory" in problem


def test_removing_a_bounds_guard_is_caught(tmp_path):
    mutants = Mutants(tmp_path, torch.neg, torch.ones(1001), None)
    problem = mutants.replacing(rb"icmp ([su])lt", lambda match: b"icmp %sle" % match[1])
    assert "out of bounds" in problem


def test_aligned_buffers_get_the_vector_kernel(tmp_path):
    mutants = Mutants(tmp_path, torch.neg, torch.ones(2048), None)
    assert "not aligned" in mutants.replacing(rb"align 16", lambda _: b"align 64")
