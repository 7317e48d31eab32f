"""How the ranks of a mesh find each other, and make the runtime's world.

They meet in the store of `torch.distributed`. That takes no collective, which on a GPU would wait
for the stream and start PyTorch's NCCL.
"""

import ctypes
import json
import socket
import time
import uuid
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import Error
from . import internals, native
from .network import Network, is_disconnected


class _Introduction(NamedTuple):
    """What a rank tells the others. The first one's `proposal` names the world."""

    proposal: str
    host: str
    problem: str | None


def _introduce_self() -> _Introduction:
    problem = None
    try:
        native.runtime()
    except Error as error:
        problem = f"on rank {dist.get_rank()}: {error}"
    return _Introduction(uuid.uuid4().hex, socket.gethostname(), problem)


def _await_keys(store: internals.Store, keys: dict[int, str], timeout: float) -> None:
    """`keys` has one for each rank. The store's own wait notices neither Ctrl-C nor a death."""
    start = checked = time.monotonic()
    while not store.check(list(keys.values())):
        now = time.monotonic()
        if now - checked > 1:
            checked = now
            late = [rank for rank, key in keys.items() if not store.check([key])]
            for rank in late:
                if is_disconnected(rank):
                    raise Error(f"rank {rank} died or exited before it used the mesh {list(keys)}")
            if late and now - start > timeout:
                raise Error(
                    f"rank {dist.get_rank()} timed out after {timeout:g} s waiting for rank "
                    f"{', '.join(map(str, late))} to use the mesh {list(keys)}; all of its ranks "
                    "must call compiled code, with the same mesh"
                )
        time.sleep(min(0.001 + (now - start) / 10, 0.1))


def _introductions(mesh: DeviceMesh, store: internals.Store, timeout: float) -> list[_Introduction]:
    """Each rank's, in row-major order."""
    # Threads may connect several meshes of the same ranks, in any order.
    identity = repr((mesh.device_type, mesh.mesh_dim_names, mesh.mesh.tolist()))
    prefix = f"dtensor-mlir/{uuid.uuid5(uuid.NAMESPACE_OID, identity)}"
    turn = store.add(f"{prefix}/turns/{dist.get_rank()}", 1)
    keys = {rank: f"{prefix}/{turn}/{rank}" for rank in mesh.mesh.flatten().tolist()}
    store.set(keys[dist.get_rank()], json.dumps(_introduce_self()))
    _await_keys(store, keys, timeout)
    return [_Introduction(*json.loads(store.get(key))) for key in keys.values()]


def connect(mesh: DeviceMesh, rank: int, timeout: float) -> ctypes.c_void_p:
    """A DTensorWorld. All ranks call this together; `rank` is the row-major position."""
    store = internals.default_group().get_group_store()
    try:
        everyone = _introductions(mesh, store, timeout)
    except dist.DistError as error:
        raise Error(
            f"rank {dist.get_rank()} lost the store of its process group: {error}"
        ) from None
    for each in everyone:
        if each.problem:
            raise Error(each.problem)
    numbers, hosts = mesh.mesh.flatten().tolist(), [each.host for each in everyone]
    return Network(everyone[0].proposal, store, numbers, hosts, rank, timeout).connect()
