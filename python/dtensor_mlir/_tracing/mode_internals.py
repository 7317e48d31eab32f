"""Switches PyTorch into tracing and back, through its private APIs."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch.utils import _python_dispatch

from .._compat.pytorch import compile_session
from .._core.module_internals import without_observers
from .._core.torch_internals import OpOverload, TorchDispatchMode

_Key = torch._C.DispatchKey

# Tracing changes the state of the whole process, so one thread traces at a time.
tracing_lock = threading.RLock()

# A nested module call takes up to this many times as many frames in tracing as in eager PyTorch.
_FRAMES_FACTOR = 4


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def _with_autograd_kernel(op: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    keys = _Key.AutogradCPU, _Key.AutogradCUDA
    op.py_kernels.update(dict.fromkeys(keys, kernel))
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        for key in keys:
            del op.py_kernels[key]
        op._dispatch_cache.clear()


@contextlib.contextmanager
def tracing(
    mode: TorchDispatchMode, whole: Mapping[OpOverload, Callable[..., Any]]
) -> Iterator[None]:
    """Sends every op to `mode`, after autocast and autograd have seen it.

    Composite ops arrive decomposed, except those for which `whole` has an autograd kernel.
    """
    grad = torch.is_grad_enabled()
    with tracing_lock, contextlib.ExitStack() as stack:
        stack.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
        sys.setrecursionlimit(min(limit * _FRAMES_FACTOR, 2**31 - 1))
        for op, kernel in whole.items():
            stack.enter_context(_with_autograd_kernel(op, kernel))
        # An activation checkpoint around the call must see what the program saves, and not the
        # traced tensors.
        stack.enter_context(without_saved_tensor_hooks())
        stack.enter_context(without_observers())
        # Anomaly mode would read the values of traced gradients. It still checks the real ones
        # later.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # A submodule under torch.compile is traced as plain Python.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Libraries avoid branching on a tensor's values when `is_compiling()` is true.
        stack.enter_context(compile_session())
        # The fast path of torch.nn's transformer layers is one opaque op that calls no module.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # oneDNN's recurrent layers are opaque ops too, and have no shape functions.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        # The same holds for cuDNN's recurrent layers and its batch norm.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        # With this, `torch.tensor(..., device="cuda")` reaches us as a CPU tensor, whose values we
        # can read.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        # Leaving inference mode resets autograd's other switches, so it must precede the next two.
        stack.enter_context(torch.inference_mode(False))
        # The backward of tensors on a GPU would run on a thread that is not tracing.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(enable_python_dispatcher())
        stack.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        with mode:
            yield


@contextlib.contextmanager
def not_tracing() -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), no_python_dispatcher():
        yield
