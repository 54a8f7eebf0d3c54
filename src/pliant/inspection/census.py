"""Counts what a mask's blocks skip, and what they waste."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.graph import Axis
from ..sparsity.tile_map import TileMap, unpack_planes

_ROWS_AT_ONCE = 256  # of blocks; a long mask is too large to unpack whole
_MAX_EVALUATED = 2**22  # positions


class Census(NamedTuple):
    """Shares from 0 to 1: the first three of all blocks, and the last of the scores in blocks that are computed."""

    skipped: float
    partial: float
    full: float
    wasted: float


def take_census(tiles: TileMap, mask: DenseMod, batch: int, heads: int) -> Census:
    reads, (rows, columns) = mask.reads(), tiles.grid
    planes = tiles.planes.expand(batch if Axis.BATCH in reads else -1, heads if Axis.HEAD in reads else -1, -1, -1, -1)
    grid = torch.Size((*planes.shape[:2], rows, columns))
    if not grid.numel():
        return Census(0.0, 0.0, 1.0, 0.0)
    heights, widths = (_sides(*pair, planes.device) for pair in zip(tiles.lengths, tiles.block_size, strict=True))
    computed = scores = 0
    partial = []
    for first in range(0, grid[:3].numel(), _ROWS_AT_ONCE):
        numbers = torch.arange(first, min(first + _ROWS_AT_ONCE, grid[:3].numel()), device=planes.device)
        b, h, row = torch.unravel_index(numbers, grid[:3])
        live, full = unpack_planes(planes[b, h, row], columns)
        computed += int(live.sum())
        scores += int(((live * widths).sum(1) * heights[row]).sum())
        partial.append(first * columns + (live & ~full).flatten().nonzero()[:, 0])
    blocks = torch.cat(partial)
    total = grid.numel()
    wasted = _hidden_scores(tiles, mask, blocks, grid) / scores if len(blocks) else 0.0
    return Census((total - computed) / total, len(blocks) / total, (computed - len(blocks)) / total, wasted)


def _sides(length: int, block_size: int, device: torch.device) -> Tensor:
    return (length - torch.arange(0, length, block_size, device=device)).clamp(max=block_size)


def _hidden_scores(tiles: TileMap, mask: DenseMod, blocks: Tensor, grid: torch.Size) -> float:
    """In the blocks with these flat numbers. Where they are too large to count, it comes from a random sample."""
    height, width = tiles.block_size
    total = len(blocks) * height * width
    if total <= _MAX_EVALUATED:
        places = torch.arange(total)
    else:
        places = torch.randint(total, (_MAX_EVALUATED,), generator=torch.Generator().manual_seed(0))
    block, q, kv = torch.unravel_index(places.to(blocks.device), (len(blocks), height, width))
    b, h, row, column = (x[block] for x in torch.unravel_index(blocks, grid))
    q, kv = row * height + q, column * width + kv
    exists = (q < tiles.lengths[0]) & (kv < tiles.lengths[1])
    visible, _ = mask.visibility([b, h, q * exists, kv * exists], exists)
    return int((exists & ~visible).sum()) * total / len(places)
