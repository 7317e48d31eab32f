"""Makes the ranks of a mesh draw the same random numbers in code that is not compiled."""

import contextlib
import importlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._tracing.ops.fallbacks import generator_of
from .world import World


class Stream(NamedTuple):
    """A generator of any library. Its state can be pickled."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    @staticmethod
    def of(generator: torch.Generator) -> "Stream":
        def set_state(state: bytes) -> None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

        return Stream(
            lambda: bytes(generator.get_state().tolist()), set_state, generator.manual_seed
        )


def torch_streams(world: World) -> dict[str, Stream]:
    """PyTorch's default generators for the CPU and for the mesh's device."""
    devices = dict.fromkeys([torch.device("cpu"), world.device.where])
    return {device.type: Stream.of(generator_of(device)) for device in devices}


def default_streams(world: World) -> dict[str, Stream]:
    """The global generators of PyTorch, Python and NumPy."""
    streams = torch_streams(world)
    streams["python"] = Stream(random.getstate, random.setstate, random.seed)
    if sys.modules.get("numpy"):
        numpy = importlib.import_module("numpy.random")
        get_state = lambda: numpy.get_state(legacy=False)  # noqa: E731
        streams["numpy"] = Stream(get_state, numpy.set_state, numpy.seed)
    return streams


@contextlib.contextmanager
def borrowed(
    streams: Mapping[str, Stream], world: World, topic: str, lender: int = 0
) -> Iterator[int]:
    """Gives `streams` the states that they have on the rank `lender`, and their own at the end.

    A stream that already has the lender's state is left alone, so it advances as it would on one
    device. This yields a checksum of the lender's states.
    """
    own = {name: pickle.dumps(stream.get_state()) for name, stream in streams.items()}
    lent = world.gather(own, topic)[lender]
    with contextlib.ExitStack() as stack:
        for name, stream in streams.items():
            if lent.get(name, own[name]) != own[name]:
                stack.callback(stream.set_state, pickle.loads(own[name]))
                stream.set_state(pickle.loads(lent[name]))
        yield zlib.crc32(b"".join(lent.values()))


class SeededStreams:
    """Private states for `streams`. Ranks that have the same `seed` need not communicate."""

    def __init__(self, streams: Mapping[str, Stream], seed: int) -> None:
        self._streams, self._seed = list(streams.values()), seed % 2**32
        self._states: list[Any] = []
        self._is_in_use = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The enclosed code draws from these states, which go on from where they were last left."""
        if self._is_in_use:
            yield
            return
        outer = [stream.get_state() for stream in self._streams]
        for index, stream in enumerate(self._streams):
            if self._states:
                stream.set_state(self._states[index])
            else:
                stream.seed(self._seed)
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = False
            self._states = [stream.get_state() for stream in self._streams]
            for stream, state in zip(self._streams, outer, strict=True):
                stream.set_state(state)
