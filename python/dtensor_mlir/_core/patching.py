"""The table of all attributes of other libraries that we replace.

Each entry names its target and says why it is needed. The entries that apply while tracing are in
`_tracing/patches.py`, and an integration adds its own when it is imported. Those that stay for
the rest of the process are `LastingPatches`, most of them in `_ranks/dtensors`.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..errors import Error

_S = TypeVar("_S")
_INHERITED = object()


@dataclass(frozen=True)
class Patch(Generic[_S]):
    """The replacement of one attribute.

    Attributes:
        target: a module and an attribute in it, as in "torch.nn:Module.__setattr__".
        replace: makes the new value from the original one and the argument of `Patches.applied`.
        reason: what would go wrong without the patch.
        optional: whether to skip the patch if its module is not imported or lacks the attribute.
    """

    target: str
    replace: Callable[[Any, _S], Any]
    reason: str
    optional: bool = False

    def locate(self) -> tuple[Any, str] | None:
        """The module or class that has the attribute, and its name; None if it is skipped."""
        module, _, path = self.target.partition(":")
        *classes, name = path.split(".")
        owner = sys.modules.get(module) if self.optional else importlib.import_module(module)
        for each in classes:
            owner = getattr(owner, each, None)
        if owner is not None and hasattr(owner, name):
            return owner, name
        if self.optional:
            return None
        raise Error(f"the installed version of {module} is not supported, since it has no {path}")


class Patches(Generic[_S]):
    """A section of the table: the patches that are applied together, and `when` that is."""

    def __init__(self, when: str) -> None:
        self.when = when
        self.entries: list[Patch[_S]] = []
        (LASTING if isinstance(self, LastingPatches) else TABLE).append(self)

    def add(
        self, *targets: str, replace: Callable[[Any, _S], Any], reason: str, optional: bool = False
    ) -> None:
        """Adds a `Patch` for each of `targets`."""
        self.entries += [Patch(target, replace, reason, optional) for target in targets]

    @contextlib.contextmanager
    def applied(self, argument: _S) -> Iterator[None]:
        """Applies the patches for the whole process, and restores the originals on any exit."""
        with contextlib.ExitStack() as stack:
            for patch in self.entries:
                if (place := patch.locate()) is None:
                    continue
                owner, name = place
                # `getattr` would unwrap a staticmethod, so the original is saved from the dict.
                saved = vars(owner).get(name, _INHERITED)
                setattr(owner, name, patch.replace(getattr(owner, name), argument))
                if saved is _INHERITED:
                    stack.callback(delattr, owner, name)
                else:
                    stack.callback(setattr, owner, name, saved)
            yield


class LastingPatches(Patches[None]):
    """A section whose patches are never undone."""

    _is_installed = False

    def install(self) -> None:
        """Applies the patches, unless that has been done."""
        if self._is_installed:
            return
        # A target that is missing raises before anything has changed.
        places = [(patch, place) for patch in self.entries if (place := patch.locate())]
        for patch, (owner, name) in places:
            setattr(owner, name, patch.replace(getattr(owner, name), None))
        self._is_installed = True


def wrapping(wrapper: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """A `Patch.replace` that makes a function or a method call `wrapper(original, ...)`."""

    def replace(original: Callable[..., Any], _: object) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    return replace


# The sections that apply for a while, and those that last.
TABLE: list[Patches[Any]] = []
LASTING: list[Patches[Any]] = []
