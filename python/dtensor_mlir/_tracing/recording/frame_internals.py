"""Reads the operands of the instruction that a frame is about to run, in CPython 3.11 and 3.12.

Python tells a tracer which instruction is next, but not which objects it acts on. Those are in the
frame's array of slots, which has the local variables, then the cells, and then the value stack.
"""

import ctypes
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ..._compat.python import FUNCTION_FIELD

_WORD = ctypes.sizeof(ctypes.c_void_p)
# A `PyFrameObject` has its header, `f_back`, and then a pointer to its `_PyInterpreterFrame`.
_POINTER_OFFSET = object.__basicsize__ + _WORD
# In the `_PyInterpreterFrame`, the slots follow nine words of other fields.
_FIRST_SLOT = 9

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD"}
_ENDS |= {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Instruction(NamedTuple):
    """An instruction, and the index of the slot that is the top of the stack before it runs."""

    name: str
    number: int
    value: Any
    top: int


def _depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """The depth of the stack before each reachable instruction, by its offset."""
    position = {each.offset: index for index, each in enumerate(instructions)}
    # A generator starts with the value that was sent to it, and a handler with the exception.
    pending = [(0, 1 if code.co_flags & _RESUMABLE else 0)]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending += [(each.target, each.depth + each.lasti + 1) for each in handlers]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for index in range(position[offset], len(instructions)):
            each = instructions[index]
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in _JUMPS:
                pending.append(
                    (each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True))
                )
            if each.opname in _ENDS:
                break
            depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return depths


def instructions_of(code: CodeType) -> Iterator[tuple[int, Instruction]]:
    """Each instruction of `code`, with the offset at which Python announces it."""
    instructions = list(dis.get_instructions(code))
    depths = _depths(code, instructions)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    prefix = None
    for each in instructions:
        offset = each.offset if prefix is None else prefix
        prefix = offset if each.opcode == dis.EXTENDED_ARG else None
        if prefix is None and offset in depths:
            top = variables + depths[offset] - 1
            yield offset, Instruction(each.opname, each.arg or 0, each.argval, top)


class Slots:
    """The slots of a frame that is stopped in a callback. An empty slot reads as `EMPTY`."""

    __slots__ = ("_start",)
    EMPTY = object()

    def __init__(self, frame: FrameType) -> None:
        fields = ctypes.c_size_t.from_address(id(frame) + _POINTER_OFFSET).value
        self._start = fields + _FIRST_SLOT * _WORD

    def __getitem__(self, index: int) -> Any:
        try:
            return ctypes.py_object.from_address(self._start + index * _WORD).value
        except ValueError:
            return self.EMPTY

    def __setitem__(self, index: int, new: Any) -> None:
        """Replaces the object in a slot that is not empty."""
        old = self[index]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
        ctypes.c_size_t.from_address(self._start + index * _WORD).value = id(new)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))

    def function(self) -> FunctionType:
        """The function that the frame is running."""
        function: FunctionType = self[FUNCTION_FIELD - _FIRST_SLOT]
        return function
