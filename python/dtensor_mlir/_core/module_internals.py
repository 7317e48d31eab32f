"""Where PyTorch keeps a module's state and hooks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch._decomp


class ModuleTables(NamedTuple):
    """The dicts in which a module keeps its state."""

    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    pre_hooks: dict[Any, Any]
    hooks: dict[Any, Any]
    backward_pre_hooks: dict[Any, Any]
    backward_hooks: dict[Any, Any]


def module_tables(m: torch.nn.Module) -> ModuleTables:
    return ModuleTables(
        vars(m),
        m._parameters,
        m._buffers,
        m._modules,
        m._forward_pre_hooks,
        m._forward_hooks,
        m._backward_pre_hooks,
        m._backward_hooks,
    )


def hook_options(m: torch.nn.Module) -> tuple[dict[int, bool], ...]:
    """The dicts that say how each hook is called, which change only when the hooks do."""
    return (
        m._forward_pre_hooks_with_kwargs,
        m._forward_hooks_with_kwargs,
        m._forward_hooks_always_called,
    )


GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)


def _is_observer(hook: Callable[..., Any]) -> bool:
    """Whether a global hook is PyTorch's or the tracer's, which only track the running module."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "dtensor_mlir."))


def _users_hooks() -> dict[int, Callable[..., Any]]:
    # Copied at once, since another thread may change them.
    every = [item for hooks in GLOBAL_HOOKS for item in list(hooks.items())]
    return {number: hook for number, hook in every if not _is_observer(hook)}


def global_hooks() -> tuple[int, ...]:
    """The handle ids of the user's hooks that are registered for all modules."""
    if not any(GLOBAL_HOOKS):
        return ()
    return tuple(_users_hooks())


@contextlib.contextmanager
def without_observers() -> Iterator[None]:
    """Disables the global hooks that are not the user's, for the length of the context."""
    with contextlib.ExitStack() as stack:
        for hooks in GLOBAL_HOOKS:
            for number, hook in list(hooks.items()):
                if _is_observer(hook):
                    stack.callback(hooks.__setitem__, number, hook)
                    if any(hooks is each for each in GLOBAL_HOOKS[2:]):
                        # Even an idle backward hook puts autograd nodes around each module.
                        del hooks[number]
                    else:
                        hooks[number] = lambda *_: None
        yield


def own_parameters(module: torch.nn.Module) -> list[Any]:
    """The parameters registered on `module` itself. It may be still under construction."""
    return list(vars(module).get("_parameters", {}).values())
