"""The runtime's way to ranks on other hosts: a DTensorNetwork on `torch.distributed`.

Messages go through the default group, under a tag of their world's. If that group is not Gloo's,
as where it has NCCL alone, the mesh's ranks make a Gloo group through its store.
"""

import contextlib
import ctypes
import dataclasses
import datetime
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import exits, internals, native

# The runtime keeps the time. A wait that Gloo itself ends closes all of the group's connections.
_FOREVER = datetime.timedelta(days=36500)
_AT_ONCE = datetime.timedelta(milliseconds=1)
# Our tags are far from those that people choose. Nothing is ever sent under this one.
_SILENT_TAG = 1 << 30


def _listen_to_silence(group: Any, rank: int) -> Any:
    return group.recv([torch.empty(1, device="cpu")], rank, _SILENT_TAG)


def is_disconnected(rank: int) -> bool:
    """Whether the default group is known to have lost that rank. Does not wait."""
    group = internals.gloo_backend(internals.default_group())
    # A lazy group would wait for the rank, to connect to it.
    if group is None or os.environ.get("TORCH_GLOO_LAZY_INIT"):
        return False
    try:
        _listen_to_silence(group, rank)
    except RuntimeError:
        return True
    return False


def _callback(method: Callable[..., None]) -> Callable[..., int]:
    @native.callback
    def call(_: int, *arguments: Any) -> int:
        try:
            method(*arguments)
        except Exception as error:
            # Gloo starts with a place in its source, and ends with advice about its own errors.
            reason = re.sub(r"^\[\S+:\d+\] |\. This is typically.*", "", str(error), flags=re.S)
            native.runtime().dtensorSetLastError(native.encode(reason))
            return 1
        except BaseException as interrupt:
            native.defer(interrupt)
            native.runtime().dtensorSetLastError(b"it was interrupted")
            return 1
        return 0

    return call


def _tensor_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


@dataclasses.dataclass
class Network:
    """`numbers` has what `torch.distributed` calls each position in the mesh."""

    world_id: str
    store: internals.Store
    numbers: list[int]
    hosts: list[str]
    rank: int
    timeout: float

    def __post_init__(self) -> None:
        self.store = internals.PrefixStore(f"dtensor-mlir/{self.world_id}", self.store)
        self._tag = _SILENT_TAG + 1 + int(self.world_id[:7], 16)
        self._group: Any = None
        self._addresses = self.numbers

    def connect(self) -> ctypes.c_void_p:
        size, handle = len(self.numbers), ctypes.c_void_p()
        table = native.Network(
            (ctypes.c_int64 * size)(*self.numbers),
            (ctypes.c_char_p * size)(*map(native.encode, self.hosts)),
        )
        for name in ("arrive", "has_arrived", "open", "send", "receive", "cancel"):
            kind = type(getattr(table, name))
            setattr(table, name, kind(_callback(getattr(self, f"_{name}"))))
        place = self._segment_id().encode(), size, self.rank, self.timeout
        native.check(native.runtime().dtensorWorldConnect(*place, ctypes.byref(table), handle))
        if self._group is not None:
            exits.on_exit(functools.partial(_leave, handle, table))
        return handle

    def _segment_id(self) -> str:
        return self.world_id

    def _arrive(self) -> None:
        self.store.set(f"arrived/{self.rank}", "")

    def _has_arrived(self, peer: int, result: Any) -> None:
        result[0] = self.store.check([f"arrived/{peer}"])

    def _open(self) -> None:
        self._group = internals.gloo_backend(internals.default_group())
        if self._group is None:
            size, timeout = len(self.numbers), datetime.timedelta(seconds=self.timeout)
            self._group = dist.ProcessGroupGloo(self.store, self.rank, size, timeout)
            self._addresses = list(range(size))

    def _send(self, peer: int, data: int, size: int) -> None:
        self._group.send([_tensor_at(data, size)], self._addresses[peer], self._tag).wait(_FOREVER)

    def _receive(self, peer: int, data: int, size: int) -> None:
        self._group.recv([_tensor_at(data, size)], self._addresses[peer], self._tag).wait(_FOREVER)

    def _cancel(self, peer: int) -> None:
        with contextlib.suppress(RuntimeError):
            _listen_to_silence(self._group, self._addresses[peer]).wait(_AT_ONCE)


def _leave(handle: ctypes.c_void_p, callbacks: native.Network) -> None:
    """The runtime's threads must be out of Python before it ends. Until then, `callbacks` lives."""
    native.runtime().dtensorWorldLeave(handle)
