"""This process's worlds: one for each mesh, and what a fork or an exit does to them."""

import os
import threading
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import Error
from . import devices, exits, native
from .world import World


def device_of(mesh: DeviceMesh) -> devices.Device:
    if not isinstance(mesh, DeviceMesh):
        raise Error(f"the mesh must be a DeviceMesh, not {type(mesh).__name__}")
    return devices.of(torch.device(mesh.device_type))


_Key = tuple[DeviceMesh | None, devices.Device, dist.ProcessGroup | None]
_worlds: dict[_Key, World] = {}
# One for each world, since threads may connect two meshes in either order.
_making: "dict[_Key, threading.Lock]" = {}


def world_of(mesh: DeviceMesh | None, tensors: Iterable[torch.Tensor] = ()) -> World:
    """The first call for a mesh is collective. A world lasts as long as the process.

    Without a mesh, the device is that of the first of `tensors` that is on a GPU.
    """
    if mesh is None:
        where = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        key: _Key = None, devices.of(where), None
    else:
        # After another init_process_group, an equal mesh may have other processes.
        key = mesh, device_of(mesh), dist.group.WORLD
    if (world := _worlds.get(key)) is None:
        with _making.setdefault(key, threading.Lock()):
            world = _worlds[key] = _worlds.get(key) or World(mesh, key[1])
            if world.size > 1:
                exits.on_uncaught_exception(_abort_all)
    return world


def _follow_timeouts() -> None:
    for world in list(_worlds.values()):
        world.follow_timeout()


def _abort_all(error: BaseException) -> None:
    for world in list(_worlds.values()):
        world.abort(f"it is exiting after {type(error).__name__}: {error}")


# The locks that a thread has taken to fork.
_forking: "dict[int, list[threading.RLock]]" = {}


def _await_lone_runs() -> None:
    """A child may call code that has no mesh, so no other thread may be in the middle of it."""
    taken = _forking[threading.get_ident()] = []
    for world in list(_worlds.values()):
        if world.size == 1:
            world.lock.acquire()
            taken.append(world.lock)


def _resume_lone_runs() -> None:
    for lock in _forking.pop(threading.get_ident(), ()):
        lock.release()


def _forget_threads() -> None:
    """Those that held locks are not in a forked child."""
    _making.clear()
    _forking.clear()
    for world in _worlds.values():
        world.lock, world.is_in_block = threading.RLock(), False


native.while_waiting.append(_follow_timeouts)
os.register_at_fork(
    before=_await_lone_runs, after_in_parent=_resume_lone_runs, after_in_child=_forget_threads
)
