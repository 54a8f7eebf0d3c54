"""Counts a mask's skipped blocks and wasted scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.ir.graph import Axis
from ..compiler.ir.program import Extents
from ..sparsity.tile_map import TileMap, ceil_div, unpack_planes

_ROWS_AT_ONCE = 256  # of blocks; a long mask is too large to unpack whole
_MAX_EVALUATED = 2**22  # positions


class Census(NamedTuple):
    """Fractions of all blocks, except `wasted`, which is the fraction of computed scores that are hidden."""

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


def take_index_census(entries: Tensor, block_size: int, mask: DenseMod, extents: Extents) -> Census:
    """Every block that an index mask lists is partial."""
    (batch, heads, q_len, kv_len), listed = extents, int((entries >= 0).sum())
    if not (listed and batch and heads):
        return Census(1.0, 0.0, 0.0, 0.0)
    sizes = torch.Size((batch, heads, q_len, entries.shape[3], min(block_size, kv_len)))
    b, h, q, place, offset = torch.unravel_index(_sample(sizes.numel()).to(entries.device), sizes)
    kv = entries[b % len(entries), h // (heads // entries.shape[1]), q, place] * sizes[4] + offset
    exists = (kv >= 0) & (kv < kv_len)
    visible, _ = mask.visibility([b, h, q, kv * exists], exists)
    share = listed / (entries.shape[:3].numel() * ceil_div(kv_len, block_size))
    return Census(1 - share, share, 0.0, int((exists & ~visible).sum()) / max(1, int(exists.sum())))


def _sample(total: int) -> Tensor:
    if total <= _MAX_EVALUATED:
        return torch.arange(total)
    return torch.randint(total, (_MAX_EVALUATED,), generator=torch.Generator().manual_seed(0))


def _sides(length: int, block_size: int, device: torch.device) -> Tensor:
    return (length - torch.arange(0, length, block_size, device=device)).clamp(max=block_size)


def _hidden_scores(tiles: TileMap, mask: DenseMod, blocks: Tensor, grid: torch.Size) -> float:
    """Counts the hidden scores in the blocks with these flat indices. If they are many, it samples them."""
    height, width = tiles.block_size
    total = len(blocks) * height * width
    places = _sample(total)
    block, q, kv = torch.unravel_index(places.to(blocks.device), (len(blocks), height, width))
    b, h, row, column = (x[block] for x in torch.unravel_index(blocks, grid))
    q, kv = row * height + q, column * width + kv
    exists = (q < tiles.lengths[0]) & (kv < tiles.lengths[1])
    visible, _ = mask.visibility([b, h, q * exists, kv * exists], exists)
    return int((exists & ~visible).sum()) * total / len(places)
