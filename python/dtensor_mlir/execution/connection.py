"""How the ranks of a mesh find each other, and make the runtime's world."""

import ctypes
import datetime
import json
import socket
import uuid
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import torch_internals
from ..errors import Error
from . import native


def _gather_through_stores(value: Any, mesh: DeviceMesh, timeout: float) -> list[Any]:
    """Uses no collective, which on a GPU would wait for the stream and start PyTorch's NCCL."""
    values = [value]
    for group in mesh.get_all_groups():
        store, ranks = group.get_group_store(), dist.get_process_group_ranks(group)
        prefix = f"dtensor-mlir/{ranks}"
        turn = store.add(f"{prefix}/turns/{dist.get_rank()}", 1)
        keys = {rank: f"{prefix}/{turn}/{rank}" for rank in ranks}
        store.set(keys[dist.get_rank()], json.dumps(values))
        try:
            store.wait(list(keys.values()), datetime.timedelta(seconds=timeout))
        except RuntimeError as error:
            raise Error(f"not all of the ranks {ranks} call compiled code: {error}") from None
        values = [each for key in keys.values() for each in json.loads(store.get(key))]
    return values


def connect(mesh: DeviceMesh, rank: int) -> ctypes.c_void_p:
    """A DTensorWorld. All ranks call this together; `rank` is the row-major position."""
    problem = None
    try:
        native.runtime()
    except Error as error:
        problem = f"on rank {dist.get_rank()}: {error}"
    ours = rank, uuid.uuid4().hex, socket.gethostname(), problem
    timeout = torch_internals.timeout_seconds(mesh.get_group(0))
    everyone = sorted(_gather_through_stores(ours, mesh, timeout))
    _, names, hosts, problems = zip(*everyone, strict=True)
    if any(problems):
        raise Error(next(filter(None, problems)))
    if len(set(hosts)) > 1:
        raise Error(f"a mesh's ranks must share one host, but are on {sorted(set(hosts))}")
    handle, create = ctypes.c_void_p(), native.runtime().dtensorWorldCreate
    native.check(create(names[0].encode(), mesh.size(), rank, timeout, handle))
    return handle
