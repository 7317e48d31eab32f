"""The private APIs of PyTorch for making results views."""

from collections.abc import Sequence
from typing import Any

import torch

from .torch_internals import DTensorSpec, TorchDispatchMode


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)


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
