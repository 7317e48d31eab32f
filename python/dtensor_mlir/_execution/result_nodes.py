"""A compiled call in autograd's graph.

The call is one node, `CompiledCall`. If it has several results, each gets a `_ResultNode` above
that, with edges to the results that it was computed from:

    loss ──▶ logits ──▶ hidden
      └────────┴──────────┴────▶ CompiledCall ──▶ arguments and parameters

Usually the edges between results carry nothing. Each gradient goes straight to `CompiledCall`,
which runs one program on them. But a result may be *observed*: it has a hook, retains its gradient,
or is among the `inputs` of the backward. The backward is then cut there. The last of its children
to run computes the gradient that flows into it and sends that along the edge, where autograd adds
it to the rest and shows the sum to the observer.
"""

import copy
import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from .._core import torch_internals
from .._guards.variables import Values
from .._ranks.agreement import Callee
from .._runtime import internals
from .._runtime.native import Disagreement
from .._tracing.symbols import Sizes
from ..errors import Error, user_source
from . import autograd_internals
from .backward import Backward, Cut, Gradients
from .deferral import Pending


@dataclass(slots=True)
class _Pass:
    """What one `backward()` or `autograd.grad()` has done with a call so far."""

    # How many tables of hooks there were when it started.
    num_tables: int
    arrived: Gradients = field(default_factory=dict)
    # For each observed result, its children that have yet to run.
    waiting: dict[int, set[int]] = field(default_factory=dict)
    # If any is observed: the backward that is cut at them, and the values that it reads.
    cut: Cut | None = None
    kept: list[torch.Tensor] = field(default_factory=list)


def _saved(node: Any) -> list[torch.Tensor]:
    if state := node.recording.state:
        state.require_unchanged()
    if torch.is_grad_enabled():
        raise Error("compiled code has no double backward, so create_graph=True is refused")
    return list(node.saved_tensors)


def _hooked(tables: Sequence[tuple[int, Mapping[int, Any]]]) -> set[int]:
    ignores = autograd_internals.ignores_gradient
    return {index for index, table in tables if not all(map(ignores, table.values()))}


class Recording:
    """What the nodes of one call share. They own it, so it refers to them weakly."""

    __slots__ = (
        "backward",
        "callee",
        "hooks",
        "latest",
        "nodes",
        "passes",
        "pending",
        "root",
        "sizes",
        "state",
        "tensors",
    )

    def __init__(self, backward: Backward, callee: Callee, sizes: Sizes) -> None:
        self.backward, self.callee, self.sizes = backward, callee, sizes
        self.state = Values(backward.reads) if backward.reads else None
        self.root: weakref.ref[Any] | None = None
        # What the call's deferred results need, as long as the caller holds one that is unread.
        self.pending: weakref.ref[Pending] | None = None
        self.nodes: dict[int, weakref.ref[Any]] = {}
        # The results that have children, as the caller got them, and their tables of hooks.
        self.tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        self.hooks: list[tuple[int, Mapping[int, Any]]] = []
        self.passes: dict[int, _Pass] = {}
        # The results that the latest pass observed.
        self.latest: frozenset[int] = frozenset()

    def watch(self, index: int, result: torch.Tensor) -> None:
        if index in self.backward.children or index in self.backward.twins:
            self.tensors[index] = weakref.ref(result)

    def _observed(self) -> set[int]:
        hooks, requested = list(self.hooks), autograd_internals.requested_nodes()
        if requested is None:
            return set(self.tensors)
        found, wanted = set(), set(map(id, requested))
        for index, reference in self.tensors.items():
            if wanted and id(self.nodes[index]()) in wanted:
                found.add(index)
            if (tensor := reference()) is None:
                continue
            if tensor.retains_grad:
                found.add(index)
            elif index in self.backward.written:  # Its node is that of the write.
                hooks.append((index, autograd_internals.hooks_of(tensor)))
                if id(tensor.grad_fn) in wanted:
                    found.add(index)
        return found | _hooked(hooks)

    def _begin(self, first: int) -> _Pass:
        """Starts a pass, whose first node to run is that of the result `first`."""
        backward, state = self.backward, _Pass(len(self.hooks))

        def is_reached(index: int) -> bool:
            node = self.nodes[index]() if index in self.nodes else None
            return index == first or (node is not None and autograd_internals.will_reach(node))

        for index in self._observed():
            children = set(filter(is_reached, backward.children.get(index, ())))
            if is_reached(index) and (children or index in backward.twins):
                backward.require_observable(index)
                state.waiting[index] = children
        return state

    def _end(self, number: int) -> None:
        self.passes.pop(number, None)

    def arrive(self, index: int, gradient: torch.Tensor | None) -> list[torch.Tensor | None]:
        """Notes the gradient of a result. Returns the gradients to send to its parents."""
        number = autograd_internals.running_backward()
        if (state := self.passes.get(number)) is None:
            state = self.passes[number] = self._begin(index)
            self.latest = frozenset(state.waiting)
            if state.waiting:  # The pass may end before it reaches `CompiledCall`.
                internals.at_end_of_backward(functools.partial(self._end, number))
        if len(self.hooks) > state.num_tables and index not in state.waiting:
            self._refuse_late_hooks(index, state)
        parents = self.backward.lineage[index].parents
        if not state.waiting:
            return [None] * len(parents)
        if gradient is not None:
            state.arrived[index] = gradient
        for parent in parents:
            state.waiting.get(parent, set()).discard(index)
        return [self._into(p, state) if state.waiting.get(p) == set() else None for p in parents]

    def _refuse_late_hooks(self, index: int, state: _Pass) -> None:
        if index in self.tensors and index in _hooked(self.hooks[state.num_tables :]):
            raise Error(
                f"{user_source()}: the hook on {self.backward.names([index])} was registered "
                "after the backward had reached its compiled call; register it before that"
            )

    def _into(self, index: int, state: _Pass) -> torch.Tensor | None:
        """The gradient that flows into an observed result from the others."""
        backward, sizes = self.backward, self.sizes

        def run(_: bool) -> torch.Tensor | None:
            if state.cut is None:
                assert self.root is not None
                kept = _saved(self.root())
                state.cut, state.kept = backward.cut(frozenset(state.waiting), sizes, kept)
            return backward.into(index, state.cut, sizes, state.kept, state.arrived)

        # Ranks compare the names of their calls, so they notice if they observe different results.
        callee, names = copy.copy(self.callee), backward.names(state.waiting)
        callee.name = f"the observed results {names} of {callee.name}"
        try:
            return callee.call(run, gradients=sorted(state.arrived))
        except Disagreement as error:
            raise Disagreement(
                f"{error}\nnote: a hook, retain_grad or autograd.grad on {names} needs every "
                "rank's help, so all ranks must observe the same results"
            ) from None


class CompiledCall(torch.autograd.Function):
    """Makes `results`, which the forward program has computed, depend on `arguments`."""

    @staticmethod
    def forward(
        ctx: Any,
        recording: Recording,
        results: Sequence[torch.Tensor],
        kept: Sequence[torch.Tensor],
        *arguments: torch.Tensor,
    ) -> Any:
        ctx.recording, recording.root = recording, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in kept))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        recording = ctx.recording
        backward, cut = recording.backward, None
        pairs = zip(backward.lineage, tangents, strict=True)
        arrived = {index: each for index, each in pairs if each is not None}
        state = recording.passes.pop(autograd_internals.running_backward(), None)
        if state and state.cut:
            cut, kept = state.cut, state.kept
        elif state is None and recording.latest:
            # A zero-bubble schedule starts here, with the gradients that an earlier pass brought.
            cut, kept = backward.cut(recording.latest, recording.sizes, _saved(ctx))
        else:
            kept = _saved(ctx)

        def release() -> None:
            kept.clear()
            ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.

        next_nodes = [node for node, _ in ctx.next_functions]
        gradients = recording.callee.call(
            lambda _: backward(recording.sizes, kept, arrived, release, next_nodes, cut),
            gradients=sorted(arrived),
        )
        if recording.pending and (pending := recording.pending()):
            pending.keep_arguments()
        return None, None, None, *gradients


class _ResultNode(torch.autograd.Function):
    """Makes `result` depend on its alias from `CompiledCall`, and on its parents."""

    @staticmethod
    def forward(
        ctx: Any, recording: Recording | None, index: int, result: Sequence[torch.Tensor], *_: Any
    ) -> Any:
        ctx.recording, ctx.index = recording, index
        ctx.set_materialize_grads(False)
        if recording:
            recording.nodes[index] = weakref.ref(ctx)
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        sent = ctx.recording.arrive(ctx.index, gradient) if ctx.recording else ()
        return None, None, None, gradient, *sent


def _note_hooks(node: Any, table: Mapping[int, Any]) -> None:
    if node.recording:
        node.recording.hooks.append((node.index, table))


autograd_internals.report_hooks(_ResultNode, _note_hooks)
record_call = autograd_internals.quick_apply(CompiledCall)
record_result = autograd_internals.quick_apply(_ResultNode)


class NoBackward(torch.autograd.Function):
    """The node of a call whose backward cannot be compiled. It raises, so no gradient is lost."""

    @staticmethod
    def forward(ctx: Any, why: str, results: Sequence[torch.Tensor], *_: torch.Tensor) -> Any:
        ctx.why = why
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(f"this compiled call has no backward: {ctx.why}")


class Overwrite(torch.autograd.Function):
    """`target.copy_(new)` for two DTensors of one layout, which may be partial."""

    @staticmethod
    def forward(ctx: Any, target: DTensor, new: DTensor) -> DTensor:
        torch_internals.local_of(target).detach().copy_(torch_internals.local_of(new))
        ctx.mark_dirty(target)
        ctx.set_materialize_grads(False)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None, gradient
