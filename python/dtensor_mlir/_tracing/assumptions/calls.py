"""Checks a trace's assumptions in each call, and passes the call's floats to its program."""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..._core import floats, trees
from ..._core.branches import Failure
from ...errors import Error

Tensors = Sequence[torch.Tensor]
# The part of a failed check's message by which it is recognized.
_MESSAGE_KEPT = 400


class Operands(Protocol):
    """A call's arguments, taken apart."""

    tensors: list[torch.Tensor]

    @property
    def floats(self) -> list[float]: ...


class Fact(NamedTuple):
    """`question(find(the call's tensors), *args)` gave something whose fingerprint is `answer`."""

    find: Callable[[Tensors], torch.Tensor]
    question: Callable[..., Any]
    args: tuple[Any, ...]
    answer: Hashable


class _Replay(NamedTuple):
    """The bytes of a call's floats, the results of the tape's steps, and the program's scalars."""

    inputs: bytes | None
    results: Sequence[Any]
    scalars: list[torch.Tensor]


class Assumptions:
    """A program serves a call only if these hold. They keep none of the call's tensors alive.

    Attributes:
        facts: the answers that traced code got from real tensors.
        tape: what the code did with floats. Its inputs are the call's floats, then `attributes`.
        attributes: the dict and the key of each float attribute of a module that may vary.
        has_floats: whether `tape` has any input.
        scalars: the steps of `tape` whose results the program takes, after the call's tensors.
    """

    def __init__(self) -> None:
        self.facts: dict[Hashable, Fact] = {}
        self.tape = floats.Tape()
        self.attributes: list[tuple[dict[str, Any], str]] = []
        self.scalars: list[int] = []
        self.has_floats = False
        self._failures: dict[str, Failure] = {}
        self._latest = _Replay(None, (), [])

    def hold(self, operands: Operands) -> bool:
        for find, question, args, answer in self.facts.values():
            if trees.fingerprint(question(find(operands.tensors), *args)) != answer:
                return False
        return not self.has_floats or self._replay(operands) is not None

    def _replay(self, operands: Operands) -> _Replay | None:
        inputs = operands.floats
        for table, key in self.attributes:
            value: Any = table.get(key)
            if not floats.is_float_type(type(value)):
                return None
            inputs.append(value)
        packed = struct.pack(f"{len(inputs)}d", *inputs)
        if (latest := self._latest).inputs != packed:
            if (results := self.tape.replay(inputs)) is None:
                return None
            # These are new tensors, since the backward of an earlier call may need the old ones.
            scalars = [
                torch.scalar_tensor(results[step], dtype=torch.float64, device="cpu")
                for step in self.scalars
            ]
            latest = self._latest = _Replay(packed, results, scalars)
        return latest

    def scalars_for(self, operands: Operands) -> Tensors:
        """The program's scalars in a call for which the assumptions hold."""
        is_replayed = self._latest.inputs is not None
        if not self.has_floats or (is_replayed and not self.scalars):
            return ()
        if (replay := self._replay(operands)) is None:
            raise Error("another thread has changed a float attribute of the model during a call")
        return replay.scalars

    def result_of(self, step: int) -> Any:
        """The value that a step of the tape has in the current call."""
        return self._latest.results[step]

    def add_failure(self, failure: Failure) -> str:
        """Returns the message with which the program must report that `failure` is to be raised."""
        message = f"{failure.kind.__name__}: {failure.message[:_MESSAGE_KEPT] or 'a check failed'}"
        self._failures[message] = failure
        return message

    def raise_if_check(self, error: Error) -> None:
        """Raises the user's own exception, if a program's `error` is from one of their checks."""
        if found := [message for message in self._failures if message in str(error)]:
            kind, text = self._failures[message := max(found, key=len)]
            raise kind(str(error).replace(message, text or "a check failed", 1)) from None
