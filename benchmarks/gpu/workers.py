"""Runs measurements in other processes, so that a crash or a hang costs only one figure."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from gpu.measure import Figures
from gpu.ranks import Ranks
from gpu.systems import OURS_REPLAYED
from systems import OURS

# One measurement that hangs leaves half of an eight-minute budget to the others.
MAX_SECONDS_EACH = 240
EXIT_SECONDS = 3

# Takes a name, a system and the ranks. It gives figures, and whether its process can go on.
Job = Callable[[str, str, Ranks], tuple[Figures, bool]]


def _start(ranks: Ranks, rank: int, system: str, folder: Path) -> None:
    # So that the compilers that this process starts can be ended with it.
    os.setpgid(0, 0)
    os.environ.update(DTENSOR_MLIR_CACHE_MB="0", TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", KINETO_LOG_LEVEL="6")
    if ranks.processes > 1:
        cores = max(len(os.sched_getaffinity(0)) // ranks.processes, 1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(cores))
    if system not in (OURS, OURS_REPLAYED):
        # Importing our package has set this, and the other systems should not pay for it.
        os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    ranks.join(rank, folder / "store")


def _serve(parent: Connection, ranks: Ranks, rank: int, system: str, folder: Path) -> None:
    try:
        _start(ranks, rank, system, folder)
        while request := parent.recv():
            job, name = request
            parent.send(job(name, system, ranks))
    except Exception as error:
        traceback.print_exc()
        parent.send(({"failure": f"{type(error).__name__}: {error}"[:500]}, False))
        # If this rank exited, the others would fail too, and might be heard first.
        parent.poll(None)


class Workers:
    """A process for each rank, for one system. New ones take over after a failure.

    `ProcessPoolExecutor` will not do: it waits for ever for a process that was killed in mid-reply.
    """

    def __init__(self, ranks: Ranks, system: str) -> None:
        self._ranks, self._system = ranks, system
        self._processes: dict[Connection, BaseProcess] = {}
        self._cleanup = contextlib.ExitStack()

    def _launch(self) -> None:
        empty = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        context = multiprocessing.get_context("spawn")
        for rank in range(self._ranks.processes):
            ours, theirs = context.Pipe()
            arguments = theirs, self._ranks, rank, self._system, Path(empty)
            with theirs:
                (process := context.Process(target=_serve, args=arguments)).start()
            self._processes[self._cleanup.enter_context(ours)] = process

    def _send(self, request: tuple[Job, str] | None) -> None:
        for connection in self._processes:
            with contextlib.suppress(OSError):  # `_receive` tells of a process that has died.
                connection.send(request)

    def _receive(self, connection: Connection) -> tuple[Figures, bool]:
        try:
            reply: tuple[Figures, bool] = connection.recv()
        except (EOFError, OSError):
            (process := self._processes[connection]).join(EXIT_SECONDS)
            return {"failure": f"its process died with status {process.exitcode}"}, False
        return reply

    def measure(self, job: Job, name: str, seconds: float) -> Figures:
        """The first rank's figures. If there are none, it has a "failure" or is "not_run"."""
        deadline = time.monotonic() + seconds
        if not self._processes:
            self._launch()
        self._send((job, name))
        replies: dict[Connection, tuple[Figures, bool]] = {}
        while awaited := [each for each in self._processes if each not in replies]:
            if not (ready := wait(awaited, max(deadline - time.monotonic(), 0))):
                self.kill()
                key = "failure" if seconds >= MAX_SECONDS_EACH else "not_run"
                return {key: f"it was stopped after {seconds:.0f} s"}
            connection = next(each for each in awaited if each in ready)
            figures, _ = replies[connection] = self._receive(connection)
            if "failure" in figures:
                self.kill()
                return figures
        figures, _ = replies[next(iter(self._processes))]
        if not all(can_go_on for _, can_go_on in replies.values()):
            self.stop()
        return figures

    def stop(self) -> None:
        """Lets the processes end by themselves, which takes a moment unless a library hangs."""
        self._send(None)
        deadline = time.monotonic() + EXIT_SECONDS
        for process in self._processes.values():
            wait([process.sentinel], max(deadline - time.monotonic(), 0))
        self.kill()

    def kill(self) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.kill()
        for process in self._processes.values():
            process.join(EXIT_SECONDS)
        self._processes = {}
        self._cleanup.close()
