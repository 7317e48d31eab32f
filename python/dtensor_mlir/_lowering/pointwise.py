"""Ops that compute each element from the same element of their broadcast operands."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .._core.floats import VaryingFloat, is_varying
from .._ir.builder import broadcast
from .._ir.graph import Value
from .._ir.scalars import Body, Scalar
from .._ir.types import Number, compute_type
from .registry import Context, Op, Unsupported, aten, lowers, prims

Operand = Value | Number
Element = Callable[..., Scalar]


def elementwise(
    b: Context, element: Element, *operands: Operand, common: torch.dtype | None = None
) -> Value:
    """`element` of the operands, which are first promoted to `common` or the result's type."""
    dtype = common or b.dtype
    wide = compute_type(dtype)

    def body(ops: Body, *elements: Scalar) -> Scalar:
        tensors = iter(elements)

        def promoted(operand: Operand) -> Scalar:
            if isinstance(operand, Value):
                return next(tensors).to(dtype).to(wide)
            # As in PyTorch, a number is not rounded to bf16 or f16 for arithmetic, but is for a
            # comparison.
            keeps = dtype.is_floating_point and common is None
            return ops.constant(operand, wide if keeps else dtype).to(wide)

        return element(*map(promoted, operands))

    inputs = [broadcast(x, b.shape) for x in operands if isinstance(x, Value)]
    return b.generic(b.shape, b.dtype, inputs, body)


def _pointwise(element: Element, *ops: Op) -> None:
    lowers(*ops)(lambda b, *operands: elementwise(b, element, *operands))


def _stand_in(operand: Operand) -> Any:
    if isinstance(operand, Value):
        return torch.empty((1,) * operand.rank, dtype=operand.dtype, device="meta")
    return {torch.SymInt: 1, torch.SymFloat: 1.0, VaryingFloat: 1.0}.get(type(operand), operand)


def _predicate(element: Element, *ops: Op) -> None:
    @lowers(*ops)
    def lower(b: Context, *operands: Operand) -> Value:
        common = torch.result_type(_stand_in(operands[0]), _stand_in(operands[-1]))
        return elementwise(b, element, *operands, common=common)


def _math(name: str) -> Element:
    return lambda x, *others: x.math(name, *others)


def _rounding(name: str) -> Element:
    return lambda x: x.math(name) if x.is_float else x


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "copysign"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _pointwise(_math(_name), getattr(aten, _name))
for _name in ("floor", "ceil", "trunc"):
    _pointwise(_rounding(_name), getattr(aten, _name))
_pointwise(_rounding("roundeven"), aten.round.default)

_pointwise(operator.mul, aten.mul)
_pointwise(operator.neg, aten.neg)
_pointwise(abs, aten.abs)
_pointwise(lambda x: 1 / x, aten.reciprocal)
_pointwise(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype), aten.sign, aten.sgn)
_pointwise(Scalar.maximum, aten.maximum, aten.clamp_min)
_pointwise(Scalar.minimum, aten.minimum, aten.clamp_max)
_pointwise(lambda x, y: (y.is_nan() | (x > y)).where(x, y), aten.fmax)
_pointwise(lambda x, y: (y.is_nan() | (x < y)).where(x, y), aten.fmin)
_pointwise(operator.and_, aten.bitwise_and)
_pointwise(operator.or_, aten.bitwise_or)
_pointwise(operator.xor, aten.bitwise_xor)
_pointwise(operator.invert, aten.bitwise_not)
# `elementwise` converts operands to the result's type, so these get booleans.
_pointwise(operator.and_, aten.logical_and)
_pointwise(operator.or_, aten.logical_or)
_pointwise(operator.xor, aten.logical_xor)
_pointwise(operator.invert, aten.logical_not)

_pointwise(lambda x: x.maximum(0), aten.relu)
_pointwise(lambda x: 1 / ((-x).math("exp") + 1), aten.sigmoid)
_pointwise(lambda x: x / ((-x).math("exp") + 1), aten.silu)

_predicate(Scalar.eq, aten.eq)
_predicate(Scalar.ne, aten.ne)
_predicate(operator.lt, aten.lt)
_predicate(operator.le, aten.le)
_predicate(operator.gt, aten.gt)
_predicate(operator.ge, aten.ge)
_predicate(Scalar.is_nan, aten.isnan)
_predicate(lambda x: abs(x).eq(math.inf) if x.is_float else x.ne(x), aten.isinf)
_predicate(lambda x: (x.like(1).math("copysign", x) if x.is_float else x) < 0, aten.signbit)


def _scaled(x: Scalar, factor: Number) -> Scalar:
    return x if not is_varying(factor) and factor == 1 else x * factor


@lowers(aten.add)
def add(b: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return elementwise(b, lambda x, y: x + _scaled(y, alpha), x, y)


@lowers(aten.sub)
def sub(b: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return elementwise(b, lambda x, y: x - _scaled(y, alpha), x, y)


@lowers(aten.rsub)
def rsub(b: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return sub(b, y, x, alpha)


def _divide_integers(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """C's quotient and remainder, guarded against the traps of `x / 0` and `INT_MIN / -1`."""
    x.body.check(y.ne(0), "integer division by zero")
    safe = (y.eq(0) | y.eq(-1)).where(1, y)
    return y.eq(-1).where(-x, x / safe), x % safe


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    return x % y if x.is_float else _divide_integers(x, y)[1]


def _rounds_up(rest: Scalar, y: Scalar) -> Scalar:
    """Whether a truncating division by `y` that left `rest` gave one more than the floor."""
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    rest = _fmod(x, y)
    return _rounds_up(rest, y).where(rest + y, rest)


def _floor_divide(x: Scalar, y: Scalar) -> Scalar:
    if not x.is_float:
        quotient, rest = _divide_integers(x, y)
        return _rounds_up(rest, y).where(quotient - 1, quotient)
    # floor(x / y) is one too high where the division rounds up to an integer.
    rest = x % y
    quotient = ((x - rest) / y).math("roundeven")
    return y.eq(0).where(x / y, _rounds_up(rest, y).where(quotient - 1, quotient))


_pointwise(_fmod, aten.fmod)
_pointwise(_remainder, aten.remainder)
_pointwise(_floor_divide, aten.floor_divide)


@lowers(aten.div)
def div(b: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    def truncated(x: Scalar, y: Scalar) -> Scalar:
        # PyTorch rounds a bf16 or f16 quotient to its type before it truncates.
        return (
            (x / y).to(b.dtype).to(x.dtype).math("trunc")
            if x.is_float
            else _divide_integers(x, y)[0]
        )

    modes = {None: operator.truediv, "floor": _floor_divide, "trunc": truncated}
    return elementwise(b, modes[rounding_mode], x, y)


def _shift(x: Scalar, count: Scalar, op: str) -> Scalar:
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    shifted = x.apply(op, fits.where(count, last))
    return fits.where(shifted, 0) if op == "arith.shli" else shifted


_pointwise(lambda x, n: _shift(x, n, "arith.shli"), aten.bitwise_left_shift, aten.__lshift__)
_pointwise(lambda x, n: _shift(x, n, "arith.shrsi"), aten.bitwise_right_shift, aten.__rshift__)


def _integer_power(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else x.like(1)
    half = _integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowers(aten.pow)
def power(b: Context, x: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value):
        if exponent in (0, 1, 2, 3) or (exponent > 0 and not b.dtype.is_floating_point):
            return elementwise(b, lambda x: _integer_power(x, int(exponent)), x)
        if exponent in (-1, -2) and b.dtype.is_floating_point:
            return elementwise(b, lambda x: 1 / _integer_power(x, -int(exponent)), x)
        if exponent in (0.5, -0.5):
            return elementwise(b, _math("sqrt" if exponent > 0 else "rsqrt"), x)
    if not b.dtype.is_floating_point:
        raise Unsupported
    return elementwise(b, _math("powf"), x, exponent)


@lowers(aten.clamp)
def clamp(b: Context, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if low is None or high is None:
        bound = high if low is None else low
        assert bound is not None
        return elementwise(b, Scalar.minimum if low is None else Scalar.maximum, x, bound)
    return elementwise(b, lambda x, low, high: x.maximum(low).minimum(high), x, low, high)


@lowers(aten.hardtanh)
def hardtanh(b: Context, x: Value, low: Number = -1, high: Number = 1) -> Value:
    return clamp(b, x, low, high)


@lowers(aten.gelu)
def gelu(b: Context, x: Value, approximate: str = "none") -> Value:
    def element(x: Scalar) -> Scalar:
        if approximate == "tanh":
            inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
            return x * 0.5 * (inner.math("tanh") + 1)
        return x * 0.5 * ((x * math.sqrt(0.5)).math("erf") + 1)

    return elementwise(b, element, x)


@lowers(aten.leaky_relu)
def leaky_relu(b: Context, x: Value, slope: Number = 0.01) -> Value:
    return elementwise(b, lambda x: (x > 0).where(x, x * slope), x)


@lowers(aten.elu)
def elu(b: Context, x: Value, alpha: Number = 1, scale: Number = 1, inner: Number = 1) -> Value:
    return elementwise(b, lambda x: (x > 0).where(x, (x * inner).math("expm1") * alpha) * scale, x)


@lowers(aten.where.self)
def where(b: Context, condition: Value, x: Operand, y: Operand) -> Value:
    def element(ops: Body, holds: Scalar, *elements: Scalar) -> Scalar:
        tensors = iter(elements)
        true, false = (
            next(tensors).to(b.dtype) if isinstance(side, Value) else ops.constant(side, b.dtype)
            for side in (x, y)
        )
        return holds.to(torch.bool).where(true, false)

    inputs = [broadcast(v, b.shape) for v in (condition, x, y) if isinstance(v, Value)]
    return b.generic(b.shape, b.dtype, inputs, element)


@lowers(aten.masked_fill)
def masked_fill(b: Context, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)


@lowers(aten._to_copy, prims.convert_element_type)
def to_copy(b: Context, x: Value, *_: Any, **options: Any) -> Value:
    return b.cast(x, b.dtype)


@lowers(aten.copy.default, aten.fill.Tensor)
def copy(b: Context, _: Value, source: Operand, non_blocking: bool = False) -> Value:
    if not isinstance(source, Value):
        return b.full(b.shape, source, b.dtype)
    return b.expand(b.cast(source, b.dtype), b.shape)


@lowers(aten._assert_async)
def assertion(b: Context, x: Value, message: str = "an assertion failed") -> Value:
    def element(ops: Body, holds: Scalar) -> Scalar:
        ops.check(holds.to(torch.bool), message)
        return holds

    return b.generic((), torch.bool, [(b.reshape(x, ()), ())], element)
