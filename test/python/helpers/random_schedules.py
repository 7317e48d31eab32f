"""Seeded random switches and cost models, and networks with something for each switch to do."""

import contextlib
import functools
import os
import random
import re
import subprocess
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import dtensor_mlir as dtm
from dtensor_mlir._runtime import native


@functools.cache
def all_switches():
    command = [native.find("bin/dtensor-compile"), "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = re.findall(r"(?m)^ +([a-z-]+): ", text.partition("--disable")[2].partition("\n  --")[0])
    assert "bucket" in names, text
    return names


def random_switches(seed):
    """Each has a generator of its own, so that a new switch changes no other's seeds."""
    return ",".join(s for s in all_switches() if random.Random(f"{s} {seed}").random() < 0.15)


@contextlib.contextmanager
def disabled(switches):
    with mock.patch.dict(os.environ, DTENSOR_MLIR_DISABLE=switches):
        yield


def random_costs(seed):
    """So slow a machine that a hundred bytes are a large message, and overlapping pays."""
    rng = random.Random(seed)
    return dtm.CostModel(
        latency=rng.choice([1e-3, 1e-3, 1e-3, 0, 1e-1]),
        bandwidth=1e5,
        flops=rng.choice([1e5, 4e5]),
        overlap=rng.random() < 0.9,
        schedule_memory=rng.choice([None, None, 4000]),
        # Slow memory makes sequence parallelism pay, and fast memory the copies of chunks.
        memory_bandwidth=1e5 if seed % 2 else 1e7,
    )


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


class Mlp(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        hidden = rng.choice([5, 8, 8, 12])
        self.gate, self.up, self.down = (
            weight(hidden, width),
            weight(hidden, width),
            weight(width, hidden),
        )
        self.bias = weight(width) if rng.random() < 0.3 else None
        self.split = {"gate": Shard(0), "up": Shard(0), "down": Shard(1)}

    def forward(self, x):
        return F.linear(F.silu(F.linear(x, self.gate)) * F.linear(x, self.up), self.down, self.bias)


class Experts(nn.Module):
    def __init__(self, rng, width, rows):
        super().__init__()
        count, hidden = rng.choice([1, 3, 4]), rng.choice([3, 4])
        self.up, self.down = weight(count, 2 * hidden, width), weight(count, width, hidden)
        self.ends = sorted(rng.randint(1, rows) for _ in range(count))
        self.offsets = nn.Buffer(torch.tensor(self.ends, dtype=torch.int32))
        self.split = {"up": Shard(0), "down": Shard(0)}
        self.is_reference = False

    def multiply(self, x, matrices):
        if not self.is_reference:
            return F.grouped_mm(x, matrices.mT, offs=self.offsets)
        *groups, rest = x.tensor_split(self.ends)
        matmuls = map(F.linear, groups, matrices)
        return torch.cat([*matmuls, rest.new_zeros(len(rest), matrices.shape[1])])

    def forward(self, x):
        gate, up = self.multiply(x.flatten(0, 1), self.up).chunk(2, -1)
        return self.multiply(gate.sigmoid() * up, self.down).view_as(x)


class Block(nn.Module):
    def __init__(self, rng, shape):
        super().__init__()
        batch, length, width = shape
        self.norm = nn.LayerNorm(width)
        self.branches = nn.ModuleList(
            Mlp(rng, width) if rng.random() < 0.75 else Experts(rng, width, batch * length)
            for _ in range(rng.randint(1, 2))
        )

    def forward(self, x):
        normed = self.norm(x)
        return sum((branch(normed) for branch in self.branches), x)


def random_network(seed, mesh_shape, few_tokens=False):
    """Residual blocks, their plan and their input. The last axis splits weights, any other data."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([2, 3, 4]), rng.choice([16, 16, 7]), rng.choice([6, 8])
    dtype = torch.bfloat16 if seed % 3 == 2 else torch.float64
    if few_tokens:
        shape = rng.randint(1, 4), rng.randint(1, 4), rng.choice([6, 8, 40])
        dtype = torch.float16 if seed % 3 == 2 else torch.bfloat16
    model = nn.Sequential(Block(rng, shape), Block(rng, shape)).to(dtype)
    others = len(mesh_shape) - 1

    def activations(last):
        return dtm.Leaf(wanted=[Shard(0)] * others + [last])

    plan = {"": dtm.Boundary(outputs=dtm.Leaf(wanted=[Replicate()] * (others + 1), local=True))}
    for index, block in enumerate(model):
        between = activations(rng.choice([Replicate(), Shard(1), Shard(1)]))
        plan[f"{index}.norm"] = dtm.Boundary(inputs=between)
        plan[f"{index}"] = dtm.Boundary(inputs=between, outputs=between)
        for name, branch in block.branches.named_children():
            split = {path: [Replicate()] * others + [last] for path, last in branch.split.items()}
            inputs, outputs = activations(Replicate()), rng.choice([between, between, None])
            plan[f"{index}.branches.{name}"] = dtm.Boundary(split, inputs, outputs)
    return model, plan, torch.randn(shape).to(dtype).requires_grad_()
