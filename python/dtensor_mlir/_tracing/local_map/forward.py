"""Traces the body of a local_map into a `dtensor.local_map` region."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from ..._core import layouts, sizes, torch_internals, trees
from ..._core.layouts import Layout, Placements, Shape
from ..._core.sizes import NotSymbolic
from ..._core.view_internals import version_of
from ..._ir.graph import LocalMap
from ..._lowering.registry import Lowered
from ...errors import Error, error_here, user_source
from ..autograd import non_leaf, without_derivative
from ..cells import Root, from_parts, parts
from ..mode_internals import without_saved_tensor_hooks
from ..ops.fallbacks import own_generator
from ..refusals import NotCompilable, own_refusals
from ..tensors import CPU, Geometry, Traced
from ..trace import Trace
from .backward import Body, ThroughBody

Specs = Sequence[Placements | None]
# What the body returned, the geometry and value of each tensor in that, and by position the new
# values of the input shards that it wrote to.
_Outcome = tuple[Any, list[tuple[Geometry, Lowered]], dict[int, Lowered]]


def _leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in trees.named_leaves(value)]


def _input_layouts(trace: Trace, leaves: list[Any], given: Specs | None) -> list[Layout]:
    if given is not None and len(given) != len(leaves):
        raise error_here(f"local_map has {len(given)} in_placements for {len(leaves)} inputs")
    result = []
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        layout: Layout | None
        if given is not None:
            placements, what = given[index], f"input {index} of local_map"
            layout = (
                trace.context.layout_for(leaf, placements, what)
                if placements
                else trace.context.mesh.replicated()
            )
        else:
            layout = trace.lifter.traced(leaf).known_layout
        if layout is None:
            raise error_here("local_map needs in_placements, as layouts are chosen after tracing")
        if trace.context.exported and None in layouts.local_sizes(
            leaf.shape, layout, trace.context.mesh
        ):
            raise error_here(f"input {index} of local_map has uneven shards, so has no one graph")
        result.append(layout)
    return result


def _traced_body(trace: Trace, body: Callable[..., Any], shards: list[Traced]) -> _Outcome:
    cells = [shard.cell for shard in shards]
    returned = body(*shards)
    outputs = [trace.lifter.traced(tensor) for _, tensor in trees.named_tensors(returned)]
    written = {index: cell.read() for index, cell in enumerate(cells) if cell.root.writes}
    return returned, [(Geometry.of(out), out.cell.read()) for out in outputs], written


def _eager_body(
    trace: Trace,
    body: Callable[..., Any],
    types: list[Geometry],
    devices: list[torch.device],
    values: list[Lowered],
) -> _Outcome:
    """Makes the whole body one fallback. It is run once on zeros, for its results' shapes."""
    with trace.context.paused(), torch.no_grad(), own_generator(trace.context.device):
        samples = list(map(Geometry.on, types, devices))
        returned = body(*samples)
        written = [i for i, sample in enumerate(samples) if version_of(sample)]
        outputs = [torch_internals.local_of(t) for _, t in trees.named_tensors(returned)]

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        copies = [each.to(at, copy=True) for each, at in zip(operands, devices, strict=True)]
        results = [torch_internals.local_of(t) for _, t in trees.named_tensors(body(*copies))]
        return results + [copies[index] for index in written]

    dense = [Geometry.dense(out.shape, out.dtype) for out in outputs]
    kinds = [each.type for each in (*dense, *(types[index] for index in written))]
    results = trace.dispatcher.emit_fallback("local_map", run, values, kinds)
    updates = dict(zip(written, results[len(dense) :], strict=True))
    return returned, list(zip(dense, results, strict=False)), updates


def _run_body(
    trace: Trace, region: LocalMap, body: Callable[..., Any], shards: list[Traced]
) -> tuple[_Outcome, bool]:
    """Traces the body, or makes it a fallback if it needs values. Also says if it was traced."""
    types, values = list(map(Geometry.of, shards)), [shard.cell.read() for shard in shards]
    try:
        # Hide any enclosing activation checkpoint, which could not recompute the code around the
        # body from inside the body's backward.
        with own_refusals(trace.context), without_saved_tensor_hooks():
            given = [non_leaf(shard) if shard.requires_grad else shard for shard in shards]
            return _traced_body(trace, body, given), True
    except NotCompilable:
        if trace.context.exported:
            raise
    if trace.symbols:
        raise NotSymbolic(f"{user_source()}: this local_map runs through PyTorch")
    region.ops.clear()
    return _eager_body(trace, body, types, [shard.device for shard in shards], values), False


def _whole(
    trace: Trace, ours: Shape, shards: list[list[tuple[int, str]]], layout: Layout, what: str
) -> Shape:
    """The global shape of a result, whose shard on this rank has the shape `ours`.

    `shards` has the shape on each rank. A size is given as its value and its text, which differ if
    it is symbolic.
    """
    examples = [tuple(size for size, _ in shard) for shard in shards]
    whole = list(layouts.global_shape(examples, layout, trace.context.mesh, what))
    for dim, column in enumerate(zip(*shards, strict=True)):
        if any(str(size) != spelled for size, spelled in column):
            if len(set(column)) > 1 or layouts.splitting_axes(layout, dim):
                raise NotSymbolic(f"{what} is split along a size that changes")
            whole[dim] = ours[dim]
    return tuple(whole)


def trace_local_map(
    trace: Trace,
    function: Callable[..., Any],
    out_placements: Any,
    in_placements: Specs | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Traces one call of a function from `dtm.local_map`."""
    graph, source = trace.context.graph, user_source()
    if graph.local_map is not None:
        return function(*args, **kwargs)
    in_layouts = _input_layouts(trace, _leaves(args), in_placements)
    inputs = [trace.lifter.traced(tensor) for _, tensor in trees.named_tensors((args, kwargs))]
    in_layouts += [trace.context.mesh.replicated()] * (len(inputs) - len(in_layouts))
    wholes = [tensor.cell.read() for tensor in inputs]
    body = functools.partial(_call, function, trees.template((args, kwargs)))

    graph.source = source
    region = graph.open_local_map()
    values = [
        from_parts([graph.pass_shard(part, layout) for part in parts(whole)])
        for whole, layout in zip(wholes, in_layouts, strict=True)
    ]
    given = []
    for whole, value in zip(inputs, values, strict=True):
        geometry = Geometry.dense(parts(value)[0].shape, whole.dtype)
        given.append(Traced(trace.context, geometry, Root(graph, value), whole.device))
        given[-1].requires_grad_(whole.requires_grad and torch.is_grad_enabled())
    (returned, outputs, written), is_traced = _run_body(trace, region, body, given)

    leaves = _leaves(returned)
    several = isinstance(out_placements, tuple) and not any(
        isinstance(each, Placement) for each in out_placements
    )
    specs = out_placements if several else (out_placements,)
    if len(specs) != len(leaves):
        raise error_here(f"local_map has {len(specs)} out_placements for {len(leaves)} outputs")
    ours = [[(sizes.example(n), str(n)) for n in each.shape] for each, _ in outputs]
    shapes = trace.context.ranks.gather(ours, f"the local_map at {source}")
    results = []
    pairs = (
        (leaf, spec)
        for leaf, spec in zip(leaves, specs, strict=True)
        if isinstance(leaf, torch.Tensor)
    )
    for index, ((leaf, spec), (_, value)) in enumerate(zip(pairs, outputs, strict=True)):
        what = f"output {index} of local_map"
        layout = (
            trace.context.layout_for(leaf, spec, what) if spec else trace.context.mesh.replicated()
        )
        try:
            shape = _whole(trace, leaf.shape, [each[index] for each in shapes], layout, what)
        except Error as error:
            raise error_here(str(error)) from None
        results.append((value, shape, layout))
    results += [(value, tuple(inputs[i].shape), in_layouts[i]) for i, value in written.items()]

    graph.source = source
    shards = [(part, shape, layout) for value, shape, layout in results for part in parts(value)]
    flat = iter(graph.close_local_map(shards))
    joined = [from_parts([next(flat) for _ in parts(value)]) for value, _, _ in results]
    for index, value in zip(written, joined[len(outputs) :], strict=True):
        inputs[index].cell.write(value)
        # Autograd does not see this write, so a backward would be wrong.
        trace.context.no_backward = f"{source}: this local_map writes to its input"
    tensors, inside = [], []
    for (_, leaf), value, (_, shape, layout) in zip(
        trees.named_tensors(returned), joined, results, strict=False
    ):
        device = CPU if leaf.is_cpu else trace.context.device
        tensors.append(
            Traced(trace.context, Geometry.dense(shape, leaf.dtype), Root(graph, value), device)
        )
        tensors[-1].known_layout, tensors[-1].is_requested = layout, True
        inside.append((leaf, layout))
    traced = Body(trace.lifter, region, list(zip(given, in_layouts, strict=True)), inside)
    if obstacle := traced.obstacle() if is_traced else "runs through PyTorch":
        why = f"{source}: this local_map {obstacle}"
        tensors = [without_derivative(why, tensor, *inputs, *leaves) for tensor in tensors]
    else:
        tensors = ThroughBody.apply(traced, tensors, *inputs)
    return trees.replace(returned, iter(tensors))


def _call(function: Callable[..., Any], rebuild: Callable[..., Any], *shards: torch.Tensor) -> Any:
    args, kwargs = rebuild(iter(shards))
    return function(*args, **kwargs)
