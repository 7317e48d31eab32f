"""Runs transformers' continuous batching, and so `generate_batch`, on a planned model.

The library's manager already keeps tensor-parallel ranks in step: the first takes the requests and
sends them to the others, and all run the same scheduler. We give it a `_Served` model, which shows
it the mesh and this rank's share of the heads, and turns each step into a call that compiles.
"""

import copy
import importlib
import inspect
import math
import os
import socket
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..._compat.versions import transformers_version
from ..._core import layouts, torch_internals, trees
from ..._core.patching import LastingPatches, wrapping
from ..._ranks.broadcasts import from_source
from ..._ranks.worlds import world_of
from ...errors import Error
from .paged_cache import NEW_TOKEN, Group, PagedCache, Probe
from .sampling import meshes_of

LIBRARY = "transformers.generation.continuous_batching.continuous_api"
_PACKAGE = LIBRARY.rpartition(".")[0]
_SLIDING = "sliding_attention"
# The library rounds its sectors up to this many bytes.
_SECTOR_ALIGNMENT = 128


def _caches() -> Any:
    return importlib.import_module(f"{_PACKAGE}.cache")


class _Pool:
    """How the ranks share the paged cache, given the keys and values that each layer stores."""

    def __init__(self, stored: dict[int, Any], mesh: DeviceMesh, groups: Iterable[Group]) -> None:
        self.mesh = mesh
        keys = [each for each, _ in stored.values()]
        latent = {layer for group in groups if group.is_latent for layer in group.layers}
        widths = [k.shape[3] + (v.shape[3] if at in latent else 0) for at, (k, v) in stored.items()]
        self.heads = math.gcd(*(each.shape[1] for each in keys))
        self.width = math.gcd(
            *(each.shape[1] // self.heads * width for each, width in zip(keys, widths, strict=True))
        )
        self.placements = [
            Shard(1)
            if all(isinstance(each, DTensor) and each.placements[axis] == Shard(1) for each in keys)
            else Replicate()
            for axis in range(mesh.ndim)
        ]
        world = world_of(mesh)
        layout = layouts.from_placements(self.placements, world.mesh, 2)
        held = {
            at: layouts.shard_shape((1, self.heads), layout, world.mesh, at)[1]
            for at in world.mesh.coordinates()
        }
        self.own_heads, self.is_even = held[world.coordinates], len(set(held.values())) == 1

    def local_like(self, states: Tensor) -> Tensor:
        """What the library is to take for this rank's `states`. It cannot take zero heads."""
        batch, heads, tokens, width = states.shape
        own = heads // self.heads * max(self.own_heads, 1)
        return torch.empty(batch, own, tokens, width, dtype=states.dtype, device=states.device)

    def view_of(self, cache: Any) -> Tensor:
        page = next(iter(cache.cache_allocators.values())).tokens_per_page
        if not self.is_even and page * self.width * cache.dtype.itemsize % _SECTOR_ALIGNMENT:
            raise Error(
                f"the ranks hold different numbers of key heads, so with a page_size of {page} "
                "they would have different numbers of blocks; use a multiple of 64"
            )
        rows = cache.cache_tensor.view(cache.dtype).view(-1, max(self.own_heads, 1), self.width)
        if Shard(1) not in self.placements:
            return rows  # type: ignore[no-any-return]
        shape = len(rows), self.heads, self.width
        spec = torch_internals.dtensor_spec(self.mesh, self.placements, shape, cache.dtype)
        return torch_internals.make_dtensor(rows[:, : self.own_heads], spec)


class _Served:
    """A planned model, as the manager sees it."""

    _pool: _Pool
    _groups: dict[str, Group]
    _views: "weakref.WeakKeyDictionary[Any, Tensor]"

    def __init__(self, model: Any, mesh: DeviceMesh, page_size: int) -> None:
        flat = mesh if mesh.ndim == 1 else mesh._flatten()
        vars(self).update(
            _model=model,
            mesh=mesh,
            # The manager takes a mesh without names for a tensor-parallel one.
            _device_mesh=DeviceMesh.from_group(flat.get_group(), mesh.device_type),
            _groups=_groups_of(model.config.get_text_config(), page_size),
            _views=weakref.WeakKeyDictionary(),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def eval(self) -> "_Served":
        self._model.eval()
        return self

    def get_output_embeddings(self) -> None:
        """The manager would measure memory in a hook on them, which cannot be compiled."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "write_index" in kwargs:
            return self._step(**kwargs)
        if not isinstance(cache := kwargs.get("cache"), _caches().HookedDummyCache):
            return self._model(*args, **kwargs)
        # The manager's first call only asks what the layers store.
        stored = self._probe()
        vars(self)["_pool"] = _Pool(stored, self.mesh, self._groups.values())
        for layer, pair in stored.items():
            cache.update(*map(self._pool.local_like, pair), layer, {})
        return None

    def _probe(self) -> dict[int, Any]:
        """Runs a step with odd sizes, so that each is symbolic from the first real step on.

        They all differ, since sizes that have always been equal would share a symbol.
        """
        requests, tokens, rows = 37, 41, 43

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self.device)

        reads = {kind: zeros(47 + 6 * at) for at, kind in enumerate(self._groups)}
        masks = {k: zeros(1, 1, tokens, len(read), dtype=self.dtype) for k, read in reads.items()}
        writes = [zeros(tokens) for _ in reads]
        probe = Probe(zeros(rows), [*reads.values()], writes, (*self._groups.values(),))
        ids, positions = (zeros(1, tokens, dtype=torch.int32) for _ in range(2))
        keep = zeros(requests, dtype=torch.int32) if self._supports_logits_to_keep() else None
        with torch.no_grad():
            self._call(probe, ids, positions, masks if len(masks) > 1 else masks.popitem()[1], keep)
        return probe.stored

    def _call(self, cache: Any, ids: Tensor, positions: Tensor, mask: Any, keep: Any) -> Any:
        """The manager's other arguments are for flash attention, and would add programs."""
        return self._model(
            input_ids=ids,
            position_ids=positions,
            attention_mask=mask,
            cache=cache,
            use_cache=False,
            is_causal=False,
            **({} if keep is None else {"logits_to_keep": keep}),
        )

    def _step(
        self,
        cache: Any,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Any,
        read_index: list[Tensor],
        write_index: list[Tensor],
        logits_to_keep: Tensor | None = None,
        **_: Any,
    ) -> Any:
        if cache not in self._views:
            self._views[cache] = self._pool.view_of(cache)
        pool, groups = self._views[cache], (*self._groups.values(),)
        # A step with only new prompts reads nothing. If it reads its own tokens instead, it needs
        # no program of its own. Nor does a lone prompt, if it asks for its logits twice.
        reads = [
            read if len(read) else _own_tokens(write, group)
            for read, write, group in zip(read_index, write_index, groups, strict=True)
        ]
        is_lone = logits_to_keep is not None and len(logits_to_keep) == 1 < input_ids.shape[1]
        keep = (
            logits_to_keep.repeat(2) if logits_to_keep is not None and is_lone else logits_to_keep
        )
        mask = trees.replace(attention_mask, map(Tensor.contiguous, trees.tensors(attention_mask)))
        paged = PagedCache(pool, reads, write_index, groups)
        result = self._call(paged, input_ids, position_ids, mask, keep)
        if is_lone:
            result.logits = result.logits[:, :1]
        return result


def _own_tokens(write: Tensor, group: Group) -> Tensor:
    """The indices that read just the tokens which a step writes."""
    return torch.full_like(write, NEW_TOKEN) if group.is_sliding else write.clone()


def _groups_of(config: Any, page_size: int) -> dict[str, Group]:
    """By the library's name for their kind of attention, in the order of its allocators."""
    kinds = _caches().group_layers_by_attn_type(config)
    has_latents = getattr(config, "kv_lora_rank", None) is not None
    return {
        kind: Group(tuple(layers), page_size, kind == _SLIDING, has_latents and kind != _SLIDING)
        for kind, layers in kinds.items()
    }


def _mesh_to_serve_on(model: Any) -> DeviceMesh | None:
    """None if no part of `model` is planned."""
    if not (meshes := meshes_of([model])):
        return None
    if transformers_version() < (5, 27):
        raise Error("continuous batching of a planned model needs transformers 5.27 or later")
    (mesh, data_axes), *others = meshes.items()
    if others or data_axes or any(isinstance(each, FSDPModule) for each in model.modules()):
        raise Error(
            "in continuous batching all ranks of a model serve the same requests; plan it on one "
            "mesh, with replicated inputs and without fully_shard"
        )
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager", "paged|eager"):
        raise Error(
            f"continuous batching with {attention} cannot be compiled; call "
            "model.set_attn_implementation('sdpa')"
        )
    return mesh


def _ranks_on_this_host(mesh: DeviceMesh) -> int:
    hosts = world_of(mesh).gather(socket.gethostname(), "the start of continuous batching")
    return max(hosts.count(socket.gethostname()), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _construct(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(manager, *args, **kwargs)
    given = call.arguments
    if (mesh := _mesh_to_serve_on(given["model"])) is None:
        original(manager, *args, **kwargs)
        return
    given["continuous_batching_config"] = config = copy.copy(given["continuous_batching_config"])
    # Flash attention is a foreign kernel, which would make every layer an eager module.
    config.auto_switch_to_flash = False
    config.disable_nccl_graph_mixing &= mesh.device_type != "cpu"  # It would warn about NCCL.
    given["model"] = _Served(given["model"], mesh, config.page_size)
    original(*call.args, **call.kwargs)
    if mesh.device_type == "cpu":
        # Each rank would fill that share of the host's memory by itself.
        manager.continuous_batching_config.max_memory_percent /= _ranks_on_this_host(mesh)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _take_first_ranks(tokens: Tensor, mesh: DeviceMesh) -> None:
    tokens.copy_(from_source(tokens, mesh, 0))


def _sample(original: Callable[..., None], runner: Any, model: Any, step: Any, *ids: Any) -> None:
    original(runner, model, step, *ids)
    if runner.do_sample and isinstance(model, _Served):
        _take_first_ranks(ids[-1][:, : len(step["logits_indices"])], model.mesh)


PATCHES = LastingPatches("from the first plan, once continuous batching is imported")
PATCHES.add(
    f"{LIBRARY}:ContinuousBatchingManager.__init__",
    replace=wrapping(_construct),
    reason="Each rank would schedule by its own timing, and keep all heads in its cache.",
)
PATCHES.add(
    f"{_PACKAGE}.model_runner:ModelRunner._forward_process_and_sample",
    replace=wrapping(_sample),
    reason="The ranks are seeded alike only once, and any thread may draw from their generators.",
    optional=True,
)
