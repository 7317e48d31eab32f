"""Logs what a call may read and change, if the function is native or trusted and so not recorded.

Such a function is refused unless it is pure. A pure one may read all that its arguments hold, and
may change the containers among them. Common functions are known more exactly.
"""

import contextlib
import contextvars
import functools
import gc
import logging
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..._core import sizes, trees
from ..._core.floats import VaryingFloat
from ..context import TraceContext
from ..refusals import not_compilable
from ..tensors import Traced, real_type
from . import purity
from .accesses import STATELESS, Accesses
from .holding import holds_traced
from .log import called_by_user, culprit
from .places import MISSING, SEQUENCES, Query

Function = Callable[..., Any]

_MEMOIZED = type(functools.cache(len))
_BOUND = types.BuiltinFunctionType, types.MethodWrapperType
_UNBOUND = types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType

# These look at no more than their arguments' classes.
_BLIND = {isinstance, issubclass, callable, id, super, weakref.ref, functools.partial}
# These read the containers that they are given, but not those inside, and change none.
_SHALLOW = {len, bool, iter, list, tuple, set, frozenset, enumerate, zip, reversed}
_READS_ATTRIBUTE = {"getattr", "hasattr", "__getattribute__"}
_WRITES_ATTRIBUTE = {"setattr", "delattr", "__setattr__", "__delattr__"}
_READS_ANY_ATTRIBUTE = {"dir", "format", "__reduce_ex__", "__getstate__", "methodcaller"}
# The methods of containers that do not look inside their arguments, and those that change nothing.
_STORING = {"append", "appendleft", "add", "insert", "setdefault", "__setitem__"}
_LISTING = {"keys", "values", "items", "copy", "__iter__", "__len__", "__reversed__"}
_READS_KEY = {"get", "__getitem__", "__contains__"}

# These call a function that they are given, as `key` or at this position.
_CALLS_ARGUMENT = dict.fromkeys(("map", "filter", "reduce", "starmap", "call"), 0)
_CALLS_ARGUMENT |= dict.fromkeys(("accumulate", "groupby"), 1)
_CALLS_KEY = {"sorted", "sort", "min", "max"}


def _type_of(value: Any) -> type:
    if (kind := type(value)) is Traced or kind is VaryingFloat:
        return real_type(value)
    return int if kind is torch.SymInt else float if kind is torch.SymFloat else kind


def _is_value(key: Any) -> bool:
    """Whether a later call can make a key that a cache takes for the same one."""
    if key is None or isinstance(key, type | torch.dtype):
        return True
    if callable(key) or isinstance(key, torch.Tensor) or holds_traced(key):
        return False
    return any("__eq__" in vars(base) for base in type(key).__mro__[:-1])


def _set(variable: contextvars.ContextVar[Any], value: Any) -> None:
    # Only a token can unset a variable. Its guard holds the new value instead, which is as right.
    if value is not MISSING:
        variable.set(value)


def _calling(function: Function) -> Function:
    return lambda *args, **kwargs: function(*args, **kwargs)


def call_for_user(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The recorder takes this frame for the user's, and so records the libraries below it."""
    return function(*args, **kwargs)


def _qualified_name(function: Any, receiver: Any) -> str:
    """The name of a native function, such as "math.sin" or "builtins.list.append"."""
    owner = getattr(function, "__objclass__", None)
    if owner is None and receiver is not MISSING:
        is_class = issubclass(type(receiver), type)
        owner = purity.native_base(receiver if is_class else type(receiver))
    if owner is not None:
        return f"{purity.name_of(owner)}.{function.__name__}"
    if isinstance(function, torch.ScriptFunction):  # It has the name of the user's function.
        return "torch.ScriptFunction"
    module = getattr(function, "__module__", None) or type(function).__module__
    return f"{module}.{getattr(function, '__name__', type(function).__name__)}"


class OpaqueCalls:
    """`defined` has, by `id`, the code of the functions that have been made during the trace."""

    def __init__(self, context: TraceContext, accesses: Accesses) -> None:
        self._context, self._accesses = context, accesses
        self.defined: dict[int, types.CodeType] = {}
        self._was_inference_mode = torch.is_inference_mode_enabled()

    def before(self, function: Any, args: Sequence[Any]) -> Function | None:
        """Logs a call that is about to happen. `args` ends with the keyword arguments' values.

        Returns None, or a function to call with the same arguments in place of `function`.
        """
        given = function
        while True:
            kind = type(function)
            if function is logging.Logger.isEnabledFor or kind is _MEMOIZED:
                return self._memoized(given, function, args)
            if kind is types.FunctionType:
                return self._python(given, function, args)
            if kind is types.MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif kind is functools.partial:
                function, args = function.func, (*function.args, *args, *function.keywords.values())
            elif kind is staticmethod or kind.__name__ == "instancemethod":
                function = function.__func__
            elif issubclass(kind, type):
                return self._construct(given, function, args)
            elif type(call := self._accesses.lookup(kind, "__call__")) is types.FunctionType:
                function, args = call, (function, *args)
            elif call is MISSING:
                return None
            else:
                return self._native(given, function, args)

    def watched(self, function: Function) -> Function:
        """Wraps a function that opaque code will call, so that the user's line seems to call it.

        The wrapper is then recorded like that line, and so is its call of `function`.
        """
        wrapper, source = _calling(function), culprit().source
        wrapper.__code__ = wrapper.__code__.replace(
            co_filename=source.file, co_firstlineno=source.line
        )
        self.defined[id(wrapper.__code__)] = wrapper.__code__
        return wrapper

    def _watching_calls(self, given: Function, name: str) -> Function:
        """Stands in for `given`, which is a function such as `map` or `sorted`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            at = len(args) - 1 if name == "register_hook" else _CALLS_ARGUMENT.get(name, len(args))
            if 0 <= at < len(args) and args[at] is not None:
                args = *args[:at], self.watched(args[at]), *args[at + 1 :]
            if kwargs.get("key") is not None:
                kwargs["key"] = self.watched(kwargs["key"])
            return call_for_user(given, args, kwargs)

        return call

    def _require_pure(self, name: str, is_native: bool) -> None:
        # An exported graph stands for one call, so only Python's random numbers make it wrong.
        matters = not self._context.exported or "random" in name
        if matters and not purity.is_pure(name, is_native):
            raise not_compilable(
                f"{called_by_user(name)} has an effect, or a result that may differ in each call; "
                "call it outside the compiled code",
                culprit(),
            )

    def _is_seeded(self, name: str, args: Sequence[Any]) -> bool:
        """Whether this call gives a seed to a new random number generator, or uses that one."""
        if args and purity.is_generator(type(args[0])):
            if self._accesses.is_external(args[0]):
                return False
            return not name.endswith(".seed") or list(map(type, args[1:])) == [int]
        return name in purity.MAKES_GENERATOR and list(map(type, args)) == [int]

    def _python(
        self, given: Any, function: types.FunctionType, args: Sequence[Any]
    ) -> Function | None:
        if purity.kind_of(function.__code__) is not purity.Code.TRUSTED:
            return None
        name = f"{function.__module__}.{function.__qualname__}"
        self._reach_closure(function)
        self._require_pure(name, is_native=False)
        if function in (torch.Tensor.register_hook, Traced.register_hook) and args:
            return self._watching_calls(given, "register_hook")
        self.expose(args, writes=True, attributes=True)
        return self._setting(given, name, args)

    def _reach_closure(self, function: types.FunctionType) -> None:
        """A trusted decorator passes on what it holds, which is as external as it is itself."""
        if function.__closure__ and self._accesses.is_external(function):
            for held in gc.get_referents(*function.__closure__):
                is_new = not self._accesses.is_external(held)
                self._accesses.reach(held)
                if is_new and type(held) is types.FunctionType:
                    self._reach_closure(held)
                elif isinstance(held, contextlib.ContextDecorator):
                    # `@settings(config)` passes `config` on to a generator of the user's.
                    self._accesses.attributes(held, is_guarded=False)

    def _construct(self, given: Any, kind: Any, args: Sequence[Any]) -> Function | None:
        if kind is type and len(args) == 1:
            return _type_of if given is type else None
        if kind in _BLIND or kind in _SHALLOW:
            return self._native(given, kind, args)
        steps = [self._accesses.lookup(kind, name) for name in ("__new__", "__init__")]
        for step in (getattr(each, "__func__", each) for each in steps):
            if type(step) is types.FunctionType:
                self._python(step, step, args)
        if (base := purity.native_base(kind)) is object:
            return None
        if self._is_seeded(name := purity.name_of(base), args):
            # NumPy draws entropy before it uses the seed. Called by us, that is not recorded.
            return _calling(given)
        self._require_pure(name, is_native=True)
        self.expose(args)
        is_higher_order = given is base and base.__name__ in _CALLS_ARGUMENT
        return self._watching_calls(given, base.__name__) if is_higher_order else None

    def _native(self, given: Any, function: Any, args: Sequence[Any]) -> Function | None:
        kind, accesses, receiver = type(function), self._accesses, MISSING
        if function is gc.collect:
            # The finalizers that it runs are not the model's code.
            return self._context.paused()(gc.collect) if given is function else None
        if kind is operator.attrgetter:
            return functools.partial(self._get_attributes, function) if given is function else None
        if kind in _BOUND and getattr(function, "__module__", None) is None:
            receiver, args = function.__self__, (function.__self__, *args)
        elif kind in _UNBOUND and args:
            receiver = args[0]
        elif issubclass(kind, weakref.ref):
            if accesses.is_external(function):
                accesses.query((id(function), "()"), Query(function, "a weak reference"))
            return None
        elif kind is types.BuiltinFunctionType or kind is type:
            if function in _BLIND:
                return None
            if function in _SHALLOW:
                for each in args:
                    accesses.contents(each)
                return None
        name = _qualified_name(function, receiver)
        method = name.rpartition(".")[2]
        if not self._is_seeded(name, args):
            self._require_pure(name, is_native=True)
        if (
            method in _READS_ATTRIBUTE | _WRITES_ATTRIBUTE
            and len(args) > 1
            and type(args[1]) is str
        ):
            accesses.attribute(args[0], args[1], writes=method in _WRITES_ATTRIBUTE)
        elif function is vars and args:
            accesses.attribute(args[0], "__dict__")
        elif type(receiver) is contextvars.ContextVar:
            self._context_variable(receiver, method)
        elif issubclass(type(receiver), (dict, types.MappingProxyType, *SEQUENCES)):
            self._container_method(method, *args)
        elif accesses.is_external(receiver) and issubclass(type(receiver), torch.Tensor):
            # A tensor from outside becomes an argument in any op, but these methods are no ops.
            if method in ("tolist", "numpy", "data_ptr", "untyped_storage", "requires_grad_"):
                self._require_pure(f"Tensor.{method}", is_native=True)
            self.expose(args)
        else:
            self.expose(args, writes=True, attributes=method in _READS_ANY_ATTRIBUTE)
        is_higher_order = method in _CALLS_KEY or (method in _CALLS_ARGUMENT and given is function)
        if is_higher_order and not name.startswith(("torch", "numpy")):
            return self._watching_calls(given, method)
        return self._setting(given, name, args)

    def _container_method(self, method: str, container: Any, *args: Any) -> None:
        if args and method in (*_READS_KEY, "setdefault", "__setitem__"):
            self._accesses.subscript(container, args[0], writes=method not in _READS_KEY)
            return
        self._accesses.contents(container, writes=method not in _LISTING)
        if method in ("update", "extend"):
            for each in args:
                self._accesses.contents(each)
        elif method not in _STORING and method != "pop":
            self.expose(args)

    def _context_variable(self, variable: contextvars.ContextVar[Any], method: str) -> None:
        if self._accesses.is_external(variable):
            place = Query(variable.get, repr(variable.name), functools.partial(_set, variable))
            self._accesses.query((id(variable), "()"), place, writes=method != "get")

    def _get_attributes(self, getter: "operator.attrgetter[Any]", owner: Any) -> Any:
        paths = getter.__reduce__()[1]
        get = self.watched(getattr)
        found = [functools.reduce(get, path.split("."), owner) for path in paths]
        return found[0] if len(found) == 1 else tuple(found)

    def _setting(self, given: Any, name: str, args: Sequence[Any]) -> Function | None:
        if not purity.reports_setting(name) or any(type(a) not in trees.ATOMS for a in args):
            return None

        def ask(*args: Any, **kwargs: Any) -> Any:
            question = functools.partial(given, *args, **kwargs)
            self._accesses.query((name, *args, *kwargs.items()), Query(question, name))
            # Tracing leaves inference mode, but the code must not see that.
            if name.endswith("is_inference_mode_enabled") and self._was_inference_mode:
                return True
            return question()

        return ask

    def _memoized(self, given: Any, function: Any, args: Sequence[Any]) -> Function | None:
        """A cached function runs once, so only its result matters, and not what it reads."""
        if type(function) is _MEMOIZED and not self._accesses.is_external(function):
            return None

        def call(*given_args: Any, **kwargs: Any) -> Any:
            for _, leaf in trees.named_leaves(tuple(args)):
                if sizes.is_symbolic(leaf):
                    raise sizes.NotSymbolic(f"{function.__qualname__} keeps a size in its cache")
                if not (_is_value(leaf) or self._accesses.is_external(leaf)):
                    raise not_compilable(
                        f"{function.__qualname__} caches its result for a "
                        f"{_type_of(leaf).__name__} that is new in each call",
                        culprit(),
                    )
            question = functools.partial(given, *given_args, **kwargs)
            # The tensors that it makes must be real, since they stay in the cache.
            with self._context.paused():
                result = question()
                self._accesses.reach(result)
            key = id(function), "()", *args, *map(type, args), *kwargs
            self._accesses.query(key, Query(question, function.__qualname__))
            return result

        return call

    def expose(self, values: Iterable[Any], writes: bool = False, attributes: bool = False) -> None:
        """Logs that all that `values` hold may be read, and with `writes` that `values` may change.

        With `attributes`, that includes the attributes of instances.
        """
        accesses, seen = self._accesses, set[int]()
        pending = [each for each in values if type(each) not in STATELESS]
        direct = set(map(id, pending)) if writes else set()
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind in STATELESS or id(value) in seen or issubclass(kind, nn.Module):
                continue
            seen.add(id(value))
            base = purity.native_base(kind)
            if issubclass(base, type | types.FunctionType | types.ModuleType):
                continue
            if kind in (*_BOUND, functools.partial) and id(value) in direct:
                # It may be called later and unseen, as in `tree_map(log.append, shapes)`.
                self.before(value, ())
            accesses.contents(value, id(value) in direct)
            if base is types.SimpleNamespace or (attributes and base is object):
                accesses.attributes(value, is_guarded=not purity.is_trusted_class(kind))
            elif base.__module__ in ("builtins", "collections", "itertools") and base not in (
                *(object, types.GeneratorType, types.FrameType, types.TracebackType),
            ):
                # This also finds what a view or an iterator goes over.
                pending += gc.get_referents(value)
