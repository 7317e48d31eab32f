"""Random nests of loops and branches on sharded tensors, each with a NumPy function like it."""

import itertools
import random

import numpy as np

MESHES = {"tp = 2": 1, "tp = 3": 1, "dp = 2, tp = 2": 2}
PLACEMENTS = "replicate", "shard(0)", "shard(1)"
WIDTH, LAYERS, TENSORS = 5, 3, 3


def run(steps, values):
    for step in steps:
        step(values)


class Graph:
    """`steps` compute the values of `lines` in a dict, by their names in the IR."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.mesh = self.random.choice(list(MESHES))
        self.rows = self.random.choice([1, 4, 7])
        self.is_symbolic = self.random.random() < 0.4
        self.names = (f"%v{index}" for index in itertools.count())
        self.lines = []
        pool = [f"%x{index}" for index in range(TENSORS)]
        self.steps = self.block(pool, ["%c0"], depth=0, count=3)
        self.results = pool[-3:]

    def layout(self, shift=0):
        placements = [self.random.choice(PLACEMENTS) for _ in range(MESHES[self.mesh])]
        if shift:
            placements = [each.replace("1", "2").replace("0", "1") for each in placements]
        return f"#dtensor.layout<<{self.mesh}>, [{', '.join(placements)}]>"

    def define(self, text):
        name = next(self.names)
        self.lines.append(f"{name} = {text}")
        return name

    def block(self, pool, counters, depth, count):
        """Adds the new tensors to `pool`."""
        kinds = [self.add, self.cos, self.matmul, self.matmul, self.reshape, self.move]
        nested = [self.counted, self.repeated, self.branch]
        choices = (
            nested * 4 + kinds if depth == 0 else nested + kinds * depth if depth < 3 else kinds
        )
        return [self.random.choice(choices)(pool, counters, depth) for _ in range(count)]

    def emit(self, pool, text, compute):
        pool.append(name := self.define(text))
        return lambda values: values.__setitem__(name, compute(values))

    def add(self, pool, *_):
        a, b = self.random.choices(pool, k=2)
        return self.emit(pool, f"arith.addf {a}, {b} : !T", lambda v: v[a] + v[b])

    def cos(self, pool, *_):
        a = self.random.choice(pool)
        return self.emit(pool, f"math.cos {a} : !T", lambda v: np.cos(v[a]))

    def matmul(self, pool, counters, _):
        a, c = self.random.choices(pool, k=2)
        i = self.random.choice(counters)
        w = self.define(
            f"tensor.extract_slice %w[{i}, 0, 0] [1, {WIDTH}, {WIDTH}] [1, 1, 1] : !S to !W"
        )
        text = f"linalg.matmul ins({a}, {w} : !T, !W) outs({c} : !T) -> !T"
        return self.emit(pool, text, lambda v: v[c] + v[a] @ v["%w"][v[i]])

    def reshape(self, pool, *_):
        a = self.random.choice(pool)
        flat = self.define(f"tensor.collapse_shape {a} [[0, 1]] : !T into !F")
        sines = self.define(f"math.sin {flat} : !F")
        shape = f"[{'%rows' if self.is_symbolic else self.rows}, {WIDTH}]"
        text = f"tensor.expand_shape {sines} [[0, 1]] output_shape {shape} : !F into !T"
        return self.emit(pool, text, lambda v: np.sin(v[a]))

    def move(self, pool, *_):
        a, layout = self.random.choice(pool), self.layout()
        moved = self.define(f"dtensor.redistribute {a} : !T to {layout}")
        text = f"tensor.cast {moved} : tensor<{self.shape}, {layout}> to !T"
        return self.emit(pool, text, lambda v: v[a])

    def region(self, pool, counters, depth, count):
        """The steps of a region, and the `count` tensors that it yields."""
        inner = list(pool)
        steps = self.block(inner, counters, depth + 1, self.random.randint(0, 3))
        return steps, self.random.choices(inner[-4:], k=count)

    def start(self, pool):
        """The initial values, the arguments and the results of a loop or a branch."""
        count = self.random.randint(1, 3)
        fresh = [[next(self.names) for _ in range(count)] for _ in range(2)]
        return self.random.choices(pool, k=count), *fresh, ", ".join(["!T"] * count)

    def counted(self, pool, counters, depth):
        inits, arguments, results, types = self.start(pool)
        i, end = next(self.names), self.random.choice(["%c0", "%c3", "%n", *counters])
        carried = ", ".join(map("{} = {}".format, arguments, inits))
        self.lines.append(
            f"{', '.join(results)} = scf.for {i} = %c0 to {end} step %c1 "
            f"iter_args({carried}) -> ({types}) {{"
        )
        steps, yielded = self.region(pool + arguments, [*counters, i], depth, len(inits))
        self.lines.append(f"scf.yield {', '.join(yielded)} : {types} }}")
        pool += results

        def step(v):
            state = [v[each] for each in inits]
            for count in range(v[end]):
                v.update(zip([i, *arguments], [count, *state], strict=True))
                run(steps, v)
                state = [v[each] for each in yielded]
            v.update(zip(results, state, strict=True))

        return step

    def repeated(self, pool, counters, depth):
        """An scf.while that does work both before and after its test."""
        inits, before, results, types = self.start(pool)
        after = [next(self.names) for _ in inits]
        i, j, last = itertools.islice(self.names, 3)
        carried = ", ".join(map("{} = {}".format, before, inits))
        self.lines.append(
            f"{last}, {', '.join(results)} = scf.while ({i} = %c0, {carried}) "
            f": (index, {types}) -> (index, {types}) {{"
        )
        tests, forwarded = self.region(pool + before, counters, depth + 1, len(inits))
        more = self.define(f"arith.cmpi slt, {i}, %n : index")
        self.lines.append(
            f"scf.condition({more}) {i}, {', '.join(forwarded)} : index, {types} }} do {{\n"
            f"^bb0({j}: index, {', '.join(f'{each}: !T' for each in after)}):"
        )
        steps, yielded = self.region(pool + after, [*counters, j], depth, len(inits))
        following = self.define(f"arith.addi {j}, %c1 : index")
        self.lines.append(f"scf.yield {following}, {', '.join(yielded)} : index, {types} }}")
        pool += results

        def step(v):
            state = [v[each] for each in inits]
            for count in itertools.count():
                v.update(zip(before, state, strict=True))
                run(tests, v)
                state = [v[each] for each in forwarded]
                if count >= v["%n"]:
                    return v.update(zip(results, state, strict=True))
                v.update(zip([j, *after], [count, *state], strict=True))
                run(steps, v)
                state = [v[each] for each in yielded]

        return step

    def branch(self, pool, counters, depth):
        _, _, results, types = self.start(pool)
        a = self.random.choice(pool)
        corner = self.define(f"tensor.extract {a}[%c0, %c3] : !T")
        condition = self.define(f"arith.cmpf ogt, {corner}, %zero : f64")
        self.lines.append(f"{', '.join(results)} = scf.if {condition} -> ({types}) {{")
        sides = []
        for end in "} else {", "}":
            sides.append(self.region(pool, counters, depth, len(results)))
            self.lines.append(f"scf.yield {', '.join(sides[-1][1])} : {types} {end}")
        pool += results

        def step(v):
            steps, yielded = sides[0 if v[a][0, 3] > 0 else 1]
            run(steps, v)
            v.update(zip(results, [v[each] for each in yielded], strict=True))

        return step

    @property
    def shape(self):
        return f"{'?' if self.is_symbolic else self.rows}x{WIDTH}xf64"

    def text(self):
        def attributes(name, shift=0):
            return f'{{dtensor.name = "{name}", dtensor.layout = {self.layout(shift)}}}'

        tensors = "".join(f"%x{i}: !T {attributes(f'x{i}')}, " for i in range(TENSORS))
        results = ", ".join(f"!T {attributes(f'y{i}')}" for i in range(len(self.results)))
        constants = "\n".join(f"%c{i} = arith.constant {i} : index" for i in (0, 1, 3))
        body = "\n".join(self.lines)
        return f"""!T = tensor<{self.shape}>
!F = tensor<{"?" if self.is_symbolic else self.rows * WIDTH}xf64>
!W = tensor<{WIDTH}x{WIDTH}xf64>
!S = tensor<{LAYERS}x{WIDTH}x{WIDTH}xf64>
func.func @main({tensors}%w: !S {attributes("w", self.random.randint(0, 1))},
                %count: tensor<i64> {{dtensor.name = "count"}}) -> ({results}) {{
{constants}
%zero = arith.constant 0.0 : f64
%rows = tensor.dim %x0, %c0 : !T
%n64 = tensor.extract %count[] : tensor<i64>
%n = arith.index_cast %n64 : i64 to index
{body}
return {", ".join(self.results)} : !T, !T, !T
}}
"""

    def example(self):
        """Inputs and results, by name."""
        normal = np.random.default_rng(self.random.getrandbits(32)).normal
        inputs = {f"x{i}": normal(size=(self.rows, WIDTH)) for i in range(TENSORS)}
        inputs |= {"w": normal(size=(LAYERS, WIDTH, WIDTH)) / WIDTH, "count": np.array(2)}
        values = {f"%{name}": each for name, each in inputs.items()}
        values |= {"%c0": 0, "%c3": 3, "%n": 2}
        run(self.steps, values)
        return inputs, {f"y{i}": values[name] for i, name in enumerate(self.results)}
