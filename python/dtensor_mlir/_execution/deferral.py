"""Results that a forward leaves out, and that a program of their own computes if they are read.

The compiler does that with the logits that a model returns beside its loss. The caller gets a
`DeferredTensor`, which keeps the inputs of the head: its weight and the last hidden states.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._core import torch_internals
from .._core.local_shards import as_bytes
from .._core.view_internals import version_of
from .._guards.snapshots import Snapshot
from .._ranks.agreement import Callee
from .._ranks.dtensors.internals import is_freed_after_forward
from .._ranks.world import World
from .._tracing.results import Capture
from .._tracing.symbols import Sizes
from ..errors import Error, user_source
from ..options import DISABLE
from . import tensors
from .backward import Variant
from .deferred_tensor import DeferredTensor
from .outputs import Output, ResultSpec
from .program import Program
from .stages import Handlers

# The name of the optimization.
SWITCH = "defer-logits"


class DeferralPolicy:
    """Whether a function's programs may defer results. It is also the guard of those that do.

    A gradient for a deferred result takes a second forward, so the first one ends the deferring.
    """

    def __init__(self) -> None:
        self._defers = True

    def stop(self) -> None:
        self._defers = False

    def holds(self) -> bool:
        return self._defers

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.poll(self.holds)


class _Changed(Error):
    """What a deferred result is computed from has changed."""


class _Argument:
    """An argument of a call, which its owner may change before a deferred result is read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.data = tensor, torch_internals.local_of(tensor).detach()
        self._versions = self._read_versions()
        # Fused optimizers and writes through `.data` leave the version as it was.
        self._checksums = self._read_checksums()
        # A bias or a tensor of ids is small, and its sums would miss many changes.
        is_small = self.data.ndim < 2 or not self.data.is_floating_point()
        if is_small or is_freed_after_forward(tensor):
            self.make_private()

    def _read_versions(self) -> tuple[int, int]:
        return version_of(self._tensor), version_of(self.data)

    def _read_checksums(self) -> torch.Tensor:
        """The sum of each row, as bytes, so that a NaN equals itself."""
        # Without a dtype, CUDA's autocast would choose another than a later read outside it.
        return as_bytes(self.data.sum(-1, dtype=self.data.dtype))

    def _is_known_to_have_changed(self) -> bool:
        # FSDP frees a parameter by resizing its storage.
        is_freed = self.data.numel() > 0 and self.data.untyped_storage().nbytes() == 0
        return is_freed or self._versions != self._read_versions()

    def has_changed(self) -> bool:
        return self._is_known_to_have_changed() or not torch.equal(
            self._checksums, self._read_checksums()
        )

    def make_private(self) -> None:
        """Goes on with a copy, which later writes to the argument do not reach."""
        if self._tensor is not self.data and not self._is_known_to_have_changed():
            self._tensor = self.data = self.data.clone()
            self._versions = self._read_versions()


class Deferral:
    """The deferred results of a forward program. All calls of that program share it."""

    def __init__(
        self, capture: Capture, forward: Program, specs: Sequence[ResultSpec], world: World
    ) -> None:
        def marked(records: Sequence[dict[str, Any]]) -> list[int]:
            return [index for index, record in enumerate(records) if "deferred" in record]

        results, count = marked(forward.manifest["results"]), len(capture.results)
        self.results = [index for index in results if index < count]
        # What they are computed from.
        self.saved = [index for index in results if index >= count]
        self.arguments = marked(forward.manifest["arguments"])
        self.names = [capture.results[index].name for index in self.results]
        self.world, self._specs = world, [specs[index] for index in self.results]
        self._build = functools.partial(
            Program, capture.code, capture.fallbacks, world, "deferred", forward.disabled
        )

    @functools.cached_property
    def variant(self) -> Variant:
        """All ranks compile the program when a result is first read."""
        with self.world.together():
            return Variant(self._build(), self._specs, self.world)


class Pending:
    """What one call's deferred results are computed from. Only those results keep it alive."""

    def __init__(
        self,
        deferral: Deferral,
        callee: Callee,
        sizes: Sizes,
        arguments: Mapping[int, torch.Tensor],
        results: Mapping[int, torch.Tensor],
    ) -> None:
        self._deferral, self._callee, self._sizes = deferral, callee, sizes
        self._arguments = {index: _Argument(each) for index, each in arguments.items()}
        self._saved = {index: results[index] for index in deferral.saved}

    def results(self, outputs: Sequence[Output]) -> dict[int, torch.Tensor]:
        found, device = {}, self._deferral.world.device.where
        for position, index in enumerate(self._deferral.results):
            output, compute = outputs[index], functools.partial(self._compute, position)
            found[index] = output.wrap(
                DeferredTensor.of(compute, output.shape, output.dtype, device)
            )
        return found

    def keep_arguments(self) -> None:
        """Called after a backward, since an optimizer is then likely to change the weights."""
        for argument in self._arguments.values():
            argument.make_private()

    def _read(self, record: dict[str, Any], name: str) -> torch.Tensor:
        if "saved" in record:
            return self._saved[record["saved"]]
        argument = self._arguments[record["primal"]]
        if argument.has_changed():
            raise _Changed(
                f"{user_source()}: the result {name!r} is computed when it is first read, but "
                f"{record['name']!r} has changed since the call; read the result before that, as "
                f"with clone(), or set {DISABLE}={SWITCH}"
            )
        return tensors.dense(argument.data, record["name"], self._deferral.world.device)

    def _compute(self, position: int) -> torch.Tensor:
        deferral, name = self._deferral, self._deferral.names[position]

        def run(_: bool) -> torch.Tensor:
            with deferral.world.lock:
                variant = deferral.variant
                variant.resize(self._sizes)
                data = [self._read(each, name) for each in variant.program.manifest["arguments"]]
                return variant.run(data, Handlers(lambda: None, lambda *_: False))[position]

        callee = copy.copy(self._callee)
        callee.name = f"the deferred result {name!r} of {callee.name}"
        try:
            return callee.call(run)
        except _Changed:
            raise
        except Error as error:
            # The other ranks may have made another call, be waiting in a barrier, or have exited.
            raise type(error)(
                f"{error}\nnote: {name!r} is computed when it is first read, so all ranks must "
                f"read it, as with clone(); or set {DISABLE}={SWITCH}"
            ) from None
