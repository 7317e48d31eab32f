"""A program's parameters. They are many and rarely move, so their addresses stay bound."""

import operator
from collections.abc import Callable, Sequence

import torch

from .. import torch_internals
from ..capture.arguments import Argument, Slot
from . import tensors
from .devices import Buffers, Device

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Weights:
    """`arguments` are DTensors in modules, each with its index among the program's."""

    def __init__(self, arguments: Sequence[tuple[int, Argument]]) -> None:
        self._arguments = arguments
        self._slots = [a.origin for _, a in arguments if isinstance(a.origin, Slot)]
        assert len(self._slots) == len(arguments)
        self._signatures = list(map(tensors.signature, self._found()))
        self._require_grad = list(map(_REQUIRES_GRAD, self._found()))
        self.is_bound = False
        self._data: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._have_same_metadata: Callable[..., bool] = lambda *_: False
        self._spans: list[tuple[int, int]] | None = None

    def _found(self) -> list[torch.Tensor]:
        return [table[key] for table, key in self._slots]

    def are_valid(self) -> bool:
        """Whether they have the form that was traced. If they have moved, they are unbound."""
        if (
            torch.is_grad_enabled()
            and list(map(_REQUIRES_GRAD, self._found())) != self._require_grad
        ):
            return False
        now = torch_internals.locals_in(self._slots)
        if (
            self._have_same_metadata(*now)
            and list(map(torch.Tensor.data_ptr, now)) == self._addresses
        ):
            return True
        self.is_bound, self._spans = False, None
        return list(map(tensors.signature, self._found())) == self._signatures

    def bind(self, buffers: Buffers, device: Device) -> None:
        pairs = zip(self._found(), self._arguments, strict=True)
        # If these are copies, they differ from what the next call finds, which binds again.
        self._data = [tensors.dense(found, argument.name, device) for found, (_, argument) in pairs]
        self._addresses = [each.data_ptr() for each in self._data]
        self._have_same_metadata = torch_internals.metadata_guard(self._data)
        for (index, _), address in zip(self._arguments, self._addresses, strict=True):
            buffers[index] = address
        self.is_bound = True

    def spans(self) -> list[tuple[int, int]]:
        if self._spans is None:
            self._spans = list(map(tensors.span, self._found()))
        return self._spans
