"""Generates text with a pretrained model whose weights and cache are spread over the ranks.

.venv/bin/torchrun --standalone --nproc-per-node=2 examples/generate.py "Why is the sky blue?"
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtensor_mlir as dtm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=40)
parser.add_argument("--check", action="store_true", help="compare with the model on one device")
options = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = dtm.from_pretrained(AutoModelForCausalLM, options.model, mesh, dtype=torch.float32)

for question in options.questions:
    chat = [{"role": "user", "content": question}]
    inputs: Any = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    greedy = {**inputs, "max_new_tokens": options.tokens, "do_sample": False}
    tokens = model.generate(**greedy)
    if dist.get_rank() != 0:
        continue
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(f"Compilations so far: {dtm.explain(model).compilations}")
    if options.check:
        whole = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        torch.testing.assert_close(tokens, whole.generate(**greedy))
        print("One device gives the same tokens.")
dist.destroy_process_group()
