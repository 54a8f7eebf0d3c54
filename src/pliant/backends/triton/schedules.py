"""Makes the schedule of a mask for one tiling, and keeps it with the mask."""

import torch
from torch import Tensor

from ...runtime.triton_launcher import Gpu, Options
from ...runtime.tuner import is_capturing
from ...sparsity import kept
from ...sparsity.tile_map import Pair, TileMap, ceil_div
from .kernels.schedule import KINDS, Blocks, Cut, Schedule, list_tiles

NO_MASK = Blocks(0, 0, 0, 0, 0, 0), Schedule(0, 0, 0, 0)
_LISTING = Options(num_warps=8)


def mask_arguments(
    gpu: Gpu, tiles: TileMap, tile: Pair, heads_in_tile: int, keys_are_outer: bool
) -> tuple[Blocks, Schedule]:
    stream = gpu.stream()
    derived = kept.derived(tiles, stream, is_capturing(tiles.planes.device))
    key = __name__, stream, tile, heads_in_tile, keys_are_outer
    if key not in derived:
        derived[key] = _scheduled(gpu, tiles, tile, heads_in_tile, keys_are_outer)
    return derived[key]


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
    blocks, schedule = Blocks(*_strided(tiles.planes), *tiles.block_size), Schedule(*_strided(rows))
    cut = Cut(*tiles.lengths, *tile, heads_in_tile, int(keys_are_outer), rows.shape[1], outer, inner)
    gpu.run(list_tiles, rows.shape[:3].numel(), (schedule, blocks, cut), options=_LISTING)
    return blocks, schedule


def _strided(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    (batch, heads, *_), strides = tensor.shape, tensor.stride()
    return tensor, strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2]
