"""The layout that a whole tensor of eager code would have in compiled code.

No value depends on these layouts. They decide in which layout a region takes a tensor, and what the
outermost call returns: a DTensor, a local shard or a whole tensor, as if it had been compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._core import layouts, trees
from ..._core.layouts import Layout, Place
from ..._plans.matching import Setting
from ..._tracing import op_internals
from ..._tracing.locality import Locality
from ..._tracing.trace import Trace
from .shapes import Reply

# The keyword argument by which a region learns that eager code calls it. Its value is a `Mark`,
# and a list to which the call appends a `Reply`.
FROM_EAGER_CODE = "<from eager code>"

# These sum over the last dimension of an operand, even if the result has one of the same size.
_CONTRACTIONS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "einsum"}
# These take only the dtype, the device or the shape of their other operands.
_OF_FIRST_OPERAND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_RESHAPES = {"reshape", "reshape_as", "flatten"}


class Origin(NamedTuple):
    """What a tensor would be: a DTensor or a local tensor, in `layout`.

    Attributes:
        gradient: the layout that a boundary has declared for the gradient of this very tensor.
        is_reshaped: whether a sharded dimension has been split or merged, as into heads.
    """

    layout: Layout
    is_local: bool
    gradient: Layout | None = None
    is_reshaped: bool = False

    @property
    def setting(self) -> Setting:
        return Setting(None, self.layout, self.is_local, self.gradient)

    @property
    def is_whole(self) -> bool:
        """Whether it would be a plain tensor with all the values, as it is in eager code."""
        return self.is_local and layouts.is_replicated(self.layout)


# The origin of a plain tensor that the outermost call was given, until a boundary takes it.
GIVEN = Origin((), is_local=True)

# The position, origin and locality of each tensor in a call's arguments that has either.
Mark = frozenset[tuple[int, Origin | None, Locality | None]]


def after_boundary(setting: Setting, tensor: torch.Tensor, before: Origin | None) -> Origin | None:
    is_dtensor = before is not None and not before.is_local
    layout = setting.wanted or (before.layout if before and is_dtensor else setting.declared)
    if layout is None:
        return before
    if layouts.misfit(layout, tensor.shape, tensor.dtype):
        return Origin((Place(),) * len(layout), setting.local)
    return Origin(layouts.normalized(layout, tensor.ndim), setting.local, setting.gradient)


def _dim_after(name: str, operand: torch.Tensor, dim: int, result: torch.Tensor) -> int | None:
    """The dimension of `result` that `dim` of `operand` has become, if any."""
    size, shape = operand.shape[dim], result.shape
    if name in _RESHAPES and not operand.is_contiguous():
        operand = torch.empty(operand.shape, device="meta")
    if name in _RESHAPES or op_internals.is_alias(operand, result):
        # In a view, it is the dimension that spans the same memory.
        spans = (n * step * (n > 1) for n, step in zip(shape, result.stride(), strict=True))
        span = size * operand.stride(dim)
        return next((at for at, each in enumerate(spans) if each == span), None)
    if name in _CONTRACTIONS and dim == operand.ndim - 1:
        return None
    broadcast = dim + result.ndim - operand.ndim
    candidates = (broadcast, dim) if broadcast >= dim else (dim, broadcast)
    return next((at for at in candidates if 0 <= at < result.ndim and shape[at] == size), None)


def _follow(name: str, operand: torch.Tensor, origin: Origin, result: torch.Tensor) -> Origin:
    places, is_reshaped = [], origin.is_reshaped
    for place in origin.layout:
        dim = _dim_after(name, operand, place.dim, result) if place.kind == "shard" else None
        if dim is None:
            places.append(Place())
        elif result.shape[dim] == operand.shape[place.dim]:
            places.append(place._replace(dim=dim))
        else:
            places.append(Place("shard", dim))
            is_reshaped = True
    return Origin(tuple(places), origin.is_local, None, is_reshaped)


def after_function(
    name: str, operands: Sequence[tuple[torch.Tensor, Origin | None]], result: torch.Tensor
) -> Origin | None:
    """The origin of a function's result. It is a DTensor if any operand is."""
    if result.layout != torch.strided or result.is_nested:
        return None
    found = [
        _follow(name, operand, origin, result)
        for operand, origin in (operands[:1] if name in _OF_FIRST_OPERAND else operands)
        if origin and not origin.is_whole
    ]
    return min(found, key=lambda o: (o.is_local, layouts.is_replicated(o.layout)), default=None)


def in_tuples(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Converts the tensors in `value`, but not those in a container that the code may change."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    node = trees.split(value) if isinstance(value, tuple) else None
    return value if node is None else node.rebuild([in_tuples(c, convert) for c in node.children])


def trace_from_eager_code(
    trace: Trace, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Traces `call`, whose `kwargs` have `FROM_EAGER_CODE`."""
    mark, replies = kwargs.pop(FROM_EAGER_CODE)
    args, kwargs = _assume(trace, mark, args, kwargs)
    result = call(*args, **kwargs)
    replies.append(Reply.of(trees.tensors(result), trace.context.splits))
    return result


def _assume(trace: Trace, mark: Mark, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives the traced arguments the layouts of their origins, and their localities."""
    context = trace.context
    context.is_below_eager_code = True
    marked, placed = {at: (origin, locality) for at, origin, locality in mark}, {}
    tensors = trees.tensors((args, kwargs))
    given = {id(tensors[at]) for at, origin, _ in mark if origin == GIVEN}
    for at, tensor in enumerate(tensors):
        if id(tensor) in given or id(tensor) in placed:
            continue
        traced = trace.lifter.traced(tensor)
        traced.straight_from = None
        origin, locality = marked.get(at, (None, None))
        if origin and layouts.misfit(origin.layout, tensor.ndim, tensor.dtype):
            origin = None
        if origin is None or layouts.is_replicated(origin.layout):
            context.whole_arguments.append(traced.cell.root)
        traced.locality = locality
        if origin and not origin.is_whole:
            method = "to_local" if origin.is_local else "redistribute"
            placed[id(tensor)] = trace.unwrap(tensor, method, origin.layout, None)
            trace.lifter.traced(placed[id(tensor)]).locality = locality
        context.splits.inherited.update(split for _, split in (locality or Locality()).inferred)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return placed.get(id(tensor), tensor)

    return in_tuples(tuple(args), place), {k: in_tuples(v, place) for k, v in kwargs.items()}
