"""Tensors with room for more rows, for caches that compiled code extends by `torch.cat`.

The dimension that grows is outermost in memory. A cache of [batch, heads, length, width] lies as
[length, batch, heads, width], so new rows go at the end, and no address or stride depends on how
many there are or how many would fit.

In eager mode `torch.cat` gives a contiguous tensor, and code relies on that: it calls `view`, or
writes through `reshape`. So only compiled code may see this arrangement; see `GrowingTensor`.
"""

import functools
import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch.distributed.tensor import DTensor

from .._compat.pytorch import SubclassableDTensor
from ..errors import Error, user_source
from . import torch_internals, trees
from .growing_internals import (
    address_of,
    ignoring_subclasses,
    is_dynamo_tracing,
    is_held_natively,
    is_shared,
    unobserved,
)
from .layouts import Layout, Shape

_T = TypeVar("_T")

# The attribute of a storage that holds its `Room`. A copy of the storage does not get it.
ROOM = "_dtensor_mlir_room"
_FORMER = "_dtensor_mlir_former"


class Rows(NamedTuple):
    """How a tensor lies in memory: `length` rows along `dim`, which is outermost."""

    dim: int
    length: int
    strides: Shape


@dataclass(slots=True)
class Readers:
    """What is known about the code that reads one program's caches between its calls."""

    # Dynamo guards on the type that it traced, which is the ordinary one. It would compile again
    # for each `GrowingTensor`, so such a program hands out ordinary tensors.
    include_dynamo: bool = False


@dataclass(slots=True)
class Room:
    """Describes a storage that was allocated for `capacity` rows."""

    # The rows in use. No tensor sees the memory after them.
    rows: Rows
    capacity: int
    address: int
    device: torch.device
    readers: Readers
    # Whether a running call has made its result, a longer tensor, in this storage.
    is_extending: bool = False


def to_front(items: Sequence[_T], dim: int) -> tuple[_T, ...]:
    """Rearranges `items` as `movedim(dim, 0)` rearranges a shape."""
    return items[dim], *items[:dim], *items[dim + 1 :]


def from_front(items: Sequence[_T], dim: int) -> tuple[_T, ...]:
    """Undoes `to_front`."""
    return *items[1 : dim + 1], items[0], *items[dim + 1 :]


def permuted_layout(layout: Layout, order: Sequence[int]) -> Layout:
    """The layout of `tensor.permute(order)`, if `tensor` has `layout`."""
    return tuple(p._replace(dim=order.index(p.dim)) if p.kind == "shard" else p for p in layout)


def rows_of(shape: Shape, dim: int) -> Rows:
    """How a tensor of `shape` lies in storage that grows along `dim`."""
    strides = [1]
    for size in reversed(to_front(shape, dim)[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return Rows(dim, shape[dim], from_front(strides, dim))


# These read no data, and give the same result for any strides.
_ATTRIBUTES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "nbytes"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_leaf"),
)
_METHODS = "size", "dim", "numel", "__len__", "element_size", "is_floating_point"
METADATA = frozenset(
    [
        *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
        *(getattr(torch.Tensor, name) for name in _METHODS),
    ]
)

# Making a tensor ordinary frees its memory. So that takes this lock, and so does any other thread
# that is copying from the memory or handing it to a program.
memory_lock = threading.RLock()


class _OrdinaryOnLookup:
    """A `__torch_function__` that makes its tensor ordinary as soon as PyTorch looks for it.

    Some functions, such as `set_` and `torch.Tensor(other)`, look for it but never call it.
    """

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        if tensor is not None:
            try:
                _make_ordinary(tensor)
            except Exception as error:  # PyTorch would ignore it, and go on with this tensor.
                return MethodType(functools.partial(_raise, error), owner)
        return torch_internals.no_torch_function


def _raise(error: Exception, *_: Any, **__: Any) -> NoReturn:
    raise error


class GrowingTensor(torch.Tensor):
    """A tensor in a storage with a `Room`, as long as only compiled code has used its data.

    Asking for its shape, dtype or device changes nothing. Any other use first turns this very
    object into an ordinary contiguous `torch.Tensor`, which the next compiled call copies again.
    """

    __torch_function__ = _OrdinaryOnLookup()

    def index_select(self, dim: Any, index: torch.Tensor) -> torch.Tensor:
        """Beam search calls this in every step. It gives a contiguous copy for any strides."""
        if type(index) is not torch.Tensor:
            return super().index_select(dim, index)
        with memory_lock, ignoring_subclasses():
            return torch.index_select(self, dim, index)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch's own method would make an alias without calling `__torch_function__`."""
        make_all_ordinary(self)
        return torch.Tensor.as_subclass(self, cls)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, without making its tensor ordinary."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with ignoring_subclasses():
            return function(*args, **kwargs)

    return call


for _name in _ATTRIBUTES:
    _attribute = getattr(torch.Tensor, _name)
    setattr(GrowingTensor, _name, property(_in_place(_attribute.__get__), _attribute.__set__))
for _name in _METHODS:
    setattr(GrowingTensor, _name, _in_place(getattr(torch.Tensor, _name)))


class GrowingDTensor(SubclassableDTensor):
    """A DTensor whose local tensor is a `GrowingTensor`. Its first op makes both ordinary.

    DTensor's own dispatch would run the local op without calling `__torch_function__`.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        make_all_ordinary((args, kwargs))
        return op(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain DTensor, since `torch.load` refuses classes that it does not know."""
        make_all_ordinary(self)
        return self.__reduce_ex__(protocol)


def ordinary_type(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The type that `tensor` has once outside code has used it."""
    kind = type(tensor)
    return torch.Tensor if kind is GrowingTensor else DTensor if kind is GrowingDTensor else kind


def prepare_operands(op: Any, args: Any, kwargs: Any) -> None:
    """Must be called by any other `__torch_dispatch__` whose tensors wrap `GrowingTensor`s."""
    if op is not torch.ops.aten.index_select.default:
        make_all_ordinary((args, kwargs))


def make_all_ordinary(value: Any) -> bool:
    """Makes the growing tensors in `value` ordinary ones, and says whether there were any."""
    found = False
    for tensor in trees.tensors(value):
        if type(local := torch_internals.local_of(tensor)) is GrowingTensor:
            _make_ordinary(local)
            found = True
        if type(tensor) is GrowingDTensor:
            tensor.__class__ = DTensor  # type: ignore[assignment]
    return found


def _make_ordinary(tensor: torch.Tensor) -> None:
    is_for_dynamo = is_dynamo_tracing()
    with memory_lock, unobserved(), torch.inference_mode(tensor.is_inference()):
        if type(tensor) is not GrowingTensor:  # Another thread came first.
            return
        storage = tensor.untyped_storage()
        room: Room | None = getattr(storage, ROOM, None)
        if room and is_for_dynamo:
            room.readers.include_dynamo = True
        # A running call's result shares the storage too, and keeps it alive for its program.
        is_extending = room is not None and room.is_extending
        has_aliases = not is_extending and (is_shared(storage) or is_held_natively(tensor))
        if tensor.is_cuda:  # The copy may run on another stream than the compiled call did.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        moved = tensor.clone(memory_format=torch.contiguous_format)
        if has_aliases:
            _move_aliases(tensor, moved)
        tensor.data = moved
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def _move_aliases(tensor: torch.Tensor, moved: torch.Tensor) -> None:
    """Gives the memory of `moved` to the aliases that `x.data = tensor` or DLPack made unseen."""

    def place(each: torch.Tensor) -> object:
        return each.dtype, each.shape, each.stride(), each.data_ptr()

    gc.collect()
    storage = tensor.untyped_storage()
    memory = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    aliases = [each for each in gc.get_objects() if address_of(each) in memory]
    if can_move := all(place(alias) == place(tensor) for alias in aliases):
        for alias in aliases:
            alias.data = moved
    if not can_move or is_shared(storage):
        while can_move and aliases:
            aliases.pop().data = tensor
        aliases.clear()  # The error's traceback must not keep them alive.
        raise Error(
            f"{user_source()}: this cache must become contiguous, but something that was made from "
            "it by DLPack, an extension or an assignment to .data still uses its memory; "
            "call cache.contiguous() before making that"
        )
    if is_held_natively(tensor):  # A DLPack capsule may still point to the old memory.
        setattr(moved.untyped_storage(), _FORMER, storage)
