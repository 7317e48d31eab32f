"""Lazy tensors of a checkpoint, of which only the parts that a rank needs are ever computed.

transformers casts, stacks and concatenates whole weights as it loads them. On a `Deferred` those
ops are only recorded, and each rank later reads its own shard of the result. Saving reverses those
ops, and reads the results one at a time.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core import torch_internals, trees
from ..._core.boxes import Box, whole_box
from ...errors import Error

aten = torch.ops.aten

# Gives the values in a box, in the file's own dtype if nothing has computed with them.
Read = Callable[[Box], torch.Tensor]

_KEEP_VALUES = (aten._to_copy, aten.clone, aten.detach, aten.alias)


class Deferred(torch.Tensor):
    read: Read

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: torch.Tensor, read: Read) -> "Deferred":
        strides = torch.empty(like.shape, device="meta").stride()
        host = torch.device("cpu")
        self: Deferred = torch_internals.make_wrapper(cls, like.shape, strides, 0, like.dtype, host)
        self.read = read
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors, call = trees.tensors((args, kwargs)), trees.template((args, kwargs or {}))

        def run(convert: Callable[[torch.Tensor], torch.Tensor], **changes: Any) -> Any:
            given, options = call(map(convert, tensors))
            return op(*given, **{k: changes.get(k, value) for k, value in options.items()})

        if torch_internals.schema(op).is_mutable:
            raise Error(f"the model writes to a weight while it is loaded or saved ({op})")
        if op is aten.equal.default:  # transformers compares the two copies of a tied weight.
            return run(values_of)
        results = run(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), device="meta")
        if read := _partial_read(op, args, kwargs or {}):
            return Deferred(results, read)

        def read_from_whole(index: int) -> Read:
            convert = values_of if op.is_view else lambda tensor: values_of(tensor).to(tensor.dtype)
            return lambda box: trees.tensors(run(convert))[index][box]

        deferred = (Deferred(r, read_from_whole(i)) for i, r in enumerate(trees.tensors(results)))
        return trees.replace(results, deferred)


def reader(tensor: torch.Tensor) -> Read:
    return tensor.read if isinstance(tensor, Deferred) else tensor.detach().__getitem__


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """All values of `tensor`. An unconverted one needs no memory, since the file is mapped."""
    return reader(tensor)(whole_box(tensor.shape))


def _partial_read(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Read | None:
    """A reader for the op's result that reads only what it needs, or None if the op has none."""
    kind = op.overloadpacket
    if kind in _KEEP_VALUES:
        return reader(args[0])
    if kind in (aten.view, aten._unsafe_view) and op is not aten.view.dtype:
        return lambda box: values_of(args[0]).reshape(args[1])[box]
    if kind is aten.transpose:
        return _transposed(*args)
    if kind in (aten.cat, aten.stack):
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        return (_concatenated if kind is aten.cat else _stacked)(args[0], dim)
    return None


def _transposed(tensor: torch.Tensor, first: int, second: int) -> Read:
    def read(box: Box) -> torch.Tensor:
        swapped = list(box)
        swapped[first], swapped[second] = box[second], box[first]
        return reader(tensor)(tuple(swapped)).transpose(first, second)

    return read


def _stacked(tensors: Sequence[torch.Tensor], dim: int) -> Read:
    def read(box: Box) -> torch.Tensor:
        rest = list(box)
        chosen = tensors[rest.pop(dim)]
        return torch.stack([reader(tensor)(tuple(rest)) for tensor in chosen], dim)

    return read


def _concatenated(tensors: Sequence[torch.Tensor], dim: int) -> Read:
    starts = list(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))

    def read(box: Box) -> torch.Tensor:
        parts, inner = [], list(box)
        for tensor, (start, stop) in zip(tensors, itertools.pairwise(starts), strict=True):
            inner[dim] = slice(max(box[dim].start, start) - start, min(box[dim].stop, stop) - start)
            if inner[dim].start < inner[dim].stop:
                parts.append(reader(tensor)(tuple(inner)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    return read
