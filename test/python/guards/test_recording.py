"""What the recorder guards, what it refuses, and what it leaves alone."""

import argparse
import collections
import copy
import cProfile
import dataclasses
import dis
import enum
import functools
import gc
import inspect
import io
import itertools
import json
import logging
import os
import pprint
import pstats
import random
import signal
import sys
import textwrap
import time
import uuid
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._compat.python import CALL_INSTRUCTION
from dtensor_mlir._runtime import extension
from dtensor_mlir._tracing.recording import events, frame_internals
from dtensor_mlir._tracing.recording.opaque_calls import OpaqueCalls
from networks import Net, mlp, planned
from python_state import KINDS, Plain
from ranks import on

pytestmark = pytest.mark.no_gpu

PLAN = {"inner.0": dtm.ColwiseParallel(), "inner.2": dtm.RowwiseParallel()}
X = torch.arange(3.0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_seen_and_nothing_else_compiles_again(kind):
    read, put = KINDS[kind]()
    compiled = dtm.compile(lambda x: x * read())
    assert_close([compiled(X) for _ in range(3)], [X] * 3)
    put(2)
    assert_close([compiled(X) for _ in range(3)], [X * 2] * 3)
    assert dtm.explain(compiled).compilations == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_by_the_code_is_made_once_or_refused(kind):
    read, put = KINDS[kind]()
    try:
        y = dtm.compile(lambda x: (put(read() % 3 + 1), x * read())[1])(X)
    except dtm.Error:
        assert read() == 1
    else:
        assert (y.tolist(), read()) == ((X * 2).tolist(), 2)


def test_what_the_code_did_not_read_may_change():
    config, table, rows = Plain(), {"used": 2, "unused": 0}, np.ones((3, 2))
    compiled = dtm.compile(lambda x: x * config.value * table["used"] * float(rows[0, 0]))
    for config.other, table["unused"], rows[1:] in itertools.product((1, 2), repeat=3):
        assert_close(compiled(X), X * 2)
    assert dtm.explain(compiled).compilations == 1


def test_a_patched_function_and_a_setting_of_pytorch_are_seen():
    layer = nn.GELU()
    compiled = dtm.compile(lambda x: layer(x) + torch.are_deterministic_algorithms_enabled())
    assert_close(compiled(X), F.gelu(X))
    with mock.patch.object(F, "gelu", lambda x, **_: x.tanh()):
        assert_close(compiled(X), X.tanh())
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(compiled(X), F.gelu(X) + 1)
    finally:
        torch.use_deterministic_algorithms(False)


def test_inference_mode_is_seen():
    compiled = dtm.compile(lambda x: x + torch.is_inference_mode_enabled())
    for mode, added in (torch.no_grad, 0), (torch.inference_mode, 1), (torch.no_grad, 0):
        with mode():
            assert_close(compiled(X), X + added)


def test_a_tensor_that_a_cached_function_makes_is_real():
    mask = functools.cache(lambda length: torch.arange(length) > 0)
    compiled = dtm.compile(lambda x: x * mask(len(x)))
    for length in (3, 3, 4, 5):
        assert compiled(torch.ones(length)).sum() == length - 1 == mask(length).sum()


counter, stream, generator = itertools.count(), io.StringIO(), np.random.default_rng(0)
(logger := logging.getLogger("test_recording")).setLevel(logging.INFO)

IMPURE = {
    "Random.random": lambda: random.random(),
    "random.Random.randint": lambda: random.randint(0, 3),
    "numpy.random": lambda: np.random.rand(),
    "_generator.random": lambda: generator.random(),
    "default_rng": lambda: np.random.default_rng(),
    "Random.seed": lambda: random.Random(0).seed(),
    "cache_clear": lambda: functools.cache(len).cache_clear(),
    "time.time": lambda: time.time(),
    "uuid.uuid4": lambda: uuid.uuid4(),
    "print": lambda: print("once"),
    "StringIO": lambda: stream.write("once"),
    "open": lambda: open(__file__).close(),
    "logging.Logger.info": lambda: logger.info("once"),
    "itertools.count": lambda: next(counter),
    "perf_counter": lambda: next(iter(map(lambda f: f(), [time.perf_counter]))),  # noqa: C417
    "uses a _random.Random": lambda: list(map(random.gauss, [0], [1])),
    "Generator": lambda: torch.Generator().manual_seed(7),
    "set_default_dtype": lambda: torch.set_default_dtype(torch.float64),
    "serialization.save": lambda: torch.save(1, os.devnull),
}


@pytest.mark.parametrize("name", IMPURE)
def test_what_is_not_pure_is_refused_before_it_runs_even_if_the_refusal_is_caught(name, capsys):
    def function(x):
        try:
            IMPURE[name]()
        except Exception:
            return x
        return x + 1

    line = IMPURE[name].__code__.co_firstlineno
    with pytest.raises(dtm.Error, match=rf"test_recording.py:{line}:\d+: .*{name}"):
        dtm.compile(function)(X)
    assert (capsys.readouterr().out, stream.getvalue(), repr(counter)) == ("", "", "count(0)")


def test_common_libraries_are_pure():
    color = enum.Enum("Color", "red green")

    def function(x):
        logger.debug("not enabled")
        options = copy.deepcopy(argparse.Namespace(sizes=[1, 2]))
        text = json.dumps({"shape": list(map(str, x.shape))}) + textwrap.dedent(f" {color(2).name}")
        names = inspect.signature(function).parameters
        counts = collections.Counter(sorted(text, key=str.lower))
        return x * (len(text) + len(names) + counts["e"] + int(np.prod(options.sizes)))

    compiled = dtm.compile(function)
    for length in (3, 3, 40, 500):
        assert_close(compiled(torch.ones(length)), function(torch.ones(length)))
    assert dtm.explain(compiled).compilations == 3


def made_dataclass():
    @dataclasses.dataclass
    class Made:
        value: int

    return Made(2).value


PURE = {
    "namedtuple": lambda: collections.namedtuple("Made", "value")(2).value,
    "dataclass": made_dataclass,
    "seeded": lambda: random.Random(1).randint(2, 99) * int(np.random.default_rng(1).integers(99)),
    "seeded_state": lambda: int(np.random.RandomState(1).permutation(9)[0]),
    "text": lambda: io.StringIO().write("ab"),
    "collection": lambda: gc.collect(generation=0) * 0 + 2,
}


@pytest.mark.parametrize("name", PURE)
def test_what_only_looks_impure_compiles_once(name):
    compiled = dtm.compile(lambda x: x * PURE[name]())
    assert_close([compiled(X), compiled(X)], [X * PURE[name]()] * 2)
    assert dtm.explain(compiled).compilations == 1


def test_a_patched_method_of_an_autograd_function_is_seen():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)

    compiled = dtm.compile(lambda x: Scale.apply(x))
    assert_close(compiled(X), X * 2)
    Scale.forward = staticmethod(lambda _, x: x * 3)
    assert_close(compiled(X), X * 3)


def test_a_switch_of_pytorch_is_seen():
    compiled = dtm.compile(lambda x: x + torch.backends.cuda.flash_sdp_enabled())
    assert_close(compiled(X), X + 1)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(compiled(X), X)


def test_a_write_through_a_view_of_an_array_is_made_once():
    counts = np.zeros((2, 2))

    def function(x):
        counts[0][1] += 1
        for column in counts.T:
            column += 10
        return x + 1

    compiled = dtm.compile(function)
    compiled(X), compiled(X)
    assert counts.tolist() == [[20, 22], [20, 20]]


def evaluating(net, x):
    net.eval()
    y = net(x)
    net.train()
    return y


def hooking(net, x):
    seen = []
    with net[0].register_forward_hook(lambda _, __, y: seen.append(y)):
        return net(x) + seen[0]


def substituting(net, x):
    return torch.func.functional_call(net, {"0.bias": x}, x)


@pytest.mark.parametrize("step", [evaluating, hooking, substituting])
def test_a_function_may_change_a_module_before_it_calls_it(step):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0) if step is evaluating else nn.Tanh())
    compiled = dtm.compile(lambda x: step(net, x))
    for x in X, X * 2, X * 3:
        assert_close(compiled(x), step(net, x))
    assert net.training and dtm.explain(compiled).compilations == 1


def test_a_profiler_outlasts_a_refusal():
    with cProfile.Profile() as profiler:
        with pytest.raises(dtm.Error):
            dtm.compile(lambda x: x * time.time())(X)
        made_dataclass()
    assert "made_dataclass" in pstats.Stats(profiler).get_stats_profile().func_profiles


def test_a_scripted_function_is_pure():
    scripted = torch.jit.CompilationUnit("def twice(x):\n  return x * 2\n").twice
    assert_close(dtm.compile(lambda x: scripted(x) + 1)(X), X * 2 + 1)


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, np.asarray, np.exp])
def test_the_values_of_a_tensor_from_outside_are_not_read_in_passing(read):
    table = torch.ones(1)
    with pytest.raises(dtm.Error):
        dtm.compile(lambda x: x * float(np.sum(read(table))))(X)


def test_a_warning_is_given_once():
    with warnings.catch_warnings(record=True, action="always") as given:
        dtm.compile(lambda x: (warnings.warn("mine", stacklevel=1), x + 1)[1])(X)
    assert [str(each.message) for each in given] == ["mine"]


def test_the_second_trace_catches_what_the_recorder_has_missed():
    with (
        mock.patch.object(OpaqueCalls, "_require_pure"),
        pytest.raises(dtm.Error, match="else each"),
    ):
        dtm.compile(lambda x: x * time.perf_counter())(X)


def test_types_are_the_real_ones():
    weight = nn.Linear(3, 3)

    def function(x, count):
        assert weight(x).shape == x.shape
        kinds = type(x), type(weight.weight), type(count), *map(type, (x, count / 2))
        return x * count if kinds == (torch.Tensor, nn.Parameter, int, torch.Tensor, float) else x

    compiled = dtm.compile(function)
    for count in (2, 3, 4, 5):
        assert_close(compiled(X, count), X * count)
    assert dtm.explain(compiled).compilations == 2


class Slotted:
    __slots__ = ("items",)


def test_what_the_code_makes_is_new_in_each_call_and_what_it_finds_is_not():
    found = [1]

    def function(x):
        slotted = Slotted()
        slotted.items = []
        return Plain([x + 1]), slotted, {1}, np.zeros(2), found, ValueError("message")

    compiled = dtm.compile(function)
    for x in (X, X * 2):
        plain, slotted, members, zeros, same, error = compiled(x)
        assert (error.args, vars(error)) == (("message",), {})
        error.add_note("the caller's")
        assert_close(plain.value, [x + 1])
        assert (slotted.items, members, zeros.sum()) == ([], {1}, 0) and same is found
        plain.value.append(1), slotted.items.append(1), members.add(2), zeros.fill(1)
    assert dtm.explain(compiled).compilations == 1
    with pytest.raises(dtm.Error, match="the result is a generator"):
        dtm.compile(lambda x: (each for each in [1]))(X)


def test_effects_from_before_an_exception_stay():
    log = []

    def function(x):
        log.append("called")
        raise ValueError

    with pytest.raises(ValueError):
        dtm.compile(function)(X)
    assert log == ["called"]


def test_a_signal_handler_is_no_part_of_the_traced_code():
    times = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: times.append(time.time()))
    compiled = dtm.compile(lambda x: (signal.raise_signal(signal.SIGUSR1), x + 1)[1])
    try:
        with mock.patch.object(OpaqueCalls, "_require_pure"):
            assert_close([compiled(X), compiled(X)], [X + 1] * 2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    # There is one signal in each of the two traces, and neither is taken back.
    assert len(times) == 2 and dtm.explain(compiled).compilations == 1


def test_the_interpreter_is_left_as_it_was():
    before = sys.gettrace(), sys.getprofile(), gc.isenabled()
    dtm.compile(lambda x: x + 1)(X)
    with pytest.raises(dtm.Error):
        dtm.compile(lambda x: x + next(counter))(X)
    assert (sys.gettrace(), sys.getprofile(), gc.isenabled()) == before


def test_a_variable_that_changes_before_the_backward_is_an_error():
    scale = 2

    def function(x):
        (y := x * 1).register_hook(lambda gradient: gradient * scale)
        return y.sum()

    compiled, x = dtm.compile(function), X.clone().requires_grad_()
    for scale in (2, 3):
        assert_close(torch.autograd.grad(compiled(x), x)[0], torch.full((3,), float(scale)))
    loss, scale = compiled(x), 4
    with pytest.raises(dtm.Error, match=r"test_recording.py:\d+.*'scale'.*since the forward"):
        loss.backward()


@on("two_ranks")
def test_an_attribute_that_changes_before_the_backward_is_seen():
    def forward(m, x):
        (y := m.inner(x)).register_hook(lambda gradient: gradient * m.scale)
        return y.sum()

    gradients = []
    for model in planned(Net(forward, inner=mlp()), PLAN):
        model.scale, x = 1.0, torch.ones(2, 4, requires_grad=True)
        with warnings.catch_warnings(action="ignore"):
            loss, model.scale = model(x), 4.0
        gradients += torch.autograd.grad(loss, x)
    assert_close(*gradients)


@on("two_ranks")
def test_a_cache_that_fills_once_compiles_and_a_counter_is_eager_from_the_first_call():
    def cached(m, x):
        return m.inner(x) * m.table.setdefault("scale", 2)

    def counted(m, x):
        m.calls += 1
        return m.inner(x) * m.calls

    for forward, reasons in (cached, []), (counted, ["this changes 'calls' in every call"]):
        model, reference = planned(Net(forward, inner=mlp()), PLAN)
        for each in model, reference:
            each.table, each.calls = {}, 0
        for _ in range(3):
            with warnings.catch_warnings(action="ignore"):
                assert_close(model(torch.ones(2, 4)), reference(torch.ones(2, 4)))
            assert [each.reason for each in dtm.explain(model).eager_modules] == reasons
            assert (model.table, model.calls) == (reference.table, reference.calls)


class Operands:
    """Checks, before each call, that the stack has a function where we think."""

    def __init__(self):
        self.checked = 0

    def actions_for(self, code):
        found = frame_internals.instructions_of(code)
        calls = {at: each for at, each in found if each.name == CALL_INSTRUCTION}
        return {at: lambda frame, each=each: self.check(frame, each) for at, each in calls.items()}

    def wants(self, _):
        return True

    def start(self, frame):
        assert frame_internals.Slots(frame).function().__code__ is frame.f_code

    def check(self, frame, instruction):
        slots, at = frame_internals.Slots(frame), instruction.top - instruction.number - 1
        assert callable(slots[at + 1] if slots[at] is slots.EMPTY else slots[at])
        self.checked += 1


def test_operands_are_found_in_any_code():
    # Over 256 names need EXTENDED_ARG.
    wide = eval(f"lambda f: [{', '.join(f'f(n{i}=1)' for i in range(300))}]")
    listener = Operands()
    with events.listening(listener):
        wide(dict)
        argparse.ArgumentParser().format_help()
        pprint.pformat(list(dis.get_instructions(pprint.pformat)))
        inspect.signature(nn.Linear), copy.deepcopy(nn.Linear(1, 1))
    assert listener.checked > 3000


def test_the_stack_is_as_deep_as_python_says_in_all_of_a_large_module():
    pending = [compile(inspect.getsource(inspect), "inspect", "exec")]
    while pending:
        code = pending.pop()
        pending += filter(inspect.iscode, code.co_consts)
        depths = frame_internals._depths(code, list(dis.get_instructions(code))).values()
        assert min(depths) >= 0 and max(depths) <= code.co_stacksize


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.update({"key": 1}),
        lambda table: table.__ior__({"key": 1}),
        lambda table: table.setdefault("key", 1),
        lambda table: table.__init__(key=1),
    ],
)
def test_each_way_to_change_a_dict_changes_its_version(kind, change):
    table, versions = kind(), set()
    for step in change, kind.popitem, change, kind.clear, change, lambda t: t.update(key=2), len:
        versions.add(extension.versions_of((table,)))
        step(table)
    assert len(versions) == 7 and extension.versions_of((table,)) in versions
