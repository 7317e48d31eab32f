"""Finds the integers that the running code states, as opposed to those that it computes."""

import collections
import dis
import functools
import inspect
import itertools
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ...errors import is_library


def _integers(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        yield from (
            n for n in (value if type(value) in (tuple, list) else [value]) if type(n) is int
        )


def _user_frames() -> Iterator[FrameType]:
    """The innermost run of frames that are neither PyTorch's nor ours."""
    frame = inspect.currentframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    while frame and not is_library(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def is_literal_count(count: int) -> bool:
    """Whether the running function has `count` as a literal right before a -1."""
    frame = next(_user_frames(), None)
    return frame is not None and _has_literal_count(frame.f_code, count)


@functools.lru_cache(maxsize=256)
def _has_literal_count(code: CodeType, count: int) -> bool:
    written: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname != "LIST_APPEND":
            value = instruction.argval if instruction.opname == "LOAD_CONST" else None
            written += value if type(value) is tuple else [value]
    return (count, -1) in itertools.pairwise(written)


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether the source text of `inner` is part of that of `outer`. Unknown positions count."""
    if not (inner.positions and outer.positions) or None in (*inner.positions, *outer.positions):
        return True
    a: Any = inner.positions
    b: Any = outer.positions
    starts_inside = (a.lineno, a.col_offset) >= (b.lineno, b.col_offset)
    return bool(
        starts_inside and (a.end_lineno, a.end_col_offset) <= (b.end_lineno, b.end_col_offset)
    )


@functools.lru_cache(maxsize=256)
def _operands_of_call(
    function: CodeType, offset: int, tensors: frozenset[str]
) -> list[dis.Instruction]:
    """The instructions of the call at `offset`, and those that set the variables it uses.

    For `shape = (b, -1, self.width)` and then `q.view(shape)`, they are those of both lines.
    `tensors` names the variables that hold tensors.
    """
    code = list(dis.get_instructions(function))
    call = [each for each in code if each.offset <= offset][-1]
    # For each variable, the expressions that are stored in it: each is the one before the store.
    assigned = collections.defaultdict(list)
    value = code[0]
    for each in code:
        if each.opname in ("STORE_FAST", "STORE_DEREF"):
            assigned[each.argval].append(value)
        elif each.opname != "UNPACK_SEQUENCE":
            value = each
    found: dict[int, dis.Instruction] = {}
    pending = [call]
    while pending:
        expression = pending.pop()
        for each in code:
            if _is_within(each, expression):
                found[each.offset] = each
                if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                    # What made a tensor says nothing about a size that is read from it.
                    pending += () if each.argval in tensors else assigned.pop(each.argval, ())
    return list(found.values())


def _is_settled(frame: FrameType, name: str) -> bool:
    """Whether `name` is a closure's variable, of a function that has returned."""
    running = (each.f_code for each, _ in traceback.walk_stack(frame))
    return name in frame.f_code.co_freevars and not any(
        name in code.co_cellvars and frame.f_code.co_qualname.startswith(f"{code.co_qualname}.")
        for code in running
    )


def stated(module: nn.Module | None) -> Iterator[int]:
    """The integers that go into the running calls without being computed.

    They are literals, globals, settled variables of closures, and attributes of `module` or of its
    configs. A number that the calls do not use is left out, since it could equal a computed size
    by chance.
    """
    own = vars(module) if module is not None else {}
    tables = [own, *(getattr(each, "__dict__", {}) for each in own.values())]
    names = set()
    for frame in _user_frames():
        tensors = (name for name, each in frame.f_locals.items() if isinstance(each, torch.Tensor))
        for each in _operands_of_call(frame.f_code, frame.f_lasti, frozenset(tensors)):
            if each.opname == "LOAD_CONST":
                yield from _integers([each.argval])
            elif each.opname == "LOAD_GLOBAL":
                yield from _integers([frame.f_globals.get(each.argval)])
            elif each.opname == "LOAD_DEREF" and _is_settled(frame, each.argval):
                yield from _integers([frame.f_locals.get(each.argval)])
            elif each.opname == "LOAD_ATTR":
                names.add(each.argval)
    yield from _integers(table.get(name) for table in tables for name in names)
