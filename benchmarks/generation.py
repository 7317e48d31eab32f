"""Times greedy generation with a pretrained model. Run it under torchrun, as `make bench` does."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig

import dtensor_mlir as dtm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"

OURS = "dtensor-mlir"
THEIR_PLAN = "transformers' TP"
THEIR_PLAN_BUT_ATTENTION = "transformers' TP, attention not split"
ONE_PROCESS = "one process"

# Gives the prompt and its continuation, or nothing on a rank that sleeps meanwhile.
Generate = Callable[[], list[int] | None]


class Figures(NamedTuple):
    # By system, new tokens a second in each round. The time includes the prompt's.
    rates: dict[str, list[float]]
    # The error of each system that cannot run the model.
    failures: dict[str, str]


def _generator(model: Any, options: dict[str, Any]) -> Generate:
    return lambda: model.generate(**options)[0].tolist()


def _in_one_process(name: str, threads: int, options: dict[str, Any]) -> Generate:
    if dist.get_rank() != 0:
        return lambda: None
    generate = _generator(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), options)

    def with_all_threads() -> list[int] | None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return generate()
        finally:
            torch.set_num_threads(before)

    return with_all_threads


def _under_transformers(name: str, ranks: int, splits_attention: bool) -> Any:
    config = AutoConfig.from_pretrained(name)
    plan = config.base_model_tp_plan
    config.base_model_tp_plan = {k: plan[k] for k in plan if splits_attention or "attn" not in k}
    spread = DistributedConfig(tp_size=ranks)
    return AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=torch.float32, distributed_config=spread
    )


def _seconds(generate: Generate) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    generate()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(mesh: DeviceMesh, rounds: int = 5, tokens: int = 32, name: str = MODEL) -> Figures:
    """All ranks call this. It checks each system's tokens, and then times the systems in turns."""
    chat = [{"role": "user", "content": QUESTION}]
    prompt: Any = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    options = {**prompt, "min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    ours = dtm.from_pretrained(AutoModelForCausalLM, name, mesh, dtype=torch.float32)
    systems, failures = {OURS: _generator(ours, options)}, {}
    try:
        theirs = _under_transformers(name, mesh.size(), splits_attention=True)
        theirs.generate(**{**options, "min_new_tokens": 1, "max_new_tokens": 1})
        systems[THEIR_PLAN] = _generator(theirs, options)
    except (RuntimeError, ValueError) as error:  # As when the ranks do not divide the heads.
        failures[THEIR_PLAN] = f"{type(error).__name__}: {error}"
        theirs = _under_transformers(name, mesh.size(), splits_attention=False)
        systems[THEIR_PLAN_BUT_ATTENTION] = _generator(theirs, options)
    systems[ONE_PROCESS] = _in_one_process(name, mesh.size() * torch.get_num_threads(), options)

    expected = [systems[ONE_PROCESS]()]
    dist.broadcast_object_list(expected)
    for system in (each for each in systems if each != ONE_PROCESS):
        if (given := systems[system]()) != expected[0]:
            raise AssertionError(f"{system} gives {given}, but one process {expected[0]}")

    rates: dict[str, list[float]] = {system: [] for system in systems}
    for _ in range(rounds):
        for system, generate in systems.items():
            rates[system].append(tokens / _seconds(generate))
    return Figures(rates, failures)


def describe(figures: Figures) -> str:
    lines = [f"  {system} cannot run it: {error}" for system, error in figures.failures.items()]
    for system, rates in figures.rates.items():
        median, spread = statistics.median(rates), f"({min(rates):.1f} to {max(rates):.1f})"
        ratio = statistics.median(figures.rates[OURS]) / median
        speed_up = f" speed-up {ratio:.2f}x" * (system != OURS)
        lines.append(f"  {system:39}{median:6.1f} tokens/s {spread:16}{speed_up}".rstrip())
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--rounds", type=int, default=5, help="how often each system is timed")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate in a round")
    options = parser.parse_args()
    if min(options.rounds, options.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")

    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    figures = measure(mesh, options.rounds, options.tokens, options.model)
    if dist.get_rank() == 0:
        threads = torch.get_num_threads()
        print(
            f"{options.model}, f32, {options.tokens} greedy tokens; {mesh.size()} ranks of "
            f"{threads} thread(s), or one process of {mesh.size() * threads}; median (and range) "
            f"of {options.rounds} interleaved rounds\n{describe(figures)}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
