"""The MLIR syntax of element types, tensor types, constants and strings."""

import functools
import math
import struct
from collections.abc import Iterable, Sequence

import torch

from ..errors import Error, user_source
from . import symbolic

Number = bool | int | float

# The compiler's integers are signed, so `uint8` is stored as `i8` and widened before any use.
_ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.uint8: torch.int32}


class Inexpressible(Error):
    """PyTorch can run the op that is being traced, but a graph cannot express it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{user_source()}: {reason}")
        self.reason = reason


def element_type(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENTS:
        raise Inexpressible(f"tensors of {dtype} are not supported")
    return _ELEMENTS[dtype]


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return _WIDER.get(dtype, dtype)


def tensor_type(shape: Sequence[int | str], dtype: torch.dtype, encoding: str = "") -> str:
    sizes = "".join(f"{symbolic.in_type(size)}x" for size in shape)
    suffix = f", {encoding}" if encoding else ""
    return f"tensor<{sizes}{element_type(dtype)}{suffix}>"


def _float_literal(value: float, dtype: torch.dtype) -> str:
    limits = torch.finfo(dtype)
    if abs(value) <= limits.max:
        mantissa, _, exponent = repr(value).partition("e")
        if "." not in mantissa:
            mantissa += ".0"
        return f"{mantissa}e{exponent}" if exponent else mantissa
    # A value that is just above the largest finite one still rounds to it.
    half_step = 2.0 ** (math.frexp(limits.max)[1] - 2) * limits.eps
    if abs(value) - limits.max < half_step:
        return _float_literal(math.copysign(limits.max, value), dtype)
    # Infinities and NaN have no decimal spelling.
    code = {torch.float16: ">e", torch.float64: ">d"}.get(dtype, ">f")
    return "0x" + struct.pack(code, value * math.inf)[: dtype.itemsize].hex().upper()


def literal(value: Number, dtype: torch.dtype) -> str:
    """`value` converted to `dtype`, as `arith.constant` takes it."""
    if dtype == torch.bool:
        return "true" if value else "false"
    if dtype.is_floating_point:
        return f"{_float_literal(float(value), dtype)} : {element_type(dtype)}"
    half = 1 << (8 * dtype.itemsize - 1)
    return f"{(int(value) + half) % (2 * half) - half} : {element_type(dtype)}"


@functools.lru_cache(maxsize=4096)
def quote(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    escaped = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
    return f'"{"".join(escaped)}"'


def commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
