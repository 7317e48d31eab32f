"""The supported versions, and the errors for others. It uses no private API of PyTorch's."""

import re
import sys

import torch

from ..errors import Error

# A major and a minor number.
Version = tuple[int, ...]

# pyproject.toml has the same ranges, but pip does not enforce them when torch is upgraded later.
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 12)
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
OLDEST_TRANSFORMERS = (5, 17)
TORCHTITANS = (0, 3), (0, 5)
CUDA = 13


class UnsupportedVersion(Error, ImportError):
    pass


def parse(version: str) -> Version:
    """The major and minor number. For example, "2.11.0+cu130" gives (2, 11)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _spell(version: Version) -> str:
    return ".".join(map(str, version))


TORCH = parse(torch.__version__)


def require_python_and_torch() -> None:
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        raise UnsupportedVersion(
            f"dtensor_mlir needs Python {_spell(OLDEST_PYTHON)} to {_spell(NEWEST_PYTHON)}, since "
            f"it reads the interpreter's own structures, but {sys.executable} is "
            f"{_spell(sys.version_info[:2])}"
        )
    if not OLDEST_TORCH <= TORCH <= NEWEST_TORCH:
        major, minor = NEWEST_TORCH
        raise UnsupportedVersion(
            f"dtensor_mlir needs PyTorch {_spell(OLDEST_TORCH)} to {_spell(NEWEST_TORCH)}, since "
            f"it traces through private APIs, but {torch.__file__} is {torch.__version__}; "
            f"run pip install 'torch<{major}.{minor + 1},>={_spell(OLDEST_TORCH)}'"
        )
    if not torch.distributed.is_available():
        raise UnsupportedVersion(
            f"dtensor_mlir needs torch.distributed, but {torch.__file__} was built without it"
        )


def require_cuda() -> None:
    """The runtime shares PyTorch's CUDA libraries, so both must be built for one major version."""
    built_for = torch.version.cuda
    if built_for is None or parse(built_for)[0] != CUDA:
        release = torch.__version__.partition("+")[0]
        how = f"for CUDA {built_for}" if built_for else "without CUDA"
        raise Error(
            f"dtensor_mlir needs a PyTorch built for CUDA {CUDA} to run on 'cuda', but torch "
            f"{torch.__version__} was built {how}; run pip install --force-reinstall "
            f"torch=={release} for PyPI's build, which needs NVIDIA's driver 580 or later"
        )


def transformers_version() -> Version:
    import transformers

    return parse(transformers.__version__)


def require_transformers() -> None:
    if (found := transformers_version()) < OLDEST_TRANSFORMERS:
        oldest = _spell(OLDEST_TRANSFORMERS)
        raise Error(
            f"dtensor_mlir needs transformers {oldest} or later, but this is "
            f"{_spell(found)}; run pip install 'transformers>={oldest}'"
        )


def torchtitan_version() -> Version:
    """Raises for any release that we have not tested, since each one changes its interfaces."""
    import torchtitan

    if (found := parse(torchtitan.__version__)) not in TORCHTITANS:
        known = " and ".join(map(_spell, TORCHTITANS))
        raise Error(
            f"dtensor_mlir knows torchtitan {known}, but this is {torchtitan.__version__}; run pip "
            f"install 'torchtitan=={_spell(TORCHTITANS[-1])}.*'"
        )
    return found
