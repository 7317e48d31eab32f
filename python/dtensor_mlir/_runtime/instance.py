"""A compiled program, loaded on this rank's device."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from . import extension
from .devices import Buffers, Device

# The address and the shape of each operand of a fallback, and then of each result.
FallbackBuffers: TypeAlias = Sequence[tuple[int, tuple[int, ...]]]


class Instance:
    """Loading a program is local. It can run once all ranks have called `start`."""

    def __init__(self, binary: bytes, device: Device) -> None:
        self.device = device
        with open(os.memfd_create("dtensor-program"), "wb") as file:
            file.write(binary)
            file.flush()
            self._program = extension.load_program(f"/proc/self/fd/{file.fileno()}")
        self.manifest: dict[str, Any] = json.loads(self._program.manifest())
        self.sizes: Sequence[int] = ()
        self._threads = 0
        records = self.manifest["arguments"] + self.manifest["results"]
        self._shapes: list[tuple[Any, ...]] = [tuple(record["shape"]) for record in records]
        self._symbolic = [index for index, shape in enumerate(self._shapes) if None in shape]
        self._num_extents = sum(shape.count(None) for shape in self._shapes)

    def start(
        self, world: "extension.World | None", fall_back: Callable[[int, FallbackBuffers], None]
    ) -> None:
        """All ranks call this together. `fall_back` runs the fallback op that has a given id."""
        self.handle = extension.create_instance(self._program, world, fall_back)

    def groups_without_peers(self) -> frozenset[tuple[tuple[str, ...], str]]:
        """The names of the axes of each group that was denied peer memory, with the reason."""
        names = [axis["name"] for axis in self.manifest["mesh"]]
        transports = map(self.handle.transport, range(len(self.manifest["groups"])))
        return frozenset(
            (tuple(names[axis] for axis in axes), reason)
            for axes, (_, reason) in zip(self.manifest["groups"], transports, strict=True)
            if reason
        )

    def set_stage_handler(self, begin: Callable[[int], None] | None) -> None:
        """A backward calls `begin` with the number of each stage; see dtensorBeginStage."""
        self.handle.set_stage_handler(begin)

    def resize(self, sizes: Sequence[int]) -> None:
        """Gives the symbolic sizes their values for the runs that follow."""
        self.handle.set_sizes(sizes)
        self.sizes = sizes

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns the global shape of each argument and then of each result, for these sizes."""
        extents = self._program.measure(sizes, self._num_extents)
        return extension.fill_shapes(self._shapes, self._symbolic, extents)

    def releasable_regions(self) -> dict[int, int]:
        """Returns by index the bytes of the regions that are worth freeing during a run."""
        indices = [i for i, each in enumerate(self.manifest.get("regions", ())) if "stage" in each]
        if not indices or self.device.keeps_workspace(self.handle):
            return {}
        return {index: size for index in indices if (size := self.handle.region_bytes(index))}

    def provide_region(self, index: int, size: int) -> torch.Tensor:
        """Allocates a region for the next run. Hold the result until the region's stage begins."""
        memory = self.device.empty((size,), torch.uint8)
        self.handle.provide_region(index, memory.data_ptr(), size)
        return memory

    def run(self, buffers: Buffers) -> None:
        """Runs the program on the addresses of its arguments and then of its results.

        A GPU run is asynchronous, so a check that fails in it, such as that of an index, is raised
        by a later `run` or by `synchronize`.
        """
        if (threads := torch.get_num_threads()) != self._threads:
            self.handle.set_threads(threads)
            self._threads = threads
        self.device.run(self.handle, buffers)

    def synchronize(self) -> None:
        """Waits for the device, and raises if a run failed. All ranks call this together."""
        self.device.synchronize(self.handle)
