"""Numbers the random ops of a trace.

An op's values depend on the call's seed and on its number. So code that is traced again for the
backward draws the same values if the count is first set back.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..refusals import not_compilable


class Draws:
    def __init__(self) -> None:
        self.count = self._highest = 0
        self._may_be_new = True
        # Each state that `torch.get_rng_state` has returned, with the count at that time.
        self._saved: list[tuple[torch.Tensor, int]] = []

    def next(self) -> int:
        self.count += 1
        if self.count > self._highest and not self._may_be_new:
            raise not_compilable("a backward draws random numbers that its forward did not")
        self._highest = max(self._highest, self.count)
        return self.count

    def end_forward(self) -> None:
        """From here on, only numbers that the forward has used may be drawn."""
        self.count, self._may_be_new = self._highest, False

    @contextlib.contextmanager
    def rewound(self, count: int) -> Iterator[None]:
        outer, self.count = self.count, count
        try:
            yield
        finally:
            self.count = outer

    def saving_count(self, get: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Wraps `torch.get_rng_state`, to remember the count along with the state."""

        def get_state() -> torch.Tensor:
            self._saved.append((get(), self.count))
            return self._saved[-1][0]

        return get_state

    def restoring_count(self, restore: Callable[..., None]) -> Callable[..., None]:
        """Wraps `torch.set_rng_state`, to go back to the count that was saved with the state."""

        def set_state(new_state: torch.Tensor) -> None:
            restore(new_state)
            self.count = next((n for state, n in self._saved if state is new_state), self.count)

        return set_state
