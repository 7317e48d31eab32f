"""Asks the compiler about plans, and decodes its answers.

The plan file's reader, the table of named styles and the rule for their mesh axis are all in C++,
so that `dtensor-opt` needs no Python. tools/dtensor-compile/PlanQuery.h describes the answers.
"""

import json
import re
from typing import Any, Literal

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

import dtensor_mlir_tools

from .._core.child import run_compiler
from .._core.layouts import Placements
from .._core.torch_internals import StridedShard
from ..errors import Error
from ..styles import Boundary, Leaf, Leaves


def ask(
    query: Literal["plan", "styles", "axis", "costs"], data: bytes = b"", name: str = ""
) -> Any:
    """Runs `dtensor-compile --query` on `data`, which errors call the file `name`."""
    try:
        tool = dtensor_mlir_tools.find("bin/dtensor-compile")
        return json.loads(run_compiler(tool, data, [f"--query={query}"], lambda: None))
    except (Error, FileNotFoundError) as error:
        message = re.sub(r"^(?:<unknown>:0: |(<stdin>[:\d]* ))error: ", r"\1", str(error))
        raise Error(re.sub(r"^('?)<stdin>", lambda found: found[1] + name, message)) from None


def placement(answer: list[Any]) -> Placement:
    match answer:
        case ["shard", dim, outer]:
            return Shard(dim) if outer == 1 else StridedShard(dim, split_factor=outer)
        case ["partial", reduction]:
            return Partial(reduction)
    return Replicate()


def _placements(answer: dict[str, Any]) -> Placements:
    if "list" in answer:
        return [placement(each) for each in answer["list"]]
    if "by_axis" in answer:
        return {axis: placement(each) for axis, each in answer["by_axis"].items()}
    return placement(answer["alone"])


def leaf(answer: dict[str, Any] | None) -> Leaf | None:
    if answer is None:
        return None
    declared, wanted, gradient = (
        None if answer[field] is None else _placements(answer[field])
        for field in ("declared", "wanted", "gradient")
    )
    return Leaf(declared, wanted, answer["local"], gradient)


def _side(answer: dict[str, Any] | None) -> Leaves:
    if answer is None:
        return None
    if "list" in answer:
        return [leaf(each) for each in answer["list"]]
    if "each" in answer:
        return {key: leaf(each) for key, each in answer["each"]}
    return leaf(answer["every"])


def boundary(answer: dict[str, Any]) -> Boundary:
    parameters = {name: _placements(each) for name, each in answer["parameters"].items()}
    return Boundary(parameters, _side(answer["inputs"]), _side(answer["outputs"]))
