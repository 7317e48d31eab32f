"""Loads a pretrained model for us, for transformers' own tensor parallelism and for one process."""

import argparse
import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

import dtensor_mlir as dtm
import timing
from systems import OURS
from timing import Rounds, Spread, Step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The widened model is cut short, since most of a benchmark's time goes to compiling.
WIDENED_LAYERS = 8

THEIR_PLAN = "transformers' TP"
THEIR_PLAN_BUT_ATTENTION = "transformers' TP, attention not split"
ONE_PROCESS = "one process"


class Models(NamedTuple):
    title: str
    # By system. That of `ONE_PROCESS` is None on all ranks but the first.
    by_system: dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    result.add_argument("--layers", type=timing.positive, help="keep only the first layers")
    result.add_argument("--rounds", type=timing.positive, default=3, help="each system's turns")
    return result


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as own:
        first = [own]
        dist.broadcast_object_list(first)
        yield first[0]
        dist.barrier()


def _load(name: str, config: Any, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32, **options)


def _theirs(name: str, config: Any, ranks: int, splits_attention: bool = True) -> Any:
    config = type(config).from_dict(config.to_dict())
    plan = config.base_model_tp_plan
    config.base_model_tp_plan = {k: plan[k] for k in plan if splits_attention or "attn" not in k}
    return _load(name, config, distributed_config=DistributedConfig(tp_size=ranks))


def _save_with_more_heads(name: str, config: Any, ranks: int, folder: str) -> None:
    """Adds groups of heads whose weights are zero, until the ranks can share them evenly."""
    model, keys = _load(name, config), config.num_key_value_heads
    more_keys = math.ceil(keys / ranks) * ranks
    for layer in model.model.layers:
        for each, dim in ("q_proj", 0), ("k_proj", 0), ("v_proj", 0), ("o_proj", 1):
            weight = layer.self_attn.get_submodule(each).weight
            added = weight.shape[dim] // keys * (more_keys - keys)
            weight.data = F.pad(weight.data, (0, added * dim, 0, added * (1 - dim)))
    model.config.num_attention_heads = config.num_attention_heads // keys * more_keys
    model.config.num_key_value_heads = more_keys
    model.save_pretrained(folder)


def models(options: argparse.Namespace, mesh: DeviceMesh) -> Iterator[Models]:
    """The model under each system, and then a wider one if transformers cannot split its heads."""
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]

    def ours(name: str, config: Any) -> Any:
        kind = AutoModelForCausalLM
        return dtm.from_pretrained(kind, name, mesh, config=config, dtype=torch.float32)

    name, ranks = options.model, mesh.size()
    config = AutoConfig.from_pretrained(name)
    config.num_hidden_layers = options.layers or config.num_hidden_layers
    systems = {OURS: ours(name, config)}
    try:
        theirs = _theirs(name, config, ranks)
        theirs(torch.zeros(1, 2, dtype=torch.int64))
        systems[THEIR_PLAN] = theirs
    except (RuntimeError, ValueError) as error:
        timing.say(f"\n{THEIR_PLAN} cannot run {name}: {type(error).__name__}: {error}")
        systems[THEIR_PLAN_BUT_ATTENTION] = _theirs(name, config, ranks, splits_attention=False)
    systems[ONE_PROCESS] = _load(name, config) if dist.get_rank() == 0 else None
    yield Models(name, systems)
    if THEIR_PLAN in systems:
        return

    systems.clear()
    config.num_hidden_layers = layers = min(config.num_hidden_layers, WIDENED_LAYERS)
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            _save_with_more_heads(name, config, ranks, folder)
        dist.barrier()
        config = AutoConfig.from_pretrained(folder)
        heads = f"{config.num_attention_heads} heads and {config.num_key_value_heads} key heads"
        systems = {OURS: ours(folder, config), THEIR_PLAN: _theirs(folder, config, ranks)}
        yield Models(f"{layers} layers of {name}, widened to {heads}", systems)


def _alone(step: Step, threads: int) -> Step:
    def with_all_threads() -> Any:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return step()
        finally:
            torch.set_num_threads(before)

    return with_all_threads


def steps(models: Models, prepare: Callable[[Any], Step]) -> dict[str, Step]:
    """Each system's step. One process has the threads of all ranks, which sleep meanwhile."""
    threads = dist.get_world_size() * torch.get_num_threads()
    found = {
        system: (lambda: None) if model is None else prepare(model)
        for system, model in models.by_system.items()
    }
    if ONE_PROCESS in found:
        found[ONE_PROCESS] = _alone(found[ONE_PROCESS], threads)
    return found


def check(steps: dict[str, Step], tolerance: float = 0) -> None:
    """Runs each step once. All must give what the last one gives on the first rank."""
    given = {system: step() for system, step in steps.items()}
    expected = [given[last := list(steps)[-1]]]
    dist.broadcast_object_list(expected)
    for system in list(steps)[:-1]:
        differs = f"{system} differs from {last}: {{}}".format
        torch.testing.assert_close(given[system], expected[0], rtol=tolerance, atol=0, msg=differs)


def say_rates(title: str, rounds: dict[str, Rounds], tokens: int) -> None:
    def row(system: str) -> list[str]:
        rate = Spread.of([tokens / seconds for seconds in rounds[system]])
        speed_up = Spread.of_ratio(rounds[system], rounds[OURS]).show(".2f", "x")
        return [system, rate.show(".1f"), "" if system == OURS else speed_up]

    ranks, threads = dist.get_world_size(), torch.get_num_threads()
    timing.say_table(
        f"{title}, f32, on {ranks} ranks of {threads} thread(s): medians and quartiles",
        ["System", "Tokens a second", "Our speed-up"],
        [row(system) for system in rounds],
    )
