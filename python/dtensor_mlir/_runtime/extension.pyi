"""The extension module of lib/Bindings/Python, which wraps the C interface in Runtime.h.

A call that fails raises `Error` or `Disagreement`, or the exception of a callback if there was one.
Calls that may wait release the GIL. An object frees its handle when it is collected.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias, final, type_check_only

from _typeshed import ReadableBuffer

# The address and the shape of each operand of a fallback, and then of each result.
_FallbackBuffers: TypeAlias = Sequence[tuple[int, tuple[int, ...]]]

@type_check_only
class _Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes | None:
        """Returns None, and does not wait, if no rank has set `key` yet."""

@final
class World:
    def spans_hosts(self) -> bool: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def leave(self) -> None: ...
    def check(self) -> None: ...
    def confirm_replicas(self) -> None: ...
    def exchange(self, message: bytes, /) -> tuple[bytes, ...]:
        """Returns every rank's message, in rank order. See dtensorWorldMeet."""
    def close(self) -> None: ...

@final
class Program:
    def manifest(self) -> bytes: ...
    def measure(self, sizes: Sequence[int], num_extents: int, /) -> tuple[int, ...]: ...
    def set_observer(self, observer: Callable[[bool], object] | None, /) -> None:
        """An exception from `observer` does not stop a run, which raises it on returning."""

@final
class Instance:
    def set_stage_handler(self, handler: Callable[[int], object] | None, /) -> None: ...
    def compare_replicas(
        self, replicas: list[tuple[int, int, str, str]], stamps: ReadableBuffer, /
    ) -> None:
        """Each tuple has the fields of a DTensorReplica. Every run reads `stamps` anew."""
    def set_sizes(self, sizes: Sequence[int], /) -> None: ...
    def set_threads(self, count: int, /) -> None: ...
    def run(self, buffers: ReadableBuffer, /) -> None:
        """`buffers` is an array of addresses. A stage handler may write to it during the run."""
    def region_bytes(self, index: int, /) -> int: ...
    def provide_region(self, index: int, address: int, size: int, /) -> None: ...
    def workspace_bytes(self, stream: int, /) -> int:
        """For the next run. Returns -1 after a failure, which `enqueue` reports on all ranks."""
    def enqueue(
        self,
        buffers: ReadableBuffer,
        stream: int,
        workspace: int,
        workspace_bytes: int,
        allows_tf32: bool,
        allows_replay: bool,
        /,
    ) -> None: ...
    def synchronize(self, stream: int, /) -> None: ...
    def transport(self, group: int, /) -> tuple[str, str]:
        """Returns the fields of a DTensorTransport."""
    def close(self) -> None: ...

def initialize(
    failure: type[Exception], disagreement: type[Exception], while_waiting: Callable[[], object], /
) -> None:
    """Must come first. The main thread calls `while_waiting` while it waits for other ranks."""

def connect(
    world_id: str,
    rank: int,
    timeout: float,
    rank_numbers: Sequence[int],
    hosts: Sequence[str],
    store: _Store,
    /,
) -> World: ...
def load_program(path: str, /) -> Program: ...
def create_instance(
    program: Program,
    world: World | None,
    fallback_handler: Callable[[int, _FallbackBuffers], object],
    /,
) -> Instance: ...
def call_without_recording(function: Callable[[], object], /) -> object: ...
def find_cuda_function(name: str, /) -> int: ...
def flatten(
    values: Sequence[Any],
    role_of: Callable[[type], int],
    open: Callable[[Any], tuple[Hashable, Sequence[Any] | None, bool]],
    /,
) -> tuple[tuple[Hashable, ...], list[Any], list[Any], list[int], list[Any], list[Any]]:
    """Returns the structure, tensors, distinct tensors, numbers, objects and opaque values.

    `_guards.operands.Operands` explains those.
    """

def are_empty(dicts: tuple[dict[Any, Any], ...], /) -> bool: ...
def versions_of(dicts: tuple[dict[Any, Any], ...], /) -> bytes:
    """A 64-bit number for each dict, which changes whenever it gains, loses or replaces an item."""

def types_are(objects: tuple[object, ...], types: tuple[type, ...], /) -> bool: ...
def attributes_are(name: str, owners: tuple[Any, ...], expected: tuple[Any, ...], /) -> bool:
    """Whether `getattr(owner, name)` is, for each owner, the next object in `expected`."""

def read_addresses(data_ptr: int, tensors: Sequence[object], /) -> bytes | None:
    """Calls the C function at `data_ptr` on each tensor. Returns None if that throws."""

def fill_shapes(
    shapes: Sequence[tuple[int | None, ...]], symbolic: Sequence[int], extents: Sequence[int], /
) -> list[tuple[int, ...]]:
    """Replaces each None, in the shapes at the indices `symbolic`, by the next of `extents`."""
