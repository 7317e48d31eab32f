"""Plans and cost models as JSON files, which the compiler's reader reads."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import Error
from ..options import CostModel
from ..styles import Style
from . import queries
from .spelling import spell_plan


def _read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read the {what} {os.fspath(path)!r}: {error.strerror}") from None


def read_plan(data: bytes, name: str = "") -> dict[str, Style]:
    """Reads the contents of a plan file, which errors call `name`."""
    return {
        key: style if isinstance(style, str) else queries.boundary(style)
        for key, style in queries.ask("plan", data, name)
    }


def load_plan(path: str | os.PathLike[str]) -> dict[str, Style]:
    """Reads a plan from a JSON file.

    The file maps patterns of module paths to styles, in the format that `--dtensor-apply-plan`
    reads. Its keys and mesh axes are checked later, when the plan is applied to a model.

    Args:
        path: the file to read.

    Returns:
        A plan for `parallelize_module`, `from_pretrained` or `export`, in the file's order. Each
        value is the name of a style, such as "colwise", or a `Boundary`.

    Raises:
        Error: if the file cannot be read or is not a valid plan. The message gives the line.

    Example::

        >>> Path("plan.json").write_text('{"up": "colwise", "down": "rowwise"}')
        >>> model = dtm.parallelize_module(model, mesh, dtm.load_plan("plan.json"))
    """
    return read_plan(_read(path, "plan"), os.fspath(path))


def save_plan(plan: Mapping[str, Style], path: str | os.PathLike[str]) -> None:
    """Writes a plan to a JSON file, which `load_plan` and the tools read.

    Args:
        plan: a dict whose values are names of styles or `Boundary`s, such as `auto_plan` returns.
        path: the file to write.

    Raises:
        Error: if the plan has one of PyTorch's style objects, which a file cannot hold.

    Example::

        >>> dtm.save_plan(dtm.auto_plan(model, (x,), mesh={"tp": 8}), "plan.json")
    """
    data = spell_plan(plan).encode()
    read_plan(data, os.fspath(path))  # Write nothing that could not be read.
    try:
        Path(path).write_bytes(data)
    except OSError as error:
        raise Error(f"cannot write the plan {os.fspath(path)!r}: {error.strerror}") from None


def load_cost_model(path: str | os.PathLike[str]) -> CostModel:
    """Reads a cost model from a JSON file, such as `python -m dtensor_mlir measure` writes.

    Args:
        path: the file to read. Its keys are the fields of `CostModel`.

    Returns:
        A `CostModel`. Its mesh axes are checked later, when it is used on a mesh.

    Raises:
        Error: if the file cannot be read or is not a valid cost model. The message gives the line.

    Example::

        >>> Path("costs.json").write_text('{"links": "pcie", "bandwidth": {"tp": 2.4e10}}')
        >>> costs = dtm.load_cost_model("costs.json")
        >>> model = dtm.parallelize_module(model, mesh, plan, cost_model=costs)
    """
    return CostModel(**queries.ask("costs", _read(path, "cost model"), os.fspath(path)))
