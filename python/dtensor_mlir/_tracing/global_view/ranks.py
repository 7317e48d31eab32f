"""Replacements for the functions of `torch.distributed` that depend on the rank.

Each calls the original inside a local_map, and in threads that are not tracing.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...errors import Error, error_here, is_library
from .. import op_internals
from ..context import TraceContext
from ..lifting import Lifter
from .local_shapes import WAYS_OUT

Function = Callable[..., Any]


def _in_global_view(context: TraceContext, original: Function, traced: Function) -> Function:
    """A function that calls `traced` in the global view, and `original` anywhere else."""

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        # PyTorch asks for the rank when it logs one of our errors or a symbolic size.
        is_global = (
            context.in_global_view()
            and not op_internals.is_logging()
            and not isinstance(sys.exception(), Error)
        )
        return (traced if is_global else original)(*args, **kwargs)

    return either


def refusing(
    context: TraceContext,
    original: Function,
    what: str,
    make_error: Callable[[str], Error] = error_here,
) -> Function:
    """Wraps `original`, so that calling it in the global view is an error about `what`."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise make_error(
            f"{what} has no meaning in code that is traced for one device; put the code that "
            "differs between ranks in a dtm.local_map"
        )

    return _in_global_view(context, original, refuse)


def delegating(lifter: Lifter, method: Function) -> Function:
    """Wraps a method of DTensor, so that it is called on the DTensor's traced stand-in instead."""

    def delegate(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(lifter.traced(tensor), method.__name__)(*args, **kwargs)

    return _in_global_view(lifter.context, method, delegate)


def _is_asked_by_the_model() -> bool:
    """Whether a size query comes from the user's code, and not from PyTorch or this package."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("get_world_size", "_get_group_size"):
        frame = frame.f_back
    return not is_library(frame.f_code.co_filename)


def _ranks_of(owner: DeviceMesh | dist.ProcessGroup, mesh_dim: int | None = None) -> list[int]:
    if not isinstance(owner, DeviceMesh):
        return dist.get_process_group_ranks(owner)
    if mesh_dim is None:
        return owner.mesh.flatten().tolist()
    return dist.get_process_group_ranks(owner.get_group(mesh_dim))


def refusing_size_of(
    mesh: Callable[[], DeviceMesh | None],
    paused: Callable[[], AbstractContextManager[None]],
    query: Function,
) -> Function:
    """Wraps a method that gives the size of a group or a mesh, to refuse that of `mesh()`.

    `mesh` gives None outside the global view, and `paused` leaves that view. Other groups, such as
    the data-parallel one, may still be asked for their sizes.
    """

    @functools.wraps(query)
    def ask(*args: Any, **kwargs: Any) -> Any:
        if (ours := mesh()) is not None and _is_asked_by_the_model():
            with paused():
                shared = set(_ranks_of(ours)).intersection(_ranks_of(*args, **kwargs))
            if len(shared) > 1:
                raise error_here(
                    "this asks for the number of ranks, on which a model for one device does "
                    f"not depend; {WAYS_OUT}"
                )
        return query(*args, **kwargs)

    return ask


def refusing_our_size(context: TraceContext, query: Function) -> Function:
    """`refusing_size_of` for the traced mesh."""
    return refusing_size_of(
        lambda: context.device_mesh if context.in_global_view() else None, context.paused, query
    )
