"""Recovers, or explains, when the ranks find that they are about to do different things.

Before a run or an exchange of data, each rank states its intent, such as "calls Mlp #1 and
compiles", and the ranks compare these strings. If they differ, each rank sends the others a
`RankState`. From the same states all reach the same verdict: to compile again together, to let
another thread go first, or to raise.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from .._runtime.native import Disagreement
from ..errors import Error, user_source
from .differences import by_rank

_R = TypeVar("_R")

# A call that gives way to other threads sleeps for this long in total before it raises. Each sleep
# is as long as the earlier ones together, within the two limits.
_PATIENCE_SECONDS = 5.0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 1e-4, 0.05


class FailedElsewhere(Error):
    """Another rank failed, or did something else, inside the same `World.together` block."""


class _Recompile(BaseException):
    """Makes `Callee.call` try again and compile, because another rank has to compile.

    It is no `Exception`, so that no `except Exception` on the way can swallow it.
    """


class _GiveWay(BaseException):
    """Makes `Callee.call` release the world and try again, after a sleep unless it `goes_first`."""

    def __init__(self, goes_first: bool) -> None:
        self.goes_first = goes_first


class Peers(Protocol):
    """What a call needs of its `World`: the lock, and ways to tell other ranks of a failure."""

    lock: Any

    def share_failure(self, error: Exception) -> None: ...

    def abort(self, reason: str) -> None: ...


class Call:
    """A call of compiled code that this thread is making.

    Attributes:
        gradients: for a backward, the indices of the results that have one. None for a forward.
        has_run: whether a program has run, after which the call cannot be repeated.
        must_compile: whether it must compile along with other ranks, even if it has a program.
        slept: the seconds for which it has given way to other threads.
    """

    __slots__ = "callee", "gradients", "has_run", "must_compile", "slept"

    def __init__(self, callee: "Callee", gradients: Sequence[int] | None) -> None:
        self.callee, self.gradients = callee, gradients
        self.has_run = self.must_compile = False
        self.slept = 0.0

    def describe(self, world: Peers) -> str:
        """Names the call, in words that are the same on all ranks that make it."""
        number = self.callee.numbers.get(world)
        name = f"{self.callee.name} #{number}" if number else self.callee.name
        if self.gradients is None:
            return f"calls {name}"
        return f"runs the backward of {name} with gradients for the results {list(self.gradients)}"

    def locate(self, problem: Error) -> str:
        """Adds the user's line and module to an error that came before the program could run.

        If the program's first collective is known, the message blames that, as the runtime's does.
        """
        if not (first := self.callee.first_collective) or self.gradients is not None:
            return f"{user_source()}: {problem} (in {self.callee.name})"
        source, module = first["source"] or user_source(), first["module"] or self.callee.name
        return f"{source}: {first['kind']} cannot start: {problem} (in '{module}')"


class _Thread(threading.local):
    call: Call | None = None


this_thread = _Thread()


class Callee:
    """A module or a function that all ranks of a mesh call together.

    Attributes:
        numbers: its number in each world that has compiled it, which tells it from other callees
            of the same name, as in "Mlp #2".
        world: the world of its calls. None before the first, or if it has been used in several.
        first_collective: the manifest's record of the first collective of its latest forward.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.numbers: dict[Peers, int] = {}
        self.world: Peers | None = None
        self.first_collective: Mapping[str, Any] | None = None

    def enroll(self, world: Peers, number: int) -> None:
        self.numbers[world] = number
        self.world = world if len(self.numbers) == 1 else None

    def call(
        self, attempt: Callable[..., _R], *arguments: Any, gradients: Sequence[int] | None = None
    ) -> _R:
        """Calls `attempt(*arguments, must_compile)` until the ranks agree on what to run.

        `attempt` may be repeated, so it must have no side effect before its program runs.
        """
        outer = this_thread.call
        this_thread.call = call = Call(self, gradients)
        try:
            while True:
                try:
                    if (world := self.world) is None:
                        return attempt(*arguments, call.must_compile)
                    with world.lock:
                        try:
                            return attempt(*arguments, call.must_compile)
                        except Exception as error:
                            # The other ranks are waiting for this call. Unless they hear that it
                            # failed, they would pair it with this rank's next one.
                            if not (call.has_run or isinstance(error, Disagreement)):
                                world.share_failure(error)
                            raise
                        except (KeyboardInterrupt, SystemExit) as error:
                            # The other ranks must hear of an interrupt too. Abort, since
                            # `share_failure` would wait for them.
                            if not call.has_run:
                                world.abort(f"it was interrupted by {type(error).__name__}")
                            raise
                except _Recompile:
                    call.must_compile = True
                except _GiveWay as verdict:
                    if not verdict.goes_first:
                        seconds = min(max(call.slept, _SHORTEST_SLEEP), _LONGEST_SLEEP)
                        time.sleep(seconds)
                        call.slept += seconds
        finally:
            this_thread.call = outer


class RankState(NamedTuple):
    """What one rank was doing when the ranks' intents differed.

    Attributes:
        call: the call that it is making, as `Call.describe` gives it. Empty outside a call.
        step: what it was about to do within that call, such as "compiles".
        source: the user's line that led there.
        sizes: the values of its program's symbolic sizes.
        failure: the exception that it has had, if any.
        is_in_block: whether it is inside `World.together`.
        is_in_thread: whether it is on a thread other than the main one.
        may_wait: whether its call can still give way to another thread's.
        may_compile: whether its call can still start again and compile.
    """

    call: str
    step: str
    source: str
    sizes: Mapping[str, int]
    failure: str
    is_in_block: bool
    is_in_thread: bool
    may_wait: bool
    may_compile: bool

    @staticmethod
    def here(
        world: Peers, is_in_block: bool, step: str, sizes: Mapping[str, int], failure: str
    ) -> "RankState":
        call = this_thread.call
        fresh = call if call and not (call.has_run or is_in_block) else None
        return RankState(
            call.describe(world) if call else "",
            step,
            str(user_source()),
            sizes,
            failure,
            is_in_block,
            is_in_thread=threading.current_thread() is not threading.main_thread(),
            may_wait=fresh is not None and fresh.slept < _PATIENCE_SECONDS,
            may_compile=fresh is not None and fresh.gradients is None and not fresh.must_compile,
        )


def judge(
    states: Sequence[RankState], names: Sequence[int], rank: int, turn: int, found: str
) -> BaseException:
    """Returns the exception that the rank at position `rank` must raise.

    `names` has the number by which messages call each rank. `turn` is a counter that is equal on
    all ranks. `found` is the message to give if the states show no better one.
    """
    calls_differ = len({each.call for each in states}) > 1
    # Threads take the world's lock in any order, so ranks may make the same calls in different
    # orders. One rank's call then goes first, and the others give way. The ranks take turns to be
    # that one, since a rank may be unable to make another's call until its own has ended.
    if calls_differ and any(s.is_in_thread for s in states) and all(s.may_wait for s in states):
        return _GiveWay(states[rank].call == states[turn % len(states)].call)
    is_one_block = not calls_differ and all(each.is_in_block for each in states)
    kind = FailedElsewhere if is_one_block else Disagreement
    for name, state in zip(names, states, strict=True):
        if state.failure:
            return kind(f"rank {name} failed: {state.failure}")
    if calls_differ:
        calls = [each.call or each.step for each in states]
        return kind(_describe("make different calls", calls, states, names))
    if len({each.step for each in states}) > 1:
        if all(each.may_compile for each in states):
            return _Recompile()
        steps = [f"{s.call} and {s.step}" if s.call else s.step for s in states]
        return kind(_describe("run different code", steps, states, names))
    for size in states[0].sizes:
        values = [each.sizes.get(size) for each in states]
        if len(set(values)) > 1:
            listed = dict(zip(names, values, strict=True))
            return Disagreement(f"the size {size!r} differs between the ranks: {listed}")
    return Disagreement(f"{states[rank].source}: {found}")


def _describe(
    problem: str, actions: Sequence[str], states: Sequence[RankState], names: Sequence[int]
) -> str:
    placed = [f"{action}, at {state.source}" for action, state in zip(actions, states, strict=True)]
    lines = [f"  {ranks}: {action}" for action, ranks in by_rank(placed, names).items()]
    return "\n".join([f"the ranks {problem}:", *lines])
