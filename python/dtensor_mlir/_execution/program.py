"""A graph compiled and loaded on all ranks."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from .._compiling import progress
from .._compiling.cache import cached, processor
from .._core.child import run_compiler
from .._explain.facts import Graph
from .._ir.graph import TensorType
from .._ranks.agreement import this_thread
from .._ranks.differences import digest, require_one_graph, require_same, without_positions
from .._ranks.world import World
from .._runtime import native
from .._runtime.devices import Buffers, Device
from .._runtime.instance import FallbackBuffers, Instance
from .._runtime.internals import profiler
from .._tracing.ops.fallbacks import Fallback
from .._tracing.results import Code
from ..errors import Error
from ..options import DISABLE, disabled_by_environment
from . import profiling
from .replicas import GradientReplicas


# A change that makes code be traced again often gives the same graph, so remember a few programs.
@functools.lru_cache(maxsize=16)
def _compile(tool: Path, text: str, flags: tuple[str, ...], world: World) -> bytes:
    build = functools.partial(run_compiler, tool, text, flags, world.check)
    return cached(tool, [text, *flags], build)


def _binary(code: Code, world: World, flags: tuple[str, ...]) -> bytes:
    """Returns this rank's compiled program.

    Ranks that have the same graph, flags and CPU model share one compilation, which the first of
    them does. Their graphs can differ only in the bodies of local_maps.
    """
    require_one_graph(code.outline, world)
    ours = digest(without_positions(code.text)), flags, processor()
    digests = world.gather(ours, "choosing who compiles")
    first = digests.index(digests[world.rank])
    tool = native.find("bin/dtensor-compile")
    binary = _compile(tool, code.text, flags, world) if first == world.rank else b""
    binaries: list[bytes] = world.gather(binary, "the end of compiling")
    return binaries[first]


def _run_fallback(fallback: Fallback, buffers: FallbackBuffers, device: Device) -> None:
    kinds = [*fallback.operands, *fallback.results]
    # A complex tensor's buffer has an extra last dimension, for the real and imaginary parts.
    tensors = [
        device.borrow(address, shape[: len(kind.shape)], kind.dtype)
        for (address, shape), kind in zip(buffers, kinds, strict=True)
    ]
    count = len(fallback.operands)
    # Tracing has already put autocast's conversions into the graph.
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
    """A graph's forward or backward, compiled and ready to run.

    All ranks construct it at the same time, inside `world.together()`. A backward must be given the
    `disabled` optimizations of its forward, since they decide which values the forward saves.
    """

    def __init__(
        self,
        code: Code,
        fallbacks: Sequence[Fallback],
        world: World,
        entry: str = "forward",
        disabled: str | None = None,
        extra_flags: Sequence[str] = (),
    ) -> None:
        def fall_back(index: int, buffers: FallbackBuffers) -> None:
            fallback = fallbacks[index]
            try:
                _run_fallback(fallback, buffers, world.device)
            except Exception as error:
                raise Error(f"{fallback.source}: {fallback.name} failed: {error}") from error

        self.world = world
        self.disabled = disabled_by_environment() if disabled is None else disabled
        flags = [f"--entry={entry}", *extra_flags]
        if self.disabled:
            flags.append(f"--disable={self.disabled}")
        with progress.step(f"compiling the {entry}"), world.device.preparing():
            require_same("settings", {DISABLE: repr(self.disabled)}, world)
            graph = Graph(code.text, (*flags, *world.device.compile_flags()))
            super().__init__(_binary(code, world, graph.flags), world.device)
            world.gather(None, "the end of loading")
            self.number = world.num_exchanges
            try:
                self.start(world.handle, fall_back)
            except native.Disagreement as found:
                world.settle("starts a program", str(found))
            world.instances.add(self)
        # A Report runs the compiler on the graph again, for what the manifest does not say.
        self.manifest["graph"] = graph._replace(without_peers=self.groups_without_peers())
        is_compared = entry == "backward" and world.size > 1
        self._gradients = GradientReplicas(self, world) if is_compared else None
        if (call := this_thread.call) and entry == "forward" and self.manifest["collectives"]:
            call.callee.first_collective = self.manifest["collectives"][0]

    def run(self, buffers: Buffers) -> None:
        """Runs the program. The caller must hold the world's lock.

        The runtime first checks that all ranks are running the same program with the same sizes,
        and that their replicas are equal.
        """
        if self._gradients:
            self._gradients.stamp()
        try:
            if profiler._is_profiler_enabled:
                with profiling.profiled(self._program, self.manifest["collectives"]):
                    super().run(buffers)
            else:
                super().run(buffers)
        except native.Disagreement as found:
            names = (size["name"] for size in self.manifest["sizes"])
            sizes = dict(zip(names, self.sizes, strict=False))
            self.world.settle(f"runs its program {self.number}", str(found), sizes)
        if call := this_thread.call:
            call.has_run = True
        for hook in profiling.RUN_HOOKS:
            hook(self.manifest["collectives"])

    def synchronize(self) -> None:
        try:
            super().synchronize()
        except native.Disagreement as found:
            self.world.settle("waits for its GPU", str(found))
