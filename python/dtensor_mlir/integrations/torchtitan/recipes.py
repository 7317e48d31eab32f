"""Makes a config of torchtitan's trainer use dtensor-mlir, through its own extension points."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ...errors import Error
from ...options import CostModel
from . import internals
from .models import parallelize_torchtitan

_C = TypeVar("_C")


def _take_over(model: nn.Module, options: Mapping[str, Any]) -> nn.Module:
    """The model's own recipe still applies activation checkpointing and FSDP after us."""
    internals.replace_parallelize(
        model, functools.partial(parallelize_torchtitan, model, **options)
    )
    return model


def _parallelize_fn(
    theirs: Callable[..., Any], options: Mapping[str, Any], model: nn.Module, **arguments: Any
) -> Any:
    """The `ModelSpec.parallelize_fn` for 0.3."""
    # We compile the blocks, so torch.compile must not.
    compiling = arguments["compile_config"]
    components = [each for each in compiling.components if each != "model"]
    arguments["compile_config"] = dataclasses.replace(
        compiling, components=components, enable_async_tensor_parallel=False
    )
    return theirs(_take_over(model, options), **arguments)


def _compiled_config(config: Any, options: Mapping[str, Any]) -> Any:
    """For 0.5, the config of a subclass of the model. Its pipeline stages are of that class too."""
    from torchtitan.config.transform import convert_config_type

    class Compiled(config._owner):  # type: ignore[misc]
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(type(config)):  # type: ignore[misc]
            pass

        def parallelize(self, **arguments: Any) -> Any:
            _take_over(self, options)
            return super().parallelize(**arguments)

    Compiled.__name__ = Compiled.__qualname__ = f"Compiled{config._owner.__name__}"
    Compiled.Config.__qualname__ = f"{Compiled.__name__}.Config"
    return convert_config_type(config, Compiled)


def configure_torchtitan(
    config: _C,
    *,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> _C:
    """Makes torchtitan's trainer compile its model's blocks with dtensor-mlir.

    Call it last in a recipe. It also turns off the trainer's own CUDA graphs.

    Args:
        config: a `Trainer.Config` of torchtitan 0.3 or 0.5.
        strict: as for `parallelize_module`.
        cost_model: as for `parallelize_module`.
        reduce_dtype: as for `parallelize_module`.

    Returns:
        A changed copy of `config`.

    Raises:
        Error: if `config` is no trainer's config, or torchtitan has another version.

    Example:
        >>> def llama():
        ...     parallelism = ParallelismConfig(tensor_parallel_degree=2)
        ...     return dtm.configure_torchtitan(llama3_debugmodel(parallelism=parallelism))
    """
    field = "model" if internals.forward_has_collectives() else "model_spec"
    if getattr(config, field, None) is None or not hasattr(config, "training"):
        raise Error(f"give a Trainer.Config that has a {field}, not a {type(config).__qualname__}")
    options = {"strict": strict, "cost_model": cost_model, "reduce_dtype": reduce_dtype}
    result: Any = copy.deepcopy(config)
    if internals.forward_has_collectives():
        result.model = _compiled_config(result.model, options)
        result.training.disable_accelerator_graphs = True
    else:
        spec = result.model_spec
        spec.parallelize_fn = functools.partial(_parallelize_fn, spec.parallelize_fn, options)
        result.training.disable_cuda_graphs = True
    result.__post_init__()
    return result  # type: ignore[no-any-return]
