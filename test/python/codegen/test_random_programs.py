"""Random dataflow, in which values are shared, viewed and overwritten, against PyTorch.

It is what fusion, bufferization and the memory plan could get wrong together. Set
DTENSOR_RANDOM_PROGRAMS to try more seeds.
"""

import math
import os
import random

import pytest
import torch

import cuda_double
from per_rank import Program, contract, reduce, sample

pytestmark = pytest.mark.no_gpu

INDICES = "ijklmn"
SEEDS = range(int(os.environ.get("DTENSOR_RANDOM_PROGRAMS", "12")))


class Generator:
    """Each step takes a pair of a value and its tensor, and gives another pair or None."""

    def __init__(self, program, seed):
        self.program, self.random, self.pool = program, random.Random(seed), []

    def extent(self):
        return self.random.choice([1, 1, 2, 3, 4, 6, 17, 20] * 6 + [0])

    def shaped(self, shape):
        matches = [pair for pair in self.pool if pair[1].shape == tuple(shape)]
        if matches:
            return self.random.choice(matches)
        tensor = sample(tuple(shape), "f64")
        return self.program.argument(tensor), tensor

    def viewed(self, text, value, expected):
        return self.program.op(text.replace("$source", value.type), expected.shape, "f64"), expected

    def arithmetic(self, value, x):
        indices = INDICES[: x.ndim]
        some = self.random.sample(range(x.ndim), self.random.choice([x.ndim, x.ndim // 2]))
        other, y = self.shaped([x.shape[dim] for dim in some])
        y = y.permute(sorted(range(len(some)), key=some.__getitem__))
        y = y.reshape([size if dim in some else 1 for dim, size in enumerate(x.shape)])
        op, function = self.random.choice([("subf", torch.sub), ("maximumf", torch.maximum)])
        equation = f"{indices},{''.join(indices[dim] for dim in some)}->{indices}"
        body = f"%r = arith.{op} %a, %b : f64\nlinalg.yield %r : f64"
        return self.program.generic(equation, [value, other], ["f64"], body), function(x, y)

    def transpose(self, value, x):
        indices = INDICES[: x.ndim]
        equation = f"{indices}->{''.join(self.random.sample(indices, x.ndim))}"
        moved = self.program.generic(equation, [value], ["f64"], "linalg.yield %a : f64")
        return moved, torch.einsum(equation, x)

    def sum(self, value, x):
        indices = INDICES[: x.ndim]
        equation = f"{indices}->{''.join(self.random.sample(indices, x.ndim - 1))}"
        return reduce(self.program, equation, value, "arith.addf", "1.0"), torch.einsum(
            equation, x
        ) + 1

    def matmul(self, value, x):
        left = INDICES[: x.ndim]
        reduced, *batch = self.random.sample(left, min(x.ndim, self.random.randint(1, 2)))
        sizes = dict(zip(left, x.shape, strict=True), w=self.extent())
        right = self.random.sample([reduced, *batch, "w"], len(batch) + 2)
        result = self.random.sample(left.replace(reduced, "w"), x.ndim)
        other, y = self.shaped([sizes[index] for index in right])
        equation = f"{left},{''.join(right)}->{''.join(result)}"
        expected = torch.einsum(equation, x, y)
        init, bias = self.shaped(expected.shape) if self.random.random() < 0.4 else (None, 0)
        return contract(self.program, equation, value, other, init), expected + bias

    def reshape(self, value, x):
        dim = self.random.randrange(x.ndim)
        groups = [[d] for d in range(dim)] + [[dim, dim + 1]]
        if dim + 1 < x.ndim:
            groups += [[d] for d in range(dim + 2, x.ndim)]
            text = f"tensor.collapse_shape {value} {groups} : $source into $type"
            return self.viewed(text, value, x.flatten(dim, dim + 1))
        inner = math.gcd(x.shape[dim], self.random.choice([1, 2, 6]))
        y = x.unflatten(dim, (x.shape[dim] // inner, inner))
        text = f"tensor.expand_shape {value} {groups} output_shape {list(y.shape)}"
        return self.viewed(f"{text} : $source into $type", value, y) if y.ndim < 5 else None

    def window(self, x):
        cuts = [slice(0, None, 1)] * x.ndim
        dim = self.random.randrange(x.ndim)
        cuts[dim] = slice(
            self.random.randint(0, x.shape[dim] // 2), None, self.random.randint(1, 2)
        )
        sizes = list(x[tuple(cuts)].shape)
        return tuple(cuts), f"{[c.start for c in cuts]} {sizes} {[c.step for c in cuts]}"

    def extract(self, value, x):
        if x.numel() == 0:  # Upstream's verifier refuses these slices.
            return None
        cuts, spec = self.window(x)
        return self.viewed(f"tensor.extract_slice {value}{spec} : $source to $type", value, x[cuts])

    def insert(self, value, x):
        if x.numel() == 0:
            return None
        cuts, spec = self.window(x)
        expected = x.clone()
        source, expected[cuts] = self.shaped(x[cuts].shape)
        text = f"tensor.insert_slice {source} into {value}{spec} : $source into $type"
        return self.viewed(text, source, expected)

    def concat(self, value, x):
        dim, (other, y) = self.random.randrange(x.ndim), self.shaped(x.shape)
        text = f"tensor.concat dim({dim}) {value}, {other} : ($source, $source) -> $type"
        return self.viewed(text, value, torch.cat([x, y], dim))

    def all_reduce(self, value, x):
        return self.program.collective("all_reduce <sum>", value, x.shape), 2 * x

    def steps(self):
        steps = [self.arithmetic] * 3 + [self.transpose, self.reshape] * 2
        steps += [self.sum, self.matmul, self.extract, self.insert, self.concat, self.all_reduce]
        return steps

    def new_shape(self):
        return [self.extent() for _ in range(self.random.randint(1, 3))]

    def generate(self, count):
        steps = self.steps()
        while len(self.pool) < count:
            usable = [pair for pair in self.pool[-6:] if pair[1].ndim > 0]
            if not usable or self.random.random() < 0.1:
                usable = [self.shaped(self.new_shape())]
            pair = self.random.choice(steps)(*self.random.choice(usable))
            # Integers this small have exact sums of products.
            if pair and pair[1].numel() < 20_000 and (pair[1].abs() < 2**20).all():
                self.pool.append(pair)
        for value, tensor in self.random.sample(self.pool, count // 4):
            self.program.expect(value, tensor)


class RowGenerator(Generator):
    """Its tensors have the same rows, so that most steps can share a dispatch."""

    def __init__(self, program, seed):
        super().__init__(program, seed)
        self.rows = self.random.choice([(131,), (2, 67), (37, 4), (3,)])
        self.columns = self.random.choice([32, 36, 64])

    def new_shape(self):
        return [*self.rows, self.columns]

    def with_row_or_column(self, value, x):
        indices = INDICES[: x.ndim]
        kept = self.random.choice([indices[:-1], indices[:-1], indices[-1], indices])
        if kept == indices:
            other, y = self.shaped(x.shape)
        else:
            equation = f"{indices}->{kept}"
            other = reduce(self.program, equation, value, "arith.addf", "1.0")
            y = torch.einsum(equation, x) + 1
            self.pool.append((other, y))
            if kept == indices[-1]:
                other, y = self.shaped(y.shape)
            elif kept:
                y = y[..., None]
        dim = self.random.randrange(x.ndim)
        body = f"""%i = linalg.index {dim} : index
            %j = arith.index_cast %i : index to i64
            %k = arith.sitofp %j : i64 to f64
            %d = arith.subf %k, %b : f64
            %r = arith.minimumf %a, %d : f64
            linalg.yield %r : f64"""
        places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim - 1))
        result = self.program.generic(f"{indices},{kept}->{indices}", [value, other], ["f64"], body)
        return result, torch.minimum(x, places - y)

    def swap_halves(self, value, x):
        if x.shape[-1] % 2:
            return None
        halves = x.chunk(2, -1)
        starts = [[0] * (x.ndim - 1) + [start] for start in (0, x.shape[-1] // 2)]
        rest = f"{list(halves[0].shape)} {[1] * x.ndim} : $source to $type"
        low, high = (
            self.viewed(f"tensor.extract_slice {value}{start} {rest}", value, halves[0])[0]
            for start in starts
        )
        text = f"tensor.concat dim({x.ndim - 1}) {high}, {low} : ($source, $source) -> $type"
        return self.viewed(text, low, torch.cat(halves[::-1], -1))

    def steps(self):
        return [self.with_row_or_column] * 8 + [self.swap_halves] * 2 + [self.arithmetic]


class SkinnyGenerator(Generator):
    """Has matmuls in bf16 of few rows, and what a GPU fuses with them."""

    def extent(self):
        return self.random.choice([1, 1, 2, 3, 4, 16, 17, 32])

    def convert(self, value, op, element):
        body = f"%r = arith.{op} %a : {value.element} to {element}"
        return self.program.pointwise(body, element, value)

    def project(self, value, x):
        """One or two matmuls of the same activations."""
        if x.shape[:-1].numel() > 16 or (x.abs() > 2**12).any():
            return None
        rows, narrow = INDICES[: x.ndim - 1], self.convert(value, "truncf", "bf16")
        sizes = {"w": self.random.choice([5, 8, 32, 48]), "v": x.shape[-1]}
        for _ in range(self.random.randint(1, 2)):
            right = self.random.choice(["wv", "wv", "vw"])
            weight = sample([sizes[i] for i in right], "bf16").roll(len(self.pool))
            equation = f"{rows}v,{right}->{rows}w"
            sums = contract(self.program, equation, narrow, self.program.argument(weight))
            expected = torch.einsum(equation, x.bfloat16().double(), weight.double())
            self.pool.append((self.convert(sums, "extf", "f64"), expected))
        return self.pool.pop()

    def normalize(self, value, x):
        """Subtracts the sum of each row, or of each head of 16 columns."""
        if x.shape[-1] > 16 and x.shape[-1] % 16 == 0 and x.ndim < 4:
            groups = [[dim] for dim in range(x.ndim - 1)] + [[x.ndim - 1, x.ndim]]
            x = x.unflatten(-1, (-1, 16))
            text = f"tensor.expand_shape {value} {groups} output_shape {list(x.shape)}"
            value, _ = self.viewed(f"{text} : $source into $type", value, x)
        indices = INDICES[: x.ndim]
        total = reduce(self.program, f"{indices}->{indices[:-1]}", value, "arith.addf", "0.0")
        equation = f"{indices},{indices[:-1]}->{indices}"
        body = "%r = arith.subf %a, %b : f64\nlinalg.yield %r : f64"
        result = self.program.generic(equation, [value, total], ["f64"], body)
        return result, x - x.sum(-1, keepdim=True)

    def steps(self):
        return super().steps() + [self.project] * 5 + [self.normalize] * 2

    def generate(self, count):
        """The first matmul is always a result, since all later ones may be unused."""
        self.pool.append(self.project(*self.shaped([self.random.randint(1, 16), self.extent()])))
        self.program.expect(*self.pool[-1])
        super().generate(count)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed > 0)) for seed in SEEDS]
)
def test_random_program_with_skinny_matmuls(tmp_path, seed):
    cuda_double.select(True)
    program = Program(tmp_path, ranks=2)
    SkinnyGenerator(program, seed).generate(24)
    manifest = program.check(shifts=(0, 1))
    assert any("matmul" in name for name in manifest["kernels"])


@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(tmp_path, seed):
    program = Program(tmp_path, ranks=2)
    Generator(program, seed).generate(60)
    program.check()


@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_work_on_rows(tmp_path, seed):
    program = Program(tmp_path)
    RowGenerator(program, seed).generate(24)
    program.check(shifts=(0, 1))
