"""The tensor that traced code sees: a global shape and a dtype, with no data."""

import copy
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from .._core import branches, floats, layouts, sizes, torch_internals
from .._core.layouts import Layout, Placements, Shape
from .._ir.graph import TensorType
from ..errors import Source, error_here, is_library
from . import op_internals
from .assumptions.tensors import Real
from .cells import Cell
from .context import TraceContext
from .locality import Locality
from .refusals import Culprit, NotCompilable, culprit_here, not_compilable

CPU = torch.device("cpu")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ABSENT = object()

# The order in memory of a non-contiguous tensor's dimensions, innermost first, as pairs of a
# dimension and a multiple. The multiple is 0 if the dimension is broadcast, 1 if it follows the
# inner ones densely, and 2 if there is a gap. A transposed matrix is ((0, 1), (1, 1)).
Arrangement = tuple[tuple[int, int], ...]


def arrangement_of(tensor: torch.Tensor) -> Arrangement | None:
    """A summary of the strides that does not depend on the sizes. None means contiguous."""
    if tensor.is_contiguous():
        return None
    result, span = [], 1
    for stride, size, dim in sorted(zip(tensor.stride(), tensor.shape, itertools.count())):
        if size > 1:
            multiple = 0 if stride == 0 else 1 if stride == span else 2
            result.append((dim, multiple))
            span = stride * size or span
    return tuple(result)


class Geometry(NamedTuple):
    """A tensor's metadata. The graph has no strides, but they decide which ops return views."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        offset: Any = tensor.storage_offset()
        return Geometry(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype) -> "Geometry":
        strides = [1] * len(shape)
        for dim in reversed(range(len(shape) - 1)):
            strides[dim] = strides[dim + 1] * max(shape[dim + 1], 1)
        return Geometry(tuple(shape), tuple(strides), 0, dtype)

    @staticmethod
    def arranged(shape: Shape, order: Arrangement | None, dtype: torch.dtype) -> "Geometry":
        if order is None:
            return Geometry.dense(shape, dtype)
        strides, span = [1] * len(shape), 1
        for dim, multiple in order:
            strides[dim] = span * multiple
            span = strides[dim] * shape[dim] if multiple else span
        return Geometry(shape, tuple(strides), 0, dtype)

    @property
    def numbers(self) -> Shape:
        return *self.shape, *self.strides, self.offset

    @property
    def key(self) -> Hashable:
        return self.dtype, *map(sizes.key, self.numbers)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def on(self, device: str | torch.device) -> torch.Tensor:
        """A real tensor of zeros with this geometry."""
        steps = zip(self.shape, self.strides, strict=True)
        size = self.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in steps)
        storage = torch.zeros(size, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.strides, self.offset)


def needs_values(what: str) -> NotCompilable:
    return not_compilable(
        f"{what} depends on a tensor's values, which are not known while compiling; use "
        "torch.where or a mask, or move this code out of the compiled module"
    )


def _needs_memory(what: str) -> NotCompilable:
    return not_compilable(
        f"{what} needs a tensor's memory, which it has only while the program runs; make a "
        "foreign kernel a torch.library.custom_op, or move this code out of the compiled module"
    )


def _needs_real_tensor(what: str) -> NotCompilable:
    return not_compilable(
        f"{what} is not known while compiling; move this code out of the compiled module"
    )


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _original(tensor: "Traced") -> "Traced":
    return tensor if tensor.same_as is None else tensor.same_as


def real_type(value: Any) -> type:
    """The type that a traced tensor or a varying float would have on one device."""
    if type(value) is floats.VaryingFloat:
        return type(value.example)
    return _original(value).real_type


def _real_behind(tensor: "Traced") -> Real | None:
    """The real tensor whose memory `tensor` would share, as its stand-in or as a view of that."""
    reference = tensor.cell.root.real
    return None if reference is None else reference()


def _attribute(tensor: torch.Tensor, name: str) -> Any:
    return vars(tensor).get(name, _ABSENT)


def _is_none(tensor: torch.Tensor, name: str) -> bool:
    return getattr(tensor, name) is None


def _lacks_grad(tensor: torch.Tensor) -> bool:
    return not (tensor.is_leaf or tensor.retains_grad) or tensor.grad is None


def _call(tensor: torch.Tensor, method: str, *args: Any) -> Any:
    return getattr(tensor, method)(*args)


def _lies_as_traced(tensor: torch.Tensor) -> bool:
    """Whether the strides and the offset are those that the tensor's stand-in would get."""
    traced = Geometry.arranged(tuple(tensor.shape), arrangement_of(tensor), tensor.dtype)
    return traced == Geometry.of(tensor)


def placement_in_memory(tensor: "Traced", method: str, *args: Any) -> Any:
    """The result of `stride` or `storage_offset` on one device."""
    real = _real_behind(tensor)
    if real is None or real.ask(_lies_as_traced):
        return getattr(torch.Tensor, method)(tensor, *args)
    if _original(tensor).stands_for is None:
        raise _needs_real_tensor(f"the {method} of a view of {real.name!r}")
    return real.ask(_call, method, *args)


def _for_users(name: str, answer: Callable[..., Any]) -> Any:
    """Overrides a method or a property of `Tensor` by `answer`, but not for us or PyTorch."""
    inherited = getattr(torch.Tensor, name)
    own = inherited if callable(inherited) else inherited.__get__

    def override(tensor: "Traced", *args: Any, **kwargs: Any) -> Any:
        if is_library(sys._getframe(1).f_code.co_filename) or not tensor.context.is_current():
            return own(tensor, *args, **kwargs)
        return answer(_original(tensor), *args, *kwargs.values())

    return override if callable(inherited) else property(override)


def _refusing(make: Callable[[str], NotCompilable], what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise make(what)

    return refuse


def _is_leaf(tensor: "Traced") -> bool:
    if tensor.stands_for is None or not tensor.requires_grad or tensor.cell.root.writes:
        return bool(tensor.is_leaf)
    return tensor.stands_for.ask(_is_none, "grad_fn")


def _grad_fn(tensor: "Traced") -> Any:
    if _is_leaf(tensor):
        return None
    if tensor.stands_for is not None:
        raise _needs_real_tensor(f"the grad_fn of {tensor.stands_for.name!r}")
    return tensor.grad_fn


def _grad(tensor: "Traced") -> Any:
    if tensor.stands_for is not None and not tensor.stands_for.ask(_lacks_grad):
        raise _needs_real_tensor(f"the .grad of {tensor.stands_for.name!r}")
    return tensor.grad if tensor.is_leaf else None


def _base(tensor: "Traced") -> Any:
    if (real := _real_behind(tensor)) is not None and not real.ask(_is_none, "_base"):
        raise _needs_real_tensor(f"the base of {real.name!r}")
    return op_internals.base_of(tensor)


def _of_storage(method: str) -> Callable[["Traced"], bool]:
    """A question about a tensor's memory, whose answer is no for memory that the code allocates."""
    return lambda tensor, *_: (real := _real_behind(tensor)) is not None and real.ask(_call, method)


def _is_inference(tensor: "Traced") -> bool:
    if (real := _real_behind(tensor)) is None:
        raise _needs_real_tensor("whether a result is an inference tensor")
    return bool(real.ask(_call, "is_inference"))


def _require_grad(tensor: "Traced", wanted: bool = True) -> "Traced":
    if tensor.stands_for is not None and wanted != tensor.requires_grad:
        raise _changes(tensor.stands_for, "requires_grad")
    # Autograd does not connect a view to a base that requires grad only later.
    aliases = (each for each in tensor.context.alive.values() if each.same_as is tensor)
    for each in [tensor, *(each for each in aliases if each.is_leaf)]:
        each.requires_grad_(wanted)
    return tensor


def _changes(real: Real, name: str) -> NotCompilable:
    return not_compilable(
        f"the code sets .{name} of {real.name!r}, which a compiled call would not do; set it "
        "outside the compiled module"
    )


class Traced(torch.Tensor):
    """A tensor in traced code. Its contents are the SSA value in `cell`.

    It answers as the tensor would in eager PyTorch on one device, or raises `NotCompilable`. Its
    device is the one that it would have there, and by default the program's. Only this package
    sees the attributes below, so the user's code may have its own of the same names.
    """

    context: TraceContext
    cell: Cell
    source: Source
    # If this stands for a plain tensor that the caller passed, its position among the inputs. None
    # once the tensor has been through an op, or through a boundary that has a setting for it.
    straight_from: int | None
    # The layout, if it is known already because the tensor is an argument or was redistributed. The
    # compiler chooses all other layouts after tracing.
    known_layout: Layout | None
    # Whether the code asked for `known_layout`. If so, a result is returned in exactly that layout.
    is_requested: bool
    # How it would differ under PyTorch's own hooks. None if its sizes owe nothing to a local shard.
    locality: Locality | None
    in_backward: bool
    # If this was made at a module's boundary, the tensor that would be the same object without it.
    same_as: "Traced | None"
    # If this is a stand-in, the tensor that it stands for.
    stands_for: Real | None
    real_type: type[torch.Tensor]
    # The attributes that the traced code has set, each with where it did.
    attributes: dict[str, tuple[Any, Culprit]]

    __slots__ = ("_own_attributes",)
    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        context: TraceContext,
        geometry: Geometry,
        cell: Cell,
        device: torch.device | None = None,
    ) -> "Traced":
        self: Traced = torch_internals.make_wrapper(cls, *geometry, device or context.device)
        op_internals.forbid_data_access(self)
        own: dict[str, Any] = {
            **dict.fromkeys(("straight_from", "known_layout", "locality", "same_as")),
            **{"context": context, "cell": cell, "source": context.graph.source},
            **{"is_requested": False, "in_backward": context.in_backward},
            **{"real_type": torch.Tensor, "attributes": {}, "stands_for": None},
        }
        object.__setattr__(self, "_own_attributes", own)
        context.alive[id(self)] = self
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise error_here(
            f"{op} got a tensor that exists only while its model is compiled; return it from "
            "compiled code, and pass it to a local_map as an argument"
        )

    def __getattr__(self, name: str) -> Any:
        if is_ours(sys._getframe(1)):
            value = self._own_attributes.get(name, _ABSENT)
        else:
            value = self._users_attribute(name)
        if value is _ABSENT:
            raise AttributeError(f"{real_type(self).__name__!r} object has no attribute {name!r}")
        return value

    def _users_attribute(self, name: str) -> Any:
        tensor = _original(self)
        if name in tensor.attributes:
            return tensor.attributes[name][0]
        if (real := tensor.stands_for) is None or name.startswith("__"):
            return _ABSENT
        if hasattr(tensor.real_type, name):
            raise _needs_real_tensor(f"{tensor.real_type.__name__}.{name} of {real.name!r}")
        return real.ask(_attribute, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inherited, tensor = getattr(torch.Tensor, name, None), _original(self)
        is_property = hasattr(inherited, "__set__")
        if is_ours(sys._getframe(1)):
            if is_property:
                inherited.__set__(self, value)  # type: ignore[union-attr]
            else:
                self._own_attributes[name] = value
        elif name == "requires_grad":
            _require_grad(tensor, value)
        elif name == "data":
            raise not_compilable(
                "compiled code cannot assign to a tensor's .data; use .data.copy_(...)"
            )
        elif name == "_backward_hooks" and not issubclass(tensor.real_type, nn.Parameter):
            inherited.__set__(self, value)  # type: ignore[union-attr]
        elif tensor.stands_for is not None:
            raise _changes(tensor.stands_for, name)
        elif is_property:
            inherited.__set__(tensor, value)  # type: ignore[union-attr]
        elif hasattr(Traced, name):
            raise _needs_real_tensor(f"a tensor's own .{name}")
        else:
            tensor.attributes[name] = value, culprit_here()

    def __delattr__(self, name: str) -> None:
        if (real := _original(self).stands_for) is not None:
            raise _changes(real, name)
        if _original(self).attributes.pop(name, None) is None:
            raise AttributeError(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return real_type(self)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        if is_library(sys._getframe(1).f_code.co_filename) or not self.context.is_current():
            return {name: value for name, (value, _) in _original(self).attributes.items()}
        raise _needs_real_tensor("a tensor's __dict__")

    def __repr__(self, *_: Any, **__: Any) -> str:  # type: ignore[override]
        if is_library(sys._getframe(1).f_code.co_filename) or not self.context.is_current():
            return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"
        if branches.is_only_a_message(sys._getframe(1)):
            return branches.BLANK
        raise needs_values("a tensor's text")

    __format__ = __repr__

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `copy.copy` looks for `__copy__` on `type(self)`, which is `Tensor` in traced code.
        if sys._getframe(1).f_code is not copy.copy.__code__:
            raise needs_values("a pickled tensor")
        return self.__copy__, ()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def item(self) -> Any:
        """In `assert x.min().item() > 0` and the like, a tensor serves as well as its value."""
        is_unknown = self.numel() == 1 and self.cell.constant is None and not self.is_complex()
        if is_unknown and branches.is_only_tested(sys._getframe(1), op_internals.check_functions()):
            return self.reshape(()).to(torch.bool if self.dtype == torch.bool else torch.double)
        return super().item()

    @property
    def data(self) -> torch.Tensor:  # type: ignore[override]
        return self.detach()

    tolist = _refusing(needs_values, "tolist()")
    numpy = __array__ = _refusing(needs_values, "a tensor as a NumPy array")

    data_ptr = const_data_ptr = _refusing(_needs_memory, "data_ptr()")
    untyped_storage = storage = _refusing(_needs_memory, "a storage")
    is_set_to = _refusing(_needs_memory, "is_set_to()")
    share_memory_ = _refusing(_needs_memory, "share_memory_()")
    __dlpack__ = _refusing(_needs_memory, "DLPack")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise _needs_memory("the CUDA array interface") if self.is_cuda else AttributeError()

    stride = _for_users("stride", lambda x, *dim: placement_in_memory(x, "stride", *dim))
    storage_offset = _for_users(
        "storage_offset", lambda x: placement_in_memory(x, "storage_offset")
    )
    is_pinned = _for_users("is_pinned", _of_storage("is_pinned"))
    is_shared = _for_users("is_shared", lambda x: x.is_cuda or _of_storage("is_shared")(x))
    is_inference = _for_users("is_inference", _is_inference)
    _base = _for_users("_base", _base)
    _version = _for_users("_version", _refusing(_needs_real_tensor, "a tensor's _version"))

    is_leaf = _for_users("is_leaf", _is_leaf)
    grad_fn = _for_users("grad_fn", _grad_fn)
    grad = _for_users("grad", _grad)
    requires_grad_ = _for_users("requires_grad_", _require_grad)

    def retain_grad(self) -> None:
        if (real := _original(self).stands_for) is not None and not _is_leaf(_original(self)):
            raise _changes(real, "retains_grad")
        super().retain_grad()
        self.cell.original.retains_grad = True

    def register_hook(self, hook: Any) -> Any:
        self.cell.original.has_hooks = True
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    # The methods of DTensor, for code that was written to use them.

    @property
    def device_mesh(self) -> DeviceMesh | None:
        return self.context.device_mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return layouts.to_placements(_known_layout(self), self.context.mesh)

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Placements = (), **options: Any
    ) -> torch.Tensor:
        converted = self.to(options.get("forward_dtype") or self.dtype)
        return self.context.resharding.redistribute(converted, placements, device_mesh)

    def full_tensor(self, *, grad_placements: Placements | None = None) -> torch.Tensor:
        whole = self.context.mesh.replicated()
        return self.context.resharding.unwrap(self, "full_tensor", whole, grad_placements)

    def to_local(self, *, grad_placements: Placements | None = None) -> torch.Tensor:
        return self.context.resharding.unwrap(
            self, "to_local", _known_layout(self), grad_placements
        )


def _known_layout(tensor: Traced) -> Layout:
    if tensor.known_layout is not None:
        return tensor.known_layout
    raise error_here(
        "layouts are chosen after tracing; ask for one with dtm.redistribute(x, placements)"
    )
