"""Turns a model's parameters into DTensors, with their gradients and their optimizers' state."""

import collections
import itertools
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._compat import strided_shards
from .._core import layouts, module_internals, placed_parameters, torch_internals
from .._core.layouts import Layout, Mesh
from .._plans import matching
from .._plans.matching import Rule
from ..errors import Error
from . import checkpoints, holders, replacement
from .broadcasts import from_source
from .dtensors import conversions, internals, reparametrizations, state_dicts, views
from .worlds import device_of

# The entries of `torch.optim`'s state that are one number, whatever the parameter's shape.
_COUNTERS = "step", "mu_product", "eta", "mu"


def _distribute(whole: torch.Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    axes, position = Mesh.of(mesh), mesh.get_coordinate()
    layout = layouts.normalized(layout, whole.ndim)
    shard = whole.new_empty(0)
    if position is not None:
        shard = layouts.shard_of(whole, layout, axes, tuple(position))
    if not shard.is_meta:
        shard = shard.to(device_of(mesh).where)
    placements = layouts.to_placements(layout, axes)
    spec = torch_internals.dtensor_spec(mesh, placements, whole.shape, whole.dtype)
    return torch_internals.make_dtensor(shard, spec)


def _whole(tensor: torch.Tensor, mesh: DeviceMesh, source: int | None) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    return from_source(tensor.detach(), mesh, source)


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_dense(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


@dataclass
class _Entry:
    """One parameter, and what becomes of it."""

    name: str
    # None if the plan leaves the parameter out. It is then replicated.
    layout: Layout | None
    # The modules' tables that hold the parameter, each with its key.
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    # The optimizers' entries that have one value for each of its elements, each with its key.
    state: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    # The other entries, as text.
    counters: list[str] = field(default_factory=list)
    # Whether anything else holds it.
    is_held: bool = False
    # Whether it belongs to a module outside the plan, and only shares memory with one inside. Such
    # a module may be garbage that only some ranks still have, so it must cause no communication.
    is_outside: bool = False

    @property
    def parameter(self) -> torch.Tensor:
        table, key = self.slots[0]
        return table[key]  # type: ignore[no-any-return]

    def companions(self) -> list[torch.Tensor]:
        """The tensors that are sharded as the parameter is: the state, and then any gradient."""
        grad = self.parameter.grad
        return [table[key] for table, key in self.state] + ([] if grad is None else [grad])

    def add_state(self, optimizer: torch.optim.Optimizer) -> None:
        state = optimizer.state.get(self.parameter, {})
        for key, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            is_counter = is_tensor and not value.ndim and key in _COUNTERS
            if is_tensor and value.shape == self.parameter.shape and not is_counter:
                self.state.append((state, key))
            elif is_counter or isinstance(value, int | float | str | None):
                self.counters.append(f"{key} {value.cpu() if is_tensor else value!r}")
            else:
                raise Error(
                    f"a {type(optimizer).__name__} already has the state {key!r} for {self.name!r}"
                    f", which cannot be sharded since it is no tensor of the parameter's shape, "
                    f"{tuple(self.parameter.shape)}; call parallelize_module before the "
                    "optimizer's first step"
                )


def _entries(
    root: nn.Module, modules: Sequence[nn.Module], wanted: dict[int, Layout], mesh: DeviceMesh
) -> list[_Entry]:
    """The parameters to place: the plain ones, and those that earlier plans left out."""
    paths = {module: path for path, module in root.named_modules()}
    entries: dict[int, _Entry] = {}
    for module in modules:
        table = module_internals.module_tables(module).parameters
        for key, parameter in table.items():
            layout = wanted.get(id(parameter))
            if parameter is None or (
                isinstance(parameter, DTensor)
                and not (
                    placed_parameters.is_unplanned(parameter)
                    and (layout is not None or parameter.device_mesh != mesh)
                )
            ):
                continue
            entry = _Entry(matching.join(paths[module], key), layout)
            entries.setdefault(id(parameter), entry).slots.append((table, key))
    return list(entries.values())


def _span(tensor: torch.Tensor) -> range:
    """The addresses of a plain dense parameter. It is empty for any other tensor."""
    if not isinstance(_memory_of(tensor), tuple) or not _is_dense(tensor):
        return range(0)
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def _sharing(entries: Sequence[_Entry]) -> dict[Hashable, list[torch.Tensor]]:
    """The parameters whose storage a tensor that is not among `entries` uses too, by storage."""
    groups = collections.defaultdict(list)
    for entry in entries:
        if _span(entry.parameter):
            groups[entry.parameter.untyped_storage()].append(entry.parameter)
    return {key: ps for key, ps in groups.items() if internals.storage_users(ps[0]) > len(ps)}


def _tied_outside(
    modules: Sequence[nn.Module], entries: Sequence[_Entry], sharing: dict[Hashable, list[Any]]
) -> list[_Entry]:
    """The other parameters of `modules` that overlap one in `sharing`, as `.data` can tie them."""
    inside = {id(entry.parameter) for entry in entries}
    found: dict[int, _Entry] = {}
    for module in modules if sharing else ():
        for key, parameter in internals.parameter_table(module).items():
            if type(parameter) is not nn.Parameter or id(parameter) in inside:
                continue
            ours = _span(parameter)
            others = map(_span, sharing.get(parameter.untyped_storage(), ()) if ours else ())
            if any(each.start < ours.stop and ours.start < each.stop for each in others):
                slot = internals.parameter_table(module), key
                name = f"{type(module).__name__}.{key}"
                found[id(parameter)] = _Entry(name, None, [slot], is_held=True, is_outside=True)
    return list(found.values())


def _check(entry: _Entry) -> None:
    parameter = entry.parameter
    if isinstance(parameter, nn.UninitializedParameter):
        raise Error(f"the model has a lazy parameter, {entry.name!r}; run it once first")
    if any(each.layout != torch.strided for each in (parameter, *entry.companions())):
        raise Error(
            f"{entry.name!r}, its gradient or its optimizer's state is sparse, and a DTensor "
            "cannot be; make it dense with to_dense()"
        )
    if not isinstance(parameter, DTensor) and internals.has_node_hooks(parameter):
        raise Error(
            f"the autograd node of {entry.name!r} has hooks, and a DTensor gets a new node; "
            "register them after parallelize_module, or use register_post_accumulate_grad_hook"
        )


def _check_overlaps(entries: Sequence[_Entry]) -> None:
    """Parameters that are different views of one memory would be trained apart once sharded."""
    distinct = {_memory_of(entry.parameter): entry for entry in entries}
    spans = sorted(
        (str(p.device), p.data_ptr(), p.nbytes, entry.name, p.requires_grad)
        for memory, entry in distinct.items()
        if isinstance(memory, tuple) and _is_dense(p := entry.parameter)
    )
    for first, second in itertools.pairwise(spans):
        (device, start, size, name, trains), (*next_at, _, next_name, next_trains) = first, second
        if tuple(next_at) < (device, start + size) and (trains or next_trains):
            raise Error(
                f"{name!r} and {next_name!r} are different views of the same memory, which their "
                "shards cannot be; keep one parameter and take the view in forward, or clone one"
            )


def _overwrite(buffer: torch.Tensor, values: torch.Tensor) -> None:
    """Changes `buffer` in place, so that whatever else holds it follows."""
    if buffer.layout not in (torch.strided, torch.sparse_coo):
        torch.utils.swap_tensors(buffer, values)
    # An expanded buffer has a stride of 0, and cannot be written to.
    elif buffer.is_sparse or buffer.device != values.device or 0 in buffer.stride():
        buffer.data = values
    else:
        buffer.detach().copy_(values)


class Placer:
    """Places the parameters of `modules`, and gives their buffers the source rank's values.

    The constructor only checks. `place` makes all shards before it changes the model, so that no
    failure, not even a lack of memory, leaves a model half planned.
    """

    def __init__(
        self,
        root: nn.Module,
        rules: Sequence[tuple[nn.Module, Rule]],
        modules: Sequence[nn.Module],
        mesh: DeviceMesh,
        source: int | None,
    ) -> None:
        if source is not None and not all(0 <= source < size for size in mesh.shape if size > 1):
            raise Error(f"src_data_rank={source} is not a position in the mesh ({Mesh.of(mesh)})")
        self._modules, self._mesh, self._source = modules, mesh, source
        self._entries = _entries(root, modules, matching.wanted_layouts(rules), mesh)
        # Searching the heap takes a while, and most parameters are held by their modules alone.
        counts = holders.reference_counts([entry.parameter for entry in self._entries])
        for entry, count in zip(self._entries, counts, strict=True):
            is_weakly_held = weakref.getweakrefcount(entry.parameter) > 0
            entry.is_held = count > len(entry.slots) or is_weakly_held
        sharing, self._holders = _sharing(self._entries), holders.Holders([], [])
        if sharing or any(entry.is_held for entry in self._entries):
            self._holders = holders.search()
        self._entries += _tied_outside(self._holders.modules, self._entries, sharing)
        for optimizer, entry in itertools.product(self._holders.optimizers, self._entries):
            # A wrapper may only pass on the state of another optimizer.
            if entry.is_held and "state" in vars(optimizer):
                entry.add_state(optimizer)
        for entry in self._entries:
            _check(entry)
        _check_overlaps(self._entries)

    def _require_same_companions(self) -> None:
        """Ranks that differ in which gradients and state they have would wait for each other."""
        tensors = (entry.parameter for entry in self._entries)
        if self._source is None or all(isinstance(t, DTensor) or t.is_meta for t in tensors):
            return
        facts = [
            ([key for _, key in entry.state], entry.counters, [t.dtype for t in entry.companions()])
            for entry in self._entries
            if not entry.is_outside
        ]
        own = zlib.crc32(repr(facts).encode())
        high, low = state_dicts.largest([own, -own], [self._mesh])
        if high != -low:
            raise Error(
                "the ranks differ in which parameters have gradients or optimizer state, or in how "
                "many steps their optimizers have taken; load the optimizer's state on all ranks, "
                "or after parallelize_module"
            )

    def _shards(self) -> Iterator[list[DTensor]]:
        """For each entry, its parameter and then its companions, as DTensors."""
        mesh = self._mesh
        # Parameters that are the same view of one memory get one layout, and share their shards.
        chosen = {_memory_of(e.parameter): e.layout for e in reversed(self._entries) if e.layout}
        made: dict[Hashable, DTensor] = {}
        for entry in self._entries:
            memory, source = _memory_of(entry.parameter), None if entry.is_outside else self._source
            layout = chosen.get(memory) or Mesh.of(mesh).replicated()
            if memory not in made:
                made[memory] = _distribute(_whole(entry.parameter, mesh, source), layout, mesh)
            companions = (_whole(each, mesh, source) for each in entry.companions())
            yield [made[memory], *(_distribute(each, layout, mesh) for each in companions)]

    def _buffers(self) -> list[torch.Tensor]:
        buffers = (each for module in self._modules for each in module.buffers(recurse=False))
        distinct = {id(each): each for each in buffers}.values()
        return [each for each in distinct if not (isinstance(each, DTensor) or each.is_meta)]

    @torch.no_grad()
    def place(self) -> list[nn.Module]:
        """Returns the modules outside the planned ones that share a parameter with them."""
        self._require_same_companions()
        shards = list(self._shards())
        where = device_of(self._mesh).where
        buffers = [
            (each, from_source(each.detach(), self._mesh, self._source).to(where))
            for each in self._buffers()
        ]
        strided_shards.repair_indexing()
        for patched in conversions, reparametrizations, replacement, state_dicts, views:
            patched.PATCHES.install()
        for buffer, values in buffers:
            _overwrite(buffer, values)
        replaced = []
        sharers = collections.Counter(id(data) for data, *_ in shards)
        for entry, (data, *companions) in zip(self._entries, shards, strict=True):
            old = entry.parameter
            for (table, key), value in zip(entry.state, companions, strict=False):
                table[key] = value
            new = replacement.successor(old, data, None if old.grad is None else companions[-1])
            # A later plan must not move one of several parameters out of the memory they share.
            placed_parameters.set_unplanned(new, entry.layout is None and sharers[id(data)] == 1)
            checkpoints.prepare_for(new)
            # `rebind` fills the slots outside, and reports their modules.
            for table, key in () if entry.is_outside else entry.slots:
                table[key] = new
            if entry.is_held and new is not old:
                replacement.redirect(old, new, entry.name)
                replaced.append((old, new))
        for module in self._modules:
            for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
                placed_parameters.note_placed(module, name)
        return holders.rebind(self._holders, {id(old): new for old, new in replaced})
