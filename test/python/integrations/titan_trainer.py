"""Runs the real trainer of torchtitan 0.3 or 0.5 on CPU ranks, with its debug recipes.

The trainer assumes a GPU, so its device module gets a stand-in, as does an all-to-all that Gloo
lacks. The wheel has no tokenizer and no data, so the config names others. One device, which is the
oracle, gets plain attention, since `varlen_attn` and `flex_attention`'s backward need a GPU.
"""

import contextlib
import dataclasses
import importlib
import itertools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchtitan.trainer
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torchtitan.components.tokenizer import BaseTokenizer

import dtensor_mlir as dtm
from dtensor_mlir._compat.versions import torchtitan_version
from dtensor_mlir.parallelize import region_of

IS_OLD = torchtitan_version() == (0, 3)
if IS_OLD:
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.distributed.activation_checkpoint import FullAC
else:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.activation_remat import FullActivationRematConfig
    from torchtitan.models.common import Linear

TOKENS, STEPS, MICROBATCHES = 32, 4, 2


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class PackedDocuments(BaseDataLoader):
    """The same microbatches in each step, however many ranks share them."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, dp_world_size, **_):
        self._rank, self._ranks, self._done = dp_rank, dp_world_size, 0

    def __iter__(self):
        while True:
            number = self._done + self._rank
            self._done += self._ranks
            tokens = torch.randint(
                20, (TOKENS + 1,), generator=torch.Generator().manual_seed(number)
            )
            # The tokens are from both halves of the vocabulary, and the documents vary in number.
            inputs, labels = tokens[:-1] * 100, tokens[1:] * 100
            positions = torch.arange(TOKENS) % (5 + 3 * (number % 5))
            if IS_OLD:
                yield {"input": inputs[None], "positions": positions[None]}, labels[None]
                continue
            is_padding = torch.arange(TOKENS) >= TOKENS - number % 3
            count = (~is_padding).sum()
            yield TokenizedTrainingMicrobatch(
                input=inputs,
                labels=labels.masked_fill(is_padding, -100),
                positions=positions,
                padding_mask=is_padding,
                loss_token_counts=count,
                routing_token_counts=count[None],
            )

    def state_dict(self):
        return {"done": self._done}

    def load_state_dict(self, state):
        self._done = state["done"]


def _recipe(job, **parallelism):
    name = f"{job.model}_debugmodel"
    if IS_OLD:
        registry = importlib.import_module(f"torchtitan.models.{job.model}.config_registry")
        config = getattr(registry, name)()
        config.parallelism = dataclasses.replace(config.parallelism, **parallelism)
        config.training.disable_cuda_graphs = True
        return config
    recipes = importlib.import_module(f"torchtitan_recipes.tests.models.{job.model}")
    parallelism = ParallelismConfig(**parallelism)
    return getattr(recipes, name)(parallelism=parallelism, attn_backend=job.attention)


def _shorten(config, job, folder):
    """Makes it a few short steps, of which every second is saved. Gives the checkpoints' config."""
    if IS_OLD:
        config.training.seq_len, config.training.local_batch_size = TOKENS, 1
        config.training.global_batch_size = MICROBATCHES
        config.training.mixed_precision_param, config.checkpoint.enable = job.dtype, True
        model, saving = config.model_spec.model, config.checkpoint
    else:
        config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
        config.training.num_tokens_per_train_step = TOKENS * MICROBATCHES
        config.precision.param_dtype, config.checkpointer = job.dtype, CheckpointManager.Config()
        model, saving = config.model, config.checkpointer
        # The CPU has no matmul from bf16 to f32, which torchtitan's own backward would use.
        for _, linear, *_ in model.traverse(Linear.Config):
            if job.dtype == "bfloat16" and (linear is model.lm_head or dist.get_world_size() == 1):
                linear.inplace_wgrad_accum = False
    model.layers = model.layers[-job.layers :]
    saving.interval, saving.last_save_model_only, saving.keep_latest_k = 2, False, 0
    config.training.steps, config.dump_folder, config.debug.seed = STEPS, str(folder), 0
    config.tokenizer, config.dataloader = NoTokenizer.Config(), PackedDocuments.Config()
    return saving


def _uneven_all_to_all(outputs, inputs, group=None):
    sizes = [[each.numel() for each in tensors] for tensors in (outputs, inputs)]
    received, sent = inputs[0].new_empty(sum(sizes[0])), torch.cat([x.flatten() for x in inputs])
    dist.all_to_all_single(received, sent, *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part.view_as(output))


@contextlib.contextmanager
def _on_the_cpu():
    device = mock.Mock(**{"current_device.return_value": 0, "device_count.return_value": 1})
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    device.memory_stats.return_value = {}
    # FSDP needs the very mesh that it was given, and not the equal one of an earlier trainer.
    _clear_sharding_prop_cache()
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            for key, value in {"device_type": "cpu", "device_module": device}.items():
                if name.startswith("torchtitan.") and key in vars(module):
                    stack.enter_context(mock.patch.object(module, key, value))
        stack.enter_context(mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())))
        stack.enter_context(mock.patch.object(dist, "all_to_all", _uneven_all_to_all))
        # Rank 0 would sleep at the end, and Inductor would take long over the masks and the loss.
        stack.enter_context(mock.patch.object(torchtitan.trainer.time, "sleep"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def plain_attention(*qkv, attention_masks=None, attention_metadata=None, **options):
    mask, dtype = attention_masks or attention_metadata, qkv[0].dtype
    q, k, v = (x.transpose(-3, -2) for x in qkv)
    if isinstance(mask, BlockMask):
        visible = create_mask(mask.mask_mod, 1, 1, TOKENS, TOKENS, "cpu")[0]
        return F.scaled_dot_product_attention(q, k, v, visible, **options).transpose(-3, -2)
    documents = [
        F.scaled_dot_product_attention(
            *(x[:, start:end].bfloat16() for x in (q, k, v)), is_causal=True, **options
        )
        for start, end in itertools.pairwise(mask.cu_seq_q.tolist())
    ]
    return torch.cat(documents, 1).transpose(0, 1).to(dtype)


def _reports(module, path=""):
    """The reports of the outermost compiled modules, by path."""
    for name, child in module.named_children():
        if (region := region_of(child)) and region.report:
            yield _plain(path + name), region.report
        else:
            yield from _reports(child, f"{path}{name}.")


def _plain(path):
    return path.replace("._checkpoint_wrapped_module", "")


def _train(config):
    """Trains as `python -m torchtitan.train` does."""
    run = SimpleNamespace(losses=[], norms=[], gradients={})

    def log(step, loss, largest_loss, norm, *_, **__):
        if not run.losses:
            for name, parameter in model.named_parameters():
                run.gradients[_plain(name)] = parameter.grad.full_tensor().clone()
        run.losses.append(float(loss))
        run.norms.append(float(norm))

    with _on_the_cpu():
        trainer = config.build()
        (model,) = (trainer if IS_OLD else trainer.engine).model_parts
        for module in model.modules():
            if isinstance(module, FSDPModule):
                # Gloo cannot scale what it reduces.
                module.set_force_sum_reduction_for_comms(True)
            if dist.get_world_size() == 1 and type(module).__name__.startswith(("Flex", "Varlen")):
                module.forward = plain_attention
        setattr(trainer.metrics_processor, "log" if IS_OLD else "log_async", log)
        try:
            trainer.train()
        finally:
            trainer.close()
    run.biases = {_plain(name): b for name, b in model.named_buffers() if "expert_bias" in name}
    run.compiled = {
        path: (report.compilations, report.fallbacks, report.eager_modules)
        for path, report in _reports(model)
    }
    return run


def save_initial_weights(job, folder):
    """On one rank: makes torchtitan's seed checkpoint, from which every run of `job` starts."""
    saving = _shorten(config := _recipe(job), job, folder)
    (saving if IS_OLD else config).create_seed_checkpoint = True
    with _on_the_cpu():
        trainer = config.build()
        if IS_OLD:
            trainer.checkpointer.save(0, last_step=True)
        else:
            trainer.engine.save_checkpoint(last_step=True)
        trainer.close()


def train(job, start, folder, configure=dtm.configure_torchtitan, recompute=False, **parallelism):
    """Trains from the checkpoint `start`, and on one rank without us.

    Returns each step's loss and gradient norm, the first step's gradients, the experts' last
    biases, and what was compiled.
    """
    config = _recipe(job, **parallelism)
    if recompute and IS_OLD:
        config.activation_checkpoint = FullAC.Config()
    elif recompute:
        config.activation_remat = FullActivationRematConfig()
    config = configure(config) if dist.get_world_size() > 1 else config
    saving = _shorten(config, job, folder)
    saving.initial_load_path, saving.initial_load_model_only = str(start), start.name == "step-0"
    return _train(config)
