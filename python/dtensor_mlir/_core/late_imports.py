"""Runs code once another library's module has been imported, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    """Lets the other finders find a module, and follows its loading with a callback."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], None]] = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (callback := self.callbacks.pop(fullname, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            # A search need not be followed by an import.
            self.callbacks[fullname] = callback
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            load(module)
            callback()

        vars(spec.loader)["exec_module"] = load_and_call
        return spec


_finder = _Finder()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` now if the module `name` is imported, and otherwise when it is."""
    if name in sys.modules:
        callback()
        return
    _finder.callbacks[name] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
