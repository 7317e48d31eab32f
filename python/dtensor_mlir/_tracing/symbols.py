"""Decides which sizes and floats of a call are symbolic, and which calls its trace serves."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core import sizes, torch_internals
from .._core.floats import VaryingFloat
from .._ir.symbolic import Prologue, Symbol
from .._ir.types import commas, quote
from ..errors import Error, Source, error_here, user_source
from .arguments import Slot
from .assumptions.calls import Assumptions
from .symbol_internals import SizeEnvironment

# For each size of a call, by names such as "x.1", the last few values that it has had. A float is
# there by its bits.
History = Mapping[str, tuple[int, ...]]
# The values of a program's `index` arguments.
Sizes = tuple[int, ...]

# PyTorch's shape functions treat 0 and 1 specially, so those values are never symbolic.
_VALID = range(2, 2**31)
_VALUES_KEPT = 4
# The name under which a history says that a trace of this call has failed with varying floats.
_FLOATS_FIXED = "fixed floats"


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("d", value))


class Size(NamedTuple):
    """A symbolic size of an exported graph, whose value is `times * n + plus`.

    Each run of the program chooses n. Whatever `least` is, n must be at least 2, both in a run and
    in the example arguments.

    Args:
        name: the name of n. Sizes with the same name share their n.
        least: the smallest n.
        most: the largest n, or None for no limit.
        times: the factor of n.
        plus: what is added to `times * n`.

    Example:
        >>> tokens = dtm.Size("tokens", most=4096)
        >>> sizes = {"x.0": tokens, "mask.1": tokens}
        >>> graph = dtm.export(model, (x, mask), mesh={"tp": 2}, plan=plan, symbolic=sizes)
    """

    name: str
    least: int = 0
    most: int | None = None
    times: int = 1
    plus: int = 0


class Fit(NamedTuple):
    """Tells which calls a program with symbolic sizes is valid for.

    A call's extents are the sizes of its tensors, then its integers, then the sizes of `slots`.
    """

    # The modules' tensors that have symbolic sizes.
    slots: Sequence[Slot]
    # From a call's extents, gives the program's size arguments, or None if the call does not fit.
    sizes_for: Callable[[Sequence[int]], Sizes | None]
    # The guards on sizes, as text that starts with the source line that added each.
    conditions: list[str]

    @property
    def guards(self) -> set[str]:
        """The conditions without their source lines."""
        return {condition.rpartition(": ")[2] for condition in self.conditions}


class Symbols:
    """The symbolic sizes and the varying floats of one trace. It is true if there are any.

    A size is symbolic if it is `declared`, or if it differs from an earlier value in its `history`.
    `floats` has the names of the floats that differ from theirs, by their steps on the tape.
    """

    def __init__(self, history: History | None, declared: Mapping[str, Size] = {}) -> None:
        self._history, self._declared = history, declared
        self.seen: dict[str, tuple[int, ...]] = {}
        # Sizes that have always changed together share a symbol.
        self._symbols: dict[tuple[int, ...] | str, tuple[int, str]] = {}
        self._must_fit: set[Any] = set()
        self._sources: list[Source] = []
        self.assumptions = Assumptions()
        self.floats: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self._symbols or self.floats)

    @functools.cached_property
    def environment(self) -> SizeEnvironment:
        return SizeEnvironment(lambda: self._sources.append(user_source()))

    def _see(self, name: str, value: int) -> tuple[int, ...]:
        before = (self._history or {}).get(name, ())
        values = before if before[-1:] == (value,) else (*before, value)[-_VALUES_KEPT:]
        self.seen[name] = values
        return values

    def has_varied(self, name: str, value: float) -> bool:
        """Notes the value of the float `name`, and tells whether it has had another."""
        return self._history is not None and len(self._see(f"float {name}", _bits(value))) > 1

    def history_for_varying(self, name: str, new: float) -> dict[str, int]:
        """A history in which the float `name` varies, if it is fixed so far and `new` differs."""
        values = self.seen.get(f"float {name}", ())
        is_new = len(values) == 1 and values[0] != _bits(new)
        is_allowed = _FLOATS_FIXED not in (self._history or ())
        return {f"float {name}": _bits(new)} if is_new and is_allowed else {}

    def _float(self, value: float) -> VaryingFloat:
        self.assumptions.has_floats = True
        return self.assumptions.tape.add_input(value)

    def varying(self, name: str, value: float) -> Any:
        """The stand-in for the tape's next input."""
        number = self._float(value)
        self.floats[number.step] = name
        return number

    def float_argument(self, name: str, value: float) -> float:
        """What the code sees in place of a float that the caller passes."""
        if self.has_varied(name, value):
            return self.varying(name, value)  # type: ignore[no-any-return]
        return self._float(value).fixed()

    def floats_as_they_are(self) -> dict[str, int]:
        """A history in which each float that varies has only ever had its present value."""
        names = (f"float {name}" for name in self.floats.values())
        return {_FLOATS_FIXED: 1, **{name: self.seen[name][-1] for name in names}}

    def size(self, name: str, value: int) -> int:
        """The size called `name`: `value` itself, or a symbol whose example is `value`."""
        values = self._see(name, value)
        if name in self._declared:
            return self._declare(name, value, self._declared[name])
        if len(values) == 1 or value not in _VALID:
            return value
        if values not in self._symbols:
            self._symbols[values] = self.environment.symbol(name, value, _VALID), name
        return self._symbols[values][0]

    def _declare(self, name: str, value: int, size: Size) -> int:
        example = (value - size.plus) // size.times
        if example not in _VALID:
            raise Error(f"the size {name!r} cannot be symbolic in an example where it is 0 or 1")
        if size.name not in self._symbols:
            stop = _VALID.stop if size.most is None else min(size.most + 1, _VALID.stop)
            valid = range(max(size.least, _VALID.start), stop)
            # The graph's argument for n takes the name of a size that equals n, such as "x.1", if
            # there is one.
            same = (each for each, other in self._declared.items() if other == Size(*size[:3]))
            known_as = next(same, size.name)
            self._symbols[size.name] = self.environment.symbol(known_as, example, valid), known_as
        symbol, _ = self._symbols[size.name]
        return symbol if (size.times, size.plus) == (1, 0) else size.times * symbol + size.plus

    def separate_few_tokens(self, rows: int, columns: int, most: int) -> None:
        """Lets the program serve only calls in which this matmul has few tokens, or only others.

        The compiler knows just the range of each symbol. So in a product such as batch * length,
        each factor gets its own limit: from 2 * 3, with `most` of 16, they get 4 * 4.
        """
        symbolic = [n for n in (rows, columns) if sizes.is_symbolic(n)]
        if len(symbolic) != 1 or any(type(n) is int and n <= most for n in (rows, columns)):
            return
        tokens = symbolic[0]
        expression = torch_internals.expression_of(tokens)
        if len(expression.free_symbols) <= 1:
            bool(tokens <= most)
            return
        by_symbol = {
            torch_internals.original_expression_of(n): n for n, _ in self._symbols.values()
        }
        limits = {s: sizes.example(n) for s, n in by_symbol.items() if expression.has(s)}
        if not all(factor.is_Atom for factor in expression.as_ordered_factors()) or tokens > most:
            return
        while True:
            least = min(limits, key=limits.__getitem__)
            if expression.subs(limits | {least: limits[least] + 1}) > most:
                break
            limits[least] += 1
        for symbol, limit in limits.items():
            bool(by_symbol[symbol] <= limit)

    def names(self) -> list[str]:
        return [name for _, name in self._symbols.values()]

    def would_vary(self, name: str, new: int) -> bool:
        """Whether the size `name` is fixed so far, but would be symbolic after seeing `new`."""
        values = self.seen.get(name, ()) if self._history is not None else ()
        return len(values) == 1 and values[0] in _VALID and values[0] != sizes.example(new)

    def require_own(self, number: Any) -> None:
        if not (self._symbols and self.environment.owns(number)):
            raise error_here(f"the size {number} is left from an earlier compilation")

    def _arguments(self) -> list[Symbol]:
        """The symbols that become arguments: those that no guard has expressed by the others."""
        found = {}
        for size, name in self._symbols.values():
            symbol = torch_internals.original_expression_of(size)
            if self.environment.simplify(symbol) == symbol:
                valid = self.environment.range_of(symbol)
                found[symbol] = Symbol(symbol, quote(name), valid, sizes.example(size))
        return list(found.values())

    def prologue(self) -> Prologue | None:
        if not self._symbols:
            return None
        return Prologue(self._arguments(), self.environment.simplify, self._must_fit)

    def evaluator(self, number: Any) -> Callable[[Sizes], Any]:
        """A function from a call's sizes to the value of `number`. Call it only after tracing."""
        if type(number) is VaryingFloat:
            result_of, step = self.assumptions.result_of, number.step
            return lambda _: result_of(step)
        expression = sizes.key(number)

        @functools.cache
        def function() -> Callable[..., Any]:
            symbols = [argument.expression for argument in self._arguments()]
            return self.environment.function(symbols, [self.environment.simplify(expression)])

        return lambda values: function()(*values)[0]

    def require_symbolic(self) -> None:
        """Raises if a declared size does not exist, or has a guard that its range does not imply.

        An exported program has no Python around it, and can check only the ranges of its sizes.
        """
        for name in self._declared:
            if name not in self.seen:
                raise Error(f"the call has no size {name!r}; it has {commas(map(repr, self.seen))}")
        for guard, source in self._guards():
            symbols = guard.free_symbols
            is_fixed = any(self.environment.simplify(symbol).is_Integer for symbol in symbols)
            if is_fixed or not self.environment.implies(guard):
                raise Error(
                    f"{self._describe(guard, source)} is assumed here, which an exported graph "
                    "cannot check; leave those sizes out of `symbolic`, or use --static"
                )

    def _guards(self) -> list[tuple[Any, Source]]:
        guards = self.environment.guards() if self._symbols else []
        return list(zip(guards, self._sources, strict=True))

    def _describe(self, guard: Any, source: Source) -> str:
        names = {torch_internals.original_expression_of(n): s for n, s in self._symbols.values()}
        return f"{source}: {self.environment.describe(guard, names)}"

    def fit(self, extents: Sequence[int], slots: Sequence[Slot]) -> Fit | None:
        """The `Fit` of a trace whose call had `extents`, or None if it needs none."""
        if not self._symbols or self._declared:
            return None
        environment = self.environment
        spelled = [
            torch_internals.original_expression_of(n) if sizes.is_symbolic(n) else n
            for n in extents
        ]
        symbols = [torch_internals.original_expression_of(n) for n, _ in self._symbols.values()]
        positions = list(map(spelled.index, symbols))
        kept = [symbols.index(argument.expression) for argument in self._arguments()]
        expected = environment.function(symbols, spelled)
        fitting = [bound for each in self._must_fit for bound in (each < 2**63, each >= -(2**63))]
        holds = environment.function(symbols, [*environment.guards(), *fitting], lazy=True)
        if not holds(*(sizes.example(size) for size, _ in self._symbols.values())):
            raise sizes.NotSymbolic("the code computes with integers of more than 64 bits")

        def sizes_for(given: Sequence[int]) -> Sizes | None:
            if len(given) != len(spelled):
                return None
            values = [given[position] for position in positions]
            if all(map(_VALID.__contains__, values)) and expected(*values) == given:
                return tuple(values[index] for index in kept) if holds(*values) else None
            return None

        return Fit(slots, sizes_for, [self._describe(*each) for each in self._guards()])
