"""Results that are views on one device, but that hold other memory than their base does here.

Such a result has been gathered, for example. It is right for as long as neither it nor its base is
written to. So it gets a subclass that raises at a write to it, and at a use after one to its base.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Error, user_source
from . import torch_internals, trees
from .growing import METADATA
from .growing_internals import ignoring_subclasses
from .view_internals import version_of


class _State:
    """Tells whether a tensor has been written to since now."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        # An inference tensor has no version, so its contents are compared.
        self._seen = _bytes(tensor) if tensor.is_inference() else version_of(tensor)

    def has_changed(self) -> bool:
        with ignoring_subclasses():
            if isinstance(self._seen, int):
                return self._seen != version_of(self._tensor)
            return not torch.equal(self._seen, _bytes(self._tensor))


class Origin:
    """The base that a copy was made from. `relation` names both, for messages."""

    def __init__(self, relation: str, base: torch.Tensor) -> None:
        self.relation, self._base = relation, _State(base)

    def require_unchanged(self) -> None:
        if self._base.has_changed():
            raise self.refusal("its base has been written to since", "before that write")

    def refusal(self, problem: str, when: str = "first") -> Error:
        return Error(
            f"{user_source()}: {self.relation} on one device, but is a copy in another layout "
            f"here, and {problem}; clone it {when}, or in the compiled code"
        )

    def refuse_write(self) -> Error:
        return self.refusal("a write to it does not reach its base")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    local = torch_internals.local_of(tensor).resolve_conj().resolve_neg()
    return local.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


# By `id`, the origin of each copy that is alive. It is kept here so that copies pickle as usual.
origins: dict[int, tuple[Origin, weakref.ref[torch.Tensor]]] = {}


class ViewCopy:
    """The first base of a copy's class. The second is the class that it would otherwise have."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        copies: dict[int, Any] = {
            id(each): each for each in trees.tensors((args, kwargs)) if isinstance(each, ViewCopy)
        }
        for tensor in copies.values():
            tensor.__class__ = type(tensor).__bases__[1]
        try:
            # An argument of another subclass must still get its `__torch_function__` called.
            is_mixed = not all(issubclass(kind, ViewCopy) for kind in types)
            with contextlib.nullcontext() if is_mixed else ignoring_subclasses():
                return _run(function, args, kwargs or {}, copies)
        finally:
            for tensor in copies.values():
                tensor.__class__ = _class_for(tensor.__class__)


def _run(
    function: Callable[..., Any], args: Any, kwargs: Any, copies: dict[int, torch.Tensor]
) -> Any:
    if function in METADATA:
        return function(*args, **kwargs)
    known = [(t, origins[key][0], _State(t)) for key, t in copies.items() if key in origins]
    for _, origin, _ in known:
        origin.require_unchanged()
    result = function(*args, **kwargs)
    for tensor, origin, state in known:
        if state.has_changed():
            raise origin.refuse_write()
        storage = torch_internals.local_of(tensor).untyped_storage()
        for each in trees.tensors(result):
            is_new = id(each) not in origins and each.layout == torch.strided
            if is_new and torch_internals.local_of(each).untyped_storage() is storage:
                mark(each, origin)
    return result


@functools.cache
def _class_for(ordinary: type) -> type:
    return type(f"{ordinary.__name__}Copy", (ViewCopy, ordinary), {})


def mark(tensor: torch.Tensor, origin: Origin) -> None:
    """Makes `tensor` a guarded copy."""
    origins[id(tensor)] = origin, weakref.ref(tensor, functools.partial(origins.pop, id(tensor)))
    tensor.__class__ = _class_for(type(tensor))


def check_argument(tensor: torch.Tensor, is_written: bool) -> None:
    """Raises if `tensor` is a copy that a compiled call must not use in this way."""
    if found := origins.get(id(tensor)):
        found[0].require_unchanged()
        if is_written:
            raise found[0].refuse_write()
