"""`compile`, `explain`, and the functions by which compiled code chooses layouts."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, experimental

from ._core import layouts, torch_internals
from ._core.layouts import Mesh, Placements
from ._core.local_shards import known_shard
from ._execution.compiled import Compiled, run_redistribute
from ._execution.eager import origins
from ._execution.eager.global_view import call_region
from ._execution.eager.internals import this_thread
from ._execution.eager.view import paused
from ._tracing.local_map.forward import trace_local_map
from ._tracing.trace import current
from .errors import Error, error_here
from .exporting import Exported
from .options import CostModel, Options, disabled_by_environment
from .parallelize import outermost_regions, report_on
from .report import Report

_P = ParamSpec("_P")
_R = TypeVar("_R")

_COMPILED = "_dtensor_mlir_compiled"


def compile(
    fn: Callable[_P, _R],
    *,
    mesh: DeviceMesh | None = None,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> Callable[_P, _R]:
    """Compiles a function of tensors and DTensors that is written as if for one device.

    The function sees global shapes, and the compiler chooses the layouts and the collectives. It is
    compiled at its first call, and again for arguments that no earlier program fits.

    Args:
        fn: the function or module to compile.
        mesh: the mesh. By default it is that of the enclosing `with mesh:`, or of the DTensors or
            planned modules that `fn` uses. If there is none, `fn` is compiled for this process.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.

    Returns:
        A function with the signature of `fn`. All ranks of the mesh must call it together.

    Raises:
        Error: if `fn` is not callable. A call raises it if `fn` cannot be compiled, as when it
            branches on a tensor's values.

    Example:
        >>> @dtm.compile
        ... def mlp(x, up, down):
        ...     return (x @ up).relu() @ down
        >>> up = distribute_tensor(torch.randn(8, 32), mesh, [Shard(1)])
        >>> down = distribute_tensor(torch.randn(32, 8), mesh, [Shard(0)])
        >>> y = mlp(torch.randn(4, 8), up, down)
    """
    if not callable(fn):
        raise Error(f"dtm.compile takes a function, not {type(fn).__name__}")
    module = fn if isinstance(fn, nn.Module) else None
    options = Options(strict, cost_model, reduce_dtype)
    compiled = Compiled(fn, module, mesh or torch_internals.current_mesh(), options)
    run = torch.compiler.disable(lambda *call: compiled.call(*call))

    @functools.wraps(fn, updated=())
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = fn(*args, **kwargs) if current() or this_thread.view else run(args, kwargs)
        return result

    setattr(call, _COMPILED, compiled)
    return call


def redistribute(
    x: torch.Tensor, placements: Placements, mesh: DeviceMesh | None = None
) -> torch.Tensor:
    """Returns the value of `x` in another layout.

    It is differentiable, and works both inside and outside compiled code.

    Args:
        x: a DTensor or a plain tensor. A plain tensor is taken to be replicated, unless it is a
            shard that a compiled call returned.
        placements: one placement for each mesh axis, as a sequence or as a dict by axis name. On
            a mesh with one axis it may be a lone placement.
        mesh: the mesh. By default it is that of `x`, or of the enclosing `with mesh:`.

    Returns:
        A DTensor with these placements. Inside compiled code, a tensor with the global shape.

    Raises:
        Error: if there is no mesh, or `x` cannot have these placements.

    Example:
        >>> x = dtm.redistribute(torch.ones(4, 6), Shard(1), mesh)  # On two ranks.
        >>> x.to_local().shape
        torch.Size([4, 3])
    """
    if not isinstance(x, torch.Tensor):
        raise error_here(f"dtm.redistribute takes a tensor, not {type(x).__name__}")
    if trace := current():
        return trace.redistribute(x, placements, mesh)
    if view := this_thread.view:
        return view.redistribute(x, placements)  # type: ignore[no-any-return]
    shard = known_shard(x)
    own = x.device_mesh if isinstance(x, DTensor) else shard.mesh if shard else None
    mesh = mesh or own or torch_internals.current_mesh()
    if mesh is None:
        raise error_here("a plain tensor has no mesh; call dtm.redistribute(x, placements, mesh)")
    result: torch.Tensor = run_redistribute(x, mesh, layouts.per_axis(placements, Mesh.of(mesh)))
    return result


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Any = None,
    in_grad_placements: Sequence[Any] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Makes a function that runs `func` on each rank's shards.

    Outside compiled code this is `torch.distributed.tensor.experimental.local_map`. Inside, the
    inputs are always redistributed to `in_placements`, and the results may have uneven shards. The
    compiler cannot check that `out_placements` are true.

    Args:
        func: a function of local tensors. If it is None, this returns a decorator.
        out_placements: the placements of the result, or a tuple of those of each result.
        in_placements: the placements of each input, with None for one that is not a tensor.
        in_grad_placements: the placements of the inputs' gradients. Compiled code ignores these,
            and derives them from the other two.
        device_mesh: the mesh. By default it is that of the inputs.
        redistribute_inputs: whether inputs may be redistributed outside compiled code too.

    Returns:
        A function that takes and returns global tensors.

    Example:
        >>> matmul = dtm.local_map(torch.matmul, [Partial()], ([Shard(1)], [Shard(0)]))
        >>> y = dtm.compile(lambda a, b: matmul(a, b).relu(), mesh=mesh)(a, b)
    """
    options: Any = out_placements, in_placements, in_grad_placements, device_mesh
    if func is None:
        return lambda func: local_map(func, *options, redistribute_inputs=redistribute_inputs)
    eager = experimental.local_map(func, *options, redistribute_inputs=redistribute_inputs)
    # An eager module has whole tensors, so it calls this as a compiled function.
    compiled: dict[DeviceMesh, Compiled] = {}

    @functools.wraps(func, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if view := this_thread.view:
            mesh = device_mesh or view.session.mesh
            if mesh not in compiled:
                compiled[mesh] = Compiled(call, None, mesh, Options())
            with paused():
                return call_region(view, torch.compiler.disable(compiled[mesh].call), args, kwargs)
        if (trace := current()) is None:
            return eager(*args, **kwargs)
        if origins.FROM_EAGER_CODE in kwargs:
            return origins.trace_from_eager_code(trace, call, args, kwargs)
        if device_mesh is not None:
            trace.context.use_mesh(device_mesh, "the local_map")
        return trace_local_map(trace, func, out_placements, in_placements, args, kwargs)

    return call


def explain(
    model_or_fn: nn.Module | Callable[..., Any] | Exported | str | os.PathLike[str],
    *,
    target: str | None = None,
) -> Report:
    """Reports what the compiler made of a model: its layouts, collectives and launches.

    Args:
        model_or_fn: a module from `parallelize_module` or a function from `compile`, for what was
            last compiled for it. Or a graph from `export`, or the path of a saved one, for what
            would be compiled. That needs no GPU and no process group.
        target: for an exported graph, "cpu" (the default) or "gpu".

    Returns:
        A `Report`, which prints as a table.

    Raises:
        Error: if the module or function has not been called yet, or is given a `target`.

    Example:
        >>> model(x)
        >>> print(dtm.explain(model))
        >>> print(dtm.explain("graph.mlir", target="gpu"))
    """
    if isinstance(model_or_fn, Exported | str | os.PathLike):
        source = model_or_fn.text if isinstance(model_or_fn, Exported) else Path(model_or_fn)
        return Report.of_graph(source, target or "cpu", disabled_by_environment())
    if target is not None:
        raise Error("only an exported graph takes a target; a model has that of its mesh")
    report: Report | None
    if isinstance(model_or_fn, nn.Module) and any(outermost_regions(model_or_fn)):
        report = report_on(model_or_fn)
    elif (compiled := getattr(model_or_fn, _COMPILED, None)) is not None:
        report = compiled.report
    else:
        raise Error(
            "dtm.explain takes a module from parallelize_module, a function from compile, "
            "a graph from export, or the path of a saved one"
        )
    if report is None:
        raise Error("nothing has been compiled for it yet; call it first")
    return report
