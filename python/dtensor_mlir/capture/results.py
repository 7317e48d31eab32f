"""The end of a trace: the graph's results and text, and how a call's tensors relate to them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import trees
from ..errors import Error
from ..ir.graph import TensorType, Value
from ..ir.types import quote
from .arguments import Argument, Input, Slot
from .calls import named_outputs
from .fallbacks import Fallback
from .state import Table
from .tensors import Geometry, Traced

if TYPE_CHECKING:
    from .trace import Trace


class Result(NamedTuple):
    type: TensorType
    requires_grad: bool = False
    # The argument whose new value this is.
    writes: int | None = None


@dataclass
class Capture:
    text: str
    # The text that all ranks must agree on.
    outline: str
    arguments: list[Argument]
    results: list[Result]
    # Builds the returned value and then what goes in each of `assigned`, from `leaves`.
    rebuild: Callable[[Iterator[Any]], Any]
    leaves: list[int | Input]
    assigned: list[Slot]
    fallbacks: list[Fallback]
    snapshots: list[tuple[Table, Table]]


def _plan(trace: "Trace", arguments: Sequence[Argument]) -> list[str]:
    paths = trace.state.paths
    planned = [(path, rule) for module, path in paths.items() for rule in trace.rules_of(module)]
    unplaced = [path for a in arguments if a.distribution.layout is None for path in a.paths]
    entries = (f"  {entry} {trace.graph.loc}" for entry in trace.calls.plan(planned, unplaced))
    return [f"dtensor.plan #mesh{' strict' * trace.options.strict} {{", *entries, "}"]


def finish(trace: "Trace", returned: Any, inputs: Sequence[Traced]) -> Capture:
    values: list[tuple[Value, list[str]]] = []
    results: list[Result] = []

    def add(name: str, tensor: Traced, writes: int | None = None) -> None:
        attributes = [f"dtensor.name = {quote(name)}"]
        attributes += [f"dtensor.writes = {writes}"] * (writes is not None)
        if tensor.is_requested and tensor.known_layout:
            attributes.append(f"dtensor.layout = {trace.graph.layout(tensor.known_layout)}")
        values.append((trace.pack(tensor.cell.read()), attributes))
        differentiable = tensor.requires_grad and (writes is None or not tensor.is_leaf)
        results.append(Result(Geometry.of(tensor).type, differentiable, writes))

    assigned = trace.state.assigned()
    named = named_outputs(returned)
    named += [leaf for name, _, value in assigned for leaf in trees.named_tensors(value, name)]
    places: dict[int, int | Input] = {}
    if not trace.exported:
        places = {id(tensor): Input(position) for position, tensor in enumerate(inputs)}
    for name, tensor in named:
        if id(tensor) not in places:
            places[id(tensor)] = len(results)
            add(name, trace.traced(tensor))
    # The compiler would remove an op whose results nothing reads.
    for name, outcome in trace.effects:
        add(name, outcome)

    arguments = [
        argument
        for argument in trace.arguments
        if argument.cell.was_read
        or isinstance(argument.origin, Input)
        or (trace.exported and argument.paths)
    ]
    for index, argument in enumerate(arguments):
        if argument.cell.writes:
            add(argument.name, trace.stand_ins[argument], index)

    graph, plan = trace.graph, _plan(trace, arguments)
    attributes = trace.options.function_attributes(graph.mesh)
    signature = [(argument.value, argument.attributes(graph)) for argument in arguments]
    return Capture(
        graph.text(plan, attributes, signature, values),
        graph.text(plan, attributes, signature, values, bodies=False),
        arguments,
        results,
        trees.template([returned, *(value for _, _, value in assigned)]),
        [places[id(tensor)] for _, tensor in named],
        [slot for _, slot, _ in assigned],
        trace.fallbacks,
        trace.state.snapshots,
    )


def refuse_escapes(trace: "Trace") -> None:
    """Any traced tensor that is still alive is held by state that a call would not update."""
    if trace.alive:
        gc.collect()
    if not (escaped := list(trace.alive.values())):
        return
    names = {id(tensor): repr(name) for name, tensor in trace.state.holders()}
    tensor = next((each for each in escaped if id(each) in names), escaped[-1])
    raise Error(
        f"{tensor.source}: this tensor is kept in "
        f"{names.get(id(tensor), 'a list, a cache or another object')}, which compiled calls "
        "would not update; return it, or assign it to an attribute of the module "
        "(for a Hugging Face model, pass use_cache=False)"
    )
