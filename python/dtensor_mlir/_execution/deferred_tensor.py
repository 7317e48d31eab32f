"""A tensor that gets its memory and its values when they are first used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._core import strides, torch_internals, trees
from .._core.growing_internals import unobserved
from .._core.layouts import Shape
from .._ranks.dtensors.internals import DATA
from .deferral_internals import refuse_data_pointer

aten = torch.ops.aten

_HAS_NO_MEMORY = (
    "this tensor has no memory yet, since dtensor-mlir computes it when an op first reads it; "
    "call clone() on it before giving it to an extension, to to_dlpack() or to another's .data"
)


@dataclass(slots=True)
class _Contents:
    """What a tensor shares with its detached aliases."""

    # The values, or else a function that computes them into new memory each time it is called.
    source: torch.Tensor | Callable[[], torch.Tensor]


class DeferredTensor(torch.Tensor):
    """A contiguous tensor that has no storage until an op reads or writes it.

    Autograd sees an ordinary tensor. `detach` and conversions to another dtype give deferred
    tensors too, since trainers apply them to all of a model's outputs.
    """

    # None once the tensor has its storage.
    _contents: _Contents | None

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(
        compute: Callable[[], torch.Tensor], shape: Shape, dtype: torch.dtype, device: torch.device
    ) -> "DeferredTensor":
        """`compute` must return a new contiguous tensor of this shape and dtype on `device`."""
        steps = strides.dense(shape)
        tensor = torch_internals.make_wrapper(DeferredTensor, shape, steps, 0, dtype, device)
        tensor._contents = _Contents(compute)
        refuse_data_pointer(tensor, _HAS_NO_MEMORY)
        return tensor

    @property
    def data(self) -> torch.Tensor:
        self._fill()
        data: torch.Tensor = DATA.__get__(self)
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, DeferredTensor):
            value._fill()
        with unobserved():
            DATA.__set__(self, value)
        self._contents = None

    def _fill(self) -> None:
        if (contents := self._contents) is None:
            return
        with torch.inference_mode(False), torch.no_grad():
            if callable(contents.source):
                contents.source = contents.source()
            self.data = contents.source

    def _without_reading(self, op: Any, kwargs: dict[str, Any]) -> "DeferredTensor | None":
        """The result of `op` on this tensor, if that can be deferred too."""
        if self._contents is None or not callable(compute := self._contents.source):
            return None
        if op is aten.detach.default:
            # An alias shares the version counter, which an inference tensor would lack.
            with torch.inference_mode(self.is_inference()):
                alias = DeferredTensor.of(compute, self.shape, self.dtype, self.device)
            alias._contents = self._contents
            return alias
        same = {"dtype": kwargs.get("dtype"), "device": self.device, "layout": torch.strided}
        if op is aten._to_copy.default and kwargs.items() <= same.items():
            dtype = kwargs.get("dtype") or self.dtype
            return DeferredTensor.of(lambda: compute().to(dtype), self.shape, dtype, self.device)
        return None

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_unary = len(args) == 1 and isinstance(args[0], cls)
        if is_unary and (result := args[0]._without_reading(op, kwargs)) is not None:
            return result
        for tensor in trees.tensors((args, kwargs)):
            if isinstance(tensor, cls):
                tensor._fill()
        if any(kind is not cls for kind in types):
            return NotImplemented  # The other subclass unwraps its tensors first.
        with unobserved():
            return op(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """One rank may print a tensor alone, so this computes nothing."""
        if self._contents is not None and callable(self._contents.source):
            return f"DeferredTensor(size={tuple(self.shape)}, dtype={self.dtype}, not computed yet)"
        self._fill()
        return repr(self.detach().requires_grad_(self.requires_grad))


def _on_ordinary_alias(name: str) -> Callable[..., Any]:
    def method(self: DeferredTensor, *args: Any, **kwargs: Any) -> Any:
        self._fill()
        return getattr(self.detach().requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


# These methods reach the memory without running an op, or refuse subclasses.
for _name in (
    *("data_ptr", "untyped_storage", "numpy", "tolist"),
    *("__dlpack__", "__reduce_ex__", "__deepcopy__"),
):
    setattr(DeferredTensor, _name, _on_ordinary_alias(_name))
