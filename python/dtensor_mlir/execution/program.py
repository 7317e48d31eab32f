"""A graph compiled and loaded on all ranks."""

import difflib
import functools
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..capture.fallbacks import Fallback
from ..capture.results import Code
from ..errors import Error
from ..ir.graph import TensorType
from . import native
from .cache import cached
from .devices import Device
from .instance import Instance
from .world import World


def _run_compiler(tool: Path, text: str, flags: tuple[str, ...]) -> bytes:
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


# Code is traced again for changes that often leave its graph as it was.
@functools.lru_cache(maxsize=16)
def _compile(tool: Path, text: str, flags: tuple[str, ...]) -> bytes:
    return cached(tool, [text, *flags], functools.partial(_run_compiler, tool, text, flags))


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


class Program(Instance):
    """All ranks make it at once, inside `world.together()`."""

    def __init__(
        self, code: Code, fallbacks: Sequence[Fallback], world: World, entry: str = "forward"
    ) -> None:
        def fall_back(index: int, buffers: Any, count: int) -> None:
            fallback = fallbacks[index]
            try:
                _run_fallback(fallback, buffers[:count], world.device)
            except Exception as error:
                raise Error(f"{fallback.source}: {fallback.name} failed: {error}") from error

        self.world = world
        with world.device.preparing():
            super().__init__(_binary(code, world, entry), world.device)
            world.gather(None, "the end of loading")
            self.start(world.handle, fall_back)
