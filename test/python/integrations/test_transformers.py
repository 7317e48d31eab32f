"""Hugging Face models, unmodified, under their own plans."""

import collections
import copy

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._compat.huggingface import with_current_styles
from dtensor_mlir._compat.versions import transformers_version
from dtensor_mlir._core.layouts import Mesh, spell
from dtensor_mlir._plans import matching
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

pytestmark = pytest.mark.gpu_first


def spread(reference, changes=None, **options):
    model = copy.deepcopy(reference)
    plan = dtm.transformers_plan(model, **options) | (changes or {})
    return dtm.parallelize_module(model, mesh_of(tp=2), plan)


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert ours.grad.placements == ours.placements
        assert_close(
            ours.grad.full_tensor(), theirs.grad, msg=lambda why, name=name: f"{name} {why}"
        )


def assert_same_step(model, reference, **inputs):
    """Gives the numbers of all-reduces in each phase, and of the other collectives."""
    tokens = torch.randint(VOCABULARY, (2, 7))
    padding = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    inputs |= {"attention_mask": padding, "labels": tokens.masked_fill(padding == 0, -100)}
    actual, expected = model(tokens, **inputs), reference(tokens, **inputs)
    assert_close((actual.loss, actual.logits), (expected.loss, expected.logits))
    (actual.loss + expected.loss).backward()
    assert_same_gradients(model, reference)
    report = dtm.explain(model)
    assert report.fallbacks == []
    return collections.Counter(
        c.phase if c.kind == "all_reduce" else f"{c.kind} of {c.module}" for c in report.collectives
    )


def randomized(model):
    """Biases start at 0 and norms at 1, which would hide a wrong shard of one."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.1)
    return model


# Forward, each attention and each MLP ends in an all-reduce, and so does the embedding. Backward,
# they and the head begin with one. Logits are gathered, as the plans say.
@pytest.mark.parametrize(
    "name, forward, backward",
    [
        ("llama", 5, 5),
        ("gpt2", 3, 3),
        ("bert", 3, 3),
        # The gradients of the norms that heads share join the next one's bucket.
        ("qwen3", 3, 3),
        # The gradients of the router's weights take one more.
        pytest.param("mixtral", 3, 4, marks=pytest.mark.variation),
        ("qwen3_moe", 3, 4),
        # Each attention's backward has two: for its compressed keys and for its queries.
        # Before transformers 5.26, the experts index their rows after weighting them, and their
        # all-reduce then does not share a bucket with the shared expert's.
        ("deepseek_v3", 5 if transformers_version() >= (5, 26) else 6, 4 + 2 * 2),
    ],
)
@on("two_ranks")
def test_a_model_has_the_single_device_loss_and_gradients(name, forward, backward):
    layers = 2 if name in ("llama", "deepseek_v3") else 1
    reference = randomized(
        small(name, **{"n_layer" if name == "gpt2" else "num_hidden_layers": layers})
    )
    model = spread(reference)
    head = "cls.predictions.decoder" if name == "bert" else "lm_head"
    expected = {"forward": forward, "backward": backward, f"all_gather of {head}": 1}
    counts = assert_same_step(model, reference)
    assert counts == expected, counts


@on("two_ranks")
def test_experts_may_be_split_inside_and_the_routers_loss_counts():
    reference = randomized(small("mixtral"))
    experts = "model.layers.*.mlp.experts"
    inside = {f"{experts}.gate_up_proj": "packed_colwise", f"{experts}.down_proj": "rowwise"}
    model = spread(reference, {**inside, experts: "moe_tp_experts"}, expert_parallel=False)
    assert model.model.layers[0].mlp.experts.gate_up_proj.to_local().shape == (3, 12, 32)
    counts = assert_same_step(model, reference, output_router_logits=True)
    assert counts == {"forward": 3, "backward": 4, "all_gather of lm_head": 1}


@on("two_ranks")
def test_attention_weights_have_all_heads():
    reference = randomized(small("llama", num_hidden_layers=1, attn_implementation="eager"))
    model, tokens = spread(reference, {"lm_head": "colwise"}), torch.randint(VOCABULARY, (2, 7))
    actual, expected = (each(tokens, output_attentions=True) for each in (model, reference))
    assert_close(actual.attentions, expected.attentions)
    # A shard that the plan asks for stays one.
    assert actual.logits.shape[-1] < VOCABULARY
    for each in (actual, expected):
        each.attentions[0].square().sum().backward()
    ours, theirs = (each.model.layers[0].self_attn.q_proj.weight for each in (model, reference))
    assert_close(ours.grad.full_tensor(), theirs.grad)
    with torch.no_grad():
        *_, weights = model.model(tokens, output_attentions=True, return_dict=False)
    assert_close(weights, expected.attentions)


@on("two_ranks")
def test_gpt2_with_cross_attention():
    reference = randomized(small("gpt2", n_layer=1, add_cross_attention=True))
    counts = assert_same_step(
        spread(reference), reference, encoder_hidden_states=torch.randn(2, 3, 32)
    )
    assert counts == {"forward": 4, "backward": 4, "all_gather of lm_head": 1}


@on("two_ranks")
def test_a_stock_plan_places_what_it_should_and_refuses_a_second_time():
    model = spread(small("deepseek_v3"))
    attention, mlp = model.model.layers[1].self_attn, model.model.layers[1].mlp
    assert attention.q_a_layernorm.weight.placements == (Replicate(),)
    assert attention.kv_a_proj_with_mqa.weight.placements == (Replicate(),)
    assert mlp.experts.down_proj.placements == attention.kv_b_proj.weight.placements == (Shard(0),)
    with pytest.raises(dtm.Error, match="DeepseekV3ForCausalLM is already sharded"):
        dtm.transformers_plan(model)


def test_what_lies_between_split_layers_is_under_no_parallel():
    def unsplit(model):
        plan = dtm.transformers_plan(model).items()
        return {key.split(".")[-1] for key, style in plan if isinstance(style, dtm.NoParallel)}

    latent = {"kv_a_proj_with_mqa", "kv_a_layernorm"}
    assert unsplit(small("deepseek_v3")) == latent | {"q_a_proj", "q_a_layernorm"}
    assert unsplit(small("deepseek_v3", q_lora_rank=None).model) == latent
    assert unsplit(small("qwen3")) == {"q_norm", "k_norm"}


def test_our_plans_cover_nested_models():
    encoder, decoder = small("bert").bert, small("gpt2", add_cross_attention=True)
    plan = dtm.transformers_plan(transformers.EncoderDecoderModel(None, encoder, decoder))
    for path, part in ("encoder", encoder), ("decoder", decoder):
        assert {f"{path}.{key}" for key in dtm.transformers_plan(part)} <= plan.keys()


def test_a_model_with_no_plan_is_refused():
    with torch.device("meta"):
        model = transformers.DistilBertModel(transformers.DistilBertConfig(n_layers=1))
    with pytest.raises(dtm.Error, match="DistilBertModel has no tensor-parallel plan"):
        dtm.transformers_plan(model)
    with pytest.raises(dtm.Error, match="PreTrainedModel, not a Linear"):
        dtm.transformers_plan(nn.Linear(2, 2))


def placed(model, plan):
    rules = matching.resolve(model, plan, Mesh.of({"tp": 2}))
    return {name: spell(layout) for _, rule in rules for name, layout in rule.parameters.items()}


def test_every_name_of_the_installed_transformers_is_a_style():
    from transformers.integrations import ALL_PARALLEL_STYLES

    names = with_current_styles({name: name for name in ALL_PARALLEL_STYLES}).values()
    layouts = {name: placed(nn.Linear(4, 6), name) for name in (*names, "unit_rowwise")}
    assert layouts["packed_colwise"] == dict.fromkeys(["weight", "bias"], "[shard(0, outer = 2)]")
    assert layouts["packed_rowwise"] == {"weight": "[shard(1, outer = 2)]", "bias": "[replicate]"}
    assert layouts["unit_rowwise"] == {"weight": "[shard(1)]", "bias": "[replicate]"}
    assert placed(nn.Embedding(4, 6), "embedding_colwise") == {"weight": "[shard(1)]"}


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 6)
        self.gate_up, self.down, self.out = nn.Linear(6, 10), nn.Linear(5, 6), nn.Linear(6, 3)
        self.scale = nn.Parameter(torch.randn(5))

    def forward(self, tokens):
        gate, up = self.gate_up(self.embed(tokens)).chunk(2, -1)
        x = self.out(self.down(gate.sigmoid() * up * self.scale))
        return x.square().mean()


@on("two_ranks")
def test_names_work_in_any_plan_and_for_parameters():
    reference, tokens = Mixer(), torch.randint(9, (2, 4))
    plan = {
        "embed": "embedding_colwise",
        "gate_up": "packed_colwise",
        "scale": "colwise",
        "down": "rowwise",
        "out": "rowwise_split_input",
    }
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), plan)
    actual, expected = model(tokens), reference(tokens)
    assert_close(actual, expected)
    kinds = [collective.kind for collective in dtm.explain(model).collectives]
    assert kinds == ["all_gather", "reduce_scatter", "all_reduce"]
    (actual + expected).backward()
    assert_same_gradients(model, reference)
    assert model.scale.placements == (Shard(0),)


class Homemade(ParallelStyle):
    def _apply(self, module, mesh):
        return module


@pytest.mark.parametrize(
    "plan, message",
    [
        ({"down": "rowise"}, r"'rowise' is not the name of a style.*dtm\.Boundary\(.*rowwise"),
        ({"down": Homemade()}, r"Homemade.* is not a style that can be compiled.*dtm\.Boundary\("),
        ({"scale": dtm.ColwiseParallel()}, r"'scale' is a parameter.*dtm\.Boundary\("),
        ({"down": "packed_rowwise"}, "5 is not a multiple of 2"),
    ],
)
def test_a_style_that_cannot_be_read_is_an_error(plan, message):
    with pytest.raises(dtm.Error, match=message):
        placed(Mixer(), plan)
