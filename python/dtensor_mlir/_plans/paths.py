"""Finds the module paths that a plan's key, such as "layers.*.up", matches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?[]")


def _names(path: str) -> list[str]:
    return path.split(".") if path else []


@dataclass
class _Node:
    """`entry` is the position and the text of the path that ends here, if one does."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    entry: tuple[int, str] | None = None


class PathIndex:
    """Dotted paths as a tree, so that matching a key visits only the branches that it names."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._root = _Node()
        for position, path in enumerate(paths):
            node = self._root
            for name in _names(path):
                node = node.children.setdefault(name, _Node())
            node.entry = position, path

    def matching(self, pattern: str) -> list[str]:
        """The paths that match `pattern`, in their given order. A wildcard never matches a dot."""
        nodes = [self._root]
        for token in _names(pattern):
            if _WILDCARD.search(token):
                below = (child for node in nodes for child in node.children.items())
                nodes = [child for name, child in below if fnmatchcase(name, token)]
            else:
                nodes = [node.children[token] for node in nodes if token in node.children]
        return [path for _, path in sorted(node.entry for node in nodes if node.entry)]
