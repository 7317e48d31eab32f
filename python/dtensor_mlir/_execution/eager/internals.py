"""What is replaced in PyTorch while eager modules run, and the private APIs that they need.

A replacement acts only in a thread that has a `Listener`. It is the same object each time, since
guards compare the functions that traced code has called.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import overrides
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.device_mesh import DeviceMesh

from ..._core.patching import Patches
from ..._tracing import mode_internals
from ..._tracing.global_view import ranks
from ...errors import error_here

Function = Callable[..., Any]


class Listener(Protocol):
    """The global view of the eager code that a thread is running."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """The plain tensor with all the values of `tensor`."""

    def assign_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """`tensor.data = value`."""

    def call_method(self, name: str, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of `DTENSOR_METHODS` as compiled code would."""

    def resuming(self, function: Function, repeats: bool = False) -> Function:
        """Wraps `function`, which autograd calls later, so that it runs in the view."""


class _Thread(threading.local):
    view: Any = None


this_thread = _Thread()

DTENSOR_METHODS = "redistribute", "full_tensor", "to_local"
_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")
EAGER: Patches[None] = Patches("while an eager module runs")


@functools.cache
def _giving_wholes(get: Function, _: None) -> Function:
    def get_whole(module: torch.nn.Module, name: str) -> Any:
        value = get(module, name)
        view: Listener | None = this_thread.view
        return view.whole(value) if view and isinstance(value, torch.Tensor) else value

    return get_whole


@functools.cache
def _applying_to_wholes(*_: object) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if view := this_thread.view:
            args = tuple(view.whole(a) if isinstance(a, torch.Tensor) else a for a in args)
        return _APPLY.__get__(None, cls)(*args, **kwargs)

    return classmethod(apply)


@functools.cache
def _with_backward_in_view(*_: object) -> Function:
    def initialize(node: Any) -> None:
        # The node owns the wrappers, so they must not keep it alive.
        view, weak = this_thread.view, weakref.ref(node)
        for name in ("apply", "apply_boxed") if view else ():
            if method := getattr(type(node), name, None):
                vars(node)[name] = view.resuming(lambda *given, run=method: run(weak(), *given))

    return initialize


@functools.cache
def _recomputing_in_view(initialize: Function, _: None) -> Function:
    def initialize_frame(frame: Any, *args: Any, **kwargs: Any) -> None:
        initialize(frame, *args, **kwargs)
        if view := this_thread.view:
            frame.recompute_fn = view.resuming(frame.recompute_fn, repeats=True)

    return initialize_frame


@functools.cache
def _calling_on_whole(method: Function, _: None) -> Function:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        view: Listener | None = this_thread.view
        return (
            view.call_method(method.__name__, *args, **kwargs) if view else method(*args, **kwargs)
        )

    return call


@functools.cache
def _assigning_in_view(data: property, _: None) -> property:
    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        view: Listener | None = this_thread.view
        return view.assign_data(tensor, value) if view else data.__set__(tensor, value)

    return property(data.fget, assign)


@functools.cache
def _refusing_shards(from_local: Function, _: None) -> Any:
    @functools.wraps(from_local)
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if this_thread.view:
            raise error_here(about_ranks("DTensor.from_local"))
        return from_local(*args, **kwargs)

    return staticmethod(refuse)


@functools.cache
def _refusing_our_size(query: Any) -> Any:
    def mesh() -> DeviceMesh | None:
        return this_thread.view.session.mesh if this_thread.view else None

    if isinstance(query, property):
        return property(_refusing_our_size(query.fget))
    return ranks.refusing_size_of(mesh, without_view, query)


@contextlib.contextmanager
def without_view() -> Iterator[None]:
    view, this_thread.view = this_thread.view, None
    try:
        yield
    finally:
        this_thread.view = view


def about_ranks(what: str) -> str:
    return (
        f"{what} has no meaning in an eager module, which sees whole tensors as on one device; use "
        "dtm.redistribute, or put the code that differs between ranks in a dtm.local_map"
    )


EAGER.add(
    "torch.nn:Module.__getattr__",
    replace=_giving_wholes,
    reason="Eager code would get a DTensor for a parameter, and may pass it to a foreign kernel.",
)
EAGER.add(
    "torch.autograd:Function.apply",
    replace=_applying_to_wholes,
    reason="A `Function` would take a DTensor as it is, and give it a plain gradient.",
)
EAGER.add(
    "torch.autograd.function:BackwardCFunction.__init__",
    replace=_with_backward_in_view,
    reason="The backward of a `Function`, such as a reentrant checkpoint, would leave the view.",
)
EAGER.add(
    "torch.utils.checkpoint:_CheckpointFrame.__init__",
    replace=_recomputing_in_view,
    reason="An activation checkpoint would recompute eager code outside the global view.",
)
EAGER.add(
    *(f"torch.distributed.tensor:DTensor.{name}" for name in DTENSOR_METHODS),
    replace=_calling_on_whole,
    reason="On a DTensor that eager code reaches through a closure, these would give a shard.",
)
EAGER.add(
    "torch.distributed.tensor:DTensor.data",
    replace=_assigning_in_view,
    reason="An assignment, as in `module.to(...)`, would try to shard its value within the view.",
)
EAGER.add(
    "torch.distributed.tensor:DTensor.from_local",
    replace=_refusing_shards,
    reason="It would take a whole tensor for one rank's shard.",
)
EAGER.add(
    "torch.distributed:ProcessGroup.size",
    "torch.distributed.device_mesh:DeviceMesh.size",
    "torch.distributed.device_mesh:DeviceMesh.shape",
    # In PyTorch 2.11 the first is an `instancemethod`, which a cache cannot hash.
    replace=lambda query, _: _refusing_our_size(getattr(query, "__func__", query)),
    reason="Code that divides by the number of ranks expects shards, but sees whole tensors.",
)


class _InViewOnly:
    """An attribute of DTensor, which plain tensors have too in eager code, as traced ones do."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: torch.Tensor | None, _: object = None) -> Any:
        view: Listener | None = this_thread.view
        if tensor is None or view is None:
            raise AttributeError(f"'Tensor' object has no attribute {self._name!r}")
        method = functools.partial(view.call_method, self._name, tensor)
        return method if self._name in DTENSOR_METHODS else method()


class _Installation:
    """Keeps the replacements in place for as long as any thread is in eager code."""

    def __init__(self) -> None:
        self._users, self._stack = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        # A trace in another thread replaces some of the same attributes.
        with mode_internals.tracing_lock:
            if not self._users:
                with contextlib.ExitStack() as stack:
                    # As in compiled code, a submodule under torch.compile runs as plain Python.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                    stack.enter_context(EAGER.applied(None))
                    for name in (*DTENSOR_METHODS, "placements", "device_mesh"):
                        setattr(torch.Tensor, name, _InViewOnly(name))
                        stack.callback(delattr, torch.Tensor, name)
                    self._stack = stack.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with mode_internals.tracing_lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


installed = _Installation()


def _replace_modes(modes: list[Any]) -> None:
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


@contextlib.contextmanager
def without_mode(kind: type) -> Iterator[None]:
    """Takes the torch function modes of the class `kind` off the stack, wherever they are in it."""
    modes = overrides._get_current_function_mode_stack()
    _replace_modes([mode for mode in modes if not isinstance(mode, kind)])
    try:
        yield
    finally:
        _replace_modes(modes)


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Suspends the transforms of `torch.func`."""
    return temporarily_clear_interpreter_stack()


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is plain and dense. The wrappers of `torch.func` are not."""
    return type(tensor) is torch.Tensor and torch._C._has_storage(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
