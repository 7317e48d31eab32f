"""Found plans, and the plan "auto", on real ranks against one device."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on

# On such links, even a tiny model is worth splitting.
FAST_LINKS = dtm.CostModel(latency=1e-9, bandwidth=1e14)


class FrozenDict(dict):
    def update(self, *_):
        raise TypeError("it is frozen")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Branching(nn.Module):
    """Its own code reads a value, counts its calls, writes a weight and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.ModuleList(Block() for _ in range(3)), 0

    def forward(self, x):
        self.calls += 1
        self.layers[0].norm.bias.data.add_(0.1)
        x = x + torch.rand(()).item()
        for layer in self.layers:
            x = layer(x if x.sum() > 0 else -x)
        return x


def sharded(model):
    return {
        name
        for name, parameter in model.named_parameters()
        if any(not each.is_replicate() for each in parameter.placements)
    }


def assert_same_step(ours, reference, run):
    results = []
    for model in (ours, reference):
        torch.manual_seed(1)
        results.append(run(model))
        results[-1].square().mean().backward()
    assert type(results[0]) is torch.Tensor
    assert_close(*results)
    for (name, mine), theirs in zip(ours.named_parameters(), reference.parameters(), strict=True):
        grad = mine.grad.full_tensor() if isinstance(mine.grad, DTensor) else mine.grad
        assert_close(grad, theirs.grad, msg=lambda text, name=name: f"{name}: {text}")


@on("two_ranks")
def test_auto_plans_at_the_first_call_and_the_optimizer_follows():
    torch.manual_seed(0)
    reference = nn.Sequential(Block(), Block(), Block())
    ours = dtm.parallelize_module(
        copy.deepcopy(reference), mesh_of(tp=2), "auto", cost_model=FAST_LINKS
    )
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (ours, reference)]
    assert sharded(ours) == set()
    for x in torch.randn(2, 4, 32):
        assert_same_step(ours, reference, lambda model, x=x: model(x))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert sharded(ours) >= {f"{n}.{name}.weight" for n in range(3) for name in ("up", "down")}
    assert dtm.explain(ours).compilations == 1


@pytest.mark.variation
@on("two_ranks")
def test_the_parts_around_eager_code_are_planned_and_the_search_leaves_no_trace():
    torch.manual_seed(0)
    reference, x = Branching(), torch.randn(4, 32)
    ours, state = copy.deepcopy(reference), torch.get_rng_state()
    plan = dtm.auto_plan(ours, (x,), mesh=mesh_of(tp=2), backward=True, cost_model=FAST_LINKS)
    assert plan["layers.*.up"] == "colwise"
    assert ours.calls == 0
    assert_close(ours.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    dtm.parallelize_module(ours, mesh_of(tp=2), plan)
    with warnings.catch_warnings(action="ignore", category=dtm.PlanWarning):
        assert_same_step(ours, reference, lambda model: model(x))
    assert [each.module for each in dtm.explain(ours).eager_modules] == [""]


@pytest.mark.variation
@on("two_ranks")
def test_ranks_with_different_examples_get_one_plan_and_one_error():
    model, mesh = nn.Sequential(Block(), Block()), mesh_of(tp=2)
    x = torch.zeros(4096 if dist.get_rank() else 1, 32)
    costs = dtm.CostModel(latency=1e-9, bandwidth=1e9)
    alone, together = [None, None], [None, None]
    for plans, on_mesh in ((alone, {"tp": 2}), (together, mesh)):
        plan = dtm.auto_plan(model, (x,), mesh=on_mesh, cost_model=costs, target="cpu")
        dist.all_gather_object(plans, plan)
    assert alone[0] != alone[1]
    assert together == [alone[0], alone[0]]
    with pytest.raises(dtm.Error, match="no plan fits in 10 bytes"):
        dtm.auto_plan(model, (x,), mesh=mesh, memory_limit=10)


@pytest.mark.variation
@on("four_ranks")
def test_a_plan_on_two_axes():
    torch.manual_seed(0)
    reference, x = nn.Sequential(Block(), Block(), Block()), torch.randn(6, 5, 32)
    mesh = mesh_of(dp=2, tp=2)
    plan = dtm.auto_plan(reference, (x,), mesh=mesh, backward=True, cost_model=FAST_LINKS)
    ours = dtm.parallelize_module(copy.deepcopy(reference), mesh, plan)
    assert_same_step(ours, reference, lambda model: model(x))
    assert {axis for each in dtm.explain(ours).collectives for axis in each.axes} == {"dp", "tp"}


@pytest.mark.variation
@on("two_ranks")
def test_the_first_call_may_be_in_inference_mode_and_through_a_wrapper():
    torch.manual_seed(0)
    reference, x = nn.Sequential(Block(), Block()), torch.randn(4, 32)
    ours = copy.deepcopy(reference)
    ours.config = FrozenDict(width=32)
    dtm.parallelize_module(ours, mesh_of(tp=2), "auto", cost_model=FAST_LINKS)
    ours.forward = wrapper = torch.autocast("cpu", enabled=False)(ours.forward)
    with torch.inference_mode():
        assert_close(ours(x), reference(x))
    assert sharded(ours) and ours.forward is wrapper and ours.config == {"width": 32}
    assert_same_step(ours, reference, lambda model: model(x))
    torch.optim.SGD(ours.parameters()).step()


@pytest.mark.variation
@on("four_ranks")
def test_replicas_may_not_plan_at_their_first_calls():
    with pytest.raises(dtm.Error, match="replicas outside the mesh"):
        dtm.parallelize_module(Block(), mesh_of(dp=2, tp=2)["tp"], "auto")


def load_with_auto(folder):
    kind = transformers.AutoModelForCausalLM
    reference = kind.from_pretrained(folder)
    ours = dtm.from_pretrained(kind, folder, mesh_of(tp=2), "auto", cost_model=FAST_LINKS)
    assert len(sharded(ours)) >= 4
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    assert_same_step(ours, reference, lambda model: model(tokens).logits)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert_close(ours.generate(tokens, **options), reference.generate(tokens, **options))


@pytest.mark.variation
@pytest.mark.parametrize("family", ["opt", "openai-gpt"])
def test_from_pretrained_finds_a_plan_before_it_loads(two_ranks, tmp_path, family):
    """Neither has a plan of its own, and the second reshapes to a width of -1."""
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}
    more = {"ffn_dim": 64, "word_embed_proj_dim": 32} if family == "opt" else {}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=16, **sizes, **more)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    two_ranks.run(load_with_auto, tmp_path)
