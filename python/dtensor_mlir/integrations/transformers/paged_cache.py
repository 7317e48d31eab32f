"""What a planned model gets in place of transformers' paged cache, for one step.

That cache is one buffer of bytes, of which each layer has overlapping views. A program can take
neither, so it takes the buffer as one tensor, the *pool*, and each layer adds an offset to its
indices. The pool is `[rows, heads, width]`, and is sharded by heads. The library sees only this
rank's bytes, so its own code still forks, offloads and releases blocks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...stateful import register_stateful

# In the indices to read, this marks a token of this step, which a sliding window does not hold yet.
NEW_TOKEN = 1


class Group(NamedTuple):
    """The layers that have one kind of attention, and share their indices.

    A block has, for each layer, a page of keys and then a page of values. In latent attention it
    has one page instead, in which a token's key and value lie side by side.
    """

    layers: tuple[int, ...]
    page_size: int
    is_sliding: bool
    is_latent: bool


@register_stateful
class PagedCache:
    """`reads` and `writes` have the tokens' places for each of `groups`."""

    def __init__(
        self, pool: Tensor, reads: list[Tensor], writes: list[Tensor], groups: tuple[Group, ...]
    ) -> None:
        self.pool, self.reads, self.writes, self.groups = pool, reads, writes, groups

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        """Stores the step's keys and values, and returns all that the step attends to."""
        at = self._group_of(layer)
        layers, page = self.groups[at].layers, self.groups[at].page_size
        if self.groups[at].is_latent:
            both = self._exchange(torch.cat([keys, values], -1), at, layers.index(layer) * page)
            return both.split([keys.shape[-1], values.shape[-1]], -1)
        offset = 2 * layers.index(layer) * page
        return self._exchange(keys, at, offset), self._exchange(values, at, offset + page)

    def _group_of(self, layer: int) -> int:
        return next(at for at, group in enumerate(self.groups) if layer in group.layers)

    def _exchange(self, states: Tensor, at: int, offset: int) -> Tensor:
        """Takes and gives `[1, heads, tokens, head_dim]`."""
        read, new = self.reads[at], states[0].transpose(0, 1)
        if self.groups[at].is_sliding:
            # The window is a ring, in which the new tokens overwrite some that are still needed.
            is_new = read == NEW_TOKEN
            placed = new.index_select(0, (is_new.cumsum(0) - 1).clamp(min=0))
            found = torch.where(is_new[:, None, None], placed, self._read(read + offset, new))
            self._write(self.writes[at] + offset, new)
        else:
            self._write(self.writes[at] + offset, new)
            found = self._read(read + offset, new)
        return found.transpose(0, 1)[None]

    def _rows(self, places: Tensor, like: Tensor) -> Tensor:
        """A token takes several rows if another group's tokens are smaller."""
        count = like.shape[1] * like.shape[2] // (self.pool.shape[1] * self.pool.shape[2])
        return (places[:, None] * count + torch.arange(count, device=places.device)).flatten()

    def _write(self, places: Tensor, new: Tensor) -> None:
        _, heads, width = self.pool.shape
        rows = new.reshape(new.shape[0], heads, -1, width).transpose(1, 2).flatten(0, 1)
        self.pool.index_copy_(0, self._rows(places, new), rows)

    def _read(self, places: Tensor, like: Tensor) -> Tensor:
        rows = self.pool.index_select(0, self._rows(places, like))
        by_token = torch.unflatten(rows, 0, (places.shape[0], -1)).transpose(1, 2)
        return by_token.reshape(places.shape[0], *like.shape[1:])


class Probe(PagedCache):
    """A cache that only keeps what each layer stores, which shows its shape and its layout."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        self.stored[layer] = keys, values
        read = self.reads[self._group_of(layer)]
        return keys.index_select(2, read), values.index_select(2, read)
