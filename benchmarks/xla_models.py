"""The workloads' models in JAX, with the same weights and plan, partitioned by XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from decoder import Decoder
from experts import CHOSEN
from workloads import Workload

# By PyTorch's names. Matrices are [inputs, outputs], as is usual in JAX.
Weights = dict[str, jax.Array]


def norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + torch.finfo().eps)
    return (wide * scale * weight).astype(x.dtype)


def _mlp(weights: Weights, prefix: str, x: jax.Array) -> jax.Array:
    gate, up, down = (weights[f"{prefix}.{name}.weight"] for name in ("gate", "up", "down"))
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def layer(
    weights: Weights, at: str, x: jax.Array, cos: Any, sin: Any, attend: Callable[..., jax.Array]
) -> jax.Array:
    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        rotated: jax.Array = x * cos + jnp.concatenate([-second, first], -1) * sin
        return rotated

    h = norm(x, weights[f"{at}.attention_norm.weight"])
    query, key, value = (
        (h @ weights[f"{at}.{name}.weight"]).reshape(*x.shape[:2], -1, cos.shape[-1])
        for name in ("query", "key", "value")
    )
    attended = attend(rotate(query), rotate(key), value)
    x = x + attended.reshape(*x.shape[:2], -1) @ weights[f"{at}.output.weight"]
    return x + _mlp(weights, at, norm(x, weights[f"{at}.mlp_norm.weight"]))


def _decoder(model: Decoder, weights: Weights, x: jax.Array) -> jax.Array:
    cos, sin = (table[: x.shape[1], None].numpy() for table in (model.cos, model.sin))
    attend = partial(jax.nn.dot_product_attention, is_causal=True)
    for index in range(len(model.layers)):
        x = layer(weights, f"layers.{index}", x, cos, sin, attend)
    return x


def _experts(weights: Weights, x: jax.Array) -> jax.Array:
    logits = x @ weights["router.weight"]
    best, chosen = jax.lax.top_k(logits, CHOSEN)
    count = logits.shape[-1]
    mix = (jax.nn.one_hot(chosen, count) * jax.nn.softmax(best)[..., None]).sum(-2)
    first, *rest = (mix[..., i, None] * _mlp(weights, f"experts.{i}", x) for i in range(count))
    return sum(rest, first)


def prepare(workload: Workload, devices: int) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """A step, and a function that reads what it gave."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = Mesh(np.array(jax.devices()), ("tp",))
    whole = NamedSharding(mesh, PartitionSpec())
    model, given = workload.build()
    x, weights, shardings = jax.device_put(given.numpy(), whole), {}, {}
    for name, parameter in model.named_parameters():
        dim = workload.split_dimension(name)
        axes = {None: (), 0: (None, "tp"), 1: ("tp", None)}[dim]
        shardings[name] = NamedSharding(mesh, PartitionSpec(*axes))
        weights[name] = jax.device_put(parameter.detach().numpy().T.copy(), shardings[name])

    def forward(weights: Weights, x: jax.Array) -> jax.Array:
        return _decoder(model, weights, x) if isinstance(model, Decoder) else _experts(weights, x)

    def loss(weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = forward(weights, x)
        return (y * y).mean(), y

    def step(weights: Weights, x: jax.Array) -> tuple[Weights, jax.Array]:
        if not workload.trains:
            return {}, forward(weights, x)
        gradients, y = jax.grad(loss, has_aux=True)(weights, x)
        return gradients, y

    def results(outcome: tuple[Weights, jax.Array]) -> dict[str, torch.Tensor]:
        gradients = {name: torch.tensor(np.asarray(each).T) for name, each in outcome[0].items()}
        return {"result": torch.tensor(np.asarray(outcome[1])), **gradients}

    compiled = jax.jit(step, out_shardings=(shardings if workload.trains else {}, whole))
    return lambda: jax.block_until_ready(compiled(weights, x)), results
