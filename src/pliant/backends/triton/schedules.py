"""Gives a mask the form that a kernel reads. A block mask's schedule for one tiling is kept with the mask."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.cuda import capture_on
from ...runtime.triton_launcher import Gpu, Options
from ...sparsity.tile_map import Pair, TileMap, ceil_div
from .kernels.gathered import Lists, Readers
from .kernels.schedule import KINDS, Blocks, Cut, Schedule, list_tiles

NO_MASK = Blocks(0, 0, 0, 0, 0, 0), Schedule(0, 0, 0, 0)
_LISTING = Options(num_warps=8)


def mask_arguments(
    gpu: Gpu, tiles: TileMap, tile: Pair, heads_in_tile: int, keys_are_outer: bool
) -> tuple[Blocks, Schedule]:
    stream = gpu.stream()
    schedules = tiles.schedules(capture_on(tiles.planes.device, stream))
    key = stream, tile, heads_in_tile, keys_are_outer
    return schedules.get(key) or schedules.setdefault(key, _scheduled(gpu, tiles, *key[1:]))


def unscheduled(tiles: TileMap) -> tuple[Blocks, Schedule]:
    return Blocks(*_strided(tiles.planes), *tiles.block_size), NO_MASK[1]


def index_arguments(entries: Tensor, query_heads: int, blocks: int, keys_are_outer: bool) -> tuple[Lists, Any]:
    batch, heads, _, count = entries.shape
    lists = Lists(entries, heads * (batch > 1), query_heads // heads, count)
    return lists, _readers(entries, blocks) if keys_are_outer else 0


def _readers(entries: Tensor, blocks: int) -> Readers:
    """The sort is stable, so a block meets its tokens in the same order at every call."""
    ordered, places = entries.flatten(2).flatten(0, 1).sort(stable=True)
    firsts = torch.arange(blocks + 1, dtype=entries.dtype, device=entries.device).repeat(len(ordered), 1)
    return Readers(places.floor_divide_(entries.shape[3]).int(), torch.searchsorted(ordered, firsts))


def _scheduled(
    gpu: Gpu, tiles: TileMap, tile: Pair, heads_in_tile: int, keys_are_outer: bool
) -> tuple[Blocks, Schedule]:
    batch, heads = tiles.planes.shape[:2]
    heads_in_tile = min(heads_in_tile, heads)
    counts = [ceil_div(length, side) for length, side in zip(tiles.lengths, tile, strict=True)]
    outer, inner = reversed(counts) if keys_are_outer else counts
    rows = torch.empty(
        (batch, heads // heads_in_tile, outer, KINDS.value + inner + 1), dtype=torch.int32, device=tiles.planes.device
    )
    blocks, schedule = unscheduled(tiles)[0], Schedule(*_strided(rows))
    cut = Cut(*tiles.lengths, *tile, heads_in_tile, int(keys_are_outer), rows.shape[1], outer, inner)
    gpu.run(list_tiles, rows.shape[:3].numel(), (schedule, blocks, cut), options=_LISTING)
    return blocks, schedule


def _strided(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    (batch, heads, *_), strides = tensor.shape, tensor.stride()
    return tensor, strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2]
