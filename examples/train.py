"""Teaches a small Llama to count, on all ranks. Run again, it goes on from its checkpoint.

torchrun --standalone --nproc-per-node=2 examples/train.py --steps=20 --checkpoint=build/llama
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

import dtensor_mlir as dtm

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 32}


def train(mesh: DeviceMesh, checkpoint: Path, steps: int) -> list[float]:
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, num_hidden_layers=2, use_cache=False)
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    dtm.parallelize_module(model, mesh, dtm.transformers_plan(model))  # The rest is plain PyTorch.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    step, losses = 0, []
    if (checkpoint / ".metadata").exists():
        load(saved := state(step), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        step = saved["step"]

    while step < steps:
        # All ranks of a tensor-parallel mesh get the same batch.
        starts = torch.randint(32, (8, 1), generator=torch.Generator().manual_seed(step))
        tokens = (starts + torch.arange(16)) % 32
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")

    save(state(step), checkpoint_id=checkpoint)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, required=True)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(init_device_mesh("cpu", (dist.get_world_size(),)), options.checkpoint, options.steps)
    dist.destroy_process_group()
