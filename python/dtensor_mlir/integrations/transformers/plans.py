"""The plan that a Hugging Face model comes with, and ours for some that have none."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from ..._compat.huggingface import expert_parallel_plan, tensor_parallel_plan
from ..._compat.versions import require_transformers
from ..._plans.matching import Targets, escape, join
from ...errors import Error
from ...styles import Boundary, Leaf, NoParallel, Split, Style
from ..peft import is_wrapper
from .masks import is_model


def _fused(parts: int) -> Boundary:
    """The style of a `Conv1D` whose output packs `parts` tensors, each of which is sharded."""
    columns = Split(by_outputs=True, parts=parts).shard(-1)
    return Boundary(
        {"weight": columns, "bias": columns},
        Leaf(Replicate(), Replicate()),
        Leaf(wanted=columns, local=True),
    )


# By `model_type`, with paths from the base model.
_OUR_PLANS: dict[str, dict[str, Style]] = {
    "gpt2": {
        "wte": "embedding_rowwise",
        "h.*.attn.c_attn": _fused(3),
        "h.*.attn.c_proj": "rowwise",
        "h.*.crossattention.q_attn": "colwise",
        "h.*.crossattention.c_attn": _fused(2),
        "h.*.crossattention.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
    "bert": {
        "embeddings.word_embeddings": "embedding_rowwise",
        "encoder.layer.*.*attention.self.query": "colwise",
        "encoder.layer.*.*attention.self.key": "colwise",
        "encoder.layer.*.*attention.self.value": "colwise",
        "encoder.layer.*.*attention.output.dense": "rowwise",
        "encoder.layer.*.intermediate.dense": "colwise",
        "encoder.layer.*.output.dense": "rowwise",
    },
    # Its own plan leaves attention, and so the cache, whole on every rank.
    "gpt_oss": {
        "layers.*.self_attn.q_proj": "colwise",
        "layers.*.self_attn.k_proj": "colwise",
        "layers.*.self_attn.v_proj": "colwise",
        "layers.*.self_attn.o_proj": "rowwise",
    },
}

# The modules of multi-head latent attention that run before there are heads to shard.
_LATENT = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")


def _our_plan(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Style]]:
    """Covers nested models too, such as the two halves of an `EncoderDecoderModel`."""
    paths = {module: escape(path) for path, module in reversed(list(modules.items()))}
    models: list[Any] = list(filter(is_model, modules.values()))
    for model in models:
        ours = _OUR_PLANS.get(model.config.model_type, {})
        for key, style in ours.items():
            yield join(paths[model.base_model], key), style
        if ours and (head := model.get_output_embeddings()) is not None:
            yield paths[head], "colwise_gather_output"


def _unsplit(plan: Mapping[str, Style]) -> Iterator[tuple[str, Style]]:
    """Entries for the modules that sit between sharded ones, but stay replicated."""
    for key, style in plan.items():
        if style == "mla_kv_a_proj":
            for latent in _LATENT:
                yield join(key.rpartition(".")[0], latent), NoParallel(use_local_output=True)
        elif style == "replicated_with_grad_allreduce":
            yield key, NoParallel(desired_input_layout=None)


def transformers_plan(model: nn.Module, *, expert_parallel: bool = True) -> dict[str, Style]:
    """Returns the tensor-parallel plan of a Hugging Face model.

    That is the model's own `tp_plan`. GPT-2 and BERT have none, and get one of ours, as does
    gpt-oss's attention.

    Args:
        model: a `PreTrainedModel` that is not sharded yet, or a `PeftModel` around one. Its weights
            may be on `meta`.
        expert_parallel: adds the model's `ep_plan`, which gives each rank some of the experts.

    Returns:
        A new dict of styles by module path, to edit or to give to `parallelize_module`.

    Raises:
        Error: if the model is already sharded, or has no plan.

    Example:
        >>> plan = dtm.transformers_plan(model)
        >>> plan["lm_head"] = "colwise_gather_output"
        >>> dtm.parallelize_module(model, mesh, plan)
    """
    if is_wrapper(model):
        # PEFT's wrapper passes on the attributes of the model inside, but not its paths.
        path, inner = next(each for each in model.named_modules() if is_model(each[1]))
        plan = transformers_plan(inner, expert_parallel=expert_parallel)
        return {join(escape(path), key): style for key, style in plan.items()}
    kind = type(model).__name__
    if not (isinstance(model, nn.Module) and hasattr(model, "tp_plan")):
        raise Error(f"dtm.transformers_plan takes a Hugging Face PreTrainedModel, not a {kind}")
    require_transformers()
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise Error(
                f"this {kind} is already sharded, since {name!r} is a DTensor; load it without "
                "tp_plan or distributed_config, and plan it once, before fully_shard"
            )
    targets = Targets(model)
    plan = dict(_our_plan(targets.modules))
    plan |= tensor_parallel_plan(model)
    if expert_parallel and (experts := expert_parallel_plan(model)):
        below = tuple(f"{key}." for key in experts)
        plan = {key: style for key, style in plan.items() if not key.startswith(below)} | experts
    plan |= dict(_unsplit(plan))
    # A plan is written for every config of its family, and this one may lack some modules.
    plan = {key: style for key, style in plan.items() if targets.of(key)}
    if not plan:
        raise Error(
            f"a {kind} has no tensor-parallel plan; give parallelize_module the plan 'auto', or "
            "one of your own, such as {'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
        )
    return plan
