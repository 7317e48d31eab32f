"""The attributes of PyTorch that are replaced while tracing, each with the reason."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from .._compat.pytorch import HAS_COMPILING_FLAG, VALIDATION_HELPERS
from .._core.patching import Patches
from . import symbol_internals
from .checkpoints import internals as checkpoints
from .context import TraceContext, current_context
from .flex import internals as flex
from .global_view import ranks
from .lifting import Lifter
from .ops import varlen
from .ops.checks import Checks
from .ops.draws import Draws
from .refusals import not_compilable
from .state import State


class Listeners(NamedTuple):
    """The parts of a trace that the replacements report to."""

    context: TraceContext
    lifter: Lifter
    state: State
    draws: Draws
    checks: Checks


TRACING: Patches[Listeners] = Patches("while tracing")
SYMBOLIC_SIZES: Patches[None] = Patches("while tracing with symbolic sizes")
# Its argument traces a call of `torch.autograd.backward`, given the original function.
BACKWARD: Patches[Callable[..., None]] = Patches("while autograd appends the backward to a trace")

_MESH = "torch.distributed.device_mesh:DeviceMesh"
_DTENSOR = "torch.distributed.tensor:DTensor"
_CHECKPOINT = "torch.utils.checkpoint"
_FLEX = "torch.nn.attention.flex_attention"


def _by(value: Any) -> Callable[[Any, Any], Any]:
    """A replacement that does not depend on the original."""
    return lambda *_: value


def _untraced(context: TraceContext, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with context.paused() if context.is_current() else contextlib.nullcontext():
            return function(*args)

    return call


def _refusing_rank(query: Any, trace: Listeners) -> Any:
    """An eager module may ask, as a hook does that logs on one rank."""
    what = f"asking for the rank ({query.__name__})"
    return ranks.refusing(trace.context, query, what, not_compilable)


def _refusing_local_map(pytree: Any, trace: Listeners) -> Any:
    """`pytree.tree_flatten` is the first call of any function that torch's `local_map` made."""
    flatten = ranks.refusing(trace.context, pytree.tree_flatten, "torch's own local_map")
    return SimpleNamespace(**{**vars(pytree), "tree_flatten": flatten})


def _of_symbolic_numbers(*methods: str) -> list[str]:
    return [f"torch:{kind}.{method}" for kind in ("SymInt", "SymFloat") for method in methods]


# What the code reads and does besides running ops.

TRACING.add(
    "torch.nn:Module.__getattribute__",
    replace=lambda get, trace: trace.state.noting_reads(get),
    reason="A program is guarded on those of a module's attributes that the code has read.",
)
TRACING.add(
    "torch.nn:Module.__setattr__",
    replace=lambda put, trace: trace.state.noting_writes(put),
    reason="Later calls must repeat an assignment, even if it changed nothing in the traced call.",
)
TRACING.add(
    "importlib._bootstrap:_find_and_load",
    replace=lambda load, trace: _untraced(trace.context, load),
    reason="A module is imported once, so its effects and its tensors are no part of the call.",
)
TRACING.add(
    "logging:Logger.handle",
    "warnings:_showwarnmsg",
    replace=lambda show, trace: _untraced(trace.context, show),
    reason="The handlers that write warnings and PyTorch's log are not the model's code.",
)
TRACING.add(
    "torch:get_rng_state",
    replace=lambda get, trace: trace.draws.saving_count(get),
    reason="Activation checkpointing saves the generator, to draw the same numbers again later.",
)
TRACING.add(
    "torch:set_rng_state",
    replace=lambda restore, trace: trace.draws.restoring_count(restore),
    reason="After the generator is restored, traced random ops must repeat their values.",
)
TRACING.add(
    "torch:_check_with",
    replace=lambda check, trace: trace.checks.accepting_tensors(check),
    reason="`torch._check` needs a bool, but a tensor's value is known only to the program.",
)
TRACING.add(
    *VALIDATION_HELPERS,
    replace=_by(lambda valid, _: valid.all()),
    reason="A validation becomes a check only if the function that raises tests the tensor itself.",
)
if HAS_COMPILING_FLAG:
    TRACING.add(
        "torch.compiler:_is_compiling_flag",
        replace=_by(True),
        reason="Libraries avoid branching on a tensor's values when `is_compiling()` is true.",
    )

# Activation checkpoints.

TRACING.add(
    f"{_CHECKPOINT}:_CheckpointFrame.__init__",
    replace=lambda initialize, trace: checkpoints.marking_frames(initialize, trace.context),
    reason="The compiler would merge the recomputations of nested checkpoints into one.",
)
TRACING.add(
    f"{_CHECKPOINT}:CheckpointFunction.forward",
    replace=lambda forward, trace: checkpoints.marking_functions(forward, trace.context),
    reason="The same holds for reentrant ones, whose results must also be open to writes.",
)
TRACING.add(
    f"{_CHECKPOINT}:_CachingTorchDispatchMode.__torch_dispatch__",
    f"{_CHECKPOINT}:_CachedTorchDispatchMode.__torch_dispatch__",
    replace=lambda run, trace: checkpoints.following_policy(run, trace.context, trace.draws),
    reason="A selective policy would not know our ops, and a saved random op would shift the rest.",
)
BACKWARD.add(
    f"{_CHECKPOINT}:detach_variable",
    replace=lambda detach, _: checkpoints.keeping_layouts(detach),
    reason="`to_local()` of a reentrant checkpoint's input needs its layout in the second run too.",
)
BACKWARD.add(
    "torch.autograd:backward",
    replace=lambda backward, nested: functools.partial(nested, backward),
    reason="A reentrant checkpoint would leave the parameters' gradients in their `.grad`.",
)
BACKWARD.add(
    "torch.autograd:_is_checkpoint_valid",
    replace=lambda is_valid, _: lambda: current_context() is not None or is_valid(),
    reason="A reentrant checkpoint refuses to run under the tracer's `torch.autograd.grad`.",
)

# The global view.

TRACING.add(
    "torch.distributed:get_rank",
    "torch.distributed:ProcessGroup.rank",
    f"{_MESH}.get_rank",
    f"{_MESH}.get_local_rank",
    f"{_MESH}.get_coordinate",
    replace=_refusing_rank,
    reason="Code that depends on the rank would give each rank a different global graph.",
)
TRACING.add(
    "torch.distributed:ProcessGroup.size",
    f"{_MESH}.size",
    replace=lambda size, trace: ranks.refusing_our_size(trace.context, size),
    reason="Code that divides by the number of ranks expects shards, but sees whole tensors.",
)
TRACING.add(
    f"{_MESH}.shape",
    replace=lambda shape, trace: property(ranks.refusing_our_size(trace.context, shape.fget)),
    reason="A mesh's shape gives its number of ranks too.",
)
TRACING.add(
    f"{_DTENSOR}.redistribute",
    f"{_DTENSOR}.full_tensor",
    f"{_DTENSOR}.to_local",
    replace=lambda method, trace: ranks.delegating(trace.lifter, method),
    reason="On a DTensor that the code reaches through a closure, these would run on real data.",
)
TRACING.add(
    f"{_DTENSOR}.from_local",
    replace=lambda make, trace: staticmethod(
        ranks.refusing(trace.context, make, "DTensor.from_local")
    ),
    reason="It would take a whole tensor for one rank's shard.",
)
TRACING.add(
    "torch.distributed.tensor.experimental._func_map:pytree",
    replace=_refusing_local_map,
    reason="PyTorch's `local_map` would see no DTensor, and run its function on whole tensors.",
)

# `flex_attention` checks its arguments as usual, and then computes in ordinary ops.

TRACING.add(
    f"{_FLEX}:flex_attention_hop",
    replace=_by(flex.operator),
    reason="The tracer does not take higher-order ops.",
)
TRACING.add(
    f"{_FLEX}:_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG",
    replace=_by(True),
    reason="`flex_attention` would warn that it is unfused, and pass its op to torch.compile.",
)
TRACING.add(
    f"{_FLEX}:setup_compilation_env",
    replace=_by(contextlib.nullcontext),
    reason="It would change Dynamo's global settings, for a torch.compile that does not happen.",
)
TRACING.add(
    f"{_FLEX}:_validate_device",
    replace=_by(lambda *_: None),
    reason="It refuses a backward on the CPU, which PyTorch's kernels lack but our programs have.",
)
TRACING.add(
    f"{_FLEX}:_apply_kernel_options",
    replace=_by(flex.kernel_options),
    reason="Our op must learn whether the caller wants each row's log-sum-exp or maximum.",
)
TRACING.add(
    f"{_FLEX}:_create_empty_block_mask",
    replace=_by(flex.NoMask),
    reason="A call with no mask would get one that hides nothing, which the graph would compute.",
)
TRACING.add(
    f"{_FLEX}:BlockMask.as_tuple",
    replace=_by(lambda mask: mask),
    reason="Our op needs the mask itself, since what is known of a mask is kept by its identity.",
)
TRACING.add(
    f"{_FLEX}:_create_sparse_block_from_block_mask",
    replace=lambda create, _: flex.noting_origin(create),
    reason="A mask that the code creates is equal to its `mask_mod`, so its blocks can be ignored.",
)

TRACING.add(
    "torch.nn.attention.varlen:torch.ops.torch_attn._varlen_attn",
    replace=lambda op, trace: (
        lambda *args: varlen.attend(op, *args) if trace.context.is_current() else op(*args)
    ),
    reason="As a fallback, `varlen_attn` would run for all heads on every rank, and only on a GPU.",
    optional=True,
)

# A symbolic size behaves in the user's code as the number that it would be in eager PyTorch.

SYMBOLIC_SIZES.add(
    *_of_symbolic_numbers("__getattribute__"),
    replace=_by(symbol_internals.disguised_attribute),
    reason="`isinstance(size, int)` would be false.",
)
SYMBOLIC_SIZES.add(
    *_of_symbolic_numbers("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    replace=lambda compare, _: symbol_internals.deciding(compare),
    reason="A comparison would give a `SymBool`, which fails `is True` and arguments of type bool.",
)
SYMBOLIC_SIZES.add(
    *_of_symbolic_numbers("__repr__", "__format__"),
    replace=lambda method, _: symbol_internals.printing_value(method),
    reason="A string that is made from a size would have the symbol's name and not its value.",
)
