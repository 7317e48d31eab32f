"""What all parts of the tracer share: the graph, and the mesh and device that it is for."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core import layouts
from .._core.layouts import Layout, Mesh, Placements, Shape
from .._core.splits import Splits
from .._ir.builder import Builder
from .._ir.graph import Graph, Value
from .._lowering import complex_numbers
from .._lowering.registry import Complex, Lowered
from ..errors import Error, error_here, user_source
from ..options import CostModel
from . import op_internals
from .mode_internals import not_tracing
from .restarts import FoundMesh


class Ranks(Protocol):
    """The ranks that a graph is traced for."""

    mesh: Mesh
    device_mesh: DeviceMesh | None
    coordinates: Shape
    costs: CostModel | None

    def gather(self, value: Any, topic: str) -> list[Any]:
        """Each rank's `value`, in row-major order."""


class Resharding(Protocol):
    """Implements the DTensor methods of traced tensors that change a layout."""

    def redistribute(
        self, tensor: torch.Tensor, placements: Placements, mesh: DeviceMesh | None
    ) -> torch.Tensor:
        """Traces `tensor.redistribute(mesh, placements)`."""

    def unwrap(
        self, tensor: torch.Tensor, method: str, wanted: Layout, gradient: Placements | None
    ) -> torch.Tensor:
        """Traces `tensor.to_local()` or `tensor.full_tensor()`, as `method` says."""


class ModuleStack:
    """Knows which module's `forward` is running, and which one made each autograd node."""

    def __init__(self) -> None:
        self._innermost: nn.Module | None = None
        self._outermost: nn.Module | None = None
        # Each change of the innermost module, and the count of autograd nodes at that time.
        self._changes: list[nn.Module | None] = [None]
        self._nodes_made = [0]

    def _change_to(self, module: nn.Module | None) -> None:
        self._innermost = module
        self._changes.append(module)
        self._nodes_made.append(op_internals.autograd_nodes_made())

    @contextlib.contextmanager
    def inside(self, module: nn.Module | None) -> Iterator[None]:
        outer = self._innermost
        if self._outermost is None:
            self._outermost = module
        self._change_to(module)
        try:
            yield
        finally:
            self._change_to(outer)

    def maker_of(self, node: int) -> nn.Module | None:
        """The module that made the autograd node whose sequence number is `node`."""
        module = self._changes[bisect.bisect_right(self._nodes_made, node) - 1]
        return self._outermost if module is None else module

    def running(self) -> nn.Module | None:
        if self._innermost is not None:
            return self._innermost
        node = op_internals.running_autograd_node()
        return self._outermost if node is None else self.maker_of(node)


class _Thread(threading.local):
    context: "TraceContext | None" = None


_thread = _Thread()


def current_context() -> "TraceContext | None":
    """The context of the trace that this thread is running code for, if any."""
    return _thread.context


@contextlib.contextmanager
def _made_current(context: "TraceContext | None") -> Iterator[None]:
    outer, _thread.context = _thread.context, context
    try:
        yield
    finally:
        _thread.context = outer


class TraceContext:
    """The graph of one trace, and the facts that hold for all of it.

    Attributes:
        exported: whether the graph is for `dtm.export`, and so has no process group or caller.
        has_eager_fallback: whether a `NotCompilable` makes an eager module, and not an error.
        is_below_eager_code: whether an eager module makes the call, on whole tensors.
        whole_arguments: the cells of those arguments that such a module knows no sharding for.
        splits: the reshapes that have inferred a size from what would be a local shard.
        modules: the module calls that are in progress.
        refusals: each `NotCompilable` that has been made, even if the model has caught it.
        alive: by `id`, the traced tensors that have not been garbage-collected.
        in_backward: whether the forward is over and autograd is running.
        no_backward: why the code cannot be differentiated, if the forward has shown that.
    """

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        exported: bool,
        has_eager_fallback: bool,
        resharding: Resharding,
    ) -> None:
        self.ranks, self.mesh, self.device_mesh = ranks, ranks.mesh, ranks.device_mesh
        self.device, self.exported, self.resharding = device, exported, resharding
        self.has_eager_fallback = has_eager_fallback
        self.is_below_eager_code = False
        self.whole_arguments: list[object] = []
        self.splits = Splits()
        self.modules = ModuleStack()
        self.refusals: list[Error] = []
        self.graph = Graph(ranks.mesh, ranks.coordinates)
        self.graph.source = user_source()
        self.builder = Builder(self.graph)
        self.alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.in_backward = False
        self.no_backward = ""

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the current context of this thread."""
        return _made_current(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends tracing, so that the enclosed code runs on real tensors."""
        with _made_current(None), not_tracing():
            yield

    def is_current(self) -> bool:
        return current_context() is self

    def in_global_view(self) -> bool:
        """Whether this thread is running traced code that is outside any local_map."""
        return self.is_current() and self.graph.local_map is None

    def use_mesh(self, mesh: DeviceMesh, what: str) -> None:
        """Checks that `what` is on our mesh. A trace that has no mesh yet restarts on this one."""
        if self.device_mesh is None and not self.exported:
            raise FoundMesh(mesh)
        if mesh != self.device_mesh if self.device_mesh else Mesh.of(mesh) != self.mesh:
            raise error_here(
                f"{what} is on the mesh ({Mesh.of(mesh)}), but the code is compiled for "
                f"another ({self.mesh}); one compiled call has one mesh"
            )

    def unpack(self, value: Value, dtype: torch.dtype) -> Lowered:
        """Splits a complex tensor from its in-memory form into its real and imaginary parts."""
        return complex_numbers.unpack(self.builder, value) if dtype.is_complex else value

    def pack(self, value: Lowered) -> Value:
        """The inverse of `unpack`."""
        return complex_numbers.pack(self.builder, value) if isinstance(value, Complex) else value

    def layout_for(self, tensor: torch.Tensor, placements: Placements, what: str) -> Layout:
        """Converts `placements` to a layout, and checks that `tensor` can have it."""
        if self.device_mesh is None and not self.exported:
            raise error_here("no argument is a DTensor, so say the mesh: dtm.compile(fn, mesh=...)")
        try:
            layout = layouts.from_placements(placements, self.mesh, tensor.ndim)
        except Error as error:
            raise error_here(str(error)) from None
        if why := layouts.misfit(layout, tensor.ndim, tensor.dtype):
            raise error_here(f"{what} cannot be {layouts.spell(layout)}: {why}")
        return layout
