"""Heads that do not divide among the ranks, and fewer key heads than ranks."""

import copy
import itertools

import pytest
import torch
import transformers
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._explain.facts import Facts, Graph
from hugging_face import VOCABULARY, small
from ranks import mesh_of
from spreading import assert_matches

long = pytest.mark.long


def heads(queries, keys, **more):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": 8, **more}


# The family, its sizes, and the ranks.
SMALL = {
    "9 and 3 on 2": ("llama", heads(9, 3, hidden_size=36), 2),
    "9 and 3 on 4": ("llama", heads(9, 3, hidden_size=36, attention_bias=True), 4),
    "14 and 2 on 4": ("llama", heads(14, 2, hidden_size=28, attention_bias=True), 4),
    "8 and 4 on 3": ("llama", heads(8, 4), 3),
    "normed 4 and 1 on 2": ("qwen3", heads(4, 1, attention_bias=True), 2),
    "normed 8 and 2 on 4": ("qwen3", heads(8, 2), 4),
    "3 and 1 on 2": ("gemma", heads(3, 1), 2),
    "fused 3 on 2": ("gpt2", {"n_head": 3, "n_embd": 24}, 2),
    "fused 6 on 4": ("gpt2", {"n_head": 6, "n_embd": 36}, 4),
}


def cases(*quick):
    return [
        pytest.param(name, marks=pytest.mark.variation if name in quick else long) for name in SMALL
    ]


def planned(case):
    family, sizes, ranks = SMALL[case]
    reference = small(family, initializer_range=0.3, **sizes)
    reference.generation_config.eos_token_id = None
    for name, parameter in reference.named_parameters():
        if name.endswith("bias") or "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.0)
    model = copy.deepcopy(reference)
    return dtm.parallelize_module(model, mesh_of(tp=ranks), dtm.transformers_plan(model)), reference


def is_for_weights(collective):
    return collective.reason.startswith(("the weight", "the gradient of"))


def find_moved_activations(collectives):
    """The collectives of activations, but for those that complete a sum."""
    return [
        each
        for each in collectives
        if not is_for_weights(each)
        and (each.kind in ("all_to_all", "permute") or "cannot take shard" in each.reason)
    ]


def train(case):
    model, reference = planned(case)
    tokens = torch.randint(VOCABULARY, (8, 16))
    losses = [each(tokens, labels=tokens, use_cache=False).loss for each in (model, reference)]
    for loss in losses:
        loss.backward()
    assert_matches(*losses)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert ours.grad.placements == ours.placements
        assert_matches(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)
    collectives = dtm.explain(model).collectives
    assert any(each.reason.startswith("the weight") for each in collectives)
    assert not find_moved_activations(collectives)


@pytest.mark.also_on_double
@pytest.mark.parametrize("case", cases("normed 4 and 1 on 2"))
def test_training_moves_weights_and_gives_one_devices_gradients(pool_of, on_double, case):
    pool_of(SMALL[case][2], on_double).run(train, case)


def generate(case, cache):
    model, reference = planned(case)
    prompt = torch.randint(VOCABULARY, (2, 5))
    ours, theirs = (
        each.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=5,
            cache_implementation=cache,
            return_dict_in_generate=True,
            output_logits=True,
        )
        for each in (model, reference)
    )
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    report = dtm.explain(model)
    assert report.compilations == 2
    in_layers = [each.kind for each in report.collectives if each.module.count(".") > 2]
    assert in_layers == ["all_reduce"] * 2 * model.config.num_hidden_layers


@pytest.mark.also_on_double
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("case", cases())
def test_decoding_has_only_the_two_all_reduces_of_a_layer(pool_of, on_double, case, cache):
    pool_of(SMALL[case][2], on_double).run(generate, case, cache)


def llama(width, mlp, queries, keys, family=transformers.LlamaConfig, **more):
    sizes = {"num_attention_heads": queries, "num_key_value_heads": keys, **more}
    return lambda **rest: family(hidden_size=width, intermediate_size=mlp, **sizes, **rest)


REAL = {
    "SmolLM2-135M": llama(576, 1536, 9, 3),
    "Qwen2.5-0.5B": llama(896, 4864, 14, 2, transformers.Qwen2Config),
    "Llama-3-8B": llama(4096, 14336, 32, 8),
    "Gemma-2B": llama(2048, 16384, 8, 1, transformers.GemmaConfig, head_dim=256),
    "GPT-2": transformers.GPT2Config,
}


@long
@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *[("SmolLM2-135M", 2), ("SmolLM2-135M", 4), ("Qwen2.5-0.5B", 4), ("Qwen2.5-0.5B", 8)],
        *[("Llama-3-8B", 3), ("Llama-3-8B", 16), ("Gemma-2B", 4), ("GPT-2", 8)],
    ],
)
def test_real_models_move_no_activations_for_their_heads(name, ranks):
    config = REAL[name](num_hidden_layers=4, vocab_size=1024, bos_token_id=0, eos_token_id=0)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    plan = dtm.transformers_plan(model)

    def explain(shape, backward=False, **options):
        tokens = torch.zeros(shape, dtype=torch.long, device="meta")
        with torch.set_grad_enabled(backward):
            graph = dtm.export(
                model, (tokens,), options, mesh={"tp": ranks}, plan=plan, backward=backward
            )
        return Facts.of([Graph(graph.text, ("--target=gpu", "--keep-weights"))]).collectives

    for shape in (1, 1), (1, 1024):
        collectives = explain(shape, use_cache=True)
        assert not find_moved_activations(collectives)
        assert "all_to_all" not in {each.kind for each in collectives}
    collectives = explain((8, 1024), backward=True, use_cache=False)
    assert not find_moved_activations(collectives)
    # The weights move before the first layer, and their gradients after the last.
    order = [is_for_weights(each) for each in collectives]
    assert [key for key, _ in itertools.groupby(order)] == [True, False, True]
    if name != "Gemma-2B":  # Its key weights are too large to gain from a bucket.
        assert sum(each.kind == "all_to_all" for each in collectives) <= 8
