"""Times the LoRA step of examples/finetune.py. Run it under torchrun, as `make bench` does.

The step is Trainer's, written out, since Accelerate refuses transformers' own tensor parallelism
on CPUs. All systems clip with our function, which takes a mix of plain tensors and DTensors.
"""

import functools
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import dtensor_mlir as dtm
import pretrained
import timing
from systems import OURS
from timing import Step


def _batch(name: str, rows: int) -> Any:
    """A batch like the example's. Every other row is shorter, and is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def chat(a: int, b: int) -> Any:
        turns = {"user": f"What is {a} plus {b}?", "assistant": f"{a} + {b} = {a + b}"}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return tokenizer.apply_chat_template(messages, return_dict=True)

    return collate([chat(row % 2 * 12, 3) for row in range(rows)])


def _save_adapters(model: Any, folder: str) -> None:
    """All systems load these, since each would draw others from one seed."""
    if dist.get_rank() == 0:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        blank = type(model)(type(model.config).from_dict(model.config.to_dict()))
        peft.get_peft_model(blank, config).save_pretrained(folder)
    dist.barrier()


def _trainer(batch: Any, adapters: str, model: Any) -> Step:
    model = peft.PeftModel.from_pretrained(model, adapters, is_trainable=True).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    # Under transformers' plan, only some adapters are DTensors, and Trainer keeps those apart.
    groups = [[p for p in trained if isinstance(p, DTensor) == kind] for kind in (False, True)]
    groups = [group for group in groups if group]
    optimizer = torch.optim.AdamW([{"params": g} for g in groups], 1e-3, weight_decay=0, fused=True)

    def step() -> float:
        labelled = (batch["labels"] != -100).sum()
        loss = model(**batch, num_items_in_batch=labelled, use_cache=False).loss
        loss.backward()
        dtm.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        return float(loss.detach())

    return step


def main() -> None:
    parser = pretrained.parser(__doc__)
    parser.add_argument("--rows", type=timing.positive, default=8, help="those of a batch")
    options = parser.parse_args()

    batch = _batch(options.model, options.rows)
    with timing.cold_mesh() as mesh:
        for models in pretrained.models(options, mesh):
            with pretrained.shared_folder() as adapters:
                _save_adapters(models.by_system[OURS], adapters)
                steps = pretrained.steps(models, functools.partial(_trainer, batch, adapters))
            # The second loss depends on the first step's gradients.
            for _ in range(2):
                pretrained.check(steps, tolerance=1e-3)
            rounds = timing.take_turns(steps, options.rounds, steps_a_round=1)
            title = f"{models.title}, a LoRA step on {options.rows} padded rows"
            pretrained.say_rates(title, rounds, batch["input_ids"].numel())


if __name__ == "__main__":
    main()
