"""A graph compiled and loaded on all ranks."""

import ctypes
import difflib
import functools
import hashlib
import json
import os
import re
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..capture.fallbacks import Fallback
from ..capture.results import Code
from ..errors import Error
from ..ir.graph import TensorType
from . import native
from .devices import Buffers, Device
from .world import World


# Code is traced again for changes that often leave its graph as it was.
@functools.lru_cache(maxsize=16)
def _compile(tool: Path, text: str, flags: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="dtensor-mlir-") as folder:
        graph, output = Path(folder, "graph.mlir"), Path(folder, "program.so")
        graph.write_text(text)
        try:
            command: list[str | Path] = [tool, graph, *flags, "-o", output]
            run = subprocess.run(command, capture_output=True, check=False)
        except OSError as error:
            raise Error(f"cannot run {tool}: {error}") from None
        if run.returncode:
            ending = f"{tool.name} ended with status {run.returncode}"
            raise Error(run.stderr.decode(errors="replace").strip() or ending)
        return output.read_bytes()


def _without_positions(text: str) -> str:
    return re.sub(r"(?m)^#loc\d+ = .*\n| loc\(#loc\d+\)", "", text)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _require_one_graph(outline: str, world: World) -> None:
    digests = world.gather(_digest(outline), "the end of tracing")
    if len(set(digests)) == 1:
        return
    other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
    outlines = world.gather(outline if world.rank in (0, other) else "", "comparing graphs")
    first, second = (outlines[rank].split("\n") for rank in (0, other))
    names = f"rank {world.names[0]}", f"rank {world.names[other]}"
    lines = difflib.unified_diff(first, second, *names, n=0)
    shown = [line.strip()[:160] for line, _ in zip(lines, range(12), strict=False)]
    raise Error("the ranks compile different graphs:\n" + "\n".join(shown))


def _binary(code: Code, world: World, entry: str) -> bytes:
    """Ranks whose graphs are equal, as they are without a local_map, share one compilation."""
    _require_one_graph(_without_positions(code.outline), world)
    flags = f"--entry={entry}", *world.device.compile_flags()
    ours = _digest(_without_positions(code.text)), flags
    digests = world.gather(ours, "choosing who compiles")
    first = digests.index(digests[world.rank])
    tool = native.find("bin/dtensor-compile")
    binary = _compile(tool, code.text, flags) if first == world.rank else b""
    binaries: list[bytes] = world.gather(binary, "the end of compiling")
    return binaries[first]


def _run_fallback(fallback: Fallback, buffers: Sequence[native.Buffer], device: Device) -> None:
    # A buffer of complex numbers has one more dimension, for their parts.
    tensors = [
        device.borrow(buffer.data, buffer.shape[: len(kind.shape)], kind.dtype)
        for buffer, kind in zip(buffers, [*fallback.operands, *fallback.results], strict=True)
    ]
    count = len(fallback.operands)
    # Autocast was applied when tracing.
    with torch.no_grad(), torch.autocast(device.where.type, enabled=False):
        results = fallback.run(*tensors[:count])
        got, expected = (
            [TensorType(tuple(tensor.shape), tensor.dtype) for tensor in side]
            for side in (results, tensors[count:])
        )
        if got != expected:
            raise Error(f"it gave {got}, but was compiled to give {expected}")
        for target, result in zip(tensors[count:], results, strict=True):
            target.copy_(result)


def _release(program: ctypes.c_void_p, instance: ctypes.c_void_p) -> None:
    if instance:
        native.runtime().dtensorInstanceDestroy(instance)
    native.runtime().dtensorProgramDestroy(program)


class Program:
    """All ranks make it at once, inside `world.together()`."""

    def __init__(
        self, code: Code, fallbacks: Sequence[Fallback], world: World, entry: str = "forward"
    ) -> None:
        runtime = native.runtime()
        program, self._instance = ctypes.c_void_p(), ctypes.c_void_p()
        binary = _binary(code, world, entry)
        with tempfile.NamedTemporaryFile(prefix="dtensor-mlir-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            native.check(runtime.dtensorProgramLoad(os.fsencode(file.name), program))
        weakref.finalize(self, _release, program, self._instance).atexit = False
        self.manifest: dict[str, Any] = json.loads(runtime.dtensorProgramManifest(program))
        self._device = device = world.device
        with device.preparing():
            world.gather(None, "the end of loading")
            native.check(runtime.dtensorInstanceCreate(program, world.handle, self._instance))

        failures: list[tuple[Fallback, BaseException]] = []

        def handle(_: int, index: int, buffers: Any, count: int) -> int:
            try:
                _run_fallback(fallbacks[index], buffers[:count], device)
            except BaseException as error:  # Nothing may unwind through the program.
                failures.append((fallbacks[index], error))
                return 1
            return 0

        self._failures, self._handler = failures, native.FallbackHandler(handle)
        runtime.dtensorInstanceSetFallbackHandler(self._instance, self._handler, None)
        self._program = program
        records = self.manifest["arguments"] + self.manifest["results"]
        self._shapes: list[list[int | None]] = [record["shape"] for record in records]

    def resize(self, sizes: Sequence[int]) -> None:
        """Gives the symbolic sizes their values for the runs that follow."""
        values = (ctypes.c_int64 * len(sizes))(*sizes)
        native.check(native.runtime().dtensorInstanceSetSizes(self._instance, values, len(values)))

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """The global shape of each argument and then of each result."""
        values = (ctypes.c_int64 * len(sizes))(*sizes)
        extents = (ctypes.c_int64 * sum(shape.count(None) for shape in self._shapes))()
        measure = native.runtime().dtensorProgramMeasure
        native.check(measure(self._program, values, len(values), extents, len(extents)))
        found = iter(extents)
        return [tuple(next(found) if n is None else n for n in shape) for shape in self._shapes]

    def run(self, buffers: Buffers) -> None:
        """On a GPU, a failed check is raised by a later `run`, or by `synchronize`."""
        status = self._device.run(self._instance, buffers)
        if status and self._failures:
            fallback, error = self._failures.pop()
            if not isinstance(error, Exception):
                raise error
            raise Error(f"{fallback.source}: {fallback.name} failed: {error}") from error
        native.check(status)

    def synchronize(self) -> None:
        """Waits for the device, and raises if a run failed. All ranks call this together."""
        self._device.synchronize(self._instance)
