"""Random initialization of a model that is sharded already."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import boxes, torch_internals, trees
from ..errors import error_here


class _WholeDraws(torch_internals.TorchDispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if torch.Tag.nondeterministic_seeded not in op.tags or not isinstance(first, DTensor):
            return op(*args, **kwargs)
        if op.overloadpacket.__name__ not in _FILLS or trees.tensors((args[1:], kwargs)):
            raise error_here(f"{op} reads a sharded tensor, so has no single-device form here")
        whole = torch.empty(first.shape, dtype=first.dtype, device=first.device)
        drawn = boxes.spread_like(first, op(whole, *args[1:], **kwargs), first.device)
        if not torch_internals.schema(op).is_mutable:
            return drawn
        torch_internals.local_of(first).copy_(torch_internals.local_of(drawn))
        return first


# The random ops that take only the shape of their tensor.
_FILLS = (
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_"),
    *("geometric_", "rand_like", "randn_like", "randint_like"),
)


def single_device_rng() -> contextlib.AbstractContextManager[object]:
    """In this context, a DTensor is filled with the random numbers that one device would draw.

    Each rank draws the whole tensor and keeps its piece, so all must have the same seed. Without
    it, CPU ranks draw equal shards, and replicas that differ once any piece has been uneven.
    """
    return _WholeDraws()  # type: ignore[no-untyped-call]
