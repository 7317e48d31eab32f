"""Makes a view along a sharded dimension of a DTensor share its values with the shards.

Along a sharded dimension, DTensor computes `weight[3]` as a view of a gathered copy, so
`weight[3].zero_()` would change only that copy, and the copy would miss later writes to `weight`.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..._compat.pytorch import SubclassableDTensor
from ..._core import boxes, torch_internals, trees
from ..._core.patching import LastingPatches, wrapping
from ..._tracing.ops import schemas
from ...errors import error_here
from . import internals

# Takes a view of a whole tensor.
Take = Callable[[torch.Tensor], torch.Tensor]

# The attribute of a storage that may be written to without a change in any version that we see.
_UNCOUNTED = "_dtensor_mlir_uncounted"


class _Stamp(NamedTuple):
    """The state of a view's source when it was gathered."""

    # The DTensor's version, which its views share, and which is the same on all ranks.
    version: int | None
    # The version of this rank's shard, or a copy of the shard if it has none.
    shard: int | torch.Tensor

    @staticmethod
    def of(tensor: DTensor, source: DTensor) -> "_Stamp":
        local = internals.stored_local(source)
        version = internals.version_of(local)
        return _Stamp(internals.version_of(tensor), local.clone() if version is None else version)

    def has_shard_of(self, source: DTensor) -> bool:
        local = internals.stored_local(source)
        if isinstance(self.shard, int):
            return self.shard == internals.version_of(local)
        return torch.allclose(self.shard, local, 0, 0, equal_nan=True)


class GatheredView(SubclassableDTensor):
    """A view of `source` whose data is a gathered copy.

    A write to it is repeated on `source`. A read gathers again if `source` may have changed.
    """

    source: DTensor
    from_whole: Take
    stamp: _Stamp

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = schemas.written(op, args, kwargs)
        if any(isinstance(each, cls) for each in written):
            if torch.Tag.inplace_view in op.tags:
                raise error_here(
                    f"{op} changes the shape of a view along a sharded dimension in place; use the "
                    "op without the underscore"
                )
            _write_whole(written, op, *args, **kwargs)
            returned = len(torch_internals.schema(op).returns)
            return None if not returned else written[0] if returned == 1 else tuple(written)
        # Taking a view reads no values.
        operands = map(_alias if op.is_view else _ordinary, trees.tensors((args, kwargs)))
        plain, options = trees.replace((args, kwargs), operands)
        results = op(*plain, **options)
        if op.is_view:
            for index, result in enumerate(trees.tensors(results)):
                adopt(result, op, args, index, kwargs)
        return results

    def __repr__(self) -> str:  # type: ignore[override]
        # One rank may print alone, so this must not gather.
        return f"a view, as last gathered: {_alias(self)!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_ordinary(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary(self).__reduce_ex__(protocol)


def _alias(tensor: Any) -> DTensor:
    """An ordinary DTensor with the same stored data, outside autograd."""
    local, spec = internals.stored_local(tensor), torch_internals.spec_of(tensor)
    return torch_internals.make_dtensor(local, spec)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, GatheredView):
        return tensor
    _refresh(tensor)
    return _alias(tensor)


def note_uncounted_alias(tensor: DTensor) -> None:
    """Called when code takes `tensor.data`, whose writes do not change the version of `tensor`."""
    local = internals.stored_local(tensor.source if isinstance(tensor, GatheredView) else tensor)
    if type(local) in (torch.Tensor, nn.Parameter):
        setattr(local.untyped_storage(), _UNCOUNTED, True)


def _refresh(view: GatheredView) -> None:
    """Gathers `view` again if its source may have changed. All ranks decide that alike."""
    if torch.compiler.is_compiling():
        return
    source = view.source
    is_counted = not hasattr(internals.stored_local(source).untyped_storage(), _UNCOUNTED)
    if is_counted and view.stamp.version == internals.version_of(view):
        if view.stamp.has_shard_of(source):
            return
        raise error_here(
            "this reads a view along a sharded dimension, whose tensor has since been written to "
            "through to_local() or in inference mode; take the view again"
        )
    _store_copy(view, view.from_whole(_whole_with_strides(source)))


def _store_copy(view: GatheredView, values: torch.Tensor) -> None:
    local = internals.stored_local(view)
    with torch.inference_mode(local.is_inference()):
        if 0 in local.stride():  # An expanded tensor cannot be written to.
            spread = boxes.spread_like(_alias(view), values, local.device)
            internals.set_local(view, internals.stored_local(spread))
        else:
            boxes.store(_alias(view), values)
    view.stamp = _Stamp.of(view, view.source)


def _origin(tensor: DTensor) -> tuple[DTensor, Take]:
    """The DTensor that holds the data of `tensor`, and how to take `tensor` from all of that."""
    if isinstance(tensor, GatheredView):
        return tensor.source, tensor.from_whole
    return _alias(tensor), lambda whole: whole


def adopt(
    result: Any, op: Any, args: Sequence[Any], index: int, kwargs: dict[str, Any] | None = None
) -> None:
    """Makes `result`, which is result `index` of the view op `op(*args)`, a `GatheredView`."""
    (source, take), options = _origin(args[0]), args[1:]
    result.stamp = (
        args[0].stamp if isinstance(args[0], GatheredView) else _Stamp.of(args[0], source)
    )
    result.__class__, result.source = GatheredView, source
    result.from_whole = lambda whole: trees.tensors(op(take(whole), *options, **(kwargs or {})))[
        index
    ]


def gathered(op: Any, tensor: DTensor, options: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a view op on all of `tensor`. Its results are replicated."""
    parts = op(boxes.whole_of(tensor), *options, **kwargs)
    results = [DTensor.from_local(part, tensor.device_mesh) for part in trees.tensors(parts)]
    for index, result in enumerate(results):
        adopt(result, op, (tensor, *options), index, kwargs)
    return trees.replace(parts, iter(results))


def _whole_with_strides(tensor: DTensor) -> torch.Tensor:
    """All of `tensor`, with its own strides, on which it depends whether a view can be taken."""
    whole = boxes.whole_of(tensor).to(tensor.device)
    if whole.stride() == tensor.stride():
        return whole
    return whole.new_empty_strided(tensor.shape, tensor.stride()).copy_(whole)


@torch.no_grad()
def _write_whole(
    written: Sequence[torch.Tensor], write: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    """Calls `write` on whole tensors, and stores in the shards what it does to `written`."""
    targets = {id(each): each for each in written if isinstance(each, DTensor)}
    # Several views of one DTensor share its gathered copy. The keys are the local tensors' ids.
    wholes: dict[int, tuple[DTensor, torch.Tensor]] = {}
    parts: dict[int, torch.Tensor] = {}
    for key, target in targets.items():
        source, take = _origin(target)
        if (data := id(torch_internals.local_of(source))) not in wholes:
            wholes[data] = source, _whole_with_strides(source)
        parts[key] = take(wholes[data][1])

    def whole_operand(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in parts or not isinstance(tensor, DTensor):
            return parts.get(id(tensor), tensor)
        return _alias(_ordinary(tensor)).full_tensor()

    given, options = trees.replace(
        (args, kwargs), map(whole_operand, trees.tensors((args, kwargs)))
    )
    write(*given, **options)
    for source, whole in wholes.values():
        boxes.store(source, whole)
    for key, target in targets.items():
        if isinstance(target, GatheredView):
            _store_copy(target, parts[key])


def assign(tensor: DTensor, whole: torch.Tensor) -> None:
    """Gives `tensor` the values of `whole`, which all ranks hold."""
    if isinstance(tensor, GatheredView):
        _write_whole([tensor], torch.Tensor.copy_, tensor, whole)
    else:
        boxes.store(tensor, whole)


def _is_stored_here(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor with real data that no op in autograd's graph has computed."""
    return (
        type(tensor) in (DTensor, GatheredView)
        and type(local := internals.stored_local(tensor)) in (torch.Tensor, nn.Parameter)
        and not (local.is_meta or torch.compiler.is_compiling())
        and internals.viewed(tensor).grad_fn is None
        and tensor.device_mesh.get_coordinate() is not None
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def _set_item(original: Callable[..., None], tensor: DTensor, index: Any, value: Any) -> None:
    is_recorded = torch.is_grad_enabled() and any(
        each.requires_grad for each in trees.tensors((tensor, value))
    )
    if is_recorded or not _is_stored_here(tensor):
        return original(tensor, index, value)
    # DTensor refuses plain tensors and most lists, before it writes anything. A mask it would
    # apply whole to each shard.
    if not any(each.dtype in (torch.bool, torch.uint8) for each in trees.tensors(index)):
        with contextlib.suppress(RuntimeError):
            # This needs no communication unless the index is along a sharded dimension. On PyTorch
            # 2.11, only a call through `__torch_function__` lets a `GatheredView` see the write.
            GatheredView.__torch_function__(original, (), (tensor, index, value), {})  # type: ignore[no-untyped-call]
            return None
    _write_whole([tensor], torch.Tensor.__setitem__, tensor, index, value)
    return torch.autograd.graph.increment_version(tensor)


internals.call_before_reads(GatheredView, _refresh)

PATCHES = LastingPatches("from the first plan")
internals.catch_gathering_views(PATCHES, _is_stored_here, adopt)
PATCHES.add(
    f"{internals.DTENSOR}.__setitem__",
    replace=wrapping(_set_item),
    reason="DTensor refuses most indices, and would apply a whole mask to each shard.",
)
