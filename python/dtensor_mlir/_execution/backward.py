"""The programs that run the backward of a compiled call; result_nodes.py calls them."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .._core import layouts, torch_internals
from .._core.layouts import Layout, Shape
from .._ranks.world import World
from .._tracing.lineage import indices_in
from .._tracing.results import Capture
from .._tracing.symbols import Sizes
from ..errors import Error, user_source
from . import tensors
from .accumulation import add_early
from .outputs import Extents, Output, ResultSpec, layout_in, outputs_of
from .program import Program
from .stages import Handlers, Stages

Tensors = Sequence[torch.Tensor]
# The gradients that have arrived, by the indices of their results.
Gradients = dict[int, torch.Tensor]
# Gives a DTensor other placements. It is passed in because it is a compiled call itself, and
# compiled.py depends on this file.
Redistribute = Callable[[torch.Tensor, DeviceMesh, tuple[Placement, ...]], torch.Tensor]


class Variant:
    """A program of the backward, such as the one for some set of results that have gradients."""

    def __init__(self, program: Program, specs: Sequence[ResultSpec], world: World) -> None:
        self.program, self._world = program, world
        self.extents, self.stages = Extents(program, specs, world), Stages(program)
        self.gradients_of: list[int] = [r.get("gradient_of") for r in program.manifest["results"]]
        self.layouts = [layout_in(record, world) for record in program.manifest["arguments"]]
        self.arguments: Sequence[Output] = ()
        self._argument_bytes: Sequence[int] = ()
        self._moves_to_cpu = any(spec.moves_to_cpu for spec in specs)

    def resize(self, sizes: Sizes) -> None:
        if self.extents.resize(sizes):
            read = [
                ResultSpec.saved(each, self._world) for each in self.program.manifest["arguments"]
            ]
            self.arguments = outputs_of(read, self.extents.shapes[: len(read)], self._world)
            self._argument_bytes = [math.prod(a.shape) * a.dtype.itemsize for a in self.arguments]
            self.stages.choose(self.program, self._argument_bytes)

    def run(self, data: list[torch.Tensor], handlers: Handlers) -> dict[int, torch.Tensor]:
        """Empties `data`. Returns by position the results that `handlers` did not take."""
        self._require_sizes(data)
        results = self.stages.run(self.program, data, self.extents.outputs, handlers)
        if self._moves_to_cpu:
            self.program.synchronize()
        return results

    def _require_sizes(self, data: Tensors) -> None:
        """Raises if a saved tensor has changed its size in bytes since the forward.

        Autograd does not notice an assignment to `.data`, such as `module.to(dtype)` makes.
        """
        records = self.program.manifest["arguments"]
        for record, tensor, expected in zip(records, data, self._argument_bytes, strict=True):
            if tensor.nbytes != expected:
                raise Error(
                    f"{record['name']!r} has become {tensor.dtype} {tuple(tensor.shape)} "
                    "between the forward and the backward"
                )


@dataclass
class Cut:
    """The joint graph with its backward cut at some results, or at none.

    Any but the graph that the call ran defers no result, and saves other values. So its forward
    runs once, when the backward needs it, and then each of its variants reads those values.
    """

    # The layout of the gradient of each result that it is cut at.
    layouts: dict[int, Layout]
    # For each of the graph's results, its index among the call's.
    results: Sequence[int]
    forward: Variant | None = None
    # By the results that have gradients.
    variants: dict[frozenset[int], Variant] = field(default_factory=dict)
    # For each result that it is cut at, those whose gradients reach it with no cut in between.
    feeders: dict[int, list[int]] = field(default_factory=dict)


class Backward:
    """Runs the backward of a call. It compiles a program for each set of results with gradients.

    `recorded` are the results that get a node in autograd's graph. The call's own graph takes no
    gradient for those in `deferred`. If one arrives, `stop_deferring` is called.

    Attributes:
        primals: the arguments that the backward may read.
        overwritten: those of them whose old values the call must keep a copy of.
        lineage: that of the recorded results, ancestors first.
        children: the inverse of its `parents`.
        twins: the results that are another one in a different layout or type.
        written: the results that are new values of arguments.
    """

    def __init__(
        self,
        capture: Capture,
        specs: Sequence[ResultSpec],
        recorded: Collection[int],
        world: World,
        compiled: Callable[[dict[str, Any], float], None],
        disabled: str,
        redistribute: Redistribute,
        deferred: Collection[int],
        stop_deferring: Callable[[], None],
    ) -> None:
        assert capture.derivative is not None
        # Keeping `capture` itself would keep the traced weights alive after they are replaced.
        self._arguments, self._results, self._specs = capture.arguments, capture.results, specs
        self._fallbacks, self._world, self._compiled = capture.fallbacks, world, compiled
        self._disabled, self._redistribute = disabled, redistribute
        self._deferred, self._stop_deferring = frozenset(deferred), stop_deferring
        self._render, self.differentiated, lineage = capture.derivative
        self._differentiable, self.reads = sorted(lineage), capture.backward_reads
        self.lineage = {
            index: each._replace(parents=tuple(p for p in each.parents if p in recorded))
            for index, each in lineage.items()
            if index in recorded
        }
        self.children: dict[int, list[int]] = {}
        for index, each in self.lineage.items():
            for parent in each.parents:
                self.children.setdefault(parent, []).append(index)
        self.twins = {index for index, each in self.lineage.items() if each.is_twin}
        writes = {i: r.writes for i, r in enumerate(capture.results) if r.writes is not None}
        self.written = set(writes)
        self._dtensors = {index for index in lineage if specs[index].wrapper} | {
            index for index, at in writes.items() if self._arguments[at].distribution.is_dtensor
        }
        # The forward saves what the whole backward needs of an argument that it overwrites. Only a
        # backward that is cut reads the argument itself.
        overwritten, may_be_cut = set(writes.values()), bool(self.children or deferred)
        self.overwritten = sorted(overwritten) if may_be_cut else []
        every = range(len(capture.arguments))
        self.primals = [i for i in every if may_be_cut or i not in overwritten]
        self._positions = {index: position for position, index in enumerate(self.primals)}
        self._whole = Cut({}, range(len(capture.results)))
        self._cuts: dict[frozenset[int], Cut] = {}

    def names(self, results: Iterable[int]) -> list[str]:
        return [self._results[index].name for index in sorted(results)]

    def require_observable(self, index: int) -> None:
        if why := self.lineage[index].obstacle:
            raise Error(
                f"{user_source()}: a hook, retain_grad or autograd.grad cannot see the whole "
                f"gradient of the result {self._results[index].name!r}, since {why}; observe it in "
                "one place only"
            )

    def _spec(self, record: dict[str, Any], cut: Cut) -> ResultSpec:
        layout, at = layout_in(record, self._world), record["gradient_of"]
        if at < len(self._arguments):
            argument = self._arguments[at]
            (shape, _, _, dtype), _, is_dtensor = argument.distribution
            is_cpu = argument.is_cpu
        else:
            index = list(cut.layouts)[at - len(self._arguments)]
            (shape, dtype), is_cpu = self._results[index].type, self._results[index].is_cpu
            is_dtensor = index in self._dtensors
        spec = ResultSpec(len(shape), dtype, layout, DTensor if is_dtensor else None)
        return spec.placed(is_cpu, self._world)

    def _compile(self, cut: Cut, present: Collection[int], entry: str) -> Program:
        with self._world.together():
            absent = set(self._differentiable).difference(present)
            code = self._render(absent, None if cut is self._whole else cut.layouts)
            return Program(code, self._fallbacks, self._world, entry, self._disabled)

    def _variant(self, cut: Cut, present: frozenset[int]) -> Variant:
        if present not in cut.variants:
            start = time.perf_counter()
            program = self._compile(cut, present, "backward")
            specs = [self._spec(record, cut) for record in program.manifest["results"]]
            variant = Variant(program, specs, self._world)
            if cut.layouts:
                self._require_same_tangents(self._tangent_layouts(variant, cut))
            cut.variants[present] = variant
            if cut is self._whole:
                self._compiled(program.manifest, time.perf_counter() - start)
        return cut.variants[present]

    def _tangent_layouts(self, variant: Variant, cut: Cut) -> dict[int, Layout]:
        pairs = zip(variant.program.manifest["arguments"], variant.layouts, strict=True)
        return {cut.results[r["tangent_of"]]: layout for r, layout in pairs if "tangent_of" in r}

    @functools.cached_property
    def _expected_layouts(self) -> dict[int, Layout]:
        """The layout in which the gradient of each result arrives, which the plan may declare."""
        found = {
            index: layouts.reduced(self._specs[index].layout) for index in self._differentiable
        }
        cut = Cut({}, self._differentiable) if self._deferred else self._whole
        return found | self._tangent_layouts(self._variant(cut, frozenset(self.lineage)), cut)

    def _require_same_tangents(self, found: dict[int, Layout]) -> None:
        """A plain gradient does not say its layout, so every program must assume the same one."""
        for index, layout in found.items():
            if index not in self._dtensors and layout != self._expected_layouts[index]:
                raise Error(
                    f"the result {self._results[index].name!r} has no fixed layout, so gradients "
                    "cannot be observed; ask for one with dtm.redistribute, or in the plan"
                )

    def _feeders(self, cuts: Collection[int]) -> dict[int, list[int]]:
        feeders: dict[int, list[int]] = {index: [] for index in cuts}
        reached: dict[int, int] = {}  # The cuts that each result's gradient reaches, as bits.
        for index, each in self.lineage.items():
            reached[index] = 0
            for source in indices_in(each.sources):
                reached[index] |= 1 << source if source in cuts else reached.get(source, 0)
            for target in indices_in(reached[index]):
                feeders[target].append(index)
        return feeders

    def cut(
        self, observed: frozenset[int], sizes: Sizes, kept: Tensors
    ) -> tuple[Cut, list[torch.Tensor]]:
        """The backward that is cut at `observed`, and what it needs in place of `kept`."""
        world = self._world
        with world.lock:
            if observed not in self._cuts:
                world.rendezvous("cuts its backward")
                gradients = {
                    i: layouts.reduced(self._expected_layouts[i]) for i in sorted(observed)
                }
                cut = Cut(gradients, self._differentiable, feeders=self._feeders(observed))
                program = self._compile(cut, self._differentiable, "forward")
                specs = [ResultSpec.saved(record, world) for record in program.manifest["results"]]
                cut.forward, self._cuts[observed] = Variant(program, specs, world), cut
            cut = self._cuts[observed]
            assert cut.forward is not None
            cut.forward.resize(sizes)
            pairs = zip(kept, self._arguments, strict=False)
            primals = [tensors.dense(each, argument.name, world.device) for each, argument in pairs]
            unread = [each.allocate() for each in cut.forward.arguments[len(primals) :]]
            found = cut.forward.run([*primals, *unread], Handlers(lambda: None, lambda *_: False))
        return cut, [*primals, *(found[at] for at in range(len(cut.results), len(found)))]

    def _place(
        self, tangent: torch.Tensor, index: int, layout: Layout, whole: Shape
    ) -> torch.Tensor:
        """Returns the gradient of a result in the layout that the backward program reads.

        A DTensor may arrive in any layout. A plain tensor is taken to be the expected shard.
        """
        whole = whole[: self._specs[index].rank]
        if index in self._dtensors and not isinstance(tangent, DTensor):
            raise Error("the gradient for a DTensor from compiled code must be a DTensor")
        if isinstance(tangent, DTensor) and layouts.of_dtensor(tangent) != layout:
            # All threads share the program that redistributes, so the ranks must first agree
            # on whose backward this is.
            self._world.rendezvous("redistributes a gradient")
            placements = tuple(layouts.to_placements(layout, self._world.mesh))
            tangent = self._redistribute(tangent, tangent.device_mesh, placements)
        shape = torch_internals.local_of(tangent).shape
        expected = layouts.shard_shape(whole, layout, self._world.mesh, self._world.coordinates)
        if shape != expected:
            raise Error(
                f"the gradient for a result of shape {whole} is taken to be "
                f"{layouts.spell(layout)}, so this rank should get {expected}, not {tuple(shape)}"
            )
        return tangent

    def _prepare(
        self, cut: Cut, sizes: Sizes, kept: Tensors, arrived: Gradients
    ) -> tuple[Variant, list[torch.Tensor]]:
        """The program for the gradients that have arrived, and its arguments."""
        variant, device = self._variant(cut, frozenset(arrived)), self._world.device
        variant.resize(sizes)
        first_saved, data = len(self.primals) - len(cut.results), []
        records = variant.program.manifest["arguments"]
        for at, record in enumerate(records):
            if "primal" in record:
                found = kept[self._positions[record["primal"]]]
            elif "saved" in record:
                found = kept[first_saved + record["saved"]]
            else:
                index = cut.results[record["tangent_of"]]
                layout, shape = variant.layouts[at], variant.extents.shapes[at]
                found = self._place(arrived[index], index, layout, shape)
            data.append(tensors.dense(found, record["name"], device))
        return variant, data

    def into(
        self, index: int, cut: Cut, sizes: Sizes, kept: Tensors, arrived: Gradients
    ) -> torch.Tensor | None:
        """The gradient that flows from the other results into one that the backward is cut at."""
        if not (feeding := {each: arrived[each] for each in cut.feeders[index] if each in arrived}):
            return None
        wanted = len(self._arguments) + list(cut.layouts).index(index)
        with self._world.lock:
            variant, data = self._prepare(cut, sizes, kept, feeding)
            of, outputs = variant.gradients_of, variant.extents.outputs
            shards = variant.run(data, Handlers(lambda: None, lambda at, _: of[at] != wanted))
        if wanted not in of:
            return None
        shard = shards[at := of.index(wanted)]
        if index not in self._dtensors:
            # If the gradient is declared partial, the first rank gets all of it.
            pairs = zip(self._expected_layouts[index], self._world.coordinates, strict=True)
            if any(p.kind == "partial" and p.reduction == "sum" and rank for p, rank in pairs):
                shard.zero_()
        return outputs[at].wrap(shard)

    def __call__(
        self,
        sizes: Sizes,
        kept: Tensors,
        arrived: Gradients,
        release: Callable[[], None],
        next_nodes: Sequence[Any],
        cut: Cut | None,
    ) -> Sequence[torch.Tensor | None]:
        """Returns the gradient of each differentiated argument, or None if it needs none.

        `kept` has the primals and then the saved values. `release` drops autograd's references to
        them. `next_nodes` has the autograd node that each gradient goes to.
        """
        if not arrived:
            return [None] * len(self.differentiated)
        if self._deferred and cut is None and not self._deferred.isdisjoint(arrived):
            cut, kept = self.cut(frozenset(), sizes, kept)
            self._stop_deferring()
        with self._world.lock:
            variant, data = self._prepare(cut or self._whole, sizes, kept, arrived)
            arguments, outputs = variant.gradients_of, variant.extents.outputs
            nodes = dict(zip(self.differentiated, next_nodes, strict=True))

            def take(index: int, shard: torch.Tensor) -> bool:
                of = arguments[index]  # What flows into a cut has been used already.
                return of not in nodes or add_early(nodes[of], shard, outputs[index])

            shards = variant.run(data, Handlers(release, take))
        gradients = {arguments[at]: outputs[at].wrap(shard) for at, shard in shards.items()}
        return [gradients.get(index) for index in self.differentiated]
