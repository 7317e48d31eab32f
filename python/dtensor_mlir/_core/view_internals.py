"""The private APIs of PyTorch for making results views."""

from collections.abc import Sequence
from typing import Any

import torch

from .torch_internals import DTensorSpec, TorchDispatchMode

_AUTOGRAD: Any = torch._C._autograd


def version_of(tensor: torch.Tensor) -> int:
    """The tensor's count of in-place writes, or 0 if it was made in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def allow_writes(view: torch.Tensor) -> None:
    """Lets autograd follow a write to a view that a `Function` returned, or one to its base.

    The view's gradient then goes to the base, and no longer to the `Function`.
    """
    _AUTOGRAD._set_creation_meta(view, _AUTOGRAD.CreationMeta.DEFAULT)


def refuses_writes(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a view whose writes autograd cannot follow, as one from `chunk` is."""
    is_view = tensor._is_view()
    return is_view and _AUTOGRAD._get_creation_meta(tensor) != _AUTOGRAD.CreationMeta.DEFAULT


def with_strides(spec: DTensorSpec, strides: Sequence[int]) -> DTensorSpec:
    assert spec.tensor_meta is not None
    meta = spec.tensor_meta._replace(stride=tuple(strides))
    return DTensorSpec(**{**_fields(spec), "tensor_meta": meta})


def _fields(spec: DTensorSpec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in spec.__dataclass_fields__}


class _Answering(TorchDispatchMode):
    """Answers any op with `answer`."""

    def __init__(self, answer: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answer = answer

    def __torch_dispatch__(self, *_: Any, **__: Any) -> torch.Tensor:
        return self._answer


def as_view(tensor: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Makes autograd take the new `tensor` for a view of `base`, so that they share a version."""
    with _Answering(tensor):
        view: torch.Tensor = torch.ops.aten.alias.default(base)
    return view
