"""Shows a run and its collectives to `torch.profiler` and other tools, by their modules' names."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._plans.matching import join
from .._ranks.agreement import this_thread
from .._runtime import extension, internals

_PREFIX = "dtensor_mlir::"

# Each is called after every run, with the manifest's records of the program's collectives.
RUN_HOOKS: list[Callable[[Sequence[Mapping[str, Any]]], None]] = []


@contextlib.contextmanager
def profiled(
    program: "extension.Program", collectives: Sequence[Mapping[str, Any]]
) -> Iterator[None]:
    """Records one run of `program` as a range, and each of its `collectives` as a range inside."""
    call = this_thread.call
    root = call.callee.name if call else "graph"
    phase = "step" if call is None else "forward" if call.gradients is None else "backward"
    upcoming = iter(
        [
            internals.profiler_range(
                f"{_PREFIX}{each['kind']} {join(root, each['module'])}",
                {"bytes": each["bytes"], "axes": ",".join(each["axes"]), "source": each["source"]},
            )
            for each in collectives
        ]
    )
    begun: list[contextlib.AbstractContextManager[object]] = []

    def observe(begins: bool) -> None:
        if begins:
            (timed := next(upcoming)).__enter__()
            begun.append(timed)
        else:
            begun.pop().__exit__(None, None, None)

    try:
        program.set_observer(observe)
        step = internals.profiler_range(f"{_PREFIX}{phase} {root}", {})
        with step:
            try:
                yield
            finally:
                while begun:
                    begun.pop().__exit__(None, None, None)
    finally:
        program.set_observer(None)
