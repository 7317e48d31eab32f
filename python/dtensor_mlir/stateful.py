"""Objects that compiled code updates, such as key/value caches, and the tensors in them."""

from typing import Any, TypeVar

from torch.distributed.tensor import DTensor

from . import torch_internals, trees
from .errors import Error

_C = TypeVar("_C", bound=type)


def register_stateful(cls: _C) -> _C:
    """Lets compiled code take, change and return instances of `cls` and of its subclasses.

    Their attributes are read and written back in each call, and those that are sharded are
    DTensors. Boundaries do not look inside them. Hugging Face's caches need no registration.
    """
    if not isinstance(cls, type) or not any("__dict__" in vars(base) for base in cls.__mro__):
        raise Error(f"dtm.register_stateful takes a class whose instances have a __dict__: {cls!r}")
    trees.add_stateful(cls)
    return cls


class StateTensor(DTensor):
    """A sharded tensor of a stateful object.

    The object's methods are written for one device, and mix it with plain tensors, as beam search
    does to reorder a cache. Those are taken to be replicated, as in compiled code.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_internals.plain_tensors_replicated():
            result = super().__torch_dispatch__(op, types, args, kwargs)  # type: ignore[no-untyped-call]
        given = (
            torch_internals.make_dtensor(
                torch_internals.local_of(t), torch_internals.spec_of(t), cls
            )
            if isinstance(t, DTensor)
            else t
            for t in trees.tensors(result)
        )
        return trees.replace(result, given)
