"""Ends a trace: declares the graph's results, appends its backward, and makes its `Capture`."""

import functools
import gc
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import styles
from .._core import sizes, view_internals
from .._core.layouts import Layout
from .._core.sizes import NotSymbolic
from .._core.strides import Strided
from .._ir.graph import Graph, TensorType, Value
from .._ir.liveness import live_names
from .._ir.types import quote
from ..options import Options
from . import gradients, growth, op_internals
from .arguments import Argument, Distribution, Input, Slot, moved_name
from .calls import Calls
from .cells import Cell, Root
from .context import TraceContext
from .lifting import Lifter
from .lineage import Cuts
from .objects import Leaf, Recipes, Step, Substitution
from .ops.dispatch import Dispatcher
from .refusals import Culprit, not_compilable
from .restarts import FoundGrowth
from .results import Alias, Capture, Code, Derivative, Result
from .state import State
from .symbols import Sizes, Symbols
from .tensors import Geometry, Traced

# Arguments or results of the function, each with its MLIR attributes.
Entries = Sequence[tuple[Value, list[str]]]


@dataclass
class _Printer:
    """Prints the graph. A `Derivative` keeps it after the trace, so it holds no tensor."""

    graph: Graph
    symbols: Symbols
    # The lines of the `dtensor.plan` op, the function's attributes, and the forward's results.
    plan: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    results: list[tuple[Value, list[str]]] = field(default_factory=list)
    cuts: Cuts = field(default_factory=Cuts)
    # The results that the joint graph's forward may leave out; see _execution/deferral.py.
    deferrable: Collection[int] = ()

    def render(
        self,
        arguments: Sequence[Argument],
        tangents: Entries,
        results: Entries,
        cuts: Collection[int] = (),
    ) -> Code:
        graph, prologue = self.graph, self.symbols.prologue()
        signature = [*((a.value, a.attributes(graph, prologue)) for a in arguments), *tangents]
        parts = self.plan, self.attributes, signature, results
        text = graph.text(*parts, True, prologue)
        outline = graph.text(*parts, False, self.symbols.prologue())
        return Code(self.cuts.join(text, cuts), self.cuts.join(outline, cuts))

    def joint(
        self,
        arguments: Sequence[Argument],
        tangents: Mapping[int, Value],
        gradients: Entries,
        absent: Collection[int],
        cuts: Mapping[int, Layout] | None,
    ) -> Code:
        """Prints the forward and the backward. `tangents` has a value for each result's gradient.

        Unless `cuts` is None, the graph has only the results that require grad. For each cut it has
        one more argument, which nothing reads. That argument's gradient is what flows into the
        result from the others, and the backward goes on from the result with its tangent alone.
        """
        kept = dict(enumerate(self.results))
        if cuts is None:
            cuts = {}
            for index in self.deferrable:
                kept[index] = kept[index][0], [*kept[index][1], "dtensor.deferrable"]
        else:
            kept = {index: kept[index] for index in tangents}
        positions = {index: position for position, index in enumerate(kept)}

        def tangent(index: int, value: Value, is_absent: bool) -> tuple[Value, list[str]]:
            marks = ["dtensor.absent"] if is_absent else []
            return value, [f"dtensor.tangent_of = {positions[index]}", *marks]

        entries = [tangent(i, value, i in absent or i in cuts) for i, value in tangents.items()]
        arguments, results = list(arguments), [*kept.values(), *gradients]
        for index, layout in cuts.items():
            total, onward = self.cuts.gradients[index]
            entries.append(tangent(index, onward, index in absent))
            results.append((total, [f"dtensor.gradient_of = {len(arguments)}"]))
            unread = replace(onward, name=f"%observed{index}")
            like = Distribution(Geometry.dense(total.shape, total.dtype), layout)
            cell = Root(self.graph, unread)
            arguments.append(Argument(f"result {index}", Input(-1), like, unread, cell))
        return self.render(arguments, entries, results, cuts)


class Finisher:
    """Finishes one trace, once the traced code has returned."""

    def __init__(
        self,
        lifter: Lifter,
        symbols: Symbols,
        state: State,
        dispatcher: Dispatcher,
        calls: Calls,
        options: Options,
    ) -> None:
        self._context, self._lifter, self._symbols = lifter.context, lifter, symbols
        self._state, self._dispatcher, self._calls = state, dispatcher, calls
        self._options = options
        self._printer = _Printer(self._context.graph, symbols)
        self._results: list[Result] = []
        # The results that require grad, by position.
        self._differentiable: dict[int, torch.Tensor] = {}
        # The values that the backward returns, whether or not it is cut.
        self._gradients: list[Value] = []
        # The results that the code returned or stored, by position, with their cells.
        self._given: dict[int, tuple[Cell, Geometry]] = {}

    def finish(
        self, returned: Any, inputs: Sequence[Traced], substitution: Substitution, backward: bool
    ) -> Capture:
        """Captures the call, given what the code returned and the stand-ins for its inputs.

        With `backward`, `Capture.joint` gets the joint graph, or the reason why there is none.
        """
        capture = self._forward(returned, inputs, substitution)
        if backward and self._differentiable and torch.is_grad_enabled():
            try:
                capture.joint = self._with_backward(capture)
            except Exception as error:  # The forward can still be compiled and run.
                if self._symbols:
                    raise NotSymbolic(f"in the backward, {error}") from error
                capture.joint = str(error) or repr(error)
        self._mark_used()
        # Any traced tensor that stays alive would count as having escaped.
        self._differentiable.clear()
        return capture

    def _mark_used(self) -> None:
        """Only the comparison of replicas needs this, so one rank does not spend the time."""
        if math.prod(self._context.mesh.shape) > 1:
            roots = [*(value for value, _ in self._printer.results), *self._gradients]
            live = live_names(self._context.graph.body, roots)
            for argument in self._lifter.arguments:
                argument.is_used = argument.value.name in live

    def _forward(
        self, returned: Any, inputs: Sequence[Traced], substitution: Substitution
    ) -> Capture:
        exported = self._context.exported
        recipes = Recipes(substitution, self._symbols)
        steps = [recipes.build("", returned)]
        tensors_returned, numbers_returned = list(recipes.tensors), len(recipes.numbers)
        assignments = self._assignments(recipes)
        steps += [step for _, step in assignments]
        steps += recipes.stores()
        stored = recipes.tensors[len(tensors_returned) :]
        self._refuse_kept_views(stored, substitution)
        if not exported:
            self._require_settled_sizes(stored + recipes.numbers[numbers_returned:])

        grown = growth.extend_in_place(self._lifter, tensors_returned, stored)
        leaves = self._add_leaves(recipes.tensors, () if exported else inputs, grown)
        # The compiler would remove an op whose results nothing reads.
        for name, outcome in self._dispatcher.effects:
            self._add_result(name, outcome)
        arguments = list(filter(self._is_needed, self._lifter.arguments))
        for index, argument in enumerate(arguments):
            if argument.cell.writes:
                self._add_result(argument.name, self._lifter.stand_ins[argument], writes=index)
        for result, (_, attributes) in zip(self._results, self._printer.results, strict=True):
            if result.extends:
                attributes.append(f"dtensor.extends = {arguments.index(result.extends)}")

        self._printer.plan = self._plan_op(arguments)
        ranks = self._context.ranks
        self._printer.attributes = self._options.function_attributes(ranks.mesh, ranks.costs)
        if exported:
            self._printer.attributes += styles.module_attributes(self._state.paths)
        return Capture(
            self._printer.render(arguments, (), self._printer.results),
            arguments,
            self._results,
            steps,
            leaves,
            [slot for slot, _ in assignments],
            self._dispatcher.fallbacks,
            self._state.snapshots,
            self._state.names_read(),
            self._lifter.assumptions,
            aliases=[] if exported else self._aliases(arguments),
        )

    def _aliases(self, arguments: Sequence[Argument]) -> list[list[Alias]]:
        """Groups the results, and the arguments that they are views of, by their storage."""
        roots = {cell.root for cell, _ in self._given.values()}
        groups: dict[Root, list[tuple[int | Argument, object, Geometry]]] = {}
        is_declared = any("gradient [" in entry for entry in self._printer.plan)
        for argument in arguments:
            if (cell := argument.cell) in roots:
                # If a hook or the plan changes its gradient, no result is the argument itself.
                is_changed = argument in self._lifter.leaves and (cell.has_hooks or is_declared)
                tensor = argument if is_changed else cell
                groups[cell] = [(argument, tensor, argument.distribution.geometry)]
        for index, (given, geometry) in self._given.items():
            groups.setdefault(given.root, []).append((index, given.original, geometry))

        def alias(at: int | Argument, tensor: object, geometry: Geometry) -> Alias:
            base = None if is_declared else self._autograd_base(at)
            return Alias(at, id(tensor), base, geometry.dtype, self._elements(geometry))

        return [[alias(*each) for each in group] for group in groups.values() if len(group) > 1]

    def _autograd_base(self, at: int | Argument) -> int | None:
        """The id of the tensor that autograd takes a result or an argument to be a view of."""
        tensor = self._differentiable.get(at) if isinstance(at, int) else self._lifter.stand_ins[at]
        if tensor is None or not tensor.requires_grad or view_internals.refuses_writes(tensor):
            return None
        return id(tensor if (base := op_internals.base_of(tensor)) is None else base)

    def _elements(self, geometry: Geometry) -> Callable[[Sizes], Strided]:
        rank, evaluator = len(geometry.shape), self._symbols.evaluator
        numbers: list[Any] = [evaluator(n) if sizes.is_symbolic(n) else n for n in geometry.numbers]

        def elements(values: Sizes) -> Strided:
            found = [n if isinstance(n, int) else int(n(values)) for n in numbers]
            return Strided(tuple(found[:rank]), tuple(found[rank:-1]), found[-1])

        return elements

    def _assignments(self, recipes: Recipes) -> list[tuple[Slot, Step]]:
        """Each attribute of a module that the code has set, and the step that builds its value."""
        found = *self._state.assigned(), *self._state.assigned_plainly()
        return [(slot, recipes.build(f"self.{name}", value)) for name, slot, value in found]

    def _refuse_kept_views(self, stored: Sequence[Leaf], substitution: Substitution) -> None:
        """Refuses to store a view of an argument that the code writes to.

        The next call would get the view and its base as two arguments, which must not overlap.
        """
        if not any(argument.cell.writes for argument in self._lifter.arguments):
            return
        held = [*substitution.children(), *(tensor for _, tensor in self._state.holders())]
        bases = {
            argument.cell: (argument.name, stand_in)
            for argument, stand_in in self._lifter.stand_ins.items()
            if argument.cell.writes and any(each is stand_in for each in held)
        }
        for name, tensor, _ in stored if bases else ():
            base, stand_in = bases.get(self._lifter.traced(tensor).cell.root, ("", tensor))
            if tensor is not stand_in:
                raise not_compilable(
                    f"{name!r} is kept as a view of {base!r}, which the code writes to; take the "
                    "view in each call, or keep a clone",
                    Culprit(tensor.source, None),
                )

    def _require_settled_sizes(self, stored: Sequence[Leaf]) -> None:
        """Restarts the trace if it changes a fixed size of its own state, as a growing cache does.

        The next call would have another size, so that size is made symbolic right away.
        """
        grown: dict[str, int] = {}
        for name, value, _ in stored:
            named = {name: value}
            if isinstance(value, torch.Tensor):
                named = {f"{name}.{dim}": size for dim, size in enumerate(value.shape)}
            grown |= {
                k: sizes.example(n) for k, n in named.items() if self._symbols.would_vary(k, n)
            }
        if grown:
            raise FoundGrowth(grown)

    def _is_needed(self, argument: Argument) -> bool:
        """Unread state is left out of the signature, except for an exported graph's parameters."""
        return (
            argument.cell.was_read
            # The graph has split a complex argument into its parts, read or not.
            or argument.distribution.geometry.dtype.is_complex
            or isinstance(argument.origin, Input)
            or (self._context.exported and bool(argument.paths))
        )

    def _add_leaves(
        self,
        leaves: Sequence[Leaf],
        inputs: Sequence[Traced],
        grown: Mapping[tuple[int, bool], growth.Grown],
    ) -> list[int | Input]:
        """Gives where a call finds each leaf: among its `inputs`, or else in a new result."""
        given = {id(tensor): Input(position) for position, tensor in enumerate(inputs)}
        places: dict[tuple[int, bool], int] = {}
        for name, tensor, is_state in leaves:
            if id(tensor) not in given and (key := (id(tensor), is_state)) not in places:
                places[key], traced = len(self._results), self._lifter.traced(tensor)
                self._given[places[key]] = traced.cell, Geometry.of(traced)
                self._add_result(name, tensor, is_state=is_state, grows=grown.get(key))
        return [given.get(id(tensor)) or places[id(tensor), state] for _, tensor, state in leaves]

    def _add_result(
        self,
        name: str,
        given: torch.Tensor,
        writes: int | None = None,
        is_state: bool = False,
        grows: growth.Grown | None = None,
    ) -> None:
        tensor = self._lifter.traced(given)
        extends, value = grows or (None, self._lifter.packed(tensor))
        label = moved_name(name, extends.grown_dim) if extends else name
        attributes = [f"dtensor.name = {quote(label)}"]
        if writes is not None:
            attributes.append(f"dtensor.writes = {writes}")
        if is_state:
            attributes.append("dtensor.state")
        if tensor.is_requested and tensor.known_layout:
            attributes.append(f"dtensor.layout = {self._context.graph.layout(tensor.known_layout)}")
        self._printer.results.append((value, attributes))
        requires_grad = given.requires_grad and (writes is None or not given.is_leaf)
        if requires_grad:
            self._differentiable[len(self._results)] = given
        kind = TensorType(tuple(map(sizes.example, tensor.shape)), tensor.dtype)
        result = Result(kind, requires_grad, writes, is_state, tensor.is_cpu, extends, name)
        self._results.append(result._replace(retains_grad=tensor.cell.original.retains_grad))

    def _plan_op(self, arguments: Sequence[Argument]) -> list[str]:
        """The lines of the `dtensor.plan` op."""
        unplaced = [path for a in arguments if a.distribution.layout is None for path in a.paths]
        entries, graph = self._calls.plan(self._state.paths, unplaced), self._context.graph
        header = "dtensor.plan #mesh strict {" if self._options.strict else "dtensor.plan #mesh {"
        return [header, *(f"  {entry} {graph.loc}" for entry in entries), "}"]

    def _deferrable(self, forward: Capture) -> list[int]:
        """The results that could be logits, and for which a call needs no memory right away."""
        aliased = {alias.place for group in forward.aliases for alias in group}
        is_cpu = self._context.device.type == "cpu"
        return [
            index
            for index in self._given
            if len((result := self._results[index]).type.shape) > 1
            and result.type.dtype.is_floating_point
            and result.is_cpu == is_cpu
            and not (result.is_state or result.extends or result.retains_grad or index in aliased)
        ]

    def _with_backward(self, forward: Capture) -> Capture:
        outputs, printer = self._differentiable, self._printer
        if not self._context.exported:
            printer.deferrable = self._deferrable(forward)
        # An argument's new value comes first, since the caller observes that in the argument.
        order = sorted(outputs, key=lambda index: self._results[index].writes is None)
        with printer.cuts.marking(self._lifter, {index: outputs[index] for index in order}):
            values, found = gradients.differentiate(
                self._lifter, self._state, self._dispatcher, list(outputs.values())
            )
        tangents = dict(zip(outputs, values, strict=True))
        self._gradients = [*found.values(), *(each for each, _ in printer.cuts.gradients.values())]
        read = [argument for argument in self._lifter.arguments if argument.cell.was_read]
        arguments = list(dict.fromkeys([*forward.arguments, *read, *found]))
        positions = {argument: index for index, argument in enumerate(arguments)}
        indices = [positions[argument] for argument in found]
        returned = [(found[arguments[i]], [f"dtensor.gradient_of = {i}"]) for i in indices]
        joint = functools.partial(printer.joint, arguments, tangents, returned)
        derivative = Derivative(joint, indices, printer.cuts.lineage)
        read_too = self._state.names_read()
        return replace(
            forward,
            code=joint((), None),
            arguments=arguments,
            derivative=derivative,
            names_read=read_too,
        )


def refuse_escapes(context: TraceContext, state: State, capture: Capture) -> None:
    """Raises if a traced tensor outlives its trace.

    Later calls skip the Python code, so they would not update whatever holds that tensor.
    """
    if context.alive:
        gc.collect()
    if kept := [tensor for tensor in context.alive.values() if tensor.in_backward]:
        capture.joint = "a hook or a Function keeps a gradient, which would happen only once"
        if context.has_eager_fallback:
            raise not_compilable(capture.joint, Culprit(kept[0].source, None))
    if not (escaped := [tensor for tensor in context.alive.values() if not tensor.in_backward]):
        return
    names = {id(tensor): repr(name) for name, tensor in state.holders()}
    tensor = next((each for each in escaped if id(each) in names), escaped[-1])
    raise not_compilable(
        "this tensor is kept in "
        f"{names.get(id(tensor), 'a list, a cache or another object')}, which compiled calls "
        "would not update; return it, assign it to an attribute of the module, or pass its holder "
        "as an argument whose class is given to dtm.register_stateful",
        Culprit(tensor.source, None),
    )
