"""What a program is specialized on in a tensor, and a quick way to ask that of many tensors.

A tensor's signature has two parts. Its sizes may become symbolic. Its kind is all the rest: the
class, number of dimensions, dtype, device, layout on the mesh, order in memory and `requires_grad`.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._core import torch_internals
from .._core.growing import GrowingTensor
from .._core.layouts import Shape
from .._core.local_shards import known_shard, known_shards
from .._core.subclasses import has_behaviour, single_device_type
from .._runtime import internals
from .._tracing.tensors import arrangement_of

Tensors = Sequence[torch.Tensor]

_SHAPE = operator.attrgetter("shape")
# From this many tensors on, it is quicker to look at all together than at one after the other.
_MANY = 4


def kind(tensor: torch.Tensor) -> Hashable:
    if isinstance(tensor, DTensor):
        local = torch_internals.local_of(tensor)
        classes = single_device_type(type(tensor)), single_device_type(type(local))
        return internals.dtensor_kind(tensor), tensor.ndim, local.dtype, tensor.is_cpu, classes
    cls = type(tensor)
    if (cls is not torch.Tensor and has_behaviour(cls)) or tensor.is_nested:
        return cls  # No program takes it.
    if tensor.layout != torch.strided:
        return tensor.layout
    shard = known_shard(tensor)
    spread = shard and (shard.mesh, shard.layout)
    order = None if cls is GrowingTensor else arrangement_of(tensor)
    if cls is not torch.Tensor:
        cls = single_device_type(cls)
    return tensor.ndim, spread, order, tensor.dtype, tensor.requires_grad, tensor.is_cpu, cls


def _sizes(tensor: torch.Tensor) -> Hashable:
    if isinstance(tensor, DTensor):
        return tensor.shape, internals.local_of(tensor).shape
    return shard.shape if (shard := known_shard(tensor)) else tensor.shape, tensor.shape


def signature(tensor: torch.Tensor) -> Hashable:
    return kind(tensor), _sizes(tensor)


def global_shapes(tensors: Tensors) -> list[Shape]:
    shapes = list(map(_SHAPE, tensors))
    for position, shard in known_shards(tensors).items():
        shapes[position] = shard.shape
    return shapes


class TensorWatch:
    """Tells whether tensors have the signatures of `examples`, with no Python call for each.

    With `any_sizes`, only the kinds must be the same. The watch keeps no tensor alive. It may
    reject tensors that do match, such as a list that has one tensor twice, so after a rejection
    the caller compares the signatures themselves.
    """

    def __init__(self, examples: Tensors, any_sizes: bool = False) -> None:
        self._any_sizes = any_sizes
        self._types = list(map(type, examples))
        self._is_dtensor = [isinstance(each, DTensor) for each in examples]
        self._describe = internals.dtensor_kind if any_sizes else internals.dtensor_signature
        self._dtensors = list(map(self._describe, itertools.compress(examples, self._is_dtensor)))
        self._shards = self._known_shards(examples)
        # Which plain tensors may change size, provided that they stay contiguous. Other plain
        # tensors must keep their sizes, since their order in memory could change with them.
        self._is_contiguous = [
            any_sizes
            and not is_dtensor
            and type(each) is not GrowingTensor
            and each.is_contiguous()
            for each, is_dtensor in zip(examples, self._is_dtensor, strict=True)
        ]
        is_resizable = [
            any_sizes and (is_contiguous or isinstance(each, DTensor | GrowingTensor))
            for each, is_contiguous in zip(examples, self._is_contiguous, strict=True)
        ]
        self._guard = internals.metadata_guard(internals.locals_of(examples), is_resizable)

    def _known_shards(self, tensors: Tensors) -> object:
        found = known_shards(tensors)
        if self._any_sizes and found:
            return {position: (shard.mesh, shard.layout) for position, shard in found.items()}
        return found

    def match(self, tensors: Tensors) -> Tensors | None:
        """Returns the local tensors of `tensors` if they match, and otherwise None."""
        data = tensors
        if self._dtensors:
            dtensors = itertools.compress(tensors, self._is_dtensor)
            if list(map(type, tensors)) != self._types:
                return None
            if list(map(self._describe, dtensors)) != self._dtensors:
                return None
            data = internals.locals_of(tensors)
        if len(data) != len(self._types) or not self._guard(*data):
            return None
        if self._any_sizes:
            contiguous = itertools.compress(data, self._is_contiguous)
            if not all(map(torch.Tensor.is_contiguous, contiguous)):
                return None
        return data if self._known_shards(tensors) == self._shards else None


class _Last(NamedTuple):
    """The keys that were last computed. They get a `watch` once they occur twice in a row."""

    kinds: Hashable = None
    sizes: Hashable = None
    watch: TensorWatch | None = None


class Keys:
    """Gives keys for the kinds and the sizes of a call's tensors, quickly if they are steady."""

    def __init__(self) -> None:
        self._same_kinds = self._same_sizes = _Last()
        # Makes a key that is quick to look up, however many parts it has. A frozenset computes its
        # hash only once, and the cache makes equal keys the same object.
        self._key_for = functools.lru_cache(maxsize=32)(lambda *parts: frozenset([parts]))

    def kinds(self, tensors: Tensors) -> tuple[Hashable, Hashable]:
        """Returns the key for the kinds, and the key for the sizes if it is known, or else None."""
        if len(tensors) < _MANY:
            return tuple(map(kind, tensors)), None
        for last in self._same_sizes, self._same_kinds:
            if last.watch and last.watch.match(tensors) is not None:
                return last.kinds, last.sizes
        kinds = self._key_for(*map(kind, tensors))
        # A caller that alternates between kinds would pay for watches that are never used.
        watch = TensorWatch(tensors, any_sizes=True) if kinds is last.kinds else None
        self._same_kinds = _Last(kinds, None, watch)
        return kinds, None

    def sizes(self, tensors: Tensors, kinds: Hashable) -> Hashable:
        """Returns the key for the global and local shapes of tensors that have these `kinds`."""
        if len(tensors) < _MANY:
            return tuple(map(_sizes, tensors))
        sizes = self._key_for(*global_shapes(tensors), *map(_SHAPE, internals.locals_of(tensors)))
        is_steady = self._same_sizes.kinds is kinds and self._same_sizes.sizes is sizes
        self._same_sizes = _Last(kinds, sizes, TensorWatch(tensors) if is_steady else None)
        return sizes
