"""Python floats whose values may differ between the calls of one program.

Traced code gets a `VaryingFloat` in place of such a float. Its arithmetic is recorded on a `Tape`,
which each call replays on the host, so it rounds exactly as Python's does. A step that gives
anything but a float, such as `t > 0` or `int(t)`, is a guard: it must give the same in each call.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeGuard

import torch

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def is_float_type(kind: type) -> bool:
    """Whether floats of this type may vary. NumPy's `float64` is a subclass of `float`."""
    return kind is float or (issubclass(kind, float) and kind.__module__ == "numpy")


class Consumer(Protocol):
    """The trace whose ops take the floats."""

    def scalar_argument(self, number: "VaryingFloat") -> Any:
        """The graph's argument that holds `number`, or None if the current op cannot have one."""

    def fix_floats(self) -> NoReturn:
        """Starts the trace again, with ordinary floats."""


class _Earlier(NamedTuple):
    """An operand that is the result of an earlier step."""

    step: int


class _Step(NamedTuple):
    # None for a step that takes the tape's next input.
    function: Callable[..., Any] | None
    operands: Sequence[Any]
    # What each call must get: a float of this type, an exception of this type, or else this value.
    outcome: Any


def _attempt(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, Any]:
    """The result or the exception of a step, and its outcome."""
    try:
        result = function(*operands)
    except (ArithmeticError, ValueError) as error:
        return None, type(error)
    return result, type(result) if is_float_type(type(result)) else result


class Tape:
    """The steps that traced code has taken on varying floats, in order."""

    def __init__(self) -> None:
        self.consumer: Consumer | None = None
        self._steps: list[_Step] = []
        # A model's layers repeat the same steps, which then share one argument of the graph.
        self._positions: dict[Hashable, int] = {}

    def add_input(self, value: float) -> "VaryingFloat":
        self._steps.append(_Step(None, (), type(value)))
        return VaryingFloat(self, len(self._steps) - 1, value)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Records and returns `function(*operands)`."""
        examples = [each.example if type(each) is VaryingFloat else each for each in operands]
        stored = [_Earlier(each.step) if type(each) is VaryingFloat else each for each in operands]
        result, outcome = _attempt(function, examples)
        position = self._positions.setdefault((function, *map(repr, stored)), len(self._steps))
        if position == len(self._steps):
            self._steps.append(_Step(function, stored, outcome))
        if is_float_type(type(result)):
            return VaryingFloat(self, position, result)
        return function(*examples)

    def replay(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The result of each step for these inputs, or None if one has another outcome."""
        results: list[Any] = []
        remaining = iter(inputs)
        for function, operands, expected in self._steps:
            if function is None:
                outcome = type(result := next(remaining))
            else:
                values = [results[x.step] if type(x) is _Earlier else x for x in operands]
                result, outcome = _attempt(function, values)
            if outcome != expected:
                return None
            results.append(result)
        return results


class _Node:
    """What PyTorch's C++ holds for a `VaryingFloat`, or for a constant or a bool that meets one."""

    def __init__(self, tape: Tape, number: Any) -> None:
        self.tape, self.number = tape, number

    def is_bool(self) -> bool:
        return type(self.number) is bool

    def is_float(self) -> bool:
        return not self.is_bool()

    def is_int(self) -> bool:
        return False

    is_nested_int = is_int

    def guard_float(self, *_: Any) -> float:
        return float(self.number)

    def guard_bool(self, *_: Any) -> bool:
        return bool(self.number)

    def wrap_float(self, constant: float) -> "_Node":
        return _Node(self.tape, constant)

    def __getattr__(self, name: str) -> Callable[..., "_Node"]:
        if name in (*_COMPARISONS, "add", "sub", "mul"):
            function = getattr(operator, name)
            return lambda other: _Node(self.tape, function(self.number, other.number))
        # PyTorch is about to compute in a way that the tape would not see.
        if self.tape.consumer is not None:
            self.tape.consumer.fix_floats()
        raise AttributeError(name)


class VaryingFloat(torch.SymFloat):
    """The result of a step of `tape`. PyTorch passes a `SymFloat` to its ops as it does a float."""

    def __init__(self, tape: Tape, step: int, example: float) -> None:
        self.tape, self.step, self.example = tape, step, example

    @property
    def node(self) -> _Node:  # type: ignore[override]
        return _Node(self.tape, self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def fixed(self) -> float:
        """The value in this call, which the program is then specialized on."""
        self.tape.apply(repr, self)
        return self.example

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (float(self),)

    def __deepcopy__(self, memo: Any = None) -> "VaryingFloat":
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> Any:
        """The rest, such as `real` or NumPy's `item`."""
        getattr(self.example, name)
        return getattr(self.fixed(), name)


def unwrapped(value: Any) -> Any:
    """`value`, or the `VaryingFloat` that it was before it went through PyTorch's C++."""
    node: Any = value.node if type(value) is torch.SymFloat else None
    return node.number if type(node) is _Node else value


def is_varying(value: object) -> TypeGuard[VaryingFloat]:
    return type(value) is VaryingFloat


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(number: VaryingFloat, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        kind, order = type(other), -1 if is_reflected else 1
        if kind in (VaryingFloat, int, bool) or is_float_type(kind):
            return number.tape.apply(function, *(number, other)[::order])
        return function(*(number.fixed(), other)[::order])

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda number, *options: number.tape.apply(function, number, *options)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(VaryingFloat, f"__{_name}__", _binary(getattr(operator, _name), False))
    setattr(VaryingFloat, f"__r{_name}__", _binary(getattr(operator, _name), True))
for _name in _COMPARISONS:
    setattr(VaryingFloat, f"__{_name}__", _binary(getattr(operator, _name), False))
for _function in (
    *(operator.neg, operator.pos, abs, bool, int, round, repr, str, format),
    *(math.floor, math.ceil, math.trunc),
):
    setattr(VaryingFloat, f"__{_function.__name__}__", _unary(_function))
for _name in "is_integer", "as_integer_ratio", "hex", "conjugate":
    setattr(VaryingFloat, _name, _unary(getattr(float, _name)))
