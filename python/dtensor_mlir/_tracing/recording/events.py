"""Calls a listener when a function starts, and before those of its instructions that matter.

Python 3.12 has `sys.monitoring` for this. Python 3.11 has only `sys.settrace`, so there a debugger
does not stop in code that is being traced.
"""

import contextlib
import cProfile
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, Protocol

Action = Callable[[FrameType], None]


class Listener(Protocol):
    def actions_for(self, code: CodeType) -> Mapping[int, Action] | None:
        """By offset, what to do before an instruction. None if `code` is never of interest."""

    def wants(self, frame: FrameType) -> bool:
        """Whether `frame`, whose code has actions, is of interest now."""

    def start(self, frame: FrameType) -> None: ...


@contextlib.contextmanager
def _by_settrace(listener: Listener) -> Iterator[None]:
    actions_for = listener.actions_for

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        if (actions := actions_for(frame.f_code)) is None or not listener.wants(frame):
            return None
        action_at = actions.get

        def on_instruction(frame: FrameType, event: str, _argument: Any) -> None:
            # A generator may be resumed after the listening has ended.
            if (action := action_at(frame.f_lasti)) and event == "opcode" and is_listening:
                try:
                    action(frame)
                except Exception:
                    # Python is about to stop tracing, but the exception may be handled.
                    sys.setprofile(
                        functools.partial(resume, sys.getprofile(), frame, frame.f_trace)
                    )
                    raise

        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        listener.start(frame)
        return on_instruction

    def resume(profiler: Any, frame: FrameType, on_instruction: Any, *_: Any) -> None:
        sys.setprofile(profiler if callable(profiler) else None)
        if isinstance(profiler, cProfile.Profile):
            profiler.enable()
        sys.settrace(on_call)
        frame.f_trace = on_instruction

    outer, is_listening = sys.gettrace(), True
    sys.settrace(on_call)
    try:
        yield
    finally:
        is_listening = False
        sys.settrace(outer)


@contextlib.contextmanager
def _by_monitoring(listener: Listener) -> Iterator[None]:
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined, unused-ignore]
    events, watched = monitoring.events, dict[int, CodeType]()

    def on_start(code: CodeType, _offset: int) -> Any:
        if listener.actions_for(code) is None:
            return monitoring.DISABLE
        if listener.wants(frame := sys._getframe(1)):
            if id(code) not in watched:
                watched[id(code)] = code
                monitoring.set_local_events(tool, code, events.INSTRUCTION)
            listener.start(frame)
        return None

    def on_instruction(code: CodeType, offset: int) -> Any:
        if (action := (listener.actions_for(code) or {}).get(offset)) is None:
            return monitoring.DISABLE
        if listener.wants(frame := sys._getframe(1)):
            action(frame)
        return None

    # Python reserves no role for the ids 3 and 4.
    tool = 4 if monitoring.get_tool(4) is None else 3
    monitoring.use_tool_id(tool, "dtensor-mlir")
    try:
        monitoring.register_callback(tool, events.PY_START, on_start)
        monitoring.register_callback(tool, events.INSTRUCTION, on_instruction)
        monitoring.set_events(tool, events.PY_START)
        yield
    finally:
        monitoring.set_events(tool, 0)
        for code in watched.values():
            monitoring.set_local_events(tool, code, 0)
        for event in events.PY_START, events.INSTRUCTION:
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


@contextlib.contextmanager
def _without_settrace() -> Iterator[None]:
    outer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(outer)


_HAS_MONITORING = hasattr(sys, "monitoring")
listening = _by_monitoring if _HAS_MONITORING else _by_settrace
# Lets code that is of no interest run at full speed, as it always does under `sys.monitoring`.
resting = contextlib.nullcontext if _HAS_MONITORING else _without_settrace
