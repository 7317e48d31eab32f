"""Loads a plan or a cost model from a JSON file, through the compiler's reader."""

import os
from pathlib import Path
from typing import Any, Literal

from ..errors import Error
from ..options import CostModel
from ..styles import Style
from . import queries


def _read(path: str | os.PathLike[str], query: Literal["plan", "costs"], what: str) -> Any:
    name = os.fspath(path)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read the {what} {name!r}: {error.strerror}") from None
    return queries.ask(query, data, name)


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
    return {
        key: style if isinstance(style, str) else queries.boundary(style)
        for key, style in _read(path, "plan", "plan")
    }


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
    return CostModel(**_read(path, "costs", "cost model"))
