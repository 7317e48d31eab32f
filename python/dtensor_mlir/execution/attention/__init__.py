"""Answers a GPU program's calls for attention with PyTorch's fused kernels.

They run on the program's own buffers and on the current stream, which is the program's.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_double, c_int32, c_int64, c_void_p

import torch

from ..devices import Device
from .internals import Problem, choose

# By their DTensorElementType. Programs have no call for float64, which no fused kernel takes.
_DTYPES = {0: torch.bool, 5: torch.float16, 6: torch.bfloat16, 7: torch.float32}


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 4))


class Call(ctypes.Structure):
    """DTensorAttention of AttentionABI.h."""

    _fields_ = (
        *((name, c_int64) for name in ("element_type", "mask_type", "is_causal", "is_backward")),
        ("scale", c_double),
        *((name, c_int64) for name in ("batch", "heads", "key_heads", "queries", "keys")),
        *((name, c_int64) for name in ("width", "value_width")),
        *((name, _Heads) for name in ("q", "k", "v", "mask", "output", "lse")),
        *((name, _Heads) for name in ("d_output", "dq", "dk", "dv")),
    )


Handler = CFUNCTYPE(c_int32, c_void_p, POINTER(Call))


def run(call: Call, device: Device) -> None:
    def borrow(heads: _Heads, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if 0 in shape:
            return device.empty(shape, dtype)
        strides = heads.strides[: len(shape)]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return device.borrow(heads.data, [span], dtype).as_strided(shape, strides)

    dtype = _DTYPES[call.element_type]
    rows, keys = (call.batch, call.heads, call.queries), (call.batch, call.key_heads, call.keys)
    q = borrow(call.q, (*rows, call.width), dtype)
    k = borrow(call.k, (*keys, call.width), dtype)
    v = borrow(call.v, (*keys, call.value_width), dtype)
    output = borrow(call.output, (*rows, call.value_width), dtype)
    lse = borrow(call.lse, rows, torch.float32)
    targets = [output, lse]
    if call.is_backward:
        pairs = (call.dq, q), (call.dk, k), (call.dv, v)
        targets = [borrow(heads, x.shape, torch.float32) for heads, x in pairs]
    if 0 in (*rows, *keys, call.value_width):
        for target in targets:
            target.zero_()
        return

    mask = None
    if call.mask_type >= 0:
        dims = zip((*rows, call.keys), call.mask.strides, strict=True)
        shape = tuple(size if stride else 1 for size, stride in dims)
        mask = borrow(call.mask, shape, _DTYPES[call.mask_type])
    with torch.no_grad(), torch.autocast(device.where.type, enabled=False):
        kernel = choose(Problem(q, k, v, mask, bool(call.is_causal), call.scale))
        results = (
            kernel.backward(output, lse, borrow(call.d_output, output.shape, dtype))
            if call.is_backward
            else kernel.forward()
        )
        for target, result in zip(targets, results, strict=True):
            target.copy_(result[..., : target.shape[-1]])
