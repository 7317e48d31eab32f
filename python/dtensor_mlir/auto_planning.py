"""`auto_plan`, which finds a plan for a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ._plans.matching import Plan
from ._ranks.worlds import device_of
from ._searching.graphs import Goal
from ._searching.models import Search
from ._searching.rehearsal import Example
from .errors import Error
from .options import CostModel, Options
from .parallelize import remove_region
from .styles import Style


def auto_plan(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mapping[str, int] | DeviceMesh,
    backward: bool = False,
    memory_limit: float | None = None,
    cost_model: CostModel | None = None,
    plan: Plan = None,
    target: str | None = None,
) -> dict[str, Style]:
    """Finds the plan with which `model(*args, **kwargs)` takes the least estimated time.

    The model is left as it was, and its weights and the arguments may be on `meta`. Under the plan
    it takes and returns whole tensors. The plan is right for any other call too.

    If some of the model's code cannot be compiled, the model is run once to find the calls of its
    parts, and each part gets a plan. That needs real weights.

    Args:
        model: a model that is written for one device.
        args: example positional arguments, of the sizes that matter most.
        kwargs: example keyword arguments.
        mesh: the size of each axis by name, or a `DeviceMesh`. All ranks of a `DeviceMesh` must
            call this, and get the same plan.
        backward: plans for a training step.
        memory_limit: the most bytes that a rank may hold, by the compiler's estimate. That counts
            a trained parameter four times, for its gradient and two moments in the optimizer.
        cost_model: as for `parallelize_module`.
        plan: entries to keep. Their modules get no others.
        target: "cpu" or "gpu". By default it is the device of a `DeviceMesh`, and otherwise "gpu".

    Returns:
        A dict of styles by module path, to edit, to save or to give to `parallelize_module`.

    Raises:
        Error: if no plan fits in `memory_limit`. The message gives the least that would do.

    Example:
        >>> plan = dtm.auto_plan(model, (x,), mesh=mesh, backward=True, memory_limit=70 << 30)
        >>> model = dtm.parallelize_module(model, mesh, plan)
    """
    if not isinstance(model, nn.Module):
        raise Error(f"dtm.auto_plan takes a torch.nn.Module, not a {type(model).__name__}")
    if target not in (None, "cpu", "gpu"):
        raise Error(f"the target is 'cpu' or 'gpu', not {target!r}")
    is_size = type(memory_limit) in (int, float) and 1 <= (memory_limit or 0) < 2**63
    if memory_limit is not None and not is_size:
        raise Error(f"memory_limit is a positive number of bytes, not {memory_limit!r}")
    target = target or (device_of(mesh).target if isinstance(mesh, DeviceMesh) else "gpu")
    example = Example(
        tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    )
    given = dict(plan) if isinstance(plan, Mapping) else {} if plan is None else {"": plan}
    goal = Goal(target, int(memory_limit or 0))
    search = Search(mesh, goal, backward, Options(cost_model=cost_model), remove_region)
    return given | search.run(model, example, given)
