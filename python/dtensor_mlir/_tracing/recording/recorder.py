"""Logs what each instruction of the traced code reads and changes."""

import contextlib
import dis
import functools
import gc
import importlib.util
import inspect
import signal
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from ..._compat.python import CALL_INSTRUCTION
from ..._core.block_masks import masks
from ..context import TraceContext
from . import events, purity
from .accesses import Accesses
from .frame_internals import Instruction, Slots, instructions_of
from .opaque_calls import OpaqueCalls, call_for_user
from .places import MISSING, is_array
from .purity import Code

Handler = Callable[["Recorder", Instruction, FrameType], None]

_HANDLERS: dict[str, Handler] = {}
# The numbers by which BINARY_OP names operators such as `+=` start here.
_FIRST_IN_PLACE = 13


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _writes(instruction: Instruction) -> bool:
    return instruction.name.startswith(("STORE", "DELETE"))


@functools.lru_cache(maxsize=4096)
def _handled(code: CodeType) -> list[tuple[int, Handler, Instruction]]:
    found = instructions_of(code)
    return [(at, _HANDLERS[each.name], each) for at, each in found if each.name in _HANDLERS]


def _signal_handlers() -> set[int]:
    """The `id` of the code of each handler, which may interrupt the traced code."""
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = (getattr(each, "func", each) for each in handlers if callable(each))
    return {id(getattr(each, "__code__", None)) for each in functions}


class Recorder:
    """Watches the code that runs in this thread while `context` is current."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self.accesses = Accesses(context)
        self._calls = OpaqueCalls(context, self.accesses)
        self._is_deaf = False
        self._actions: dict[int, Mapping[int, events.Action] | None] = {}
        # Keeps the keys of `_actions` from being reused.
        self._codes: list[CodeType] = []
        self._signal_handlers = _signal_handlers()
        self._interruption: FrameType | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._actions.clear)
            # A collection would run the finalizers of unrelated objects in the traced code.
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            stack.enter_context(events.listening(self))
            yield

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        """Records nothing of the enclosed code, which must run none of the user's."""
        outer, self._is_deaf = self._is_deaf, True
        try:
            with events.resting():
                yield
        finally:
            self._is_deaf = outer

    def actions_for(self, code: CodeType) -> Mapping[int, events.Action] | None:
        try:
            return self._actions[id(code)]
        except KeyError:
            self._codes.append(code)
        actions = None
        if purity.kind_of(code) is not Code.TRUSTED:
            actions = {at: functools.partial(do, self, each) for at, do, each in _handled(code)}
        self._actions[id(code)] = actions
        return actions

    def wants(self, frame: FrameType) -> bool:
        if self._is_deaf or not self._context.is_current():
            return False
        if id(frame.f_code) in self._signal_handlers:
            self._interruption = frame
        if self._interruption is not None:
            if any(each is self._interruption for each, _ in traceback.walk_stack(frame)):
                return False
            self._interruption = None
        kind = purity.kind_of(frame.f_code)
        while kind is Code.AS_ITS_CALLER and (caller := frame.f_back) is not None:
            frame, kind = caller, purity.kind_of(caller.f_code)
        return kind is Code.RECORDED or frame.f_code is call_for_user.__code__

    def calling(self, function: Callable[..., Any]) -> None:
        """Logs that the tracer itself is about to call `function`, which is external."""
        self.accesses.reach(function)
        self._calls.before(function, ())

    def start(self, frame: FrameType) -> None:
        accesses, code, slots = self.accesses, frame.f_code, Slots(frame)
        defined = self._calls.defined
        defined.update((id(each), each) for each in code.co_consts if type(each) is CodeType)
        # A function that the code has not made may come from trusted code, as a custom op's does.
        function = slots.function()
        is_evaluated = not code.co_flags & inspect.CO_OPTIMIZED
        is_made_here = id(code) in defined or is_evaluated or masks.is_rebuilt(function)
        if accesses.is_external(function) or not is_made_here:
            accesses.function(function)
            accesses.reach(frame.f_globals, frame.f_builtins)
        if code.co_name.startswith("__") and code.co_argcount:
            # Python finds a method such as `__getitem__` by itself, with no instruction to see.
            receiver = slots[0]
            if code.co_varnames[0] in code.co_cellvars:
                receiver = receiver.cell_contents
            accesses.lookup(type(receiver), code.co_name)

    # Variables.

    @_handles(
        "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL"
    )
    def _global(self, instruction: Instruction, frame: FrameType) -> None:
        self.accesses.item(frame.f_globals, instruction.value, _writes(instruction))
        if instruction.value not in frame.f_globals:
            self.accesses.item(frame.f_builtins, instruction.value)

    @_handles(
        "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF"
    )
    def _cell(self, instruction: Instruction, frame: FrameType) -> None:
        if instruction.value != "__class__":
            self.accesses.cell(
                Slots(frame)[instruction.number], instruction.value, _writes(instruction)
            )

    @_handles("IMPORT_NAME")
    def _import(self, instruction: Instruction, frame: FrameType) -> None:
        relative = "." * Slots(frame)[instruction.top - 1] + instruction.value
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
            self.accesses.reach(sys.modules)
            for each in name, name.partition(".")[0]:
                self.accesses.item(sys.modules, each)

    # Attributes and items.

    @_handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "STORE_ATTR", "DELETE_ATTR")
    def _attribute(self, instruction: Instruction, frame: FrameType) -> None:
        owner = Slots(frame)[instruction.top]
        self.accesses.attribute(owner, instruction.value, _writes(instruction))

    @_handles("LOAD_SUPER_ATTR")
    def _super_attribute(self, instruction: Instruction, frame: FrameType) -> None:
        owner = Slots(frame)[instruction.top]
        self.accesses.lookup(
            owner if issubclass(type(owner), type) else type(owner), instruction.value
        )

    @_handles("BINARY_SUBSCR", "STORE_SUBSCR")
    def _subscript(self, instruction: Instruction, frame: FrameType) -> None:
        slots = Slots(frame)
        container, key = slots[instruction.top - 1], slots[instruction.top]
        self.accesses.subscript(container, key, _writes(instruction))
        self._calls.expose([key] if purity.native_base(type(container)) is not dict else ())
        if _writes(instruction) and (type(key) is slice or is_array(type(container))):
            self._calls.expose([slots[instruction.top - 2]])

    @_handles("BINARY_SLICE", "STORE_SLICE")
    def _slice(self, instruction: Instruction, frame: FrameType) -> None:
        slots, top = Slots(frame), instruction.top
        key = slice(slots[top - 1], slots[top])
        self.accesses.subscript(slots[top - 2], key, _writes(instruction))
        if _writes(instruction):
            self._calls.expose([slots[top - 3]])

    @_handles("DELETE_SUBSCR")
    def _delete_item(self, instruction: Instruction, frame: FrameType) -> None:
        self.accesses.contents(Slots(frame)[instruction.top - 1], writes=True)

    @_handles("CONTAINS_OP")
    def _contains(self, instruction: Instruction, frame: FrameType) -> None:
        slots = Slots(frame)
        key, container = slots[instruction.top - 1], slots[instruction.top]
        if issubclass(type(container), dict):
            self.accesses.item(container, key)
        elif type(container) is types.MappingProxyType:
            self.accesses.subscript(container, key)
        else:
            self._calls.expose([key])
            self.accesses.contents(container)

    # Operators.

    @_handles(
        *("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"),
        *("SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "GET_LEN", "MATCH_MAPPING"),
        *(name for name in dis.opmap if name.startswith("UNARY")),
    )
    def _use_contents(self, instruction: Instruction, frame: FrameType) -> None:
        self.accesses.contents(Slots(frame)[instruction.top])

    @_handles(*(name for name in dis.opmap if "IF_TRUE" in name or "IF_FALSE" in name))
    def _test(self, instruction: Instruction, frame: FrameType) -> None:
        value = Slots(frame)[instruction.top]
        if type(value) is not bool:
            kind = type(value)
            # An object with neither method, such as a file, is true whatever its state.
            if any(self.accesses.lookup(kind, n) is not MISSING for n in ("__bool__", "__len__")):
                self.accesses.contents(value)

    @_handles("BINARY_OP", "COMPARE_OP")
    def _binary(self, instruction: Instruction, frame: FrameType) -> None:
        slots = Slots(frame)
        left, right = slots[instruction.top - 1], slots[instruction.top]
        self._calls.expose((left, right))
        if instruction.name == "BINARY_OP" and instruction.number >= _FIRST_IN_PLACE:
            self.accesses.contents(left, writes=True)

    @_handles("FORMAT_VALUE")
    def _format(self, instruction: Instruction, frame: FrameType) -> None:
        _, has_specification = instruction.value
        self._calls.expose([Slots(frame)[instruction.top - has_specification]])

    @_handles("YIELD_VALUE")
    def _yield(self, instruction: Instruction, frame: FrameType) -> None:
        # Native code may be what takes the values, as in `chain.from_iterable(generator)`.
        if issubclass(type(value := Slots(frame)[instruction.top]), dict):
            self.accesses.contents(value)

    @_handles("MATCH_CLASS")
    def _match(self, instruction: Instruction, frame: FrameType) -> None:
        slots, top = Slots(frame), instruction.top
        subject, kind, keywords = slots[top - 2], slots[top - 1], slots[top]
        self.accesses.attribute(kind, "__match_args__")
        for name in *getattr(kind, "__match_args__", ())[: instruction.number], *keywords:
            self.accesses.attribute(subject, name)

    # Calls.

    @_handles(CALL_INSTRUCTION)
    def _call(self, instruction: Instruction, frame: FrameType) -> None:
        # The stack has a method and its object, or else an empty slot and any callable.
        slots, at = Slots(frame), instruction.top - instruction.number - 1
        if slots[at] is Slots.EMPTY:
            at += 1
        self._before_call(slots, at, [slots[each] for each in range(at + 1, instruction.top + 1)])

    @_handles("CALL_FUNCTION_EX")
    def _call_unpacking(self, instruction: Instruction, frame: FrameType) -> None:
        slots, has_keywords = Slots(frame), instruction.number & 1
        at = instruction.top - has_keywords - 1
        args, kwargs = slots[at + 1], slots[at + 2] if has_keywords else {}
        self.accesses.contents(args)
        self.accesses.contents(kwargs)
        if type(args) in (tuple, list) and type(kwargs) is dict:
            self._before_call(slots, at, [*args, *kwargs.values()])
        else:
            slots[at] = self._calls.watched(slots[at])

    def _before_call(self, slots: Slots, at: int, args: list[Any]) -> None:
        if replacement := self._calls.before(slots[at], args):
            slots[at] = replacement
