"""Cuts the score matrix into tiles that span every batch entry and head, and skips those that a mask hides."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.ir.graph import INDEX_NAMES
from ...sparsity.tile_map import unpack_planes
from ...torch_internals import is_transforming, values_are_unknown
from ..spec import Inputs, score_type

SCORES_AT_ONCE = 2**21
_SIDES = 16, 256  # the shortest and longest side of a square tile


class Tile(NamedTuple):
    """All the tensors broadcast to `[B, Hq, queries, keys]`."""

    keys: slice
    positions: tuple[Tensor, ...]
    live: Tensor
    full: Tensor

    @property
    def partial(self) -> Tensor:
        return self.live & ~self.full

    @property
    def broken(self) -> Tensor:
        return self.full & ~self.live

    def inputs(self, score: Tensor) -> dict[str, Tensor]:
        return dict(zip(INDEX_NAMES, self.positions, strict=True), score=score)


class TileGrid:
    def __init__(self, inputs: Inputs) -> None:
        query, key = inputs.query, inputs.key
        self.tiles, self.device, self.dtype = inputs.tiles, query.device, score_type(query.dtype)
        self.batch, self.heads, self.q_len, _ = query.shape
        self.kv_heads, self.kv_len = key.shape[1:3]
        self.extents = self.batch, self.heads, self.q_len, self.kv_len
        self.may_read_mask = _may_read(query)
        self.height, self.width = self._tile_shape()

    def _tile_shape(self) -> tuple[int, int]:
        if values_are_unknown():  # an outer compiler would unroll the loops, and fix the lengths
            return self.q_len, self.kv_len
        per_head = SCORES_AT_ONCE // max(1, self.batch * self.heads)
        height = min(max(2 ** (math.isqrt(per_head).bit_length() - 1), _SIDES[0]), _SIDES[1])
        return height, height * max(1, height // max(1, self.q_len))

    def rows(self) -> list[slice]:
        return slices(self.q_len if self.batch * self.heads else 0, self.height)

    def tiles_of(self, queries: slice) -> Iterator[Tile]:
        b, h, q = self._rows_at(queries)
        if self.tiles is None:
            everywhere = torch.ones((), dtype=torch.bool, device=self.device)
            for keys in slices(self.kv_len, self.width):
                yield Tile(keys, (b, h, q, self._axis(keys.start, keys.stop, 0)), everywhere, everywhere)
            return
        q_size, kv_size = self.tiles.block_size
        first_row = queries.start // q_size
        live, full = unpack_planes(
            self.tiles.planes[:, :, first_row : (queries.stop - 1) // q_size + 1], self.tiles.grid[1]
        )
        in_use = (live | full).flatten(0, 2).any(0).tolist() if self.may_read_mask else None
        for keys in slices(self.kv_len, self.width):
            if in_use is None or any(in_use[keys.start // kv_size : (keys.stop - 1) // kv_size + 1]):
                kv = self._axis(keys.start, keys.stop, 0)
                row, column = q // q_size - first_row, kv // kv_size
                yield Tile(keys, (b, h, q, kv), live[:, :, row, column], full[:, :, row, column])

    def take(self, per_kv_head: Tensor, tile: Tile) -> Tensor:
        """Returns a tile's keys or values."""
        return per_kv_head[:, :, tile.keys]

    def product(self, per_query_head: Tensor, taken: Tensor) -> Tensor:
        """Multiplies `[B, Hq, rows, n]` by what `take` returned, or by its transpose."""
        result = self._grouped(per_query_head) @ taken.to(self.dtype)
        return result.view(*per_query_head.shape[:3], taken.shape[3])

    def add_to_keys(self, total: Tensor, tile: Tile, amounts: Tensor, per_query_head: Tensor) -> None:
        """Adds `amounts.mT @ per_query_head` to the gradient of the keys or the values."""
        part = total[:, :, tile.keys]
        part += (self._grouped(amounts).mT @ self._grouped(per_query_head)).sum_to_size(part.shape)

    def add_weights(self, total: Tensor, per: str, rows: slice, tile: Tile, weights: Tensor) -> None:
        if per == "pair":
            total[:, :, rows, tile.keys] = weights
        else:
            total[:, :, tile.keys] += weights.sum(2)

    def _grouped(self, per_query_head: Tensor) -> Tensor:
        """Reshapes `[B, Hq, rows, n]` to `[B, Hkv, group * rows, n]`, to multiply with keys or values as they are."""
        _, _, rows, n = per_query_head.shape
        return per_query_head.to(self.dtype).reshape(self.batch, self.kv_heads, self.heads // self.kv_heads * rows, n)

    def _rows_at(self, queries: slice) -> tuple[Tensor, Tensor, Tensor]:
        return self._axis(0, self.batch, 3), self._axis(0, self.heads, 2), self._axis(queries.start, queries.stop, 1)

    def _axis(self, start: int, stop: int, trailing: int) -> Tensor:
        return torch.arange(start, stop, device=self.device).view(-1, *[1] * trailing)


def _may_read(like: Tensor) -> bool:
    if like.is_meta or values_are_unknown() or is_transforming():
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


def slices(length: int, step: int) -> list[slice]:
    if length <= step:
        return [slice(0, length)] if length else []
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
