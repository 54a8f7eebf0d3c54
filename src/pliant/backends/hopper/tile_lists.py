"""Restates a mask in a kernel's own tiles, on the device: the host's side of tile_lists.cu."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...runtime import cuda
from ...runtime.structs import within
from ...sparsity.tile_map import WORD, TileMap, ceil_div, grid_of
from ..spec import Spec
from . import decoding
from .config import Config, keys_are_outer
from .source import tile_lists_source

_WARPS = 4
_OUTER_TILE_BYTES = 16


class TileLists:
    """The tiles that a kernel visits. `fixed` has those members of `Blocks` and `TileLists` that a spec fixes."""

    def __init__(self, spec: Spec, config: Config) -> None:
        (q_len, kv_len), (q_size, kv_size) = spec.extents[2:], spec.block_size
        batch, heads = spec.mask_slices or (1, 1)
        rows, columns = grid_of((q_len, kv_len), spec.block_size)
        by_keys = keys_are_outer(config)
        self.tiling = config.tile_queries, config.tile_keys, by_keys
        self.outer, self.inner = grid_of((q_len, kv_len), self.tiling[:2])[:: -1 if by_keys else 1]
        if spec.entries:
            self.inner = ceil_div(spec.entries[3] * decoding.entry_size(spec), config.tile_keys)
        self.items = batch * heads * self.outer
        sizes = {"q_len": q_len, "kv_len": kv_len, "q_size": q_size, "kv_size": kv_size}
        self.fixed = {
            **within("blocks", **slice_steps(batch, heads), **sizes, rows=rows, words=ceil_div(columns, WORD)),
            **within("lists", outer_tiles=self.outer, inner_tiles=self.inner),
            **within("t", tile_queries=config.tile_queries, tile_keys=config.tile_keys),
            **within("t", keys_are_outer=by_keys, outer_tiles_in_all=self.items),
        }
        self.fixed |= _entries_members(spec)
        if spec.mask_slices is None:
            self.fixed |= {"blocks.planes": 0, "lists.order": 0, "lists.kinds": 0}
        else:
            self.launches = [kernel.bound(ceil_div(self.items, _WARPS), self.fixed) for kernel in _kernels(spec.device)]

    def of(self, tiles: TileMap, stream: cuda.Stream) -> tuple[dict[str, Any], Tensor]:
        """Returns the other members, and the buffer that they point into. All layers that use a mask share them."""
        schedules, key = tiles.schedules(stream.capture), (self.tiling, stream.handle)
        return schedules.get(key) or schedules.setdefault(key, self._make(tiles.planes, stream))

    def _make(self, planes: Tensor, stream: cuda.Stream) -> tuple[dict[str, Any], Tensor]:
        part = self.items * _OUTER_TILE_BYTES
        buffer = planes.new_empty(2 * part + self.items * 8 * ceil_div(self.inner, WORD), dtype=torch.uint8)
        start = buffer.data_ptr()
        pointers = {"blocks.planes": planes.data_ptr(), "lists.order": start, "lists.kinds": start + 2 * part}
        for launch in self.launches:
            launch(stream, {**pointers, "t.unordered": start + part})
        return pointers, buffer


def _entries_members(spec: Spec) -> dict[str, Any]:
    if spec.entries is None:
        return within("blocks", entries=0, entries_per_list=0, heads_per_list=1)
    batch, heads, _, count = spec.entries
    batch_step = slice_steps(batch, heads)["batch_step"]
    return within("blocks", batch_step=batch_step, entries_per_list=count, heads_per_list=spec.extents[1] // heads)


def slice_steps(batch: int, heads: int) -> dict[str, int]:
    """Returns the steps between the slices of something that broadcasts where it has size 1."""
    return {"batch_step": heads if batch > 1 else 0, "head_step": int(heads > 1)}


@functools.cache
def _kernels(device: torch.device) -> tuple[cuda.Kernel, ...]:
    module = cuda.Module(tile_lists_source(), device)
    return module.kernel("classify", 32 * _WARPS), module.kernel("rank", 32 * _WARPS)
