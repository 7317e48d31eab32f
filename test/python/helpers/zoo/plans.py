"""The plan under which an architecture is tested."""

import contextlib
import re

from torch import nn
from transformers.pytorch_utils import Conv1D

import dtensor_mlir as dtm
from ranks import mesh_of

# The second matmul of an attention or of an MLP.
_SECOND = re.compile(
    r".*\.(o|wo|o_proj|out|out_proj|out_lin|c_proj|(attention|attn|output)\.dense|down_proj"
    r"|fc2|fc_out|lin2|linear2|w2|w_out|dense_4h_to_h)"
)
# These reshape to a width of -1. After a local output that is refused, since a script may have
# divided the head count, and the message asks for `use_local_output=False`.
_INFER_WIDTHS = {
    "evolla",
    "gpt_neox_japanese",
    "moshi",
    "openai-gpt",
    "pp_formulanet",
    "prophetnet",
    "xlstm",
}


def _is_in_a_layer(path):
    return any(part == "*" or part.isdecimal() for part in path.split("."))


def _generic(model):
    """Megatron's plan, guessed from the modules' names. A wrong guess only costs time."""
    plan, first = {}, "colwise"
    if model.config.model_type in _INFER_WIDTHS:
        first = dtm.ColwiseParallel(use_local_output=False)
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            inner = "rowwise" if _SECOND.fullmatch(path) else first
            # Some models have a list of heads, whose logits must be whole.
            is_inner = _is_in_a_layer(path) and not re.search(r"heads\.\d+$", path)
            plan[path] = inner if is_inner else "colwise_gather_output"
        elif type(module) is nn.Embedding and not _is_in_a_layer(path):
            plan[path] = "embedding_rowwise"
    return plan


def plan_for(model):
    """Returns "own" and the model's plan if that shards its layers, or else a generic one."""
    with contextlib.suppress(dtm.Error):
        if any(map(_is_in_a_layer, plan := dtm.transformers_plan(model))):
            return "own", plan
    return "generic", _generic(model)


def found_plan(model, inputs):
    """The links are so fast that even a tiny model is worth sharding."""
    costs = dtm.CostModel(latency=1e-8, bandwidth=1e12)
    return dtm.auto_plan(model, (), inputs, mesh=mesh_of(tp=2), backward=True, cost_model=costs)
