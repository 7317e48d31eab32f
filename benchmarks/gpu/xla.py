"""language_model.py in JAX, on the same device and with the same weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import from_dlpack

from gpu.workloads import Case
from xla_models import Weights, layer, norm

Results = dict[str, torch.Tensor]


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    narrowed = tensor.int() if tensor.dtype == torch.int64 else tensor.detach()
    return jnp.from_dlpack(narrowed.clone(memory_format=torch.contiguous_format))


def _is_transposed(name: str, ndim: int) -> bool:
    return ndim == 2 and name != "embedding.weight"


def _forward(
    weights: Weights, caches: Weights, inputs: Weights, layers: int, attention: Any
) -> tuple[jax.Array, Weights]:
    """As `LanguageModel.forward`, and also gives the new caches."""
    x, caches = weights["embedding.weight"][inputs["tokens"]], dict(caches)
    position = inputs.get("position")
    rows = slice(x.shape[1]) if position is None else position
    cos, sin = inputs["cos"][rows][:, None], inputs["sin"][rows][:, None]

    def attend(at: str, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        if position is None:
            return jax.nn.dot_product_attention(
                query, key, value, is_causal=True, implementation=attention
            )
        for name, new in ((f"{at}.keys", key), (f"{at}.values", value)):
            caches[name] = jax.lax.dynamic_update_slice_in_dim(caches[name], new, position[0], 1)
        keys, values = caches[f"{at}.keys"], caches[f"{at}.values"]
        mask = (jnp.arange(keys.shape[1]) <= position)[None, None, None]
        return jax.nn.dot_product_attention(query, keys, values, mask=mask)

    for at in (f"layers.{index}" for index in range(layers)):
        x = layer(weights, at, x, cos, sin, partial(attend, at))
    if "labels" not in inputs:
        return norm(x[:, -1], weights["norm.weight"]) @ weights["head.weight"], caches
    logits = (norm(x, weights["norm.weight"]) @ weights["head.weight"]).astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, inputs["labels"][..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean(), caches


def prepare(case: Case) -> tuple[Callable[[], Any], Callable[[], Results], Any, int | None]:
    """The fields of a `Runner`."""
    model: Any = case.model
    weights = {
        name: _to_jax(each.T if _is_transposed(name, each.ndim) else each)
        for name, each in model.named_parameters()
    }
    # JAX's attention has the keys before the heads.
    caches = {k: _to_jax(t.transpose(1, 2)) for k, t in model.layers.named_buffers("layers")}
    inputs = {k: _to_jax(t) for k, t in {**case.inputs, "cos": model.cos, "sin": model.sin}.items()}
    attention = "cudnn" if model.cos.is_cuda else "xla"
    forward = partial(_forward, layers=len(model.layers), attention=attention)

    def pure_step(weights: Weights, caches: Weights, inputs: Weights) -> Any:
        if "labels" in inputs:
            return jax.value_and_grad(forward, has_aux=True)(weights, caches, inputs)
        return forward(weights, caches, inputs), {}

    compiled = jax.jit(pure_step, donate_argnums=1).lower(weights, caches, inputs).compile()

    def step() -> Weights:
        nonlocal caches
        (result, caches), gradients = compiled(weights, caches, inputs)
        return {"result": result, **gradients}

    def results() -> Results:
        found = {k: from_dlpack(each) for k, each in jax.block_until_ready(step()).items()}
        return {
            k: t.T if k in weights and _is_transposed(k, t.ndim) else t for k, t in found.items()
        }

    memory = compiled.memory_analysis()
    return step, results, jax.block_until_ready, memory.temp_size_in_bytes if memory else None
