"""The processes of a mesh, and how they keep in step outside compiled programs."""

import contextlib
import math
import pickle
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._core.layouts import Mesh, Shape
from .._runtime import devices, extension, internals, versions
from .._runtime.instance import Instance
from .._runtime.native import Disagreement
from ..errors import Error, PlanWarning, user_source
from ..options import CostModel
from . import exits
from .agreement import Callee, FailedElsewhere, RankState, judge, this_thread
from .connection import connect
from .differences import require_same
from .links import costs_between, find_site


def _raise_closed() -> NoReturn:
    raise Error(
        f"{user_source()}: the process group of this code's mesh has been destroyed; call it "
        "before destroy_process_group(), or plan the model again on a new mesh"
    )


class _Closed:
    """Replaces the lock of a closed world. Every use takes the lock first, and so raises."""

    def __enter__(self) -> NoReturn:
        _raise_closed()

    def __exit__(self, *_: object) -> None:
        pass


class World:
    """The ranks of one mesh, as this process sees them. Without a mesh, it is this process alone.

    Attributes:
        rank: this process's position in the mesh, in row-major order.
        costs: what the ranks have found out about their links. It is None for a single rank, and
            for CPU ranks that all share memory, as the compiler assumes.
        num_exchanges: how many exchanges have succeeded, which is the same on all ranks.
        num_disagreements: how many times the ranks have disagreed.
        is_inferring_shapes: whether the latest forward was a pipeline stage's call on
            uninitialized memory, whose replicas cannot be compared.
        is_in_block: whether the thread that holds `lock` is inside `together`.
        instances: the programs that have started in this world.
    """

    def __init__(self, device_mesh: DeviceMesh | None, device: devices.Device) -> None:
        self.device_mesh, self.device = device_mesh, device
        self.mesh = Mesh.of(device_mesh) if device_mesh else Mesh(("rank",), (1,))
        position = device_mesh.get_coordinate() if device_mesh else (0,)
        if position is None:
            raise Error(f"rank {dist.get_rank()} calls code whose mesh it is not in: {device_mesh}")
        self.coordinates: Shape = tuple(position)
        self.size = math.prod(self.mesh.shape)
        self.rank = list(self.mesh.coordinates()).index(self.coordinates)
        # What torch.distributed calls each rank, for messages.
        self.names: list[int] = device_mesh.mesh.flatten().tolist() if device_mesh else [0]
        # None for a single rank, and once the world is closed.
        self.handle: extension.World | None = None
        # All ranks must make a world's calls in the same order, so threads take turns.
        self.lock: Any = threading.RLock()
        self.instances: weakref.WeakSet[Instance] = weakref.WeakSet()
        self.num_exchanges, self.is_in_block = 0, False
        self.num_disagreements, self.is_inferring_shapes = 0, False
        self._numbers_taken = 0
        self.costs: CostModel | None = None
        if device_mesh and any(
            (device_mesh.mesh.diff(dim=a) < 0).any() for a in range(device_mesh.ndim)
        ):
            warnings.warn(
                f"the ranks {device_mesh.mesh.tolist()} are not in ascending order. Shards follow "
                "the mesh, but PyTorch's own collectives, as in full_tensor(), follow the sorted "
                "ranks; on this mesh, reshard with dtm.redistribute",
                PlanWarning,
                stacklevel=1,
            )
        if device_mesh and self.size > 1:
            self._group = device_mesh.get_group(0)
            timeout = internals.timeout_seconds(self._group)
            self.handle = connect(device_mesh, self.rank, timeout)
            if self.handle.spans_hosts():
                # Tell the other hosts when this rank exits, or they would see only a broken
                # connection.
                exits.on_exit(self.handle.leave)
            try:
                self._get_acquainted(self.handle.spans_hosts())
            except BaseException:
                self.handle.leave()
                raise

    def _get_acquainted(self, spans_hosts: bool) -> None:
        """Requires one version on all ranks, and finds the links between them."""
        # Ranks may have reached the mesh through different calls. Leave the call out of the intent,
        # since versions must be compared before anything else is.
        call, this_thread.call = this_thread.call, None
        try:
            require_same("versions", versions.installed(), self)
            if (is_gpu := self.device.target == "gpu") or spans_hosts:
                sites = self.gather(find_site(self.device), "finding the links")
                self.costs = costs_between(sites, self.mesh, is_gpu, spans_hosts)
        finally:
            this_thread.call = call

    def close(self) -> None:
        """Waits for the device, and ends the world's programs, communicators and threads."""
        with self.lock:
            self.lock = _Closed()
            # The runtime keeps a world until its last instance is gone, so close those first. That
            # also frees their CUDA graphs.
            for instance in list(self.instances):
                instance.handle.close()
            handle, self.handle = self.handle, None
            if handle:
                handle.close()
            del self._group

    def follow_timeout(self) -> None:
        """Takes the process group's timeout, which trainers often shorten after one step."""
        if self.handle and (seconds := internals.timeout_seconds(self._group)) > 0:
            self.handle.set_timeout(seconds)

    def take_number(self) -> int:
        """Numbers a callee. Ranks that make the same calls get the same numbers."""
        self._numbers_taken += 1
        return self._numbers_taken

    def _exchange(self, intent: str, note: bytes) -> list[bytes] | None:
        """Returns each rank's `note`, or None if the ranks' intents differ.

        The messages have the format of the runtime's Agreement.h. So a rank that is here pairs up
        with one that is starting a program, and both learn of the difference.
        """
        if self.handle is None:  # Another thread closed it while this one waited for the lock.
            _raise_closed()
        heading = intent.replace("\0", "").encode(errors="replace") + b"\0"
        messages = self.handle.exchange(heading + note)
        if not all(each.startswith(heading) for each in messages):
            return None
        self.num_exchanges += 1
        return [each[len(heading) :] for each in messages]

    def settle(
        self, step: str, found: str = "", sizes: Mapping[str, int] = {}, failure: str = ""
    ) -> NoReturn:
        """Raises the verdict on intents that differed: see agreement.py.

        All ranks call this right after the exchange that found the difference, still holding
        `lock`. `step` is what this rank was about to do, and `found` is the runtime's message, if
        the runtime noticed the difference.
        """
        self.num_disagreements += 1
        ours = pickle.dumps(RankState.here(self, self.is_in_block, step, sizes, failure))
        found = found or "the ranks run different code"
        if (states := self._exchange("says where it stands", ours)) is None:
            raise Disagreement(found) from None
        everyone = list(map(pickle.loads, states))
        raise judge(everyone, self.names, self.rank, self.num_exchanges, found) from None

    def rendezvous(self, step: str, note: bytes = b"", failure: str = "") -> list[bytes]:
        """Waits for all ranks, and returns the `note` of each in row-major order.

        If they are not all at this `step` of the same call, it raises as `settle` does.
        """
        if self.size == 1:
            return [note]
        with self.lock:
            call = this_thread.call
            intent = f"{call.describe(self)} and {step}" if call else step
            try:
                notes = self._exchange(intent, note)
            except Error as error:
                raise Error(call.locate(error) if call else f"{user_source()}: {error}") from None
            return notes or self.settle(step, failure=failure)

    def gather_bytes(self, data: bytes) -> bytes:
        """All ranks' `data`, which has one length, in row-major order."""
        return b"".join(self.rendezvous(f"exchanges {len(data)} bytes", data))

    def gather(self, value: Any, topic: str) -> list[Any]:
        """Each rank's `value`, in row-major order. Raises if a rank failed in `together`."""
        return list(map(pickle.loads, self.rendezvous(f"is at {topic}", pickle.dumps(value))))

    def confirm_replicas(self) -> None:
        """Raises if replicas differed in an earlier GPU call. All ranks call this together.

        It waits until the last call has begun on the device, not until it has ended.
        """
        if self.device.target == "gpu" and self.handle and not self.device.is_capturing():
            # As a call of its own, it can give way to the calls of other threads.
            callee = Callee("the comparison of replicas")
            callee.world = self
            callee.call(self._confirm_replicas)

    def _confirm_replicas(self, _must_compile: bool) -> None:
        assert self.handle is not None
        try:
            self.handle.confirm_replicas()
        except Disagreement as found:
            self.settle("waits for it", str(found))

    def check(self) -> None:
        """Raises if a rank has died or given up. Does not wait."""
        if self.handle:
            self.handle.check()

    def abort(self, reason: str) -> None:
        """Every later exchange fails, and the other ranks are given `reason`."""
        if self.handle:
            self.handle.abort(reason)

    def share_failure(self, error: Exception) -> None:
        """Joins the other ranks' next rendezvous with `error`, so that they raise too."""
        with contextlib.suppress(Error):
            self.rendezvous("has failed", failure=f"{type(error).__name__}: {error}")

    @contextlib.contextmanager
    def together(self, step: str = "compiles") -> Iterator[None]:
        """A block that all ranks enter together. If it raises on one rank, it raises on all."""
        with self.lock:
            if not (was_in_block := self.is_in_block):
                self.follow_timeout()
                self.rendezvous(step)
            self.is_in_block = True
            try:
                yield
                self.rendezvous("is done with that")
            except FailedElsewhere as error:
                raise Error(*error.args) from None
            except Disagreement:
                raise
            except Exception as error:
                self.share_failure(error)
                raise
            finally:
                self.is_in_block = was_in_block
            if (call := this_thread.call) and not was_in_block and self not in call.callee.numbers:
                call.callee.enroll(self, self.take_number())
