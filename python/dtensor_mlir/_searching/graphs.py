"""Runs the compiler's search on one exported graph."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed.tensor import Replicate

from .._plans import style_names
from .._plans.files import read_plan
from ..errors import Error
from ..exporting import Exported, run_opt
from ..styles import Style

Entries = dict[str, Style]


@dataclass(frozen=True)
class Goal:
    """What a plan is for.

    Attributes:
        target: "cpu" or "gpu".
        memory_limit: the most bytes for a rank, or 0 for no limit.
        settles: whether to take the smallest plan if none fits in that.
    """

    target: str
    memory_limit: int = 0
    settles: bool = False


def _search(graph: Exported, goal: Goal, local_shards: bool) -> Entries:
    settings = f"memory-limit={goal.memory_limit} local-shards={int(local_shards)} output=-"
    flags = [
        f"--dtensor-set-costs=gpu={int(goal.target == 'gpu')}",
        f"--dtensor-auto-plan={settings}",
        *("--emit-bytecode", "-o", os.devnull),
    ]
    try:
        return read_plan(run_opt(flags, graph.text))
    except Error as error:
        found = re.search(r"no plan fits .* would do is (\d+) .*", str(error))
        if found and goal.settles:
            return _search(graph, Goal(goal.target, int(found[1])), local_shards)
        raise Error(found[0] if found else str(error)) from None


def _gives_shards(style: Style) -> bool:
    outputs = style_names.table()[style].outputs if isinstance(style, str) else None
    return outputs is not None and outputs.wanted != Replicate()


def find_entries(graph: Exported, goal: Goal, retrace: Callable[[Entries], object]) -> Entries:
    """The entries to add to the plan of `graph`. `retrace` traces its model with such entries."""
    entries = _search(graph, goal, local_shards=True)
    try:
        if any(map(_gives_shards, entries.values())):
            retrace(entries)
    except Error:
        # Some code is refused on a local shard, such as a reshape to a width of -1.
        return _search(graph, goal, local_shards=False)
    return entries
