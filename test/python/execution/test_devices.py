"""Results, gradients and state are on the device that eager PyTorch gives them.

No GPU runs these. The programs run on the test double for CUDA, and their tensors are host memory
that claims to be on an accelerator. That is PyTorch's spare device type and not "cuda", for which
autograd needs a driver.
"""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree, backend_registration

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._core import subclasses, torch_internals
from dtensor_mlir._runtime import devices
from dtensor_mlir._tracing.trace import current
from ranks import Pool

pytestmark = pytest.mark.no_gpu

GPU = torch.device("privateuseone", 0)


class OnGpu(torch.Tensor):
    __torch_function__ = torch_internals.no_torch_function

    def __new__(cls, host):
        geometry = host.shape, host.stride(), host.storage_offset(), host.dtype
        self = torch_internals.make_wrapper(cls, *geometry, GPU)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        host_args, options = _pytree.tree_map_only(cls, lambda x: x.host, (args, kwargs or {}))
        wanted = options.get("device")
        result = op(*host_args, **(options | {"device": "cpu"} if wanted else options))
        if op._schema.is_mutable:
            return args[0]
        is_cpu = wanted and wanted.type == "cpu"
        return result if is_cpu else _pytree.tree_map_only(torch.Tensor, cls, result)


# It stands for a plain tensor on a GPU.
subclasses._PLAIN.add(OnGpu)


class Gpu(cuda_double.DoubleGpu):
    def empty(self, shape, dtype):
        return OnGpu(super().empty(shape, dtype))

    def _bytes_at(self, address, count):
        return OnGpu(super()._bytes_at(address, count))

    def seed(self, value):
        return OnGpu(torch.tensor(value))


def empty_strided(size, stride, dtype=None, **_):
    return OnGpu(torch.empty_strided(size, stride, dtype=dtype))


def start():
    backend_registration._setup_privateuseone_for_python_backend("spare")
    torch.spare.get_amp_supported_dtype = lambda: [torch.float16]
    # Autograd copies the gradient of `.cpu()` into one of these.
    torch.library.impl("aten::empty_strided", "PrivateUse1", empty_strided)
    gpu, data_ptr = Gpu(GPU), torch.Tensor.data_ptr
    torch.Tensor.data_ptr = lambda tensor: data_ptr(getattr(tensor, "host", tensor))
    mock.patch.object(devices, "of", lambda _: gpu).start()


@pytest.fixture(scope="module")
def process():
    """PyTorch cannot forget a device type, so these tests have a process of their own."""
    pool = Pool(1, on_double=True)
    yield pool
    pool.stop()


def with_gpu(function, *args):
    if not isinstance(devices.of(torch.device("cpu")), Gpu):
        start()
    function(*args)


def assert_on(tensor, where, expected):
    assert tensor.device.type == torch.device(where).type
    assert_close(tensor.detach().cpu(), expected)


@torch.library.custom_op("test_devices::twice_by_numpy", mutates_args=(), device_types="cpu")
def twice_by_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


twice_by_numpy.register_fake(torch.empty_like)


def results(x, host):
    """Returns results on the CPU, and results on the device of `x`."""
    on_cpu = [
        torch.ones_like(x, device="cpu"),
        x.new_zeros(3, device="cpu"),
        x.cpu(),
        (x + 1).to("cpu", torch.float64)[1:] * 2,
        x.to(host),
        x.sum().cpu(),
        torch.arange(3),
        torch.tensor(2.0) + 1,
        host.cumsum(0),
        torch.empty(3).copy_(x),
        twice_by_numpy(x.cpu()),
    ]
    on_device = [
        x * host.sum(),
        x[torch.arange(2)],
        host.to(x.device),
        host.type_as(x) + 1,
        x.cpu().exp().to(x.device),
        torch.ones_like(host, device=x.device),
        torch.tensor(2.0, device=x.device) + 1,
        torch.empty_like(x).copy_(host),
    ]
    return on_cpu, on_device


def check_results():
    x, host = torch.randn(2, 3)
    compiled = dtm.compile(results)
    # The second call differs only in a device, and must not take the first one's program.
    for where, given in ((GPU, OnGpu(x)), ("cpu", x)):
        got, expected = compiled(given, host), results(x, host)
        for device, tensors, values in zip(("cpu", where), got, expected, strict=True):
            for tensor, value in zip(tensors, values, strict=True):
                assert_on(tensor, device, value)


def check_gradients():
    def function(x, host, scale):
        x = x.clone()
        if torch.compiler.is_compiling():
            # Autograd has a thread for each GPU, which would not be tracing.
            x.register_hook(lambda grad: grad * (current() is not None))
        return (x * host.to(x.device)).cpu().sin(), x * scale

    def gradients(function, *args):
        args = [each.requires_grad_() for each in args]
        on_cpu, on_device = function(*args)
        return torch.autograd.grad(on_cpu.sum() + on_device.cpu().sum(), args)

    x, host, scale = torch.randn(3), torch.randn(3), torch.randn(())
    got = gradients(dtm.compile(function), OnGpu(x.clone()), host.clone(), scale.clone())
    expected = gradients(function, x, host, scale)
    for gradient, where, value in zip(got, (GPU, "cpu", "cpu"), expected, strict=True):
        assert_on(gradient, where, value)


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.last, self.count = torch.zeros(3), torch.zeros(3), torch.zeros(())

    def forward(self, x, log):
        self.total += x.cpu()
        self.last, self.count = x.cpu() * 2, self.count + 1
        log[1:].copy_(x[1:])
        return x + self.count


def check_state():
    reference, expected_log, log = Recorder(), torch.zeros(3), torch.zeros(3)
    model = copy.deepcopy(reference)
    compiled = dtm.compile(model.forward)
    for x in torch.randn(3, 3):
        assert_on(compiled(OnGpu(x), log), GPU, reference(x, expected_log))
        assert_on(log, "cpu", expected_log)
        for name in ("total", "last", "count"):
            assert_on(getattr(model, name), "cpu", getattr(reference, name))


def check_local_map():
    def function(x, host):
        body = dtm.local_map(
            lambda x, host: (x.cpu() + host, x * 2), (whole, whole), (whole, whole)
        )
        return body(x, host)

    whole = [torch.distributed.tensor.Replicate()]
    x, host = torch.randn(2, 3)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    on_cpu, on_device = dtm.compile(function, mesh=mesh)(OnGpu(x), host)
    assert_on(on_cpu.to_local(), "cpu", x + host)
    assert_on(on_device.to_local(), GPU, x * 2)


@pytest.mark.parametrize("check", [check_results, check_gradients, check_state, check_local_map])
def test_tensors_are_where_eager_pytorch_puts_them(process, check):
    process.run(with_gpu, check)
