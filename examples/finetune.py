"""Fine-tunes a pretrained model with LoRA and Trainer, so that it answers sums in one line.

.venv/bin/torchrun --standalone --nproc-per-node=2 examples/finetune.py --output=build/sums

Without the three lines that end in "parallel", this is the script for one device.
"""

import argparse
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import dtensor_mlir as dtm  # parallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--layers", type=int, help="keep only the first layers, for a quick try")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", required=True)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
arguments = transformers.TrainingArguments(
    options.output,
    use_cpu=device == "cpu",
    max_steps=options.steps,
    learning_rate=1e-3,
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
)
sizes = {"num_hidden_layers": options.layers} if options.layers else {}
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model: Any = transformers.AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.float32, **sizes
)
mesh = torch.distributed.device_mesh.init_device_mesh(device, (arguments.world_size,))  # parallel
dtm.parallelize_module(model, mesh, dtm.transformers_plan(model))  # parallel

transformers.set_seed(0)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
chats = [
    [
        {"role": "user", "content": f"What is {a} plus {b}?"},
        {"role": "assistant", "content": f"{a} + {b} = {a + b}"},
    ]
    for a in range(16)
    for b in range(16)
]
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=[tokenizer.apply_chat_template(chat, return_dict=True) for chat in chats],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
trainer.save_model()
