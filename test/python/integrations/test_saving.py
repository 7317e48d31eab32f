"""`save_pretrained` holds little of a planned model whole, and fails on all ranks or on none."""

import contextlib
import copy
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir.integrations.transformers import saving, weight_files
from hugging_face import small
from ranks import mesh_of, on


def planned(name="llama", **changes):
    reference = small(name, **changes)
    model = copy.deepcopy(reference)
    return dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model)), reference


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def peak_bytes_of(function):
    """The most that PyTorch's allocator holds during the call, beyond what it did before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate((each.nbytes() for each in events), initial=0))


@pytest.mark.parametrize(("name", "shard_size"), [("qwen3", "50GB"), ("mixtral", "200KB")])
@on("two_ranks")
def test_a_rank_holds_about_one_tensor_and_writes_what_one_device_does(name, shard_size, tmp_path):
    model, reference = planned(name, num_hidden_layers=6, intermediate_size=256)
    sizes = [each.nbytes for each in reference.parameters()]
    peak = peak_bytes_of(
        lambda: model.save_pretrained(tmp_path / "ours", max_shard_size=shard_size)
    )
    # The writer has the whole tensor, a shard as it arrives, and a part of it in the file's order.
    assert peak <= (2 if dist.get_rank() == 0 else 0.5) * max(sizes) < sum(sizes) / 4
    if dist.get_rank() == 0:
        assert peak >= max(sizes)
        reference.save_pretrained(tmp_path / "theirs", max_shard_size=shard_size)
        ours, theirs = (tensors_in(tmp_path / side) for side in ("ours", "theirs"))
        assert_close(ours, theirs, rtol=0, atol=0)
        assert (tmp_path / "ours/model.safetensors").exists() == (shard_size == "50GB")
        loaded = type(model).from_pretrained(tmp_path / "ours")
        assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def failing_at(count, owner, name):
    """Makes the call of that number of `owner.name` raise."""
    original, calls = getattr(owner, name), itertools.count(1)

    def call(*args, **kwargs):
        if next(calls) == count:
            raise OSError("no space left")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, call)


@pytest.mark.parametrize("culprit", [0, 1])
@on("two_ranks")
def test_a_failure_is_an_error_everywhere_and_keeps_the_old_checkpoint(culprit, tmp_path):
    model, _ = planned()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    before = files_in(tmp_path)
    dist.barrier()  # Or the writer could begin the next save while the other rank still looks.
    with torch.no_grad():
        for each in model.parameters():
            each.add_(1)
    is_culprit = dist.get_rank() == culprit
    where = (weight_files, "values_of") if culprit == 0 else (saving, "_gather")
    with (
        failing_at(12, *where) if is_culprit else contextlib.nullcontext(),
        pytest.raises(OSError if is_culprit else dtm.Error, match="no space left"),
    ):
        model.save_pretrained(tmp_path, max_shard_size="10KB")
    dist.barrier()
    assert files_in(tmp_path) == before
    dist.barrier()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert files_in(tmp_path) != before


@pytest.mark.variation
@on("two_ranks")
def test_a_checkpoint_replaces_all_files_of_the_last_one_and_no_others(tmp_path):
    model, _ = planned()

    def weights_after(**options):
        dist.barrier()
        model.save_pretrained(tmp_path, **options)
        return {file.name for file in tmp_path.glob("model*")}

    variant = weights_after(variant="old", max_shard_size="40KB")
    assert weights_after() - variant == {"model.safetensors"}
    assert "model.safetensors" not in weights_after(max_shard_size="40KB")
    assert weights_after() == {"model.safetensors", *variant}


@pytest.mark.variation
@on("two_ranks")
def test_an_upload_that_fails_leaves_the_files(tmp_path):
    model, _ = planned()
    card = mock.Mock(save=lambda path: Path(path).touch())
    with (
        mock.patch("transformers.modeling_utils.hf_api") as api,
        mock.patch("transformers.modeling_utils.create_and_tag_model_card", return_value=card),
        mock.patch.object(type(model), "_upload_modified_files", side_effect=OSError("offline")),
        pytest.raises((OSError, dtm.Error), match="offline"),
    ):
        model.save_pretrained(tmp_path / "name", push_to_hub=True)
    assert (tmp_path / "name" / "model.safetensors").exists()
    if dist.get_rank() == 0:
        assert api().create_repo.call_args.args == ("name",)


def test_files_hold_any_type_and_shape(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "half": torch.randn(3, 5).bfloat16().T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }
    weight_files.write_safetensors(tensors, tmp_path / "file")
    assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_new_weights_are_kept_if_they_cannot_replace_the_old(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "model.safetensors").write_text("old")
    with pytest.raises(KeyboardInterrupt) as error, weight_files.staged(tmp_path) as stage:
        Path(stage, "model.safetensors").write_text("new")
        monkeypatch.setattr(Path, "replace", interrupt)
    assert Path(stage, "model.safetensors").read_text() == "new"
    assert stage in error.value.__notes__[0]
