"""Refuses reshapes that may have been written for a rank's shard, and not for the whole tensor.

After a `ColwiseParallel`, PyTorch's hooks give `q.view(b, s, n_heads, -1)` one rank's columns, so
scripts divide `n_heads` by the number of ranks. Here it gets all columns, and a divided count makes
a valid model whose heads are too wide. The count does not show which of the two it is. So such a
split is an error, unless something confirms the size that it infers:

- the module's `head_dim` is that size; or
- the dimension meets a tensor of that size that owes nothing to a shard, such as a rotary table or
  a norm's weight. On one rank's columns, that op would fail.
"""

import contextlib
import itertools
import math
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._core import sizes
from ..._ir.graph import Graph
from ...errors import Error, is_library, user_source
from ..locality import LocalDim, Locality, Split
from ..ops.inference import BadCall
from ..tensors import Traced
from . import local_dims, stated_sizes
from .local_dims import shape_of
from .reshapes import Reshape

WAYS_OUT = (
    "shapes in compiled code are global, so leave head counts and sizes as they are on one device, "
    "or write -1 for the count, as in view(batch, length, -1, head_dim); code that must see each "
    "rank's shapes goes in a dtm.local_map, or under torch's own parallelize_module and "
    'torch.compile(model, backend="dtensor_mlir")'
)

_SIZED_RESHAPES = {"view", "reshape", "unflatten"}
_RESHAPES_AS = {"view_as", "reshape_as"}
_RESHAPES = {*_SIZED_RESHAPES, *_RESHAPES_AS, "flatten", "ravel"}
# These use only the dtype and device of their second operand.
_CONVERSIONS = {"to", "type_as"}
# The functions whose operands must agree in their trailing sizes.
_ALIGNING = {
    *("add", "sub", "mul", "div", "addcmul", "where", "copy", "setitem", "index_copy"),
    *("layer_norm", "rms_norm", "linear"),
}
_READ_SHAPE = torch.Tensor.shape.__get__  # type: ignore[attr-defined]


def _spread(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, tuple | list) else [value]


def _traced(values: Sequence[Any]) -> list[Traced]:
    return [value for value in _spread(values) if type(value) is Traced]


def _inferred_dim(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """The dimension of the result whose size the call gives as -1."""
    if name not in _SIZED_RESHAPES:
        return None
    given = [*args[1:], *(value for key, value in kwargs.items() if key not in ("input", "dim"))]
    first = 0
    if name == "unflatten":
        first = (kwargs["dim"] if "dim" in kwargs else given.pop(0)) % args[0].ndim
    found = (at for at, n in enumerate(_spread(given), first) if type(n) is int and n == -1)
    return next(found, None)


class LocalShapes(TorchFunctionMode):
    """Watches the functions that traced code calls on what would be local shards."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._module: nn.Module | None = None
        self._splits: list[tuple[nn.Module | None, Split]] = []

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        """Attributes the enclosed code's reshapes to `module`."""
        outer, self._module = self._module, module
        try:
            yield
        finally:
            self._module = outer

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Watches the enclosed code. Raises at its end, since a later op may confirm a split."""
        shape = self._graph.mesh.shape
        try:
            with self if math.prod(shape) > 1 else contextlib.nullcontext():
                yield
        except RuntimeError as error:
            # The other subclasses are not about shapes, and some are caught by their type.
            if type(error) not in (RuntimeError, Error, BadCall):
                raise
            if split := self._unconfirmed():
                raise Error(f"{split.message}\nA later op failed: {error}") from error
            _explain_one_ranks_shape(error, {*shape, math.prod(shape)} - {1})
            raise
        if split := self._unconfirmed():
            raise Error(split.message)

    def _unconfirmed(self) -> Split | None:
        # A rotary table meets only the queries and keys, but it confirms the values' width too.
        confirmed = {(module, split.size) for module, split in self._splits if split.is_confirmed}
        return next((s for module, s in self._splits if (module, s.size) not in confirmed), None)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._graph.local_map is not None:
            return result
        if func == _READ_SHAPE or func is torch.Tensor.size:
            if not is_library(sys._getframe(1).f_code.co_filename):
                _note_read(*args, **kwargs)
        elif isinstance(result, Traced | tuple | list) or func is torch.Tensor.__setitem__:
            self._follow(getattr(func, "__name__", ""), args, kwargs, _traced([result]))
        return result

    def _follow(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Traced]
    ) -> None:
        operands = _traced([*args, *kwargs.values()])
        if name in _CONVERSIONS:
            del operands[1:]
        if not any(each.locality is not None for each in operands):
            if self._splits and self._unconfirmed():
                _distrust_new_sizes(operands, results, _sets_last_size(name, args, operands))
            return
        if name.strip("_") in _ALIGNING:
            _confirm(operands)
        for result in results:
            if name in _RESHAPES_AS and operands[-1].locality is not None:
                result.locality = operands[-1].locality
            elif name in _RESHAPES:
                inferred = _inferred_dim(name, args or operands, kwargs)
                result.locality = self._reshaped(operands[0], result, inferred)
            else:
                result.locality = local_dims.after_function(name, operands, result)

    def _reshaped(self, operand: Traced, result: Traced, inferred: int | None) -> Locality:
        before, old, new = operand.locality or Locality(), shape_of(operand), shape_of(result)
        if 0 in old or math.prod(old) != math.prod(new):
            return Locality()
        reshape = Reshape(old, new, inferred)
        after = local_dims.after_reshape(before, reshape)
        for local in before.local:
            if (dim := self._doubtful_dim(reshape, local)) is not None:
                split = Split(new[dim], self._message(reshape, local, dim))
                split.is_confirmed = dim == reshape.last_part(local) and self._has_width(new[dim])
                self._splits.append((self._module, split))
                after = after._replace(inferred=(*after.inferred, (dim, split)))
        return after

    def _has_width(self, width: int) -> bool:
        stated = getattr(self._module, "head_dim", None)
        return type(stated) is int and stated == width

    def _doubtful_dim(self, reshape: Reshape, local: LocalDim) -> int | None:
        """The new dimension whose size would be another if the code saw only its shard."""
        count, last = reshape.count(local), reshape.last_part(local)
        if reshape.infers_from(local):
            # No script has divided the 3 in (3, -1, head_dim), which unpacks a fused projection.
            is_literal = count and reshape.unpacks(local) and stated_sizes.is_literal_count(count)
            return None if is_literal else reshape.inferred
        # `q.shape[-1] // n_heads` infers a width too, and so does einops. We see only that the code
        # has read the size, and that the width is none of the numbers that it gives.
        is_computed = (
            local.was_read
            and local.factor is None
            and local.dim == len(reshape.old) - 1
            and not reshape.infers_count(local)
        )
        if count and last is not None and is_computed:
            width = reshape.new[last]
            stated = (n for n in stated_sizes.stated(self._module) if n == width)
            # The count is no evidence for a width that happens to equal it.
            return None if any(itertools.islice(stated, width == count, None)) else last
        return None

    def _message(self, reshape: Reshape, local: LocalDim, dim: int) -> str:
        size, origin = reshape.new[dim], repr(local.path) if local.path else "the model"
        return (
            f"{user_source()}: this splits {reshape.old} into {reshape.new} and infers the size "
            f"{size}, which nothing confirms. Under PyTorch's hooks, {origin} would give it one of "
            f"{local.ranks} shards, and it would infer {size / local.ranks:g}. State the size and "
            "write -1 for the count, as in view(batch, length, -1, head_dim). Or, if no count was "
            f"divided by the number of ranks, plan {origin} with use_local_output=False. Code that "
            "must see each rank's shapes goes in a dtm.local_map"
        )


def _note_read(tensor: Any, dim: int | None = None) -> None:
    """Records that the code has read the size of `dim`, or all sizes."""
    if type(tensor) is Traced and tensor.locality is not None:
        local = (
            each._replace(was_read=True)
            if dim in (None, each.dim, each.dim - tensor.ndim)
            else each
            for each in tensor.locality.local
        )
        tensor.locality = tensor.locality._replace(local=tuple(local))


def _sets_last_size(name: str, args: Sequence[Any], operands: Sequence[Traced]) -> bool:
    """Whether the call chooses its result's last size freely, as `table[..., :n]` does."""
    if name.startswith("new_") or name == "narrow":
        return True
    if name != "__getitem__":
        return False
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    given = [each for each in index if each is not None]
    reaches_last = len(given) == operands[0].ndim or any(each is ... for each in given)
    last = given[-1] if given and reaches_last else None
    return isinstance(last, slice) and last.stop is not None


def _distrust_new_sizes(
    operands: Sequence[Traced], results: Sequence[Traced], is_chosen: bool
) -> None:
    """A size that is made after a split may come from it, as in `torch.arange(q.shape[-1])`.

    One that `is_chosen` is new even if an operand happens to have it too.
    """
    known = {1, *(size for operand in operands if not is_chosen for size in shape_of(operand))}
    for result in results:
        if result.ndim and sizes.example(result.shape[-1]) not in known:
            result.locality = Locality()


def _confirm(operands: Sequence[Traced]) -> None:
    """Confirms each inferred size that an operand with no locality has in the same place."""
    witnesses = [shape_of(each) for each in operands if each.locality is None]
    for operand in operands:
        for dim, split in operand.locality.inferred if operand.locality else ():
            size, at = sizes.example(operand.shape[dim]), dim - operand.ndim
            if size > 1 and any(len(shape) >= -at and shape[at] == size for shape in witnesses):
                split.is_confirmed = True


def _explain_one_ranks_shape(error: RuntimeError, ranks: set[int]) -> None:
    """Raises a clearer error if a reshape failed by asking for one rank's share of the elements."""
    for pattern in (
        r"shape '\[([\d, ]+)\]' is invalid for input of size (\d+)",
        r"sizes \[([\d, ]+)\] don't multiply up to the size of dim -?\d+ \((\d+)\)",
    ):
        found = re.search(pattern, str(error))
        if found and int(found[2]) in (math.prod(map(int, found[1].split(","))) * n for n in ranks):
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if not is_library(frame.filename)]
            where = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
            raise Error(f"{where}{error}, being one rank's share; {WAYS_OUT}") from None
