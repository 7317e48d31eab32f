"""PyTorch's private machinery for symbolic shapes."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from .._core import branches
from .._core.sizes import NotSymbolic
from ..errors import is_library


class _ShapeEnv(ShapeEnv):
    on_guard: Callable[[], None]

    def _log_guard(self, prefix: str, *_: Any, **__: Any) -> None:
        if prefix == "eval":
            self.on_guard()


class SizeEnvironment:
    """The symbols of one trace, and the guards on them. `on_guard` is called for each guard."""

    def __init__(self, on_guard: Callable[[], None]) -> None:
        self._shapes = _ShapeEnv(duck_shape=False, allow_scalar_outputs=False)
        self._shapes.on_guard = on_guard
        self._fake_tensors = FakeTensorMode(
            shape_env=self._shapes, allow_fallback_kernels=False, allow_non_fake_inputs=True
        )
        self._fake_tensors.cache_enabled = False

    @contextlib.contextmanager
    def fake_tensors(self) -> Iterator[None]:
        """A context in which PyTorch's ops give tensors with symbolic shapes and no data."""
        # The mode would log the traceback of a bad call, which the caller is about to be told of.
        logger = logging.getLogger(FakeTensorMode.__module__)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with self._fake_tensors:
                yield
        finally:
            logger.disabled = was_disabled

    def symbol(self, name: str, value: int, valid: range) -> Any:
        from torch._dynamo.source import ConstantSource

        source: Source = ConstantSource(f"size{len(self._shapes.var_to_range)}")
        symbol = self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
        self._shapes.constrain_symbol_range(symbol, valid.start, valid.stop - 1)
        return self._shapes.create_symintnode(symbol, hint=value)

    def owns(self, number: Any) -> bool:
        return number.node.shape_env is self._shapes

    def simplify(self, expression: Any) -> Any:
        """Rewrites `expression` with the equalities that the guards have established."""
        replace = self._shapes.replace
        equations = (guard.expr for guard in self._shapes.guards if guard.expr.func is sympy.Eq)
        # PyTorch solves for symbols, but keeps an equation such as n // 4 == 2 as it is.
        constants = {replace(each.lhs): each.rhs for each in equations if each.rhs.is_Integer}
        return replace(sympy.sympify(expression)).xreplace(constants)

    def range_of(self, symbol: Any) -> range:
        bounds = self._shapes.var_to_range[symbol]
        return range(int(bounds.lower), int(bounds.upper) + 1)

    def guards(self) -> list[Any]:
        if any(self._shapes.deferred_runtime_asserts.values()):
            raise NotSymbolic("an op leaves a check of its sizes for when it runs")
        return [guard.expr for guard in self._shapes.guards]

    def implies(self, guard: Any) -> bool:
        """Whether `guard` holds for all values in the symbols' ranges."""
        return self._shapes.bound_sympy(self._shapes.replace(guard)).lower is sympy.true

    @staticmethod
    def describe(expression: Any, names: Mapping[Any, str]) -> str:
        renamed = {symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}
        return str(PythonPrinter().doprint(expression.xreplace(renamed)))

    @staticmethod
    def function(
        symbols: Sequence[Any], expressions: Sequence[Any], lazy: bool = False
    ) -> Callable[..., Any]:
        """Compiles `expressions` to a Python function of the values of `symbols`.

        It returns a list of their values, or with `lazy` their short-circuiting `and`.
        """
        printed = [f"({PythonPrinter().doprint(sympy.sympify(each))})" for each in expressions]
        body = " and ".join(["True", *printed]) if lazy else f"[{', '.join(printed)}]"
        function: Callable[..., Any] = eval(
            f"lambda {', '.join(map(str, symbols))}: {body}", dict(SYMPY_INTERP)
        )
        return function


def _is_called_by_user() -> bool:
    """Whether the function that calls this one was itself called from the user's code."""
    return not is_library(sys._getframe(2).f_code.co_filename)


def _number_type(size: Any) -> type:
    return int if issubclass(type(size), torch.SymInt) else float


def disguised_attribute(size: Any, name: str) -> Any:
    """A `__getattribute__` that makes `isinstance(size, int)` true in the user's code."""
    is_asked = name == "__class__" and _is_called_by_user()
    return _number_type(size) if is_asked else object.__getattribute__(size, name)


def deciding(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps a comparison of symbolic numbers, so that the user's code gets a plain `bool`."""

    def decide(size: Any, other: Any) -> Any:
        outcome = compare(size, other)
        return bool(outcome) if type(outcome) is torch.SymBool and _is_called_by_user() else outcome

    return decide


def printing_value(method: Callable[..., str]) -> Callable[..., str]:
    """Wraps `__repr__` or `__format__`, so that the user's code gets the value, not the symbol."""

    def text(size: Any, *options: Any) -> str:
        if not _is_called_by_user():
            return method(size, *options)
        if branches.is_only_a_message(sys._getframe(1)):
            return branches.BLANK
        return str(getattr(_number_type(size)(size), method.__name__)(*options))

    return text
