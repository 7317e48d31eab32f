"""Arithmetic on single elements, written with Python's operators, for a `linalg.generic`."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from .._core import sizes
from .._core.floats import VaryingFloat, is_varying
from . import symbolic
from .graph import Graph, Value
from .types import Number, commas, compute_type, element_type, literal, quote


class Body:
    """The ops of one `linalg.generic`. `scalars` are the 0-d tensors that it also takes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.lines: list[str] = []
        self.scalars: dict[Value, Scalar] = {}

    def define(self, text: str) -> str:
        name = f"%s{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def emit(self, text: str, dtype: torch.dtype) -> "Scalar":
        return Scalar(self, self.define(text), dtype)

    def constant(self, value: Number, dtype: torch.dtype) -> "Scalar":
        if is_varying(value):
            return self._varying(value, dtype)
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self._symbolic(sizes.key(value)).to(dtype)
        return self.emit(f"arith.constant {literal(value, dtype)}", dtype)

    def _varying(self, number: VaryingFloat, dtype: torch.dtype) -> "Scalar":
        consumer = number.tape.consumer
        if consumer is None or (argument := consumer.scalar_argument(number)) is None:
            return self.constant(float(number), dtype)
        return self._scalar(argument).to(dtype)

    def _scalar(self, tensor: Value) -> "Scalar":
        element = Scalar(self, f"%scalar{len(self.scalars)}", tensor.dtype)
        return self.scalars.setdefault(self._graph.visible(tensor), element)

    def _symbolic(self, number: symbolic.Expression) -> "Scalar":
        """A size as an i64, or a float that is computed from sizes as an f64."""
        kind = symbolic.operator_of(number)
        if number.is_Integer or number.is_Float:
            value, dtype = (int, torch.int64) if number.is_Integer else (float, torch.float64)
            return self.constant(value(number), dtype)
        if number.is_integer and kind != "ToFloat":
            index = symbolic.value(number)
            return self.emit(f"arith.index_cast {index} : index to i64", torch.int64)
        first, *rest = (self._symbolic(part).to(torch.float64) for part in number.args)
        if kind in _FLOAT_OPERATORS:
            return functools.reduce(_FLOAT_OPERATORS[kind], rest, first)
        if kind.startswith("OpaqueUnaryFn_"):
            return first.math(kind.removeprefix("OpaqueUnaryFn_"))
        raise sizes.NotSymbolic(f"a program cannot compute the number {number}")

    def position(self, loop: int) -> "Scalar":
        """The index along `loop`, as an i64. It is global, however the loop is sharded later."""
        index = self.define(f"linalg.index {loop} : index")
        return self.emit(f"arith.index_cast {index} : index to i64", torch.int64)

    def check(self, condition: "Scalar", message: str) -> None:
        """Emits an assertion. If it fails, the program goes on and reports that when it ends.

        It does not count if one of the user's checks has failed, whichever the program runs first.
        """
        if self._graph.passed is not None:
            condition = condition | ~self._scalar(self._graph.passed)
        self.lines.append(f"cf.assert {condition}, {quote(message)}")

    def extract(self, source: Value, indices: Sequence["Scalar | int | None"]) -> "Scalar":
        """Reads one element. An index is a computed scalar, a loop's number, or None for 0."""

        def index(item: Scalar | int | None) -> str:
            if isinstance(item, Scalar):
                return self.define(f"arith.index_cast {item} : {item.type} to index")
            op = "arith.constant 0" if item is None else f"linalg.index {item}"
            return self.define(f"{op} : index")

        text = f"tensor.extract {source}[{commas(map(index, indices))}] : {source.type}"
        return self.emit(text, source.dtype)


class Scalar:
    """One element. Both operands of an operator have one type, to which a number is converted."""

    def __init__(self, body: Body, name: str, dtype: torch.dtype) -> None:
        self.body, self.name, self.dtype = body, name, dtype

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return element_type(self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, other: "Operand") -> "Scalar":
        return other if isinstance(other, Scalar) else self.body.constant(other, self.dtype)

    def apply(self, op: str, *others: "Operand") -> "Scalar":
        """An op whose operands and result have one type."""
        operands = commas([self, *map(self.like, others)])
        return self.body.emit(f"{op} {operands} : {self.type}", self.dtype)

    def _arith(self, other: "Operand", floats: str, integers: str, booleans: str) -> "Scalar":
        op = floats if self.is_float else booleans if self.dtype == torch.bool else integers
        return self.apply(f"arith.{op}", other)

    def _compare(self, other: "Operand", floats: str, integers: str) -> "Scalar":
        if self.dtype == torch.bool:
            integers = integers.replace("s", "u")
        op = f"cmpf {floats}" if self.is_float else f"cmpi {integers}"
        return self.body.emit(f"arith.{op}, {self}, {self.like(other)} : {self.type}", torch.bool)

    def convert(self, op: str, dtype: torch.dtype) -> "Scalar":
        return self.body.emit(f"arith.{op} {self} : {self.type} to {element_type(dtype)}", dtype)

    def to(self, dtype: torch.dtype) -> "Scalar":
        """Converts as `Tensor.to` does."""
        if element_type(dtype) == self.type:
            return Scalar(self.body, self.name, dtype)
        narrow = (torch.float16, torch.bfloat16)
        if torch.float32 not in (self.dtype, dtype) and (self.dtype in narrow or dtype in narrow):
            return self.to(torch.float32).to(dtype)
        if dtype == torch.bool:
            return self.ne(0)
        widens = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        sign = "s" if self.dtype.is_signed else "u"
        if self.is_float and dtype.is_floating_point:
            return self.convert("extf" if widens else "truncf", dtype)
        if self.is_float:
            # `fptosi` gives poison out of range. Going through a wider integer wraps, as PyTorch
            # does.
            return self.convert("fptosi", torch.int64 if dtype.itemsize > 2 else torch.int32).to(
                dtype
            )
        if dtype.is_floating_point:
            return self.convert(f"{sign}itofp", dtype)
        return self.convert(f"ext{sign}i" if widens else "trunci", dtype)

    def rounded(self, dtype: torch.dtype) -> "Scalar":
        """Like `to`, but for rounding an op's own result from the compute type.

        The `contract` flag tells it apart from a cast that the model asks for. The compiler may
        apply this rounding to the terms of a sum, or delay it.
        """
        if not self.is_float or self.dtype == dtype or self.dtype != compute_type(dtype):
            return self.to(dtype)
        types = f"{self.type} to {element_type(dtype)}"
        return self.body.emit(f"arith.truncf {self} fastmath<contract> : {types}", dtype)

    def where(self, true: "Operand", false: "Operand") -> "Scalar":
        """Selects `true` where this boolean holds. At least one of the two must be a `Scalar`."""
        model = true if isinstance(true, Scalar) else false
        assert isinstance(model, Scalar)
        text = f"arith.select {self}, {model.like(true)}, {model.like(false)} : {model.type}"
        return self.body.emit(text, model.dtype)

    def math(self, name: str, *others: "Operand") -> "Scalar":
        return self.apply(f"math.{name}", *others)

    def maximum(self, other: "Operand") -> "Scalar":
        return self._arith(other, "maximumf", "maxsi", "ori")

    def minimum(self, other: "Operand") -> "Scalar":
        return self._arith(other, "minimumf", "minsi", "andi")

    def eq(self, other: "Operand") -> "Scalar":
        return self._compare(other, "oeq", "eq")

    def ne(self, other: "Operand") -> "Scalar":
        return self._compare(other, "une", "ne")

    def is_nan(self) -> "Scalar":
        return self.ne(self)

    def __lt__(self, other: "Operand") -> "Scalar":
        return self._compare(other, "olt", "slt")

    def __le__(self, other: "Operand") -> "Scalar":
        return self._compare(other, "ole", "sle")

    def __gt__(self, other: "Operand") -> "Scalar":
        return self._compare(other, "ogt", "sgt")

    def __ge__(self, other: "Operand") -> "Scalar":
        return self._compare(other, "oge", "sge")

    def __add__(self, other: "Operand") -> "Scalar":
        return self._arith(other, "addf", "addi", "ori")

    def __sub__(self, other: "Operand") -> "Scalar":
        return self._arith(other, "subf", "subi", "xori")

    def __rsub__(self, other: Number) -> "Scalar":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Scalar":
        return self._arith(other, "mulf", "muli", "andi")

    def __truediv__(self, other: "Operand") -> "Scalar":
        """Integers round toward zero."""
        return self._arith(other, "divf", "divsi", "divui")

    def __rtruediv__(self, other: Number) -> "Scalar":
        return self.like(other) / self

    def __mod__(self, other: "Operand") -> "Scalar":
        """Has the sign of `self`, as in C."""
        return self._arith(other, "remf", "remsi", "remui")

    def __neg__(self) -> "Scalar":
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> "Scalar":
        return self.math("absf") if self.is_float else self.maximum(-self)

    def __and__(self, other: "Operand") -> "Scalar":
        return self.apply("arith.andi", other)

    def __or__(self, other: "Operand") -> "Scalar":
        return self.apply("arith.ori", other)

    def __xor__(self, other: "Operand") -> "Scalar":
        return self.apply("arith.xori", other)

    def __invert__(self) -> "Scalar":
        return self ^ -1


Operand = Scalar | Number

_FLOAT_OPERATORS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    **{"Add": operator.add, "Mul": operator.mul, "ToFloat": operator.add},
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloatPow", "Pow"), lambda base, exponent: base.math("powf", exponent)),
}
