"""Refuses reshapes that may have been written for a rank's shard, and not for the whole tensor.

After a `ColwiseParallel`, PyTorch's hooks give `q.view(b, s, n_heads, -1)` one rank's columns, so
scripts divide `n_heads` by the number of ranks. Here it gets all columns, and a divided count makes
a valid model whose heads are too wide. The count does not show which of the two it is. So such a
split is an error, unless something confirms the size that it infers:

- the module's `head_dim` is that size; or
- the dimension meets a tensor of that size that owes nothing to a shard, such as a rotary table or
  a norm's weight. On one rank's columns, that op would fail.
"""

import abc
import contextlib
import itertools
import math
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._core import sizes
from ..._core.layouts import Mesh
from ..._core.splits import Split, Splits
from ..._ir.graph import Graph
from ...errors import Error, is_library, user_source
from ..context import current_context
from ..locality import LocalDim, Locality
from ..ops.inference import BadCall
from ..recording.events import resting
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


class ShapeCheck(abc.ABC):
    """Watches the functions that one call applies to what would be local shards.

    Traced code and eager code have a subclass each, which keeps the tensors' localities.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._module: nn.Module | None = None

    @property
    @abc.abstractmethod
    def splits(self) -> Splits: ...

    @abc.abstractmethod
    def locality(self, tensor: torch.Tensor) -> Locality | None: ...

    @abc.abstractmethod
    def set_locality(self, tensor: torch.Tensor, locality: Locality | None) -> None: ...

    @abc.abstractmethod
    def _is_watched(self, value: Any) -> bool:
        """Whether `value` is a tensor that can have a locality."""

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
        """Raises at the end of the enclosed call, since a later op may confirm a split."""
        shape, doubtful = self.mesh.shape, self.splits.doubtful
        try:
            yield
        except RuntimeError as error:
            # The other subclasses are not about shapes, and some are caught by their type.
            if type(error) not in (RuntimeError, Error, BadCall):
                raise
            if message := next(iter(doubtful.values()), None):
                raise Error(f"{message}\nA later op failed: {error}") from error
            _explain_one_ranks_shape(error, {*shape, math.prod(shape)} - {1})
            raise
        if message := next(iter(doubtful.values()), None):
            raise Error(message)

    def observe(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, caller: FrameType
    ) -> None:
        """Notes that the code in the frame `caller` has called `func`."""
        if func == _READ_SHAPE or func is torch.Tensor.size:
            if not is_library(caller.f_code.co_filename):
                self._note_read(*args, **kwargs)
        elif isinstance(result, torch.Tensor | tuple | list) or func is torch.Tensor.__setitem__:
            self._follow(getattr(func, "__name__", ""), args, kwargs, self._tensors([result]))

    def _tensors(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return list(filter(self._is_watched, _spread(values)))

    def _note_read(self, tensor: Any, dim: int | None = None) -> None:
        """Records that the code has read the size of `dim`, or all sizes."""
        if self._is_watched(tensor) and (locality := self.locality(tensor)) is not None:
            local = (
                each._replace(was_read=True)
                if dim in (None, each.dim, each.dim - tensor.ndim)
                else each
                for each in locality.local
            )
            self.set_locality(tensor, locality._replace(local=tuple(local)))

    def _follow(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[torch.Tensor],
    ) -> None:
        tensors = self._tensors([*args, *kwargs.values()])
        if name in _CONVERSIONS:
            del tensors[1:]
        operands = [(each, self.locality(each)) for each in tensors]
        if all(locality is None for _, locality in operands):
            if self.splits.doubtful or self.splits.inherited:
                self._distrust_new_sizes(tensors, results, _sets_last_size(name, args, tensors))
            return
        if name.strip("_") in _ALIGNING:
            self._confirm(operands)
        for result in results:
            if name in _RESHAPES_AS and operands[-1][1] is not None:
                self.set_locality(result, operands[-1][1])
            elif name in _RESHAPES:
                inferred = _inferred_dim(name, args or tensors, kwargs)
                self.set_locality(result, self._reshaped(tensors[0], result, inferred))
            else:
                self.set_locality(result, local_dims.after_function(name, operands, result))

    def _distrust_new_sizes(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], is_chosen: bool
    ) -> None:
        """A size that is made after a split may come from it, as in `torch.arange(q.shape[-1])`.

        One that `is_chosen` is new even if an operand happens to have it too.
        """
        known = {1, *(size for operand in operands if not is_chosen for size in shape_of(operand))}
        for result in results:
            if result.ndim and sizes.example(result.shape[-1]) not in known:
                self.set_locality(result, Locality())

    def _confirm(self, operands: local_dims.Operands) -> None:
        """Confirms each inferred size that an operand with no locality has in the same place."""
        witnesses = [shape_of(each) for each, locality in operands if locality is None]
        for operand, locality in operands:
            for dim, split in locality.inferred if locality else ():
                size, at = sizes.example(operand.shape[dim]), dim - operand.ndim
                if size > 1 and any(len(shape) >= -at and shape[at] == size for shape in witnesses):
                    self.splits.confirm(split)

    def _reshaped(
        self, operand: torch.Tensor, result: torch.Tensor, inferred: int | None
    ) -> Locality:
        before, old, new = self.locality(operand) or Locality(), shape_of(operand), shape_of(result)
        if 0 in old or math.prod(old) != math.prod(new):
            return Locality()
        reshape = Reshape(old, new, inferred)
        after = local_dims.after_reshape(before, reshape)
        for local in before.local:
            if (dim := self._doubtful_dim(reshape, local)) is not None:
                split = Split(id(self._module), new[dim])
                if dim == reshape.last_part(local) and self._has_width(new[dim]):
                    self.splits.confirm(split)
                else:
                    self.splits.doubt(split, self._message(reshape, local, dim))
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


class LocalShapes(ShapeCheck, TorchFunctionMode):
    """The check on traced code."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.mesh)
        self._graph = graph

    @property
    def splits(self) -> Splits:
        context = current_context()
        assert context is not None
        return context.splits

    def locality(self, tensor: Any) -> Locality | None:
        return cast(Traced, tensor).locality

    def set_locality(self, tensor: Any, locality: Locality | None) -> None:
        tensor.locality = locality

    def _is_watched(self, value: Any) -> bool:
        return type(value) is Traced

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        with (
            super().checked(),
            self if math.prod(self.mesh.shape) > 1 else contextlib.nullcontext(),
        ):
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._graph.local_map is None and current_context() is not None:
            with resting():
                self.observe(func, args, kwargs, result, sys._getframe(1))
        return result


def _sets_last_size(name: str, args: Sequence[Any], operands: Sequence[torch.Tensor]) -> bool:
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
