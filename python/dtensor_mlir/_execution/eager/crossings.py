"""Redistributes tensors for eager code, each time by a compiled call that is only a boundary."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._core.local_shards import as_bytes
from ..._plans import matching
from ..._plans.matching import Rule, Setting, Settings
from ..._runtime.native import Disagreement
from ..._tracing.trace import current
from ...options import Options
from ...report import Report
from ..compiled import Compiled

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Redistribution(nn.Module):
    """An identity module with a rule, so that compiling it applies only the rule's layouts."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        matching.attach(self, rule)

    def forward(self, *tensors: torch.Tensor) -> Any:
        trace = current()
        assert trace is not None
        # A view in another layout would be a result that must not be written to.
        return [each.clone() for each in trace.call_module(self, lambda *same: same, *tensors)]


def compare_replicas(**tensors: torch.Tensor) -> list[torch.Tensor]:
    """Uses each tensor, since a compiled call checks that the ranks agree on those that it uses."""
    return [each[:1].clone() for each in tensors.values()]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Lets tensors of any shape share a program. Floats stay floats, which may round apart."""
    flat = as_bytes(tensor)
    return flat.view(tensor.dtype) if tensor.dtype in _FLOATS else flat


class Crossings:
    """The redistributions of one module's eager code."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._compiled: dict[Hashable, Compiled] = {}
        self._comparison: Compiled | None = None

    def reports(self) -> Iterator[Report]:
        return filter(None, (each.report for each in self._compiled.values()))

    def require_equal(self, mesh: DeviceMesh, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises if one of these plain tensors differs between the ranks."""
        if self._comparison is None:
            self._comparison = Compiled(compare_replicas, None, mesh, self._options)
        with torch.no_grad():
            self._comparison.call((), {name: _flat(each) for name, each in tensors.items()})

    def cross(
        self,
        mesh: DeviceMesh,
        tensors: Sequence[torch.Tensor],
        settings: Sequence[Setting],
        every: Setting | None = None,
        entry: str = "",
    ) -> Sequence[torch.Tensor]:
        """Gives each tensor its setting, which comes from the plan's `entry` if there is one.

        A tensor that cannot have the setting `every` is replicated. For any other that is an error.
        """
        each = tuple((at, setting) for at, setting in enumerate(settings) if setting is not every)
        # A report shows one program of each `Compiled`, so tensors that differ get their own.
        kinds = tuple(t.shape if isinstance(t, nn.Parameter) else t.ndim for t in tensors)
        if (key := (mesh, entry, every, each, kinds)) not in self._compiled:
            module = Redistribution(Rule(entry, {}, Settings(), Settings(every, dict(each))))
            self._compiled[key] = Compiled(module.forward, module, mesh, self._options)
        try:
            crossed: Sequence[torch.Tensor] = self._compiled[key].call(tensors, {})
        except Disagreement as error:
            error.add_note(
                "note: this rank redistributes a sharded tensor for code that runs eagerly, which "
                "takes all ranks. So a hook that reads a sharded weight must be on every rank, and "
                "read it before it tests the rank"
            )
            raise
        return crossed
