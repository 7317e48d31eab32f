"""Puts questions to the real tensor behind a stand-in, and has later calls check the answers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..._core import trees
from ..context import TraceContext
from .calls import Assumptions, Fact, Tensors

_A = TypeVar("_A")


class Real:
    """The real `tensor` of one argument of the graph. `find` gives the one of a later call."""

    def __init__(
        self,
        tensor: torch.Tensor,
        name: str,
        find: Callable[[Tensors], torch.Tensor],
        context: TraceContext,
        assumptions: Assumptions,
    ) -> None:
        self.tensor, self.name = tensor, name
        self._find, self._context, self._assumptions = find, context, assumptions

    def ask(self, question: Callable[..., _A], *args: Any) -> _A:
        """Returns `question(tensor, *args)`, which must be the same in each call."""
        with self._context.paused():
            answer = question(self.tensor, *args)
            fact = Fact(self._find, question, args, trees.fingerprint(answer))
        self._assumptions.facts.setdefault((self._find, question, args), fact)
        return answer
