"""How many kernels a training step generates for each layer of a model."""

import pytest
import torch
import transformers
from torch import nn

import dtensor_mlir as dtm

pytestmark = pytest.mark.no_gpu


def configure(family, width, layers):
    if family == "GPT2":
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return transformers.GPT2Config(n_embd=width, n_head=12, n_layer=layers, **no_dropout)
    return getattr(transformers, f"{family}Config")(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        head_dim=width // 12,
    )


class HiddenStates(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).last_hidden_state


def count_kernels(family, width, layers, shape, ranks=1, symbolic=()):
    with torch.device("meta"):
        config = configure(family, width, layers)
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(shape, dtype=torch.int64)
    plan = dtm.transformers_plan(model) if ranks > 1 else {}
    graph = dtm.export(
        HiddenStates(model),
        (ids,),
        mesh={"tp": ranks},
        plan={f"model.{name}": style for name, style in plan.items()},
        backward=True,
        symbolic=symbolic,
    )
    launches = dtm.explain(graph, target="gpu").launches
    phases = [each.phase for each in launches if each.kind in ("kernel", "copy")]
    return torch.tensor([phases.count("forward"), phases.count("backward")])


def assert_within_bounds(family, width, *args, **kwargs):
    # The difference leaves out the embedding and the last norm.
    two, three = (count_kernels(family, width, layers, *args, **kwargs) for layers in (2, 3))
    forward, backward = (three - two).tolist()
    assert 0 < forward <= 4 and 0 < backward <= 8


@pytest.mark.parametrize(
    "family", ["Llama", "Qwen3", pytest.param("Gemma", marks=pytest.mark.variation), "GPT2"]
)
def test_a_layer_has_four_kernels_forward_and_eight_backward(family):
    assert_within_bounds(family, 1536, (3, 1000))


@pytest.mark.long
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma", "GPT2"])
@pytest.mark.parametrize(("width", "shape"), [(768, (1, 333)), (3072, (16, 1024))])
def test_so_it_has_at_other_sizes(family, width, shape):
    assert_within_bounds(family, width, shape)


@pytest.mark.long
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma"])
@pytest.mark.parametrize("symbolic", [[], ["ids.1"]], ids=["static", "symbolic"])
def test_so_it_has_on_four_ranks(family, symbolic):
    assert_within_bounds(family, 1536, (2, 1000), ranks=4, symbolic=symbolic)
