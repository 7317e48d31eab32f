"""Finds the values that a graph's results depend on."""

import re
from collections.abc import Iterable

from .graph import Block, Call, LocalMap, Value

_NAME = re.compile(r"%\w+")
# The names that an op defines. Those in its regions are indented.
_DEFINED = re.compile(r"^%[^=\n]*", re.MULTILINE)


def live_names(body: Block, results: Iterable[Value]) -> set[str]:
    """The SSA names that `results` may depend on. They are the same on all ranks."""
    live = {value.name for value in results}
    _add_operands(body, live)
    return live


def _add_operands(block: Block, live: set[str]) -> None:
    for op in reversed(block.ops):
        if isinstance(op, Call):
            pairs = [
                *((inside, outside) for _, outside, inside in op.outputs),
                *op.interior.items(),
            ]
            live.update(inside.name for inside, outside in pairs if outside.name in live)
            _add_operands(op, live)
            live.update(outside.name for _, outside, inside in op.inputs if inside.name in live)
        elif isinstance(op, LocalMap):  # Its body may differ between the ranks.
            live.update(name for name, _, _ in op.operands)
        else:
            assert isinstance(op, str)
            defined = _NAME.findall(" ".join(_DEFINED.findall(op)))
            if not defined or not live.isdisjoint(defined):
                live.update(_NAME.findall(op))
