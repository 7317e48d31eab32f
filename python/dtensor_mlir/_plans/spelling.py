"""Spells a plan as the text of a plan file."""

import json
from collections.abc import Mapping
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from .._core.torch_internals import StridedShard
from ..errors import Error
from ..styles import Boundary, Leaf, Style


def _placement(given: Placement) -> str:
    if isinstance(given, StridedShard):
        return f"shard({given.dim}, outer = {given.split_factor})"
    if isinstance(given, Shard):
        return f"shard({given.dim})"
    if isinstance(given, Partial):
        return f"partial({given.reduce_op})"
    return "replicate" if isinstance(given, Replicate) else repr(given)


def _fields(given: object) -> Any:
    """What `json` should write for an object that it does not know."""
    if isinstance(given, Placement):
        return _placement(given)
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, Boundary | Leaf):
        return {name: value for name, value in vars(given).items() if value}
    raise Error(
        f"a plan file cannot hold a {type(given).__name__}; use the name of a style, such as "
        "'colwise', or a dtm.Boundary"
    )


def spell_plan(plan: Mapping[str, Style]) -> str:
    if not isinstance(plan, Mapping):
        raise Error(f"a plan file holds a dict of styles by module path, not {plan!r}")
    lines = [f"\n  {json.dumps(k)}: {json.dumps(s, default=_fields)}" for k, s in plan.items()]
    return "{" + ",".join(lines) + "\n}\n"
