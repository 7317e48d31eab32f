"""Asks NVIDIA's management library how the GPUs of this host are joined."""

import contextlib
import importlib
from typing import Any, NamedTuple


class Neighbors(NamedTuple):
    """A GPU, those that it has NVLink to, and those whose memory it can write. Both include it."""

    uuid: str
    on_nvlink: set[str]
    writable: set[str]


def _ask(nvml: Any, uuid: str) -> Neighbors:
    ours, found = nvml.device_get_handle_by_uuid(uuid), Neighbors(uuid, {uuid}, {uuid})
    questions = {
        nvml.GpuP2PCapsIndex.NVLINK: found.on_nvlink,
        nvml.GpuP2PCapsIndex.WRITE: found.writable,
    }
    # NVML lists the host's GPUs even if CUDA_VISIBLE_DEVICES hides them.
    for index in range(nvml.device_get_count_v2()):
        for capability, uuids in questions.items():
            # A scheduler may have denied this process the GPUs of other jobs.
            with contextlib.suppress(nvml.NvmlError):
                other = nvml.device_get_handle_by_index_v2(index)
                if nvml.device_get_p2p_status(ours, other, capability) == nvml.GpuP2PStatus.OK:
                    uuids.add(nvml.device_get_uuid(other))
    return found


def find_neighbors(uuid: str) -> Neighbors | None:
    """Returns None if NVML is missing or does not know the GPU, as for a part of one under MIG."""
    # The bindings come with PyTorch. They raise errors of several kinds if they find no library.
    with contextlib.suppress(Exception):
        nvml = importlib.import_module("cuda.bindings.nvml")
        nvml.init_v2()
        try:
            return _ask(nvml, uuid)
        finally:
            nvml.shutdown()
    return None
