"""`python -m dtensor_mlir` on a Hugging Face config, and what it does with its output."""

import json
from pathlib import Path

import peft
import pytest
import torch

from command_line import (  # noqa: F401
    assert_results,
    command,
    empty_folder,
    export,
    refusal,
    run_graph,
)
from dtensor_mlir import _cli
from hugging_face import MODELS, VOCABULARY, small

pytestmark = pytest.mark.no_gpu


def save_config(name, **changes):
    model = small(name)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("config")
    file = Path("config/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return model


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "llama")) for name in MODELS]
)
def test_a_config_gives_the_graph_of_its_model_with_its_own_plan(name):
    model, tokens = save_config(name), torch.randint(VOCABULARY, (2, 5))
    text = export("config --mesh tp=2 --batch 2 --length 5")
    assert "[shard(0)]" in text
    assert f"dtensor.range = array<i64: 0, {VOCABULARY}>" in text
    results = run_graph(input_ids=tokens, **model.state_dict())
    assert_results(results, {"logits": model(tokens).logits})


def test_a_checkpoint_and_tokens_are_all_that_a_run_needs():
    """It has no `inv_freq`, and one of the two paths of the tied weight."""
    rope = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
    changes = {"num_hidden_layers": 1, "initializer_range": 0.2, "rope_parameters": rope}
    model = small("llama", tie_word_embeddings=True, **changes)
    model.save_pretrained("llama")
    tokens = torch.randint(VOCABULARY, (1, 7))
    export("llama --mesh dp=2,tp=2 --length 7")
    results = run_graph("--input=llama/model.safetensors", input_ids=tokens)
    assert_results(results, {"logits": model(tokens).logits})


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_batch_and_the_length_may_be_symbolic(name):
    model, tokens = save_config(name), torch.randint(VOCABULARY, (3, 9))
    export("config --mesh tp=2 --batch 2 --length 5 --symbolic batch --symbolic length")
    results = run_graph(input_ids=tokens, **model.state_dict())
    assert_results(results, {"logits": model(tokens).logits})


def test_flags_choose_the_plan_the_type_the_backward_and_the_format(capsysbinary):
    model = save_config("gpt2", n_layer=1)
    line = "export config/config.json --mesh x=4 --length 3 --dtype bfloat16 --backward --bytecode"
    assert command(line, {"transformer.h.*.mlp.c_fc": "colwise"}) == 0
    Path("joint.mlirbc").write_bytes(capsysbinary.readouterr().out)
    assert Path("joint.mlirbc").read_bytes().startswith(b"ML\xefR")
    text = export("joint.mlirbc --mesh tp=2")
    assert text.count("dtensor.boundary") == 1
    assert "#dtensor.mesh<tp = 2>" in text
    assert f"tensor<1x3x{VOCABULARY}xbf16>" in text
    layer = list(model.transformer.h[1].parameters())
    assert text.count("dtensor.gradient_of") == len(list(model.parameters())) - len(layer)


def test_a_models_own_code_is_never_run(capsys):
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    save_config("llama", auto_map=own, model_type="own")
    Path("config/own.py").write_text("raise SystemExit('it ran')")
    assert "needs code of its own" in refusal(capsys, "config --mesh tp=2")
    save_config("llama", auto_map=own, attn_implementation="someone/kernel")
    assert "compute.attention" in export("config --mesh tp=2 --length 2")


def test_bad_requests_are_errors_that_lose_nothing(capsys):
    save_config("gpt2", n_layer=1)
    assert "has 16 positions" in refusal(capsys, "config --mesh tp=2")
    assert "call one axis 'tp'" in refusal(capsys, "config --mesh x=2,y=2 --length 2")
    assert "cannot build a Hugging Face model from '.'" in refusal(capsys, ". --mesh tp=2")
    assert command("export config --mesh tp=2 --length 2 -o plan.json", {}) == 1
    assert Path("plan.json").read_text() == "{}"
    for mesh in ("2", "tp=0", "tp=2,tp=2", "tp=2,"):
        with pytest.raises(SystemExit, match="2"):
            command(f"export config --mesh {mesh}")


def test_explain_reports_on_a_config_and_on_its_graph_under_another_mesh(capsys):
    save_config("llama", num_hidden_layers=1)
    assert command("explain config --mesh tp=2 --length 4 --html page.html") == 0
    report = capsys.readouterr().out
    assert "all_reduce" in report and "mlp.down_proj" in report
    assert "down_proj" in Path("page.html").read_text()
    export("config --mesh tp=8 --length 4")
    Path("my plan.json").write_text('{"lm_head": "colwise"}')
    assert _cli.main(["export", "graph.mlir", "--plan", "my plan.json"]) == 0
    assert capsys.readouterr().out.count("dtensor.boundary") == 1
    assert command("explain graph.mlir --mesh tp=2") == 0
    assert capsys.readouterr().out.count("all_reduce") == report.count("all_reduce")


def test_explain_says_that_heads_do_not_divide(capsys, monkeypatch):
    heads = {"num_attention_heads": 9, "num_key_value_heads": 9, "head_dim": 4, "hidden_size": 36}
    save_config("llama", num_hidden_layers=1, **heads)
    assert command("explain config --mesh tp=2 --length 4") == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "q_proj.weight', whose shards would cut through heads" in report
    monkeypatch.setenv("DTENSOR_MLIR_DISABLE", "reshard-weights")
    assert command("explain config --mesh tp=2 --length 4") == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "9 heads (or blocks) of 4 do not divide among 2 ranks" in report


def test_a_file_is_told_by_its_content_and_not_by_its_name(capsys):
    save_config("gpt2", n_layer=1)
    Path("config/config.json").rename("settings.txt")
    text = export("settings.txt --mesh tp=2 --length 2")
    assert command("export graph.mlir --bytecode -o graph.pt2") == 0
    for name in "graph.MLIR", "graph.json":
        Path(name).write_text(text)
    for name in "graph.MLIR", "graph.json", "graph.pt2":
        assert "#dtensor.mesh<tp = 4>" in export(f"{name} --mesh tp=4")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "relu.pt2")
    Path("relu.pt2").rename("relu.mlir")
    assert "a saved program has no plan" in refusal(capsys, "relu.mlir --mesh tp=2")


@pytest.mark.parametrize("text", ["", "// a comment", "module { func.func private @f() }"])
def test_a_file_with_no_graph_is_an_error(capsys, text):
    Path("empty.mlir").write_text(text)
    assert "'empty.mlir' holds no graph" in refusal(capsys, "empty.mlir")


def test_longrope_chooses_its_frequencies_by_the_length(capsys):
    half = small("llama").config.head_dim // 2
    rope = {"rope_type": "longrope", "rope_theta": 50.0, "original_max_position_embeddings": 4}
    rope |= {"factor": 2.0, "short_factor": [1.0] * half, "long_factor": [5.0] * half}
    model = small("llama", num_hidden_layers=1, initializer_range=0.2, rope_parameters=rope)
    model.save_pretrained("llama")
    assert command("explain llama --mesh tp=2 --length 7") == 0
    assert "all_reduce" in capsys.readouterr().out
    export("llama --mesh tp=2 --length 7 --symbolic length")
    for length in 7, 3:
        tokens = torch.randint(VOCABULARY, (1, length))
        results = run_graph("--input=llama/model.safetensors", input_ids=tokens)
        assert_results(results, {"logits": model(tokens).logits})


@pytest.mark.variation
def test_an_adapter_gives_the_graph_of_its_base_model_with_the_adapter_laid_out():
    save_config("llama")
    adapter = peft.LoraConfig(target_modules=["q_proj"], base_model_name_or_path="config")
    adapter.save_pretrained("adapter")
    text = export("adapter --mesh tp=2 --length 5 --backward")
    assert 'q_proj.lora_B.default" parameters {"weight" = [shard(0)]}' in text
    assert text.count("dtensor.gradient_of") == 4
