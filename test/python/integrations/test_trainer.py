"""transformers' Trainer, TRL's SFTTrainer and Accelerate, against the same script on one device."""

import copy
import re
import subprocess
import sys
from unittest import mock

import accelerate
import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import dtensor_mlir as dtm
from accelerating import as_one_device, as_under_torchrun
from hugging_face import VOCABULARY, small
from launching import ROOT, torchrun
from networks import PLAN, mlp
from ranks import mesh_of, on
from spreading import assert_matches

pytestmark = pytest.mark.cpu_only
long, variation = pytest.mark.long, pytest.mark.variation


def rows(count):
    """Rows differ in how many labels they have, so that a wrong count of tokens shows."""
    tokens = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(count))
    labels = tokens.masked_fill(torch.arange(6) < torch.arange(count)[:, None] % 4, -100)
    return [
        {"input_ids": each, "labels": label} for each, label in zip(tokens, labels, strict=True)
    ]


def planned(model, mesh=None):
    model = copy.deepcopy(model)
    return dtm.parallelize_module(model, mesh or mesh_of(tp=2), dtm.transformers_plan(model))


def with_lora(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


def options(folder, batch=2, **changes):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "max_steps": 4,
        "logging_steps": 1,
        "save_steps": 2,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.5,
    } | changes


def trainer_of(model, folder, data=None, **changes):
    def sum_of_labels(results):
        return {"rows": len(results.label_ids), "sum": int(results.label_ids.sum())}

    arguments = transformers.TrainingArguments(**options(folder, **changes))
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=rows(32) if data is None else data,
        eval_dataset=rows(5),
        compute_metrics=sum_of_labels,
    )


def history(trainer):
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([[each["loss"], each["grad_norm"]] for each in steps])


def own_folder(tmp_path):
    return tmp_path / f"alone{dist.get_rank()}"


def train_alone(model, folder, **changes):
    with as_one_device():
        trainer = trainer_of(model, folder, **changes)
        trainer.evaluate()
        trainer.train()
        return history(trainer), trainer.evaluate()


def assert_same_parameters(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.full_tensor(), theirs, rtol=1e-3, atol=1e-5)


def assert_trains_and_resumes(make, reference, tmp_path, replicas=1, **changes):
    """`make` gives the planned twin of `reference`."""
    models = make(), make()
    expected, metrics = train_alone(reference, own_folder(tmp_path), batch=2 * replicas, **changes)
    assert expected[:, 1].max() > 0.5 or not next(reference.parameters()).requires_grad
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        with as_under_torchrun():
            trainer = trainer_of(model, tmp_path, **changes)
            trainer.evaluate()  # This leaves FSDP's root with gathered parameters.
            trainer.train(checkpoint)
            assert_close(history(trainer), expected, rtol=1e-3, atol=1e-4)
            assert_same_parameters(model, reference)
            ours = trainer.evaluate()
        assert (ours["eval_rows"], ours["eval_sum"]) == (5, metrics["eval_sum"])
        assert not dtm.explain(model).eager_modules
        if replicas == 1:  # With more, the loss is a mean over other batches.
            assert ours["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-4)


@variation
@on("two_ranks")
def test_trainer_accumulates_clips_evaluates_saves_and_resumes(tmp_path):
    reference = small("llama", num_hidden_layers=1)
    assert_trains_and_resumes(lambda: planned(reference), reference, tmp_path)
    saved = type(reference).from_pretrained(tmp_path / "checkpoint-4")
    assert_close(saved.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)


@long
@pytest.mark.parametrize("use_reentrant", [False, True])
@on("two_ranks")
def test_so_it_does_with_lora_and_gradient_checkpointing(use_reentrant, tmp_path):
    base = small("llama")
    assert_trains_and_resumes(
        lambda: with_lora(planned(base)),
        with_lora(copy.deepcopy(base)),
        tmp_path,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": use_reentrant},
    )


@long
@pytest.mark.parametrize("fsdp", [False, True], ids=["replicas", "fsdp"])
@on("four_ranks")
def test_so_it_does_beside_data_parallelism(fsdp, tmp_path):
    reference, mesh = small("llama", num_hidden_layers=1), mesh_of(dp=2, tp=2)

    def make():
        model = planned(reference, mesh["tp"])
        for module in (*model.model.layers, model) if fsdp else ():
            fully_shard(module, mesh=mesh["dp"])
        return model

    assert_trains_and_resumes(make, reference, tmp_path, replicas=2)


@long
@on("two_ranks")
def test_a_checkpoint_of_one_device_resumes_on_a_mesh(tmp_path):
    reference = small("llama", num_hidden_layers=1)
    model = planned(reference)
    expected, _ = train_alone(reference, own_folder(tmp_path))
    with as_under_torchrun():
        trainer = trainer_of(model, tmp_path)
        trainer.train(str(own_folder(tmp_path) / "checkpoint-2"))
    assert_close(history(trainer), expected, rtol=1e-3, atol=1e-4)
    assert_same_parameters(model, reference)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(32))


@long
@pytest.mark.parametrize(
    "changes",
    [{"data": Stream()}, {"bf16": True}, {"average_tokens_across_devices": False}],
    ids=["stream", "bf16", "own_tokens"],
)
@on("two_ranks")
def test_other_settings_of_trainer_follow_one_device(changes, tmp_path):
    reference = small("llama", num_hidden_layers=1)
    model = planned(reference)
    expected, _ = train_alone(reference, own_folder(tmp_path), **changes)
    with as_under_torchrun():
        trainer = trainer_of(model, tmp_path, **changes)
        trainer.train()
    assert_close(history(trainer), expected, rtol=0.02 if "bf16" in changes else 1e-3, atol=1e-4)
    assert not dtm.explain(model).eager_modules


@long
@on("two_ranks")
def test_sft_trainer_adds_lora_and_follows_one_device(tmp_path):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(each): each for each in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )
    lengths = [3 + index % 4 for index in range(32)]
    tokens = [row["input_ids"][:n].tolist() for row, n in zip(rows(32), lengths, strict=True)]

    def train(model, folder):
        torch.manual_seed(1)
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**options(folder, bf16=False)),
            train_dataset=datasets.Dataset.from_dict({"input_ids": tokens}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
        )
        trainer.train()
        return history(trainer), trainer.state.log_history[-2]["num_tokens"]

    reference = small("llama")
    model = planned(reference)
    folder = own_folder(tmp_path)
    with as_one_device():
        expected = train(reference, folder)
    with as_under_torchrun():
        assert_close(train(model, tmp_path), expected, rtol=1e-3, atol=1e-4)


def accelerated(model):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    data = torch.randn(12, model[0].in_features, generator=torch.Generator().manual_seed(1))
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return accelerator, *accelerator.prepare(loader, model, optimizer, schedule)


def run_epoch(accelerator, loader, model, optimizer, schedule):
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        seen.append(accelerator.gather_for_metrics(batch))
        assert len(accelerator.gather_for_metrics(batch.tolist())) == len(batch)
    return torch.cat(seen)


@on("two_ranks")
def test_accelerate_shuffles_schedules_saves_and_resumes_as_on_one_device(tmp_path):
    reference, rank = mlp(), dist.get_rank()
    models = [dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), PLAN) for _ in "ab"]
    with as_one_device():
        alone = accelerated(reference)
        torch.manual_seed(0)
        expected = [run_epoch(*alone) for _ in range(2)]
    with as_under_torchrun():
        first = accelerated(models[0])
        torch.manual_seed(rank)
        assert_close(run_epoch(*first), expected[0])
        first[0].save_state(tmp_path)
        first[0].wait_for_everyone()
    with as_under_torchrun():
        second = accelerated(models[1])
        second[0].load_state(tmp_path)
        assert_close(run_epoch(*second), expected[1])
    for ours, theirs in zip(models[1].parameters(), reference.parameters(), strict=True):
        assert_matches(ours.detach(), theirs.detach())


@variation
@on("two_ranks")
def test_another_accelerator_saves_its_dtensors_in_its_own_format(tmp_path):
    def save(model, folder):
        accelerator = accelerate.Accelerator(cpu=True)
        if model is not None:
            accelerator.prepare(model)
        weight = torch.nn.Parameter(distribute_tensor(torch.ones(4), mesh_of(tp=2), [Shard(0)]))
        optimizer = accelerator.prepare(torch.optim.Adam([weight]))
        weight.grad = weight.detach().clone()
        optimizer.step()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return accelerator

    with as_under_torchrun():
        _alive = save(dtm.parallelize_module(mlp(), mesh_of(tp=2), PLAN), tmp_path / "ours")
        save(None, tmp_path / "other")
    assert (tmp_path / "ours/optimizer_shards_0").exists()
    assert (tmp_path / "other/optimizer.bin").exists()
    assert not (tmp_path / "other/optimizer_shards_0").exists()


@variation
@on("two_ranks")
def test_saving_with_push_to_hub_uploads_the_whole_model_once(tmp_path):
    reference, uploaded = small("llama", num_hidden_layers=1), []

    def upload(*_, folder_path, **__):
        uploaded.append(safetensors.torch.load_file(f"{folder_path}/model.safetensors"))

    hub = {"create_repo": mock.Mock(return_value=mock.Mock(repo_id="a/b")), "upload_folder": upload}
    with (
        as_under_torchrun(),
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        mock.patch.multiple(huggingface_hub.HfApi, **hub),
    ):
        trainer = trainer_of(planned(reference), tmp_path, push_to_hub=True)
        with mock.patch.object(trainer, "create_model_card"):
            trainer.save_model()
    assert_close(uploaded, [] if dist.get_rank() else [dict(reference.state_dict())])


@on("two_ranks")
def test_save_model_writes_any_module_and_fails_on_all_ranks(tmp_path):
    reference = mlp()
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), PLAN)
    (blocked := tmp_path / "file").touch()
    with as_under_torchrun():
        trainer_of(model, tmp_path).save_model()
        assert_close(load_file(tmp_path / "model.safetensors"), reference.state_dict())
        # The first rank fails before it calls `save_pretrained`, in which the other one waits.
        with pytest.raises((OSError, dtm.Error), match="Not a directory"):
            trainer_of(planned(small("llama")), tmp_path).save_model(blocked / "below")


@on("two_ranks")
def test_a_loader_that_was_prepared_before_the_model_is_an_error():
    model = dtm.parallelize_module(mlp(), mesh_of(tp=2), PLAN)
    with as_under_torchrun():
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(torch.utils.data.DataLoader(range(4)))
        with pytest.raises(dtm.Error, match="prepare the model first"):
            accelerator.prepare(model)


@pytest.mark.example
def test_the_example_follows_its_twin_for_one_device(tmp_path):
    def losses(output):
        return [float(each) for each in re.findall(r"'loss': '?([\d.]+)", output)]

    lines = (ROOT / "examples/finetune.py").read_text().splitlines(keepends=True)
    twin = [line for line in lines if not line.endswith("# parallel\n")]
    assert len(lines) - len(twin) == 3
    (tmp_path / "twin.py").write_text("".join(twin))
    small_size = "--layers=2", "--steps=6"
    alone = [sys.executable, tmp_path / "twin.py", *small_size, f"--output={tmp_path / 'alone'}"]
    expected = losses(subprocess.check_output(alone, text=True))
    ours = losses(torchrun("examples/finetune.py", *small_size, f"--output={tmp_path / 'ours'}"))
    assert len(expected) == 6 and expected[-1] < expected[0]
    assert ours == pytest.approx(expected, rel=2e-3)
    assert (tmp_path / "ours/adapter_model.safetensors").exists()
