"""Refusals of code that cannot be compiled, but that gives the right answer when run as Python.

In a planned module, a refusal makes that module run eagerly. In the body of a local_map, it makes
the body a fallback. Anywhere else it is the user's error.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..errors import Error, Source, user_source
from .context import TraceContext, current_context


class Culprit(NamedTuple):
    """The user's line, and the module whose own code ran it. A function has no module."""

    source: Source
    module: nn.Module | None


def culprit_here() -> Culprit:
    """The code that is running.

    A hook counts as code of the module that calls the hooked one. In the backward, the module is
    the one whose forward made the running autograd node.
    """
    context = current_context()
    return Culprit(user_source(), None if context is None else context.modules.running())


def _innermost(culprit: Culprit) -> Culprit:
    """Looks in Python's stack for a module below the culprit's, since only regions are tracked."""
    below = set() if culprit.module is None else set(culprit.module.modules())
    for frame, _ in traceback.walk_stack(sys._getframe()) if below else ():
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(owner, nn.Module) and owner in below:
            # A hook takes the module too, but is its caller's code. A decorator is its own.
            forward: Any = type(owner).forward
            while forward is not None and getattr(forward, "__code__", None) is not code:
                forward = getattr(forward, "__wrapped__", None)
            if forward is not None:
                return culprit._replace(module=owner)
    return culprit


class NotCompilable(Error):
    """Code that a compiled program cannot stand for. Make one with `not_compilable`."""

    def __init__(self, reason: str, culprit: Culprit) -> None:
        super().__init__(f"{culprit.source}: {reason}")
        self.reason, self.culprit = reason, culprit

    def __reduce__(self) -> tuple[type[Error], tuple[str]]:
        return Error, (str(self),)


def not_compilable(reason: str, culprit: Culprit | None = None) -> NotCompilable:
    """A refusal to be raised. It is noted on the trace, so it counts even if the model catches it.

    `reason` says what the code does, and after a semicolon what to write instead.
    """
    culprit = culprit or _innermost(culprit_here())
    if (context := current_context()) is not None:
        # The trace keeps a copy, since a traceback would keep traced tensors alive.
        context.refusals.append(NotCompilable(reason, culprit))
    return NotCompilable(reason, culprit)


@contextlib.contextmanager
def own_refusals(context: TraceContext) -> Iterator[None]:
    """Raises the first refusal of the enclosed code at its end, and takes all off the trace.

    So a refusal that the code has caught is raised all the same, and the caller may handle it.
    """
    start = len(context.refusals)
    try:
        yield
    except Exception as error:
        if isinstance(error, NotCompilable) or len(context.refusals) == start:
            raise
        # The code caught the refusal, and then failed in another way.
        raise context.refusals[start] from error
    else:
        if len(context.refusals) > start:
            raise context.refusals[start]
    finally:
        del context.refusals[start:]
