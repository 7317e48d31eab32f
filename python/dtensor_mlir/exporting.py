"""Exports a model and its plan as MLIR, with no process group."""

import functools
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ._compiling.constants import ConstantLifter
from ._core import trees
from ._core.layouts import Mesh
from ._plans import axes, matching
from ._runtime import native
from ._tracing.lifting import Lifter
from ._tracing.symbols import Size
from ._tracing.tensors import CPU
from ._tracing.trace import Trace
from .errors import Error
from .options import CostModel, Options


@dataclass(frozen=True)
class Exported:
    """A model and its plan as an MLIR module, which `export` and `export_program` return.

    It is the input of `dtensor-opt`, `dtensor-compile`, `dtensor-run` and `explain`.

    Attributes:
        text: the module in MLIR's textual form, which `str` gives too.

    Example:
        >>> graph = dtm.export(model, (x,), mesh={"tp": 2}, plan=plan)
        >>> graph.save("graph.mlir")
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def bytecode(self) -> bytes:
        """Returns the module as MLIR bytecode.

        Raises:
            Error: if `dtensor-opt`, which does the conversion, cannot run or rejects the text.
        """
        return run_opt(["--emit-bytecode"], self.text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the module to a file.

        Args:
            path: the file. It gets MLIR bytecode if its name ends in ".mlirbc", and otherwise text.

        Example:
            >>> graph.save("graph.mlirbc")
        """
        is_bytecode = Path(path).suffix == ".mlirbc"
        Path(path).write_bytes(self.bytecode() if is_bytecode else self.text.encode())


def run_opt(arguments: Sequence[str], text: str = "") -> bytes:
    """What `dtensor-opt` prints, given `text` as its input."""
    tool = native.find("bin/dtensor-opt")
    command = [str(tool), "--mlir-print-op-on-diagnostic=false", *arguments]
    try:
        run = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    except OSError as error:
        raise Error(f"cannot run {tool}: {error}") from None
    if run.returncode:
        ending = f"{tool.name} ended with status {run.returncode}"
        raise Error(run.stderr.decode(errors="replace").strip() or ending)
    return run.stdout


class _FirstRank:
    """The `Ranks` of an export: we are rank 0, and all the others would give the same answers."""

    device_mesh: DeviceMesh | None = None
    costs: CostModel | None = None

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.coordinates = mesh, (0,) * len(mesh.shape)

    def gather(self, value: Any, topic: str) -> list[Any]:
        return [value for _ in self.mesh.coordinates()]


def export(
    model: nn.Module | Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mapping[str, int] | DeviceMesh,
    plan: matching.Plan = None,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
    backward: bool = False,
    symbolic: Sequence[str] | Mapping[str, Size] = (),
    constants: bool = False,
) -> Exported:
    """Traces `model(*args, **kwargs)` for one device, and writes the graph with its plan as MLIR.

    This needs no process group, and leaves the model as it was. The arguments and the model's
    weights may be on the `meta` device.

    Args:
        model: a module, or a function if there is no plan.
        args: example positional arguments, with their global shapes.
        kwargs: example keyword arguments.
        mesh: the size of each axis by name, as in {"tp": 2}, or a `DeviceMesh`.
        plan: as `parallelize_plan` of `parallelize_module`.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.
        backward: exports the joint graph, from which `dtensor-compile --entry=` compiles the
            forward or the backward.
        symbolic: the sizes that each run of the program chooses, such as "x.1" for dimension 1
            of the argument `x`. A dict gives each a `Size`, which bounds it and ties it to others.
        constants: embeds in the graph each tensor that has values and is not in the
            `state_dict`, such as a non-persistent buffer.

    Returns:
        The graph, as an `Exported`.

    Raises:
        Error: if the plan does not fit the model, the code cannot be traced, the code assumes
            something of a symbolic size that the graph cannot check, or `backward` is set and the
            model has no backward.

    Example:
        >>> with torch.device("meta"):
        ...     model, x = MLP(), torch.empty(6, 8)
        >>> plan = {"up": "colwise", "down": "rowwise"}
        >>> dtm.export(model, (x,), mesh={"tp": 2}, plan=plan, symbolic=["x.0"]).save("mlp.mlir")
    """
    ranks = _FirstRank(Mesh.of(mesh))
    rules: dict[nn.Module, list[matching.Rule]] = {}
    root = model if isinstance(model, nn.Module) else None
    if not callable(model) or (root is None and plan is not None):
        raise Error(f"dtm.export takes a module, or a function with no plan, not {model!r}")
    if root is not None:
        for module, rule in axes.resolve(root, plan, ranks.mesh):
            rules.setdefault(module, []).append(rule)
    args = args if isinstance(args, tuple | list) else (args,)
    declared = symbolic if isinstance(symbolic, Mapping) else {n: Size(n) for n in symbolic}
    given = [*trees.tensors((args, dict(kwargs or {}))), *(root.parameters() if root else ())]
    device = next((tensor.device for tensor in given if tensor.is_cuda), CPU)
    options = Options(strict, cost_model, reduce_dtype)
    lifter = functools.partial(ConstantLifter, root=root) if constants else Lifter
    trace = Trace(
        ranks, options, True, rules, backward, device=device, declared=declared, make_lifter=lifter
    )
    with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
        capture = trace.run(model, tuple(args), dict(kwargs or {}), root)
    trace.symbols.require_symbolic()
    text = capture.code.text
    if backward:
        if isinstance(capture.joint, str):
            raise Error(f"this call has no backward: {capture.joint}")
        text = capture.joint.code.text
    if isinstance(trace.lifter, ConstantLifter):
        trace.lifter.refuse_writes(text)
    return Exported(text)
