"""Patches the private functions by which checkpoints map a DTensor's shards to the whole tensor.

A patch lasts for the rest of the process, and affects only the tensors for which `applies` is true.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core import torch_internals
from .._core.patching import LastingPatches, wrapping

# Views of a rank's data, by their offsets in the whole tensor.
Views = dict[torch.Size, torch.Tensor]
State = dict[str, Any]


def override_chunks(
    patches: LastingPatches, applies: Callable[[Any], bool], views_of: Callable[[DTensor], Views]
) -> None:
    """Makes `save` and `load` treat each of `views_of(tensor)` as a chunk of the checkpoint."""

    def override(name: str, method: Callable[..., Any]) -> None:
        def either(original: Callable[..., Any], tensor: DTensor, *args: Any) -> Any:
            if not applies(tensor):
                return original(tensor, *args)
            tensor._raise_if_contains_partial_placements()
            return method(views_of(tensor), *args)

        patches.add(
            f"torch.distributed.tensor:DTensor.{name}",
            replace=wrapping(either),
            reason="It takes a rank's shard to be one block of the whole tensor.",
        )

    def chunks(views: Views) -> list[Any]:
        from torch.distributed.checkpoint import metadata

        return [metadata.ChunkStorageMetadata(at, view.shape) for at, view in views.items()]

    def write_items(views: Views, name: str, tensor: DTensor) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties.create_from_tensor(torch_internals.local_of(tensor))
        return [
            planner.WriteItem(
                index=metadata.MetadataIndex(name, chunk.offsets),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
            )
            for chunk in chunks(views)
        ]

    override("__create_chunk_list__", chunks)
    override("__create_write_items__", write_items)
    override("__get_tensor_shard__", lambda views, index: views[index.offset])


def override_full_state_dicts(
    patches: LastingPatches,
    applies: Callable[[Any], bool],
    spread: Callable[[DTensor, torch.Tensor, torch.device], DTensor],
    gather: Callable[[DTensor], torch.Tensor],
) -> None:
    """Patches `get_state_dict` and `set_state_dict` for `full_state_dict=True`.

    `spread(like, whole, device)` shards a whole tensor as the DTensor `like` is sharded, and
    `gather` gives the whole tensor of a DTensor.
    """

    def spread_received(
        after_broadcast: Any, state: State, keys: list[str], device: torch.device, *rest: Any
    ) -> None:
        for key in keys:
            if isinstance(pair := state.get(key), tuple) and applies(pair[0]):
                state[key] = spread(pair[0], pair[1], device)
        after_broadcast(state, keys, device, *rest)

    def spread_own(distribute: Any, wholes: State, state: State, device: torch.device) -> None:
        ours = {key for key in wholes if applies(state.get(key))}
        state.update({key: spread(state[key], wholes[key], device) for key in ours})
        distribute({key: wholes[key] for key in wholes if key not in ours}, state, device)

    def gather_own(gather_all: Any, state: State, **options: Any) -> Any:
        def gathered(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: gathered(each) for key, each in value.items()}
            if not applies(value):
                return value
            return gather(value).cpu() if options.get("cpu_offload") else gather(value)

        return gather_all(gathered(state), **options)

    for target, wrapper in [
        ("torch.distributed._state_dict_utils:_distribute_tensors", spread_received),
        ("torch.distributed.checkpoint.state_dict:_distribute_state_dict", spread_own),
        ("torch.distributed.checkpoint.state_dict:_gather_state_dict", gather_own),
    ]:
        reason = "It would split or join a strided tensor's rows in another order."
        patches.add(target, replace=wrapping(wrapper), reason=reason)  # type: ignore[arg-type]
