"""Calls a planned module above an FSDP unit or another mesh, as PyTorch's hooks would."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..._core import module_internals, trees
from ..._plans import matching
from ..._plans.matching import Rule, Setting
from ..._tracing import calls
from ...options import Options
from .crossings import Crossings


def _unplanned(module: nn.Module) -> Iterator[nn.Module]:
    """Yields `module`, and the modules in those children that contain no style and no FSDP unit.

    If the style of `module` itself shards parameters, it yields nothing.
    """
    if any(rule.parameters for rule in matching.rules_of(module)):
        return
    yield module
    for child in module.children():
        if not any(matching.rules_of(m) or isinstance(m, FSDPModule) for m in child.modules()):
            yield from child.modules()


@contextlib.contextmanager
def _with_plain_parameters(module: nn.Module) -> Iterator[None]:
    """Temporarily unwraps the replicated DTensor parameters that no style asked for.

    The module's eager code has plain tensors, which PyTorch does not let it mix with DTensors.
    """
    with contextlib.ExitStack() as stack:
        for owner in _unplanned(module):
            table = module_internals.module_tables(owner).parameters
            for name, parameter in table.items():
                if isinstance(parameter, DTensor) and all(
                    placement.is_replicate() for placement in parameter.placements
                ):
                    stack.callback(table.__setitem__, name, parameter)
                    table[name] = parameter.to_local()
        yield


class LocalView:
    """Runs a module's `forward` eagerly. Only resharding its inputs and outputs is compiled."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh, options: Options) -> None:
        self._module, self._mesh = module, mesh
        self.crossings = Crossings(options)

    def _cross(
        self,
        rule: Rule,
        every: Setting | None,
        leaves: Sequence[tuple[torch.Tensor, Setting | None]],
    ) -> Iterator[torch.Tensor]:
        """Gives `leaves` the layouts that the rule asks for, and yields the rest as they are."""
        chosen = [(tensor, setting) for tensor, setting in leaves if setting]
        crossed: Sequence[torch.Tensor] = ()
        if chosen:
            tensors, settings = zip(*chosen, strict=True)
            crossed = self.crossings.cross(self._mesh, tensors, settings, every, rule.key)
        remaining = iter(crossed)
        return (next(remaining) if setting else tensor for tensor, setting in leaves)

    def __call__(
        self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        module, rules = self._module, matching.rules_of(self._module)
        for rule in (each for each in rules if any(each.inputs)):
            leaves = calls.input_settings(module, rule, forward, args, kwargs)
            args, kwargs = trees.replace(
                (args, kwargs), self._cross(rule, rule.inputs.every, leaves)
            )
        with _with_plain_parameters(module):
            result = forward(*args, **kwargs)
        for rule in (each for each in rules if any(each.outputs)):
            leaves = calls.output_settings(module, rule, result)
            result = trees.replace(result, self._cross(rule, rule.outputs.every, leaves))
        return result
