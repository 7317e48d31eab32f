"""Runs a backward in stages, so that gradients can reuse the memory of saved activations.

The compiler divides a backward into stages. Between two of them the program calls back, and we free
the saved values that it has finished reading and allocate the gradients that it writes next. Most
of a large workspace is a region that is freed in the same way.
"""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._runtime.instance import Instance
from .outputs import Output

# On a GPU, stages are used only if they free this much. A run in stages cannot be replayed as a
# CUDA graph, and replay is worth more than a little memory.
MIN_GPU_BYTES = 64 << 20


class Handlers(NamedTuple):
    """The caller's hooks, through which a run frees memory before it has ended."""

    # Drops the caller's references to the saved values, so that the run holds the last ones.
    release: Callable[[], None]
    # Is called with the index and the value of each finished result. Returns True if it has
    # consumed the result, as by adding it to a `.grad`, and the run then drops it.
    take: Callable[[int, torch.Tensor], bool]


@functools.cache
def _keep_freed_pages() -> None:
    """Stops glibc from returning the gradients' pages to the system after each step.

    The next step would have to fault them in again. glibc keeps free memory up to twice the size of
    the largest block under 32 MiB that it has ever unmapped, so allocating and freeing one such
    block is enough. That touches no page and, unlike mallopt, leaves the user's own settings in
    force.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class _Run:
    """The tensors that one run still holds, and the table of addresses that the program reads."""

    def __init__(
        self,
        arguments: list[torch.Tensor],
        outputs: Sequence[Output],
        handlers: Handlers,
    ) -> None:
        self._outputs, self.handlers = outputs, handlers
        self.held = dict(enumerate(arguments))
        self.regions: dict[int, torch.Tensor] = {}
        self.results: dict[int, torch.Tensor] = {}
        self._first_result = len(arguments)
        addresses = map(torch.Tensor.data_ptr, arguments)
        self.buffers = (ctypes.c_void_p * (len(arguments) + len(outputs)))(*addresses)
        arguments.clear()

    def allocate(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.results[index] = result = self._outputs[index].allocate()
            self.buffers[self._first_result + index] = result.data_ptr()


def _indices_by(key: str, records: Sequence[dict[str, int]]) -> dict[int, list[int]]:
    indices = defaultdict[int, list[int]](list)
    for index, record in enumerate(records):
        indices[record.get(key, 0)].append(index)
    return indices


class Stages:
    """Knows which arguments each stage frees, and which results it allocates or hands over."""

    def __init__(self, program: Instance) -> None:
        self._finished = _indices_by("stage", program.manifest["arguments"])
        self._needed = _indices_by("stage", program.manifest["results"])
        self._complete = _indices_by("complete_at", program.manifest["results"])
        self._released = _indices_by("stage", program.manifest.get("regions", ()))
        self._region_bytes: dict[int, int] = {}
        if program.device.target == "cpu":
            _keep_freed_pages()
        self._is_staged = False
        self._running: list[_Run] = []

    def choose(self, program: Instance, argument_bytes: Sequence[int]) -> None:
        """Decides whether runs on arguments of these sizes go in stages."""
        released = (i for stage, indices in self._finished.items() if stage for i in indices)
        least = 1 if program.device.target == "cpu" else MIN_GPU_BYTES
        self._region_bytes = program.releasable_regions()
        frees_enough = sum(argument_bytes[index] for index in released) >= least
        if self._is_staged != (frees_enough or bool(self._region_bytes)):
            self._is_staged = not self._is_staged
            program.set_stage_handler(self._begin if self._is_staged else None)

    def _begin(self, stage: int) -> None:
        run = self._running[-1]
        if stage == 1:
            run.handlers.release()
        for index in self._finished[stage]:
            del run.held[index]
        for index in self._released[stage]:
            run.regions.pop(index, None)
        for index in self._complete[stage]:
            if run.handlers.take(index, run.results[index]):
                del run.results[index]
        run.allocate(self._needed[stage])

    def run(
        self,
        program: Instance,
        arguments: list[torch.Tensor],
        outputs: Sequence[Output],
        handlers: Handlers,
    ) -> dict[int, torch.Tensor]:
        """Runs the program, and returns by index the results that `handlers.take` did not consume.

        It empties the list `arguments`, so that each argument can be freed after its last use.
        """
        run, every = _Run(arguments, outputs, handlers), range(len(outputs))
        run.allocate(self._needed[0] if self._is_staged else every)
        for index, size in self._region_bytes.items():
            run.regions[index] = program.provide_region(index, size)
        self._running.append(run)
        try:
            program.run(run.buffers)
        finally:
            self._running.pop()
        return run.results
