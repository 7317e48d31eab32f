"""The private APIs of PyTorch that tell who is waiting for a gradient."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

# A number for the running `backward()` or `autograd.grad()`.
running_backward: Callable[[], int] = torch._C._current_graph_task_id
# Whether that backward reaches a node. The answer may be no for the node that it starts at.
will_reach: Callable[[Any], bool] = torch._C._will_engine_execute_node


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def report_hooks(
    function: type[torch.autograd.Function], note: Callable[[Any, dict[int, Any]], None]
) -> None:
    """Calls `note(node, hooks)` when a node of `function`, or its tensor, gets a table of hooks.

    A hook outlives its tensor, and PyTorch has no way to read a tensor's hooks from its node.
    """
    nodes: Any = function._backward_cls
    original = nodes._register_hook_dict

    def register_table(node: Any, tensor: torch.Tensor) -> None:
        original(node, tensor)
        note(node, tensor._backward_hooks)  # type: ignore[arg-type]

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        def register_hook(node: Any, hook: Any) -> Any:
            handle = register(node, hook)
            note(node, handle.hooks_dict_ref())
            return handle

        return register_hook

    nodes._register_hook_dict = register_table
    nodes.register_hook = noting(nodes.register_hook)
    nodes.register_prehook = noting(nodes.register_prehook)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def ignores_gradient(hook: Any) -> bool:
    """Whether `hook` is FSDP's, which is on every result and only needs to know the time."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


def requested_nodes() -> list[Any] | None:
    """The nodes of the `inputs` that the running backward was given. None if they are unknown.

    The engine does not tell, so they are read from the call that started it. On a GPU that call is
    in another thread.
    """
    if torch.autograd._is_checkpoint_valid():  # There are no `inputs`.
        return []
    start, found = torch.autograd.graph._engine_run_backward.__code__, None
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is start:
                variables = frame.f_locals
                given = variables["kwargs"].get("inputs") or sum(variables["args"][3:4], ())
                found = [*(found or ()), *map(_node_of, given)]
            frame = frame.f_back
    return found


def _node_of(given: Any) -> Any:
    return given.grad_fn if isinstance(given, torch.Tensor) else given.node
