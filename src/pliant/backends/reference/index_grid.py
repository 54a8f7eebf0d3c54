"""The tiles of an index mask, in which each query has keys of its own."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...sparsity.tile_map import ceil_div
from ...torch_internals import values_are_unknown
from ..spec import Inputs, Settings
from .tile_grid import SCORES_AT_ONCE, Tile, TileGrid, slices


def grid_for(settings: Settings, inputs: Inputs) -> TileGrid:
    return IndexGrid(settings, inputs) if settings.is_indexed else TileGrid(inputs)


class IndexGrid(TileGrid):
    """A tile's `keys` are a slice of the places in the lists, which have `BLOCK_SIZE` places for each entry.

    What `take` gathers is `[B, lists, queries, keys, width]`. There are at least as many lists as heads of keys.
    """

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        assert inputs.mask is not None and settings.block_size is not None
        self.entries, self.size = inputs.mask, min(settings.block_size[1], max(1, inputs.key.shape[2]))
        self.lists = max(inputs.mask.shape[1], inputs.key.shape[1])
        self.places = inputs.mask.shape[3] * self.size
        self.features = max(1, inputs.key.shape[3] + inputs.value.shape[3])
        super().__init__(inputs)

    def _tile_shape(self) -> tuple[int, int]:
        if values_are_unknown():
            return self.q_len, self.places
        pairs = max(1, SCORES_AT_ONCE // max(1, self.batch * max(self.heads, self.lists * self.features // 4)))
        width = max(1, min(self.places, max(64, math.isqrt(pairs))))
        return max(1, pairs // width), width

    def tiles_of(self, queries: slice) -> Iterator[Tile]:
        b, h, q = self._rows_at(queries)
        blocks, group = ceil_div(self.kv_len, self.size), self.heads // self.entries.shape[1]
        for keys in slices(self.places if self.kv_len else 0, self.width):
            places = self._axis(keys.start, keys.stop, 0)
            entries = self.entries[:, :, queries][..., places // self.size].long()
            entries = entries.repeat_interleave(group, 1) if entries.shape[1] > 1 else entries
            kv = entries * self.size + places % self.size
            live = (entries >= 0) & (kv < self.kv_len)
            yield Tile(keys, (b, h, q, kv * live), live, entries >= blocks)

    def take(self, per_kv_head: Tensor, tile: Tile) -> Tensor:
        # A weight of 0 would not keep out a NaN in the key that stands in for an absent one.
        return torch.where(self._by_list(tile.live)[..., None], per_kv_head[self._index(per_kv_head, tile)], 0)

    def product(self, per_query_head: Tensor, taken: Tensor) -> Tensor:
        return (self._grouped(per_query_head) @ taken.to(self.dtype)).transpose(2, 3).flatten(1, 2)

    def add_to_keys(self, total: Tensor, tile: Tile, amounts: Tensor, per_query_head: Tensor) -> None:
        terms = self._grouped(amounts).mT @ self._grouped(per_query_head)
        terms = torch.where(self._by_list(tile.live)[..., None], terms, 0)
        total.index_put_(self._index(total, tile), terms, accumulate=True)

    def add_weights(self, total: Tensor, per: str, rows: slice, tile: Tile, weights: Tensor) -> None:
        if per == "index":
            entries = self._axis(tile.keys.start, tile.keys.stop, 0) // self.size
            total[:, :, rows].index_add_(3, entries, weights.unflatten(1, (total.shape[1], -1)).sum(2))
        elif per == "pair":
            total[:, :, rows].scatter_add_(3, tile.positions[3].expand_as(weights), weights)
        else:
            total.scatter_add_(2, tile.positions[3].expand_as(weights).flatten(2), weights.flatten(2))

    def _grouped(self, per_query_head: Tensor) -> Tensor:
        """Reshapes `[B, Hq, rows, n]` to `[B, lists, rows, group, n]`."""
        return per_query_head.to(self.dtype).unflatten(1, (self.lists, self.heads // self.lists)).transpose(2, 3)

    def _by_list(self, per_query_head: Tensor) -> Tensor:
        return per_query_head[:, :: self.heads // self.lists]

    def _index(self, per_kv_head: Tensor, tile: Tile) -> tuple[Tensor, ...]:
        b, h, _, kv = tile.positions
        return b % per_kv_head.shape[0], self._by_list(h[None]) // (self.heads // self.kv_heads), self._by_list(kv)
