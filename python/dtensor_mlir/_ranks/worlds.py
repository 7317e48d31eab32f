"""Keeps one `World` for each mesh, and handles forks, exits and destroy_process_group."""

import functools
import os
import sys
import threading
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._runtime import devices, launch_order, native
from ..errors import Error
from . import exits
from .world import World


def device_of(mesh: DeviceMesh) -> devices.Device:
    if not isinstance(mesh, DeviceMesh):
        raise Error(f"the mesh must be a DeviceMesh, not {type(mesh).__name__}")
    return devices.of(torch.device(mesh.device_type))


_Key = tuple[DeviceMesh | None, devices.Device, dist.ProcessGroup | None]
_worlds: dict[_Key, World] = {}
# A lock for each world that is being connected. With a single lock, two threads that connect two
# meshes in different orders on different ranks would deadlock.
_making: "dict[_Key, threading.Lock]" = {}


def world_of(mesh: DeviceMesh | None, tensors: Iterable[torch.Tensor] = ()) -> World:
    """Returns the world of `mesh`, which lasts as long as the default process group.

    The first call for a mesh connects its ranks, so all of them must make it. Without a mesh, the
    world is this process alone, on the device of the first of `tensors` that is on a GPU.
    """
    if mesh is None:
        where = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        key: _Key = None, devices.of(where), None
    else:
        # After another init_process_group, an equal mesh may have other processes.
        key = mesh, device_of(mesh), dist.group.WORLD
    if (world := _worlds.get(key)) is None:
        with _making.setdefault(key, threading.Lock()):
            world = _worlds.get(key) or _make(key)
    return world


def _make(key: _Key) -> World:
    mesh, device, group = key
    if mesh is not None and group is None and mesh.size() > 1:
        raise Error(f"the process group of this mesh has been destroyed: {mesh.mesh.tolist()}")
    world = _worlds[key] = World(mesh, device)
    if world.size > 1:
        exits.on_uncaught_exception(_abort_all)
        exits.on_destroy_process_group(functools.partial(_close, key))
        if device.target == "gpu":
            launch_order.warn_if_too_late()
            exits.on_exit(_fail_if_results_were_wrong)
    return world


def _close(key: _Key) -> None:
    _making.pop(key, None)
    _confirm_last_calls(world := _worlds.pop(key))
    world.close()


# Differences between replicas that a GPU found when no call was left to raise them.
_late_errors: list[str] = []


def _confirm_last_calls(world: World) -> None:
    try:
        world.confirm_replicas()
    except Error as error:
        # Other errors say that a rank has gone, which is expected here.
        if "hold different values" in str(error):
            _late_errors.append(str(error))
            print(f"dtensor-mlir: a result was wrong: {error}", file=sys.stderr, flush=True)


def _fail_if_results_were_wrong() -> None:
    for world in list(_worlds.values()):
        # A daemon thread may still be in a call.
        if world.lock.acquire(blocking=False):
            _confirm_last_calls(world)
            world.lock.release()
    if _late_errors:
        sys.stdout.flush()
        os._exit(1)  # An exit handler has no other way to set the status.


def _follow_timeouts() -> None:
    for world in list(_worlds.values()):
        world.follow_timeout()


def _abort_all(error: BaseException) -> None:
    for world in list(_worlds.values()):
        world.abort(f"it is exiting after {type(error).__name__}: {error}")


# For each thread that is forking, the locks that it has taken to do so.
_forking: "dict[int, list[threading.RLock]]" = {}


def _lock_local_worlds() -> None:
    """Before a fork, waits until no other thread is running code that has no mesh.

    The child may call such code too, and must not inherit it in the middle of a run.
    """
    taken = _forking[threading.get_ident()] = []
    for world in list(_worlds.values()):
        if world.size == 1:
            world.lock.acquire()
            taken.append(world.lock)


def _unlock_local_worlds() -> None:
    for lock in _forking.pop(threading.get_ident(), ()):
        lock.release()


def _reset_locks() -> None:
    """Resets the locks in a forked child, which lacks the threads that may have held them."""
    _making.clear()
    _forking.clear()
    for world in _worlds.values():
        world.lock, world.is_in_block = threading.RLock(), False


launch_order.request()
native.while_waiting.append(_follow_timeouts)
os.register_at_fork(
    before=_lock_local_worlds, after_in_parent=_unlock_local_worlds, after_in_child=_reset_locks
)
