"""Reads the bytecode around a branch, to tell whether one side does nothing but raise.

`assert c` and `if not c: raise ValueError(...)` both compile to a conditional jump, one side of
which builds an exception and raises it. Whatever is not recognized here counts as a real branch.
"""

import bisect
import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

# Stands in a message for a value that is not known while tracing.
BLANK = "..."
# Integrations add to this. Each names, by its module and its name, a function that does nothing
# with its arguments but test one and raise with the other as the message.
CHECKS_WITH_MESSAGES: set[tuple[str, str]] = {("torch", "_assert"), ("torch", "_check")}
_UNKNOWN, _NULL = object(), object()

_NO_OPS = {"NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "KW_NAMES", "COPY_FREE_VARS"}
_VARIABLES = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
# The other instructions that compute one value from those on top of the stack.
_COMPUTING = (
    *("LOAD_CLOSURE", "BUILD_", "BINARY_", "UNARY_", "LIST_", "CALL_INTRINSIC_"),
    *("COMPARE_OP", "IS_OP", "CONTAINS_OP", "MAKE_FUNCTION", "GET_ITER"),
)
_ENDS_HANDLING = "POP_EXCEPT", "RETURN", "RAISE", "YIELD", "CHECK_EG"


class Failure(NamedTuple):
    """The exception that a check raises."""

    kind: type[Exception]
    message: str


class _Call(NamedTuple):
    """The value of a call, which is not made."""

    function: Any
    args: list[Any]


class _Code:
    """The instructions of a function that do something, addressed by their positions."""

    def __init__(self, code: CodeType) -> None:
        self.steps = [each for each in dis.get_instructions(code) if each.opname not in _NO_OPS]
        self._offsets = [each.offset for each in self.steps]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def at(self, offset: int) -> int:
        """The position at which a jump to `offset` goes on."""
        return bisect.bisect_left(self._offsets, offset)

    def running(self, frame: FrameType) -> int:
        at = bisect.bisect_right(self._offsets, frame.f_lasti) - 1
        # Python 3.11 makes some calls in the PRECALL before their CALL.
        return at + (dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL")

    def handler(self, at: int) -> int | None:
        """Where an exception from the instruction `at` goes."""
        offset = self._offsets[at]
        return next((self.at(h.target) for h in self._handlers if h.start <= offset < h.end), None)

    def effect(self, at: int) -> int:
        """By how many values the stack grows."""
        step = self.steps[at]
        return (
            -step.argval - 1 if step.opname == "CALL" else dis.stack_effect(step.opcode, step.arg)
        )

    def value_of(self, last: int, frame: FrameType) -> Any:
        """The value of the expression that ends with the instruction `last`."""
        first, depth = last, self.effect(last)
        while depth < 1 and first > 0:
            first -= 1
            depth += self.effect(first)
        stack = _Stack(_variables(frame))
        is_straight = not any(step.is_jump_target for step in self.steps[first + 1 : last + 1])
        is_read = is_straight and all(map(stack.run, self.steps[first : last + 1]))
        return stack.pop(1)[0] if is_read else _UNKNOWN


_code_of = functools.lru_cache(maxsize=256)(_Code)


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_builtins, **frame.f_globals, **frame.f_locals}


def _attribute(owner: Any, name: str) -> Any:
    """The attribute, if reading it runs none of the user's code."""
    if isinstance(owner, torch.Tensor):
        return getattr(owner, name) if name in ("shape", "ndim", "dtype") else _UNKNOWN
    found = inspect.getattr_static(owner, name, _UNKNOWN)
    if isinstance(owner, str):
        return owner if name == "format" else _UNKNOWN
    return found if inspect.ismodule(owner) or not hasattr(type(found), "__get__") else _UNKNOWN


def _text(value: Any, convert: Callable[[Any], Any] | None = None, spec: str = "") -> str:
    if type(value) is _Call and type(value.function) is str:
        return value.function  # The template of `"...".format(...)`.
    parts = value if type(value) in (tuple, list, torch.Size) else [value]
    if all(type(part) in (str, int, float, bool, type(None), torch.dtype) for part in parts):
        return format(convert(value) if convert else value, spec)
    return BLANK


class _Stack:
    """Evaluates straight-line code as far as that needs only constants and variables."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = dict(variables)
        self.values: list[Any] = []

    def pop(self, count: int) -> list[Any]:
        rest = max(len(self.values) - count, 0)
        popped, self.values = self.values[rest:], self.values[:rest]
        return [_UNKNOWN] * (count - len(popped)) + popped

    def run(self, step: dis.Instruction) -> bool:
        """Returns False if `step` may do more than compute a value."""
        name, argument = step.opname, step.argval
        if name == "STORE_FAST":
            (self._variables[argument],) = self.pop(1)
        elif name in _VARIABLES:
            self._push(self._variables.get(argument, _UNKNOWN), step, pops=0)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._push(_attribute(self.pop(1)[0], argument), step, pops=1)
        elif name == "CALL":
            function, *args = (each for each in self.pop(argument + 2) if each is not _NULL)
            self.values.append(_Call(function, args))
        elif name in (pushed := {"PUSH_NULL": _NULL, "LOAD_ASSERTION_ERROR": AssertionError}):
            self.values.append(pushed[name])
        elif name == "LOAD_CONST":
            self.values.append(argument)
        elif name == "FORMAT_VALUE" or name.startswith(_COMPUTING):
            operands = self.pop(1 - dis.stack_effect(step.opcode, step.arg))
            self.values.append(self._computed(step, operands))
        else:
            return False
        return True

    def _push(self, value: Any, step: dis.Instruction, pops: int) -> None:
        """An instruction that loads a function pushes a second value for the call."""
        if dis.stack_effect(step.opcode, step.arg) + pops == 2:
            self.values.append(_NULL)
        self.values.append(value)

    @staticmethod
    def _computed(step: dis.Instruction, operands: list[Any]) -> Any:
        if step.opname == "FORMAT_VALUE":
            return _text(operands[0], step.argval[0], *(s for s in operands[1:] if type(s) is str))
        if step.opname == "BUILD_TUPLE":
            return tuple(operands)
        if not any(type(each) is str for each in operands):
            return _UNKNOWN
        if step.opname == "BUILD_STRING" or step.argrepr == "+":
            return "".join(map(_text, operands))
        return operands[0] if step.argrepr == "%" else _UNKNOWN


def message_of(message: Any) -> str:
    """The text of a message, which may be a function that makes it, as `torch._check` takes."""
    if not isinstance(message, FunctionType):
        return _text(message)
    stack = _Stack({**message.__globals__, **inspect.getclosurevars(message).nonlocals})
    *steps, last = _code_of(message.__code__).steps
    if last.opname == "RETURN_CONST":
        return _text(last.argval)
    return _text(*stack.pop(1)) if all(map(stack.run, steps)) else BLANK


def _failure(raised: Any) -> Failure | None:
    kind, args = raised if type(raised) is _Call else (raised, [])
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or len(args) > 1:
        return None
    # A constructor of the user's might not take a message.
    if any(isinstance(getattr(kind, name), FunctionType) for name in ("__init__", "__new__")):
        return None
    return Failure(kind, _text(*args) if args else "")


def _raised_from(code: _Code, at: int, frame: FrameType) -> tuple[Failure, int] | None:
    """What the code from `at` on raises and where, if that is all it does."""
    stack = _Stack(_variables(frame))
    while (step := code.steps[at]).opname != "RAISE_VARARGS":
        # A chain such as `a < b < c` drops b when it ends early.
        is_cleanup = step.opname == "POP_TOP" and not stack.values
        if not (step.opname == "JUMP_FORWARD" or is_cleanup or stack.run(step)):
            return None
        at = code.at(step.argval) if step.opname == "JUMP_FORWARD" else at + 1
    failure = _failure(*stack.pop(1)) if step.arg == 1 else None
    return failure and (failure, at)


def _jumps_if(step: dis.Instruction) -> bool | None:
    """The truth value on which `step` jumps, or None if it is no such jump."""
    if not step.opname.startswith("POP_JUMP"):
        return None
    return {"TRUE": True, "FALSE": False}.get(step.opname.rpartition("_")[2])


def _is_call_of(code: _Code, at: int, frame: FrameType, functions: Collection[Any]) -> bool:
    call = code.value_of(at, frame) if code.steps[at].opname == "CALL" else None
    return type(call) is _Call and any(call.function is each for each in functions)


def check_at(frame: FrameType, tests: Collection[Any]) -> tuple[bool, Failure] | None:
    """If `frame` is about to branch and one side only raises: the other's truth value, and what.

    The frame may also be calling one of `tests`, such as `bool`, to branch on its result.
    """
    code = _code_of(frame.f_code)
    at = code.running(frame)
    at += _is_call_of(code, at, frame, tests)
    if (jumps_if := _jumps_if(code.steps[at])) is None:
        return None
    for start, truth in (code.at(code.steps[at].argval), jumps_if), (at + 1, not jumps_if):
        if found := _raised_from(code, start, frame):
            failure, raise_at = found
            return None if _catches(code, raise_at, frame, failure.kind) else (not truth, failure)
    return None


def is_only_tested(frame: FrameType, checks: Collection[Any]) -> bool:
    """Whether the result of `frame`'s call, after any comparison, only decides a branch.

    It may also be an argument of one of `checks`.
    """
    code = _code_of(frame.f_code)
    if code.steps[start := code.running(frame)].opname != "CALL":
        return False
    above = 0  # The number of values on the stack above the result.
    for at in range(start + 1, len(code.steps)):
        step = code.steps[at]
        if step.opcode in dis.hasjrel or step.opname == "SWAP" or step.opname == "COPY":
            return above == 0 and _jumps_if(step) is not None
        if step.opname == "COMPARE_OP" and above <= 1:
            above = 0
        elif (above := above + code.effect(at)) <= 0 or (above == 1 and _is_method(step, code, at)):
            return _is_call_of(code, at, frame, checks)
    return False


def is_only_a_message(frame: FrameType) -> bool:
    """Whether `frame` is formatting a part of an f-string that it then passes to a check."""
    code = _code_of(frame.f_code)
    if code.steps[start := code.running(frame)].opname != "FORMAT_VALUE":
        return False
    above = 0  # The number of values on the stack above the text.
    for at in range(start + 1, len(code.steps)):
        step = code.steps[at]
        if step.opcode in dis.hasjrel or step.opname == "SWAP" or step.opname == "COPY":
            return False
        if step.opname == "BUILD_STRING" and step.argval > above:
            above = 0
        elif (above := above + code.effect(at)) <= 0 or (above == 1 and _is_method(step, code, at)):
            call = code.value_of(at, frame) if step.opname == "CALL" else None
            return (
                type(call) is _Call
                and isinstance(check := call.function, FunctionType)
                and (check.__module__, check.__name__) in CHECKS_WITH_MESSAGES
            )
    return False


def _is_method(step: dis.Instruction, code: _Code, at: int) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD") and code.effect(at) == 1


def _is_pytorchs_context(code: _Code, handler: int, frame: FrameType) -> bool:
    """Whether `handler` is that of a `with` such as `torch.no_grad()`, which swallows nothing."""
    for at, step in enumerate(code.steps):
        if step.opname == "BEFORE_WITH" and code.handler(at + 1) == handler:
            call = code.value_of(at - 1, frame)
            module = getattr(call.function, "__module__", "") if type(call) is _Call else ""
            return f"{module}.".startswith("torch.")
    return False


def _is_cleanup(code: _Code, at: int) -> bool:
    return code.steps[at].opname == "POP_EXCEPT" and code.steps[at + 1].opname == "RERAISE"


def _catches(code: _Code, raise_at: int, frame: FrameType, kind: type[Exception]) -> bool:
    """Whether an exception from `raise_at` may fail to leave the frame, or leave it changed."""
    pending, seen = [code.handler(raise_at)], {None}
    while pending:
        if (at := pending.pop()) is None or at in seen:
            continue
        seen.add(at)  # type: ignore[arg-type]
        step = code.steps[at]
        if step.opname == "RERAISE" or (step.opname == "RAISE_VARARGS" and step.arg == 0):
            pending.append(code.handler(at))
        elif step.opname == "WITH_EXCEPT_START":
            if not _is_pytorchs_context(code, at - 1, frame):
                return True
            pending.append(at + 2)
        elif step.opname == "CHECK_EXC_MATCH":
            caught = code.value_of(at - 1, frame)
            classes = caught if type(caught) is tuple else (caught,)
            if not all(isinstance(each, type) for each in classes) or issubclass(kind, classes):
                return True
            pending.append(code.at(code.steps[at + 1].argval))
        elif step.opname.startswith(_ENDS_HANDLING) and not _is_cleanup(code, at):
            return True
        else:
            if step.opcode in dis.hasjrel:
                pending.append(code.at(step.argval))
            if not step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
                pending.append(at + 1)
    return False


def any_catches(frames: Iterable[FrameType], kind: type[Exception]) -> bool:
    """Whether one of `frames` may handle an exception from the call that it is making."""
    codes = ((_code_of(frame.f_code), frame) for frame in frames)
    return any(_catches(code, code.running(frame), frame, kind) for code, frame in codes)
