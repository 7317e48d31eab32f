"""Keeps track of the sizes that reshapes have inferred from a shard, until they are confirmed."""

from typing import NamedTuple


class Split(NamedTuple):
    """The reshapes in one module that split a local dimension by a count, and infer `size`.

    They are confirmed together: a rotary table meets only the queries and keys, but it confirms the
    values' width too. `module` is the module's `id`.
    """

    module: int
    size: int


class Splits:
    """The splits of one call.

    Attributes:
        doubtful: the error message for each split that nothing has confirmed yet.
        confirmed: the others.
        inherited: the doubtful splits of the eager code that makes this call.
    """

    def __init__(self) -> None:
        self.doubtful: dict[Split, str] = {}
        self.confirmed: set[Split] = set()
        self.inherited: set[Split] = set()

    def doubt(self, split: Split, message: str) -> None:
        if split not in self.confirmed:
            self.doubtful.setdefault(split, message)

    def confirm(self, split: Split) -> None:
        self.confirmed.add(split)
        self.doubtful.pop(split, None)
