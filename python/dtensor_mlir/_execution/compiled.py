"""A compiled function: finds the program that serves a call, or has a new one compiled."""

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from .._compiling.reporter import warn
from .._core import layouts, module_internals
from .._core.growing_internals import ignoring_subclasses
from .._core.layouts import Layout, Shape
from .._guards import signatures
from .._guards.operands import Operands
from .._ranks.planning import callee_for
from .._runtime import internals
from .._tracing.refusals import Culprit, NotCompilable
from .._tracing.symbols import Fit, Sizes
from .._tracing.trace import current
from ..errors import Error, user_source
from ..options import Options
from ..report import Report
from . import tensors
from .compiler import Compiler, Entry
from .verdicts import Verdict, Verdicts

# How many programs are kept for calls with the same arguments. Each state of the modules, such as
# train or eval, needs one.
_STATES_KEPT = 8
# How many programs with symbolic sizes are kept for a family. Each state may need several.
_SYMBOLIC_KEPT = 64
# How many programs are kept in all. Each holds memory and a file descriptor.
_PROGRAMS_KEPT = 128
# A family that is compiled for this many different sizes gets a warning.
_TOO_MANY_SHAPES = 8

_AGAIN = "this call is compiled again and again"
_CHANGING = f"{_AGAIN}, as an attribute or a variable changes"

# For each of a call's tensors, its local shape on every rank.
_ShardShapes = Sequence[Sequence[Shape]]


def _modes() -> Hashable:
    """A key for the global settings that change what traced code does."""
    casts = internals.is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )
    hooks = module_internals.global_hooks()
    return torch.is_grad_enabled(), casts, torch.get_default_dtype(), hooks


@dataclass
class _Family:
    """The programs, newest first, for calls whose arguments differ only in sizes and integers."""

    static: dict[Hashable, list[Entry]] = field(default_factory=dict)
    symbolic: list[Entry] = field(default_factory=list)
    # Why these calls cannot have symbolic sizes, if they cannot.
    obstacle: str = ""
    # How many compilations were caused by new sizes.
    shapes_compiled: int = 0
    calls: int = 0
    verdicts: Verdicts = field(default_factory=Verdicts)

    def entries(self) -> Iterator[Entry]:
        return itertools.chain(self.symbolic, *self.static.values())

    def drop(self, entry: Entry) -> None:
        self.symbolic = [each for each in self.symbolic if each is not entry]
        for key, entries in list(self.static.items()):
            self.static[key] = [each for each in entries if each is not entry]
            if not self.static[key]:
                del self.static[key]

    def note_compilation(self, entry: Entry, stale: int) -> None:
        """Warns of repeated compilations.

        `stale` counts the programs that had the right sizes, but whose guards failed.
        """
        if stale >= _STATES_KEPT:
            warn(_CHANGING)
        self.shapes_compiled += not stale
        if not stale and self.shapes_compiled == _TOO_MANY_SHAPES:
            reasons = entry.fit.conditions if entry.fit else [self.obstacle]
            warn("\n".join([f"{_AGAIN}, as its sizes change", *filter(None, reasons)]))


class Compiled:
    """The programs of `function`. The plan's paths start at `module`, if there is one.

    Attributes:
        is_eager: whether the last call could not be compiled.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        mesh: DeviceMesh | None,
        options: Options,
    ) -> None:
        self._compiler = Compiler(function, module, mesh, options, run_redistribute)
        self._eager_module = module if options.has_eager_fallback else None
        self.is_eager = False
        self._keys = signatures.Keys()
        self._callee = callee_for(function, module)
        self._families: dict[Hashable, _Family] = {}
        # Each program with the key of its family, oldest first.
        self._kept: list[tuple[Hashable, Entry]] = []

    @property
    def report(self) -> Report | None:
        return self._compiler.reporter.report

    @property
    def takes_shards(self) -> bool:
        """Whether a plain argument has turned out to be this rank's shard of a larger tensor."""
        return self._compiler.takes_shards is not None

    def _static_key(self, operands: Operands, kinds: Hashable, sizes: Hashable) -> Hashable:
        """A key for a call's sizes, by which its family finds programs without symbolic ones.

        `kinds` and `sizes` are from `Keys.kinds`.
        """
        inputs, everywhere = operands.tensors, None
        if world := self._compiler.takes_shards:
            # Another rank's shard may have changed its size, while this one's has not.
            ours = hash(tuple((tuple(tensor.shape), tensor.stride()) for tensor in inputs))
            everywhere = world.gather_bytes(struct.pack("q", ours))
        return everywhere, sizes or self._keys.sizes(operands.distinct, kinds), *operands.numbers

    def _shard_shapes(self, inputs: Sequence[torch.Tensor]) -> _ShardShapes:
        if not (world := self._compiler.takes_shards):
            return ()
        ours = [tuple(tensor.shape) for tensor in inputs]
        return list(zip(*world.gather(ours, "the arguments' sizes"), strict=False))

    def _sizes(
        self, fit: Fit, shards: dict[int, Layout], operands: Operands, everywhere: _ShardShapes
    ) -> Sizes | None:
        """The values of a program's symbolic sizes in this call, or None if it cannot serve it."""
        shapes = signatures.global_shapes(operands.tensors)
        for position, layout in shards.items():
            assert self._compiler.takes_shards is not None
            mesh, what = self._compiler.takes_shards.mesh, f"tensor {position} of the call"
            shapes[position] = layouts.global_shape(everywhere[position], layout, mesh, what)
        held: list[Any] = [table.get(key) for table, key in fit.slots]
        if not all(isinstance(each, torch.Tensor) for each in held):
            return None
        extents = itertools.chain(*shapes, operands.numbers, *signatures.global_shapes(held))
        return fit.sizes_for(list(extents))

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the function. The caller must have disabled torch.compile around this.

        With an eager fallback, this may return a `Verdict` instead, on all ranks.
        """
        return self._callee.call(self._attempt, args, kwargs)

    def _attempt(self, args: Sequence[Any], kwargs: dict[str, Any], must_compile: bool) -> Any:
        if internals.is_transforming():
            raise Error(
                f"{user_source()}: compiled code cannot be called under forward-mode "
                "differentiation or torch.func's transforms; use backward() or torch.autograd.grad"
            )
        operands = Operands(args, kwargs)
        # Looking at a tensor must not run its `__torch_function__`, which is slow.
        with ignoring_subclasses():
            tensors.forget_completed_partials(operands.distinct)
            keys = self._keys.kinds(operands.distinct)
            kind = operands.structure, _modes(), keys[0]
            family = self._families.get(kind) or _Family()
            took_shards = self._compiler.takes_shards
            key = self._static_key(operands, *keys) if family.static or took_shards else None
            entry, sizes, stale = self._find(family, key, operands, must_compile)
        family.calls += 1
        if entry is None:
            if not must_compile and (verdict := family.verdicts.find(operands)):
                verdict.world.rendezvous("runs it eagerly")
                self.is_eager = True
                return verdict
            refusal = self._refusal_to_compile_again(family) if stale and not must_compile else None
            outcome = self._compiler(args, kwargs, operands, family.obstacle, refusal)
            self._families[kind] = family
            if isinstance(outcome, Verdict):
                self._keep_verdict(outcome, family, key, operands)
                return outcome
            entry, sizes, family.obstacle = outcome
            if entry.fit:
                family.symbolic = [entry, *family.symbolic][:_SYMBOLIC_KEPT]
            else:
                if key is None or self._compiler.takes_shards is not took_shards:
                    key = self._static_key(operands, *keys)
                family.static[key] = [entry, *family.static.get(key, ())][:_STATES_KEPT]
            self._keep(kind, entry)
            family.note_compilation(entry, stale)
        self.is_eager = False
        return entry.run(operands, sizes)

    def _keep(self, kind: Hashable, entry: Entry) -> None:
        """Notes a new program, and drops the oldest if there are too many."""
        alive = {id(each) for family in self._families.values() for each in family.entries()}
        self._kept = [*(pair for pair in self._kept if id(pair[1]) in alive), (kind, entry)]
        if len(self._kept) > _PROGRAMS_KEPT:
            kind, oldest = self._kept.pop(0)
            self._families[kind].drop(oldest)
            if not any(self._families[kind].entries()):
                del self._families[kind]

    def _refusal_to_compile_again(self, family: _Family) -> NotCompilable | None:
        """Gives up on a module whose guards fail so often that running it eagerly is faster."""
        if self._eager_module is None or not family.verdicts.note_failed_guards(family.calls):
            return None
        newest_first = (entry for _, entry in reversed(self._kept))
        ours = set(map(id, family.entries()))
        newest = next(entry for entry in newest_first if id(entry) in ours)
        if read := newest.variables.changed():
            return NotCompilable(f"{_AGAIN}, as {read.place.name} changes", read.culprit)
        return NotCompilable(_CHANGING, Culprit(user_source(), None))

    def _keep_verdict(
        self, verdict: Verdict, family: _Family, key: Hashable, operands: Operands
    ) -> None:
        assert self._eager_module is not None
        self.is_eager = True
        family.verdicts.add(verdict, self._eager_module, operands)
        # Only another rank may have refused. If we kept our program, we would disagree again.
        for entry in [*family.static.get(key, ()), *family.symbolic]:
            fits = not entry.fit or entry.shards or self._sizes(entry.fit, {}, operands, ())
            if fits and entry.is_valid(operands):
                family.drop(entry)

    def _find(
        self, family: _Family, key: Hashable, operands: Operands, must_compile: bool
    ) -> tuple[Entry | None, Sizes, int]:
        """Returns the program that serves the call, if any, and the values of its symbolic sizes.

        The third value counts the programs that had the right sizes, but were rejected.
        """
        stale = 0
        for entry in family.static.get(key, ()):
            if not must_compile and entry.is_valid(operands):
                return entry, (), stale
            stale += 1
        everywhere = self._shard_shapes(operands.tensors)
        for entry in family.symbolic:
            assert entry.fit is not None
            if (sizes := self._sizes(entry.fit, entry.shards, operands, everywhere)) is not None:
                if not must_compile and entry.is_valid(operands):
                    return entry, sizes, stale
                stale += 1
        return None, (), stale


@functools.lru_cache(maxsize=256)
def _redistribution(
    mesh: DeviceMesh, placements: tuple[Placement, ...], _group: object
) -> Compiled:
    """`_group` only keys the cache: in a new default group, an equal mesh may have other ranks."""

    def redistribute(x: torch.Tensor) -> torch.Tensor:
        trace = current()
        assert trace is not None
        return trace.redistribute(x, placements, None)

    return Compiled(redistribute, None, mesh, Options())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_redistribute(
    x: torch.Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> torch.Tensor:
    """`dtm.redistribute` outside compiled code. `placements` has one entry for each mesh axis."""
    result: torch.Tensor = _redistribution(mesh, placements, dist.group.WORLD).call((x,), {})
    return result
