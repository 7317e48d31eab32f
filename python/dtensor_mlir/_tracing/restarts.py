"""Exceptions that make the caller start the trace again, with what the last attempt learned."""

from collections.abc import Callable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.layouts import Layout


class Restart(BaseException):
    """Derives from BaseException, so that an `except Exception` in the model cannot catch it."""


class FoundShard(Restart):
    """The caller's tensor at `position` is this rank's shard of a larger one."""

    def __init__(self, position: int, layout: Layout, what: str) -> None:
        self.position, self.layout, self.what = position, layout, what


class FoundGrowth(Restart):
    """The call changes these sizes of its own state, so they must be symbolic."""

    def __init__(self, values: dict[str, int]) -> None:
        self.values = values


class FoundMesh(Restart):
    """The code uses a mesh that none of its arguments is on."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh


class FoundModule(Restart):
    """The code changes `module` before it calls it, so the tracer must watch it from the start."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class FoundSetup(Restart):
    """The code sets a module up at its first use. `run` does that, and is called untraced."""

    def __init__(self, run: Callable[[], None]) -> None:
        self.run = run
