"""A function under construction: its values, its nested regions and its text."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .._core import layouts, limits
from .._core.layouts import Layout, Mesh, Shape
from ..errors import Source, error_here
from .symbolic import Prologue
from .types import commas, quote, tensor_type

# The version of the text that we write; see GraphFile.h.
FORMAT = 2


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclass(eq=False)
class Value:
    """An SSA value of tensor type, defined in `block`."""

    name: str
    shape: Shape
    dtype: torch.dtype
    block: "Block"

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @functools.cached_property
    def type(self) -> str:
        return tensor_type(self.shape, self.dtype)


def typed(values: Sequence[Value]) -> str:
    """Values followed by their types, as in `%a, %b : tensor<f32>, tensor<i1>`."""
    return f"{commas(values)} : {commas(value.type for value in values)}" if values else ""


@dataclass(eq=False)
class Block:
    """The function's body, or that of an op with a region."""

    parent: "Block | None" = None
    loc: str = ""
    ops: "list[str | Block]" = field(default_factory=list)
    closed: bool = False

    def lines(self, bodies: bool) -> Iterator[str]:
        for op in self.ops:
            for line in op.split("\n") if isinstance(op, str) else op.lines(bodies):
                yield "  " + line

    def within(self, other: "Block") -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


@dataclass(eq=False)
class Call(Block):
    """A `dtensor.call`.

    Each input and output is its name, its value outside the region, and its value inside.
    `interior` maps the values that escape in other ways, as through an attribute, to extra results.
    """

    path: str = ""
    inputs: list[tuple[str, Value, Value]] = field(default_factory=list)
    outputs: list[tuple[str, Value, Value]] = field(default_factory=list)
    interior: dict[Value, Value] = field(default_factory=dict)
    # For "input" and "output", the name at each position, whether or not a tensor is there.
    orders: dict[str, list[str]] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list)

    def lines(self, bodies: bool) -> Iterator[str]:
        results = [outside for _, outside, _ in self.outputs] + list(self.interior.values())
        yielded = [inside for _, _, inside in self.outputs] + list(self.interior)
        operands = (f"{inside} = {typed([outside])}" for _, outside, inside in self.inputs)
        attributes = [
            f"input_names = [{commas(quote(name) for name, _, _ in self.inputs)}]",
            f"output_names = [{commas(quote(name) for name, _, _ in self.outputs)}]",
            *self.marks,
        ]
        if self.interior:
            attributes.append(f"interior = {len(self.interior)}")
        for side, order in self.orders.items():
            leaves = self.inputs if side == "input" else self.outputs
            if order != list(dict.fromkeys(name.partition(".")[0] for name, _, _ in leaves)):
                attributes.append(f"dtensor.{side}_order = [{commas(map(quote, order))}]")
        call = f"dtensor.call {quote(self.path)}({commas(operands)})"
        if results:
            call = f"{commas(results)} = {call} -> ({commas(r.type for r in results)})"
        yield f"{call} attributes {{{commas(attributes)}}} {{"
        yield from super().lines(bodies)
        yield f"  dtensor.yield {typed(yielded)} {self.loc}"
        yield f"}} {self.loc}"


@dataclass(eq=False)
class LocalMap(Block):
    """A `dtensor.local_map`.

    Each operand and result is a tuple: the shard's SSA name and type outside the region, and its
    value inside.
    `captured` maps the outer values that the body uses, but was not passed, to their operands.
    """

    operands: list[tuple[str, str, Value]] = field(default_factory=list)
    results: list[tuple[str, str, Value]] = field(default_factory=list)
    captured: dict[Value, Value] = field(default_factory=dict)
    # For each operand's value inside, the whole tensor and the layout that it is a shard of.
    sources: dict[Value, tuple[Value, Layout]] = field(default_factory=dict)

    def lines(self, bodies: bool) -> Iterator[str]:
        def column(rows: list[tuple[str, str, Value]], index: int) -> str:
            return commas(row[index] for row in rows)

        names = f"{column(self.results, 0)} = " if self.results else ""
        yield (
            f"{names}dtensor.local_map "
            f"{column(self.operands, 0)} : ({column(self.operands, 1)}) -> "
            f"({column(self.results, 1)}) {{"
        )
        if bodies:
            yield f"^bb0({commas(f'{value}: {value.type}' for _, _, value in self.operands)}):"
            yield from super().lines(bodies)
            yield f"  dtensor.yield {typed([value for _, _, value in self.results])} {self.loc}"
        yield f"}} {self.loc}"


class Concatenation(NamedTuple):
    """A `tensor.concat`. `op` is its entry in its block, by which it can be found and replaced."""

    parts: Sequence[Value]
    dim: int
    op: "str | Block"
    source: Source


class Recomputation(NamedTuple):
    """One run of a checkpoint's function in the backward, and the path of the module around it."""

    number: int
    module: str | None


class Graph:
    """The function being built. Ops are appended to `block`, with the location `source`."""

    def __init__(self, mesh: Mesh, coordinates: Shape) -> None:
        self.mesh = mesh
        self.coordinates = coordinates
        self.body = self.block = Block()
        self.source = Source("", 0, 0)
        # The path of the module that new ops belong to. Only the backward needs it, where ops are
        # outside the `dtensor.call` regions of their modules.
        self.module: str | None = None
        self.recomputation: Recomputation | None = None
        self._recomputations = itertools.count()
        self.local_map: LocalMap | None = None
        # The concatenations by their results. Those that extend a cache are rewritten after
        # tracing.
        self.concatenations: dict[Value, Concatenation] = {}
        # Whether the user's checks so far have passed. If not, no write may reach the caller.
        self.passed: Value | None = None
        # Is told the rows and the columns of each matmul in bf16 or f16 that has no batch.
        self.on_matmul: Callable[[int, int], None] = lambda rows, columns: None
        self._aliases: dict[str, dict[str, str]] = {}
        # Values in local_maps are numbered apart: a body may differ between ranks, and the text
        # after it must not.
        self._numbers = {False: itertools.count(), True: itertools.count()}

    def alias(self, kind: str, attribute: str) -> str:
        """The alias, such as `#map3`, that the text will define for `attribute`."""
        aliases = self._aliases.setdefault(kind, {})
        return aliases.setdefault(attribute, f"#{kind}{len(aliases)}")

    @property
    def loc(self) -> str:
        file, line, column = self.source
        position = f"{quote(file)}:{line}:{column}"
        if self.module is not None:
            position = f"fused<{quote(self.module)}>[{position}]"
        return f"loc({self.alias('loc', f'loc({position})')})"

    @contextlib.contextmanager
    def recomputing(self, module: str | None) -> Iterator[None]:
        """Marks the enclosed ops, so that the compiler does not merge them with equal ones."""
        outer = self.recomputation
        self.recomputation = Recomputation(next(self._recomputations), module)
        try:
            yield
        finally:
            self.recomputation = outer

    @property
    def marks(self) -> list[str]:
        """The attributes of a new op that computes something, or that calls a module."""
        current = self.recomputation
        return [] if current is None else [f"dtensor.recomputation = {current.number}"]

    def layout(self, layout: Layout) -> str:
        return self.alias("layout", f"#dtensor.layout<#mesh, {layouts.spell(layout)}>")

    def name(self) -> str:
        local = self.local_map is not None
        number = next(self._numbers[local])
        return f"%local{number}" if local else f"%{number}"

    def value(self, shape: Sequence[int], dtype: torch.dtype, block: Block | None = None) -> Value:
        limits.check_tensor(shape)
        return Value(self.name(), tuple(shape), dtype, block or self.block)

    def append(self, text: str) -> None:
        self.block.ops.append(f"{text} {self.loc}")

    def emit(self, text: str, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """Appends an op with one result, whose type follows `text`."""
        result = self.value(shape, dtype)
        self.append(f"{result} = {text} {result.type}")
        return result

    def visible(self, value: Value) -> Value:
        """Makes `value` usable in the current block, by adding results or operands to regions."""
        while value.block.closed:
            call = value.block
            if not isinstance(call, Call):
                raise error_here("a tensor from inside a local_map is used outside it; return it")
            if value not in call.interior:
                call.interior[value] = self.value(value.shape, value.dtype, call.parent)
            value = call.interior[value]
        region = self.local_map
        if region is None or value.block.within(region):
            return value
        if value not in region.captured:
            region.captured[value] = self.pass_shard(value, self.mesh.replicated())
        return region.captured[value]

    def open_call(self, path: str, inputs: Sequence[tuple[str, Value]]) -> Call:
        call = Call(self.block, self.loc, path=path, marks=self.marks)
        call.inputs = [(name, v, self.value(v.shape, v.dtype, call)) for name, v in inputs]
        self.block = call
        return call

    def close_call(self, call: Call, outputs: Sequence[tuple[str, Value]]) -> None:
        self._close(call)
        call.outputs = [(name, self.value(v.shape, v.dtype), v) for name, v in outputs]

    def _close(self, block: Block) -> None:
        assert block.parent is not None
        block.closed, self.block = True, block.parent
        self.block.ops.append(block)

    def _place(self, value: Value, layout: Layout) -> tuple[str, str]:
        name, placed = self.name(), tensor_type(value.shape, value.dtype, self.layout(layout))
        self.append(f"{name} = dtensor.redistribute {typed([value])} to {self.layout(layout)}")
        return name, placed

    def redistribute(self, value: Value, layout: Layout) -> Value:
        name, placed = self._place(value, layout)
        return self.emit(f"tensor.cast {name} : {placed} to", value.shape, value.dtype)

    def _shard_type(self, shape: Shape, dtype: torch.dtype, layout: Layout) -> str:
        sizes = ["?" if n is None else n for n in layouts.local_sizes(shape, layout, self.mesh)]
        return tensor_type(sizes, dtype, f"#dtensor.piece<{self.layout(layout)}>")

    def open_local_map(self) -> LocalMap:
        self.block = self.local_map = LocalMap(self.block, self.loc)
        return self.local_map

    def reopen_local_map(self, region: LocalMap) -> None:
        """Opens a local_map that starts with the operands and the body of a closed one."""
        assert region.parent is not None
        # The body's values refer to `region` as their block, so `region` itself is reopened, and a
        # copy stays in its old position.
        siblings = region.parent.ops
        siblings[siblings.index(region)] = replace(region, ops=list(region.ops))
        sources = [(self.visible(v), at, inside) for inside, (v, at) in region.sources.items()]
        region.parent, region.closed, region.operands, region.results = self.block, False, [], []
        self.block = self.local_map = region
        for source in sources:
            self.pass_shard(*source)

    def pass_shard(self, value: Value, layout: Layout, inside: Value | None = None) -> Value:
        """Gives the open local_map this rank's shard of a value from above it."""
        region, block = self.local_map, self.block
        assert region is not None and region.parent is not None
        self.block, self.local_map = region.parent, None
        name, placed = self._place(value, layout)
        shard = self.name()
        self.append(f"{shard} = dtensor.to_local {name} : {placed}")
        self.block, self.local_map = block, region
        shape = layouts.shard_shape(value.shape, layout, self.mesh, self.coordinates)
        inside = inside or self.value(shape, value.dtype, region)
        region.sources[inside] = value, layout
        region.operands.append((shard, self._shard_type(value.shape, value.dtype, layout), inside))
        return inside

    def close_local_map(self, results: Sequence[tuple[Value, Shape, Layout]]) -> list[Value]:
        """Yields each (shard, global shape, layout) of `results`. Returns the global values."""
        region, self.local_map = self.local_map, None
        assert region is not None
        self._close(region)
        wholes = []
        for value, shape, layout in results:
            shard, whole = self.name(), self.name()
            shard_type = self._shard_type(shape, value.dtype, layout)
            placed = tensor_type(shape, value.dtype, self.layout(layout))
            region.results.append((shard, shard_type, value))
            self.append(f"{whole} = dtensor.from_local {shard} : {shard_type} -> {placed}")
            wholes.append(self.emit(f"tensor.cast {whole} : {placed} to", shape, value.dtype))
        return wholes

    def text(
        self,
        plan: Sequence[str],
        attributes: Sequence[str],
        arguments: Sequence[tuple[Value, Sequence[str]]],
        results: Sequence[tuple[Value, Sequence[str]]],
        bodies: bool = True,
        prologue: Prologue | None = None,
    ) -> str:
        """The whole module. Arguments and results come with their attributes.

        Without `bodies`, local_maps are left empty and the text does not parse.
        """
        loc = self.loc
        # A local_map's body may add indexing maps, which renumbers later ones. So without the
        # bodies, maps are printed inline.
        aliases = {kind: each for kind, each in self._aliases.items() if bodies or kind != "map"}
        axes = zip(self.mesh.names, self.mesh.shape, strict=True)
        inputs = [f"\n    {v}: {v.type} {{{commas(attrs)}}} {loc}" for v, attrs in arguments]
        body = [*self.body.lines(bodies), f"  return {typed([v for v, _ in results])} {loc}"]
        if prologue:
            inputs += [f"\n    {argument} {loc}" for argument in prologue.arguments()]
            resolved = prologue.resolve("\n".join(body))
            body = [*(f"  {line} {loc}" for line in prologue.lines), resolved]
        outputs = (f"\n    {v.type} {{{commas(attrs)}}}" for v, attrs in results)
        suffix = f" attributes {{{commas(attributes)}}}" if attributes else ""
        signature = f"func.func @forward({','.join(inputs)}) -> ({','.join(outputs)}){suffix} {{"
        lines = [
            f"#mesh = #dtensor.mesh<{commas(f'{quote(name)} = {size}' for name, size in axes)}>",
            *(f"{name} = {text}" for kind in aliases.values() for text, name in kind.items()),
            f"module attributes {{dtensor.format = {FORMAT}}} {{",
            *plan,
            prologue.resolve(signature) if prologue else signature,
            *body,
            f"}} {loc}",
            "}\n",
        ]
        if bodies:
            return "\n".join(lines)
        maps = {name: text for text, name in self._aliases.get("map", {}).items()}
        return re.sub(r"#map\d+", lambda name: maps.get(name[0], name[0]), "\n".join(lines))
