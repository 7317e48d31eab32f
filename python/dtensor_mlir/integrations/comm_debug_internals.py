"""Has PyTorch's `CommDebugMode` count the collectives of compiled programs, by their modules.

The mode sees ops and module calls, and a program has neither. So we tell its tracker of the modules
in a region, and add each run's collectives to its counts. All of that is private to PyTorch.
"""

import collections
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._core.late_imports import when_imported
from .._core.patching import LastingPatches, wrapping
from .._execution import profiling
from .._execution.eager import internals as eager
from .._execution.eager.view import paused
from .._ranks.agreement import this_thread
from ..parallelize import Integration, region_of, register_integration

_LIBRARY = "torch.distributed.tensor.debug._comm_mode"
_TOP = "Global"
_PHASES = "forward", "backward"
# The functional collective that each of ours counts as.
_OPS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
    "permute": "all_to_all_single",
}

# For each tracker, the module in which each callee last ran its forward. In the backward, a tracker
# knows the running module only if that has returned a tensor or a tuple.
_places: "weakref.WeakKeyDictionary[Any, dict[object, str]]" = weakref.WeakKeyDictionary()


def _is_ours(module: nn.Module) -> bool:
    return region_of(module) is not None or eager.this_thread.view is not None


def _called_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _called_children(child)
        else:
            yield child


def _enter(original: Callable[..., Any], tracker: Any, module: nn.Module, args: Any) -> None:
    if not _is_ours(module):
        original(tracker, module, args)
        return

    def enter(each: nn.Module) -> None:
        is_new = tracker._get_mod_name(each) not in tracker.module_parents_dict
        # The tracker gets no tensors, since its hooks on them would cut a region's backward.
        original(tracker, each, ())
        # A hook on the module would fail its guards. `_leave` does this one's work.
        if handle := tracker.register_forward_hook_handles.pop(tracker.name, None):
            handle.remove()
        for child in _called_children(each) if is_new and not tracker.is_bw else ():
            enter(child)
            tracker._get_pop_fn(weakref.ref(child), tracker._get_mod_name(child), False)()
            tracker._fw_set_module_hook(child, (), None)

    # In an eager module, the tracker must see the shards and not gather the parameters.
    with paused():
        enter(module)


def _leave(original: Callable[..., Any], tracker: Any, module: nn.Module, *rest: Any) -> None:
    if _is_ours(module):
        original(tracker, module, (), None)
        tracker._fw_set_module_hook(module, (), None)
    else:
        original(tracker, module, *rest)


def _count_in(mode: Any, collectives: Sequence[Mapping[str, Any]]) -> None:
    tracker, call = mode.advanced_module_tracker, this_thread.call
    parents, place = tracker.module_parents_dict, tracker.name
    if call is not None:
        places = _places.setdefault(tracker, {})
        if call.gradients is None:
            places[call.callee] = place
        place = places.get(call.callee, place)
    for each in collectives:
        op = getattr(torch.ops.c10d_functional, _OPS[each["kind"]])
        mode.comm_counts[op] += 1
        name = f"{place}.{each['module']}"
        while name and name not in parents:
            name = name.rpartition(".")[0]
        for owner in {name or _TOP, _TOP, *parents.get(name, ())}:
            phases = {phase: collections.defaultdict[Any, int](int) for phase in _PHASES}
            counts = mode.comm_module_counts.setdefault(owner, phases)
            counts[_PHASES[tracker.is_bw]][op] += 1


def _count(collectives: Sequence[Mapping[str, Any]]) -> None:
    if torch._C._len_torch_dispatch_stack() and _LIBRARY in sys.modules:
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, sys.modules[_LIBRARY].CommDebugMode):
                _count_in(mode, collectives)


PATCHES = LastingPatches("from the first plan, once CommDebugMode is imported")
for _name, _wrapper in ("_fw_pre_hook", _enter), ("_fw_post_hook", _leave):
    PATCHES.add(
        f"{_LIBRARY}:_CommModeModuleTracker.{_name}",
        replace=wrapping(_wrapper),
        reason="It would miss the modules in a region, and its hooks would fail their guards.",
    )


profiling.RUN_HOOKS.append(_count)
register_integration(Integration(lambda _: when_imported(_LIBRARY, PATCHES.install)))
