"""Importing this refuses a PyTorch that we do not support, before its private APIs are imported."""

import torch

from .errors import Error

# pyproject.toml says the same, but pip lets a later install break that.
SUPPORTED_TORCH = "2.14"


class UnsupportedTorch(Error, ImportError):
    pass


if not torch.__version__.startswith(f"{SUPPORTED_TORCH}."):
    raise UnsupportedTorch(
        f"dtensor_mlir needs PyTorch {SUPPORTED_TORCH}, since it traces through private APIs, but "
        f"{torch.__file__} is {torch.__version__}; run pip install 'torch=={SUPPORTED_TORCH}.*'"
    )
if not torch.distributed.is_available():
    raise UnsupportedTorch(
        f"dtensor_mlir needs torch.distributed, but {torch.__file__} was built without it"
    )
