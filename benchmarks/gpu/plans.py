"""How each system splits language_model.py over the ranks.

We get the plain column-wise and row-wise plan. PyTorch gets the plan that suits it best.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F

import dtensor_mlir as dtm
from decoder import decoder_plan

Plan = dict[str, Any]
CACHES = "keys", "values"


def _plain_plan(has_loss: bool) -> Plan:
    """A loss takes sharded logits. Without one, every rank gets all of them."""
    head = {"use_local_output": False} if has_loss else {"output_layouts": Replicate()}
    return decoder_plan() | {"head": ColwiseParallel(**head)}


def our_plan(has_loss: bool, has_caches: bool) -> Plan:
    plan = _plain_plan(has_loss) | {"embedding": RowwiseParallel(input_layouts=Replicate())}
    caches = {"layers.*": dtm.Boundary(parameters=dict.fromkeys(CACHES, Shard(1)))}
    return plan | caches if has_caches else plan


class _ShardedEmbedding(nn.Module):
    """As torchtitan's. DTensor's own rule would give each rank the gradient of all the words."""

    def __init__(self, whole: nn.Embedding, mesh: DeviceMesh, wanted: Placement) -> None:
        super().__init__()
        shard = distribute_tensor(whole.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        self.weight, self._mesh, self._wanted = nn.Parameter(shard), mesh, wanted
        self._first = len(shard.to_local()) * mesh.get_local_rank()

    def forward(self, tokens: Tensor) -> Tensor:
        own, rows = cast(DTensor, self.weight).to_local(), tokens - self._first
        nearest = rows.clamp(0, len(own) - 1)
        terms = F.embedding(nearest, own) * (rows == nearest)[..., None]
        partial = DTensor.from_local(terms, self._mesh, [Partial()], run_check=False)
        return partial.redistribute(placements=[self._wanted]).to_local()


def _split_caches(model: Any, mesh: DeviceMesh) -> None:
    for layer in model.layers:
        for name in CACHES:
            own = getattr(layer, name).detach().chunk(mesh.size(), 1)[mesh.get_local_rank()]
            delattr(layer, name)
            layer.register_buffer(name, own.clone(memory_format=torch.contiguous_format))


def _drop_batch(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].squeeze(0),)


def _add_batch(_: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.unsqueeze(0)


def _split_sequence(model: Any, mesh: DeviceMesh, has_loss: bool) -> None:
    """As torchtitan does it, with one gather for all the matmuls that read a norm's result.

    Between the matmuls, the one sequence is a matrix. Beneath a batch of 1, a reduce-scatter would
    cost a copy, and Inductor would not fuse an all-gather with its matmuls.
    """
    norms = ["layers.*.attention_norm", "layers.*.mlp_norm", *(["norm"] if has_loss else [])]
    split = _plain_plan(has_loss) | {norm: SequenceParallel(sequence_dim=0) for norm in norms}
    split |= {
        f"layers.*.{name}": RowwiseParallel(output_layouts=Shard(0)) for name in ("output", "down")
    }
    gather = functools.partial(
        PrepareModuleOutput, output_layouts=Shard(0), desired_output_layouts=Replicate()
    )
    gathers: Plan = {norm: gather(use_local_output=False) for norm in norms}
    if not has_loss:
        # The model then takes the last token, which only one rank has.
        gathers[f"layers.{len(model.layers) - 1}"] = gather()
    # The hooks go around the plan's. Dynamo 2.11 fails on one that is prepended.
    for module in model.embedding, *(layer.output for layer in model.layers):
        module.register_forward_pre_hook(_drop_batch)
    for plan in split, gathers:
        parallelize_module(model, mesh, plan, src_data_rank=None)
    for layer in model.layers:
        for module in layer.query, layer.key, layer.value:
            module.register_forward_hook(_add_batch)
    (model.head if has_loss else model.layers[-1]).register_forward_hook(_add_batch)


def parallelize_with_pytorch(
    model: Any, mesh: DeviceMesh, has_loss: bool, has_caches: bool
) -> None:
    """Decoding has no sequence to split. Anything else gets sequence parallelism."""
    model.embedding = _ShardedEmbedding(
        model.embedding, mesh, Replicate() if has_caches else Shard(0)
    )
    if has_caches:
        _split_caches(model, mesh)
        parallelize_module(model, mesh, _plain_plan(has_loss), src_data_rank=None)
    else:
        _split_sequence(model, mesh, has_loss)
