"""Finds a plan for a model, or for each of its largest parts that can be traced."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._core import trees
from .._core.layouts import Mesh
from .._plans import axes, matching
from .._ranks.worlds import world_of
from .._tracing.refusals import NotCompilable
from ..errors import Error
from ..exporting import Exported, export
from ..options import Options
from ..styles import Style
from .graphs import Entries, Goal, find_entries
from .rehearsal import Example, borrowed, record_calls


def _bytes_of(module: nn.Module) -> int:
    return sum(each.numel() * each.element_size() for each in module.parameters())


def _kind_of(module: nn.Module, example: Example) -> tuple[object, ...]:
    """Equal for parts that are alike, and so need only one search."""
    tensors = [*module.parameters(), *trees.tensors(tuple(example))]
    modules = [(path, type(m), matching.rules_of(m)) for path, m in module.named_modules()]
    return tuple(modules), tuple((t.shape, t.dtype, t.requires_grad) for t in tensors)


def _with_wildcards(entries: Entries, model: nn.Module) -> Entries:
    """Merges the entries of numbered parts, where all that a wildcard matches is alike."""
    targets, merged = matching.Targets(model), {}
    for key, style in entries.items():
        pattern = re.sub(r"(^|\.)\d+(?=\.|$)", r"\1*", key, count=1)
        alike = [k for k, s in entries.items() if s == style and _covers(pattern, k)]
        is_all = len(alike) > 1 and sum(len(targets.of(k)) for k in alike) == len(
            targets.of(pattern)
        )
        merged[pattern if is_all else key] = style
    return merged


def _covers(pattern: str, key: str) -> bool:
    ours, theirs = pattern.split("."), key.split(".")
    return len(ours) == len(theirs) and all(
        a in (b, "*") for a, b in zip(ours, theirs, strict=True)
    )


@dataclass(frozen=True)
class Search:
    """The settings of a search.

    Attributes:
        unplan: makes a module that has been planned run its own `forward` again.
    """

    mesh: Mapping[str, int] | DeviceMesh
    goal: Goal
    backward: bool
    options: Options
    unplan: Callable[[nn.Module], None]

    def run(self, model: nn.Module, example: Example, given: matching.Plan = None) -> Entries:
        """The entries to add to `given`. On a `DeviceMesh`, the first rank searches for all."""
        if not isinstance(self.mesh, DeviceMesh):
            return self._run(model, example, given)
        world = world_of(self.mesh)
        options = self.options._replace(cost_model=self.options.costs(world.costs))
        with world.together("finds a plan"):
            search = replace(self, options=options)
            entries = search._run(model, example, given) if world.rank == 0 else {}
            found: Entries = world.gather(entries, "sharing the plan")[0]
        return found

    def _run(self, model: nn.Module, example: Example, given: matching.Plan) -> Entries:
        with borrowed(model):
            for module in model.modules():
                self.unplan(module)
            for module, rule in list(axes.resolve(model, given, Mesh.of(self.mesh))):
                matching.attach(module, rule)
            try:
                return self._search(model, example, self.goal)
            except NotCompilable as refusal:
                if any(each.is_meta or isinstance(each, DTensor) for each in model.parameters()):
                    raise Error(
                        f"{refusal}\nnote: to plan the parts around that code, the model must "
                        "run, so it needs its whole weights"
                    ) from None
            return _with_wildcards(self._search_parts(model, record_calls(model, example)), model)

    def _search(self, module: nn.Module, example: Example, goal: Goal) -> Entries:
        mesh = Mesh.of(self.mesh)

        def trace(plan: Entries, backward: bool = False) -> Exported:
            with torch.set_grad_enabled(backward):
                return export(
                    module,
                    *example,
                    mesh=dict(zip(mesh.names, mesh.shape, strict=True)),
                    plan=plan,
                    cost_model=self.options.cost_model,
                    reduce_dtype=self.options.reduce_dtype,
                    backward=backward,
                )

        try:
            graph = trace({}, self.backward)
        except NotCompilable:
            raise
        except Error:
            # A frozen part has no backward. Any other error comes again.
            graph = trace({})
        return find_entries(graph, goal, trace)

    def _search_parts(self, model: nn.Module, calls: dict[nn.Module, Example]) -> Entries:
        """Plans the largest modules that can be traced. Those around them run eagerly."""
        solved: dict[object, Entries | None] = {}
        total = max(_bytes_of(model), 1)

        def solve(module: nn.Module) -> Entries | None:
            if (kind := _kind_of(module, calls[module])) not in solved:
                # A part's share of the limit is only a guess, so it is no reason to fail.
                share = _bytes_of(module) / total
                limit = math.ceil(self.goal.memory_limit * share)
                try:
                    goal = Goal(self.goal.target, limit, settles=True)
                    solved[kind] = self._search(module, calls[module], goal)
                except NotCompilable:
                    solved[kind] = None
            return solved[kind]

        def below(parent: nn.Module, path: str) -> Iterator[tuple[str, Style]]:
            for name, child in parent.named_children():
                prefix = matching.join(path, matching.escape(name))
                entries = solve(child) if child in calls else None
                if entries is None:
                    yield from below(child, prefix)
                else:
                    yield from ((matching.join(prefix, k), s) for k, s in entries.items())

        return dict(below(model, ""))
