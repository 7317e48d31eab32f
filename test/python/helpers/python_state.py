"""The kinds of Python state that a model may read.

Each function in `KINDS` makes new state that holds a small number, and returns a function that
reads it and one that sets it. The number starts as 1.
"""

import argparse
import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import fractions
import functools
import itertools
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import torch
from torch import nn

KINDS = {}
_numbers = itertools.count()


def kind(make):
    KINDS[make.__name__] = make
    return make


def setting(owner, name="value"):
    return functools.partial(setattr, owner, name)


class Plain:
    def __init__(self, value=1):
        self.value = value


@kind
def global_variable():
    scope = {"value": 1}
    return eval("lambda: value", scope), lambda new: scope.update(value=new)


@kind
def shadowed_builtin():
    scope = {}
    return eval("lambda: abs(1)", scope), lambda new: scope.update(abs=lambda _: new)


@kind
def closure():
    value = 1

    def put(new):
        nonlocal value
        value = new

    return lambda: value, put


@kind
def class_attribute():
    base = type("Base", (), {"value": 1})
    derived = type("Derived", (base,), {})
    return lambda: derived().value, setting(base)


@kind
def class_default_overridden():
    config = type("Config", (), {"value": 1})()
    return lambda: config.value, setting(config)


@kind
def absent_attribute():
    config = argparse.Namespace()
    return lambda: getattr(config, "val" + "ue".lower(), 1), setting(config)


@kind
def replaced_dict():
    config = Plain()
    return lambda: config.value, lambda new: setattr(config, "__dict__", {"value": new})


@kind
def changed_class():
    def having(value):
        return type("Having", (), {"value": value})

    config = having(1)()
    return lambda: config.value, lambda new: setattr(config, "__class__", having(new))


@kind
def slot():
    config = dataclasses.make_dataclass("Config", ["value"], slots=True)(1)
    return lambda: config.value, setting(config)


@kind
def copied_slot():
    config = dataclasses.make_dataclass("Config", ["value"], slots=True)(1)
    return lambda: copy.copy(config).value, setting(config)


@kind
def matched_class_attribute():
    base = type("Config", (), {"value": 1, "__match_args__": ("value",)})
    config = base()

    def read():
        match config:
            case base(value):
                return value

    return read, setting(base)


@kind
def item_read_as_an_attribute():
    config = type("Config", (dict,), {"__getattr__": dict.get})(value=1)
    return lambda: config.value, lambda new: config.update(value=new)


@kind
def attribute_read_as_an_item():
    config = type("Config", (Plain,), {"__getitem__": object.__getattribute__})()
    return lambda: config["value"], setting(config)


@kind
def native_property():
    config = type("Config", (Plain,), {"size": property(operator.attrgetter("value"))})()
    return lambda: config.size, setting(config)


@kind
def method_of_a_base_class():
    class Base:
        def get(self):
            return 1

    class Derived(Base):
        def get(self):
            return super().get()

    return lambda: Derived().get(), lambda new: setattr(Base, "get", lambda _: new)


@kind
def operator_method():
    class Table:
        def __getitem__(self, _):
            return 1

    table = Table()
    return lambda: table[0], lambda new: setattr(Table, "__getitem__", lambda *_: new)


@kind
def module_that_is_not_called():
    other = nn.Module()
    other.value = 1
    return lambda: other.value, setting(other)


@kind
def object_of_a_library():
    holder = collections.ChainMap({}, {"ratio": fractions.Fraction(1)})
    return lambda: int(holder["ratio"]), lambda new: holder.update(ratio=fractions.Fraction(new))


@kind
def library_iterator_in_native_code():
    table = collections.UserDict(value=1)
    return lambda: max(table.values()), lambda new: table.update(value=new)


@kind
def vars_of_an_object():
    config = Plain()
    return lambda: sum(vars(config).values()), setting(config)


@kind
def attribute_getter():
    configs = [Plain(Plain())]
    return lambda: max(map(operator.attrgetter("value.value"), configs)), setting(configs[0].value)


@kind
def dict_default():
    table = {}
    return lambda: table.get("value", 1), lambda new: table.update(value=new)


@kind
def dict_membership():
    table = {}

    def put(new):
        table.clear()
        table[new] = None

    return lambda: 2 if 2 in table else 3 if 3 in table else 1, put


@kind
def nested_dict_in_native_code():
    tables = {"first": {0: 0}}

    def put(new):
        tables["first"].clear()
        tables["first"].update(dict.fromkeys(range(new)))

    return lambda: sum(map(len, tables.values())), put


@kind
def keywords():
    options = {"value": 1}
    return lambda: Plain(**options).value, lambda new: options.update(value=new)


@kind
def order_of_a_dict():
    table = collections.OrderedDict.fromkeys((1, 2, 3))
    return lambda: next(iter(table)), lambda new: table.move_to_end(new, last=False)


@kind
def list_in_a_tuple():
    lists = ([1],)
    return lambda: lists[0][-1], lists[0].append


@kind
def set_membership():
    members = {1}
    return lambda: max(members), lambda new: (members.clear(), members.add(new))


@kind
def deque():
    recent = collections.deque([1], maxlen=1)
    return lambda: sum(recent), recent.append


@kind
def typed_array():
    values = array.array("i", [1])
    return lambda: values[0], functools.partial(values.__setitem__, 0)


@kind
def element_of_a_large_array():
    table = np.ones((300, 300), dtype=int)
    return lambda: int(table[3][5]), lambda new: table.fill(new)


@kind
def whole_array():
    table = np.ones(20000, dtype=int)
    return lambda: int(np.max(table)), functools.partial(table.__setitem__, -1)


@kind
def array_copied_into_another():
    table = np.ones(2, dtype=int)

    def read():
        copied = np.zeros((2, 2), dtype=int)
        copied[0], copied[1:] = table[:1], table[1:]
        return int(copied.min())

    return read, table.fill


@kind
def argument_of_a_decorator():
    config, stack = Plain(), []

    @contextlib.contextmanager
    def using(given):
        stack.append(given.value)
        yield
        stack.pop()

    return torch.no_grad()(using(config)(lambda: stack[-1])), setting(config)


@kind
def environment():
    # A rank inherits the variables that earlier tests have set.
    os.environ.pop(name := f"TEST_VALUE_{next(_numbers)}", None)
    return lambda: int(os.getenv(name, "1")), lambda new: os.environ.update({name: str(new)})


@kind
def context_variable():
    variable = contextvars.ContextVar("value", default=1)
    return lambda: variable.get(), variable.set


@kind
def thread_local():
    local = threading.local()
    return lambda: getattr(local, "value", 1), setting(local)


@kind
def weak_reference():
    reference = weakref.ref(config := Plain())
    return lambda: reference().value, setting(config)


@kind
def imported_module():
    name = f"imported_value_{next(_numbers)}"

    def put(new):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].value = new

    put(1)
    exec(f"def read():\n  import {name}\n  return {name}.value", scope := {})
    return scope["read"], put


@kind
def default_argument():
    def read(value=1):
        return value

    return read, lambda new: setattr(read, "__defaults__", (new,))


@kind
def default_keyword():
    def read(*, value=1):
        return value

    return read, lambda new: read.__kwdefaults__.update(value=new)


@kind
def reloaded_function():
    read = eval("lambda: 1", {})
    return read, lambda new: setattr(read, "__code__", eval(f"lambda: {new}").__code__)


@kind
def partial_keyword():
    make = functools.partial(Plain, value=1)
    return lambda: make().value, lambda new: make.keywords.update(value=new)


@kind
def cached_function():
    config = Plain()
    cached = functools.cache(lambda: config.value)
    return lambda: cached(), lambda new: (setattr(config, "value", new), cached.cache_clear())


@kind
def cached_function_with_keywords():
    config = Plain()
    cached = functools.cache(lambda fixed=None, varying=None: config.value if varying else 1)
    key = frozenset({1})

    def put(new):
        config.value = new
        cached.cache_clear()

    return lambda: cached(fixed=key | key) * cached(varying=key | key), put


@kind
def level_of_a_logger():
    (logger := logging.getLogger(f"test_value_{next(_numbers)}")).setLevel(1)
    return lambda: min(n for n in (1, 2, 3) if logger.isEnabledFor(n)), logger.setLevel
