"""Assigns a mask's blocks to ranks, and picks the stage in which a rank attends to each key block it needs.

It uses integers only, so every rank computes the same assignment.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..sparsity.tile_map import WORD, TileMap, ceil_div
from . import dealing

NEVER = -1
_MOST_SHARDS, _LEAST_PARTS = 2, 8  # a stage moves about 2 ranks' shards at most, and an eighth of the sequence


class Assignment(NamedTuple):
    """The plan, in int64 CPU tensors.

    Attributes:
        query_owners: the rank of each query block.
        key_owners: the rank of each key block. The last rank owns the ragged last block, so it always arrives last.
        work: `[ranks, key blocks]`: how many live tiles a rank's queries have in a key block.
        stages: `[ranks, key blocks]`: when the rank attends to the block, or `NEVER`. Stage 0 needs no transfer.
    """

    query_owners: Tensor
    key_owners: Tensor
    work: Tensor
    stages: Tensor

    @property
    def stage_count(self) -> int:
        return 1 + (max(int(self.stages.max()), 0) if self.stages.numel() else 0)


def assign(tiles: TileMap, ranks: int) -> Assignment:
    query_owners, key_owners = _deal(tiles, ranks)
    work = _work_by_rank(tiles, query_owners, ranks)
    return Assignment(query_owners, key_owners, work, _schedule(work, key_owners))


def _live_tiles(tiles: TileMap) -> Iterator[Tensor]:
    """Yields live tiles summed over batch and heads, `[query blocks, words]`, one bit at a time to save memory."""
    live = tiles.planes[..., 0]
    return ((live >> bit & 1).sum((0, 1)) for bit in range(WORD))


def _work_by_rank(tiles: TileMap, query_owners: Tensor, ranks: int) -> Tensor:
    owners = query_owners.to(tiles.planes.device)
    by_bit = [counts.new_zeros(ranks, counts.shape[1]).index_add_(0, owners, counts) for counts in _live_tiles(tiles)]
    return torch.stack(by_bit, 2).flatten(1)[:, : tiles.grid[1]].cpu()


def _deal(tiles: TileMap, ranks: int) -> tuple[Tensor, Tensor]:
    row_work = torch.stack([counts.sum(1) for counts in _live_tiles(tiles)]).sum(0).cpu()
    if tiles.lengths[0] != tiles.lengths[1]:
        return dealing.by_work(row_work, ranks), dealing.in_order(tiles.grid[1], ranks)
    # A token's query and key come from one activation, so they stay together, in units of whole blocks of both kinds.
    unit = math.lcm(*tiles.block_size)
    rows, columns = (torch.arange(n) * size // unit for n, size in zip(tiles.grid, tiles.block_size, strict=True))
    owners = dealing.by_work(row_work.new_zeros(ceil_div(tiles.lengths[0], unit)).index_add_(0, rows, row_work), ranks)
    return owners[rows], owners[columns]


def _schedule(work: Tensor, key_owners: Tensor) -> Tensor:
    """Returns `Assignment.stages`. Ranks wait for one another, so every stage must be balanced.

    A rank begins with a stage's worth of its own blocks, which overlaps the first transfer. Its other blocks go to
    the later stages round-robin, so each stage has a like share of the work and receives from all senders at once.
    """
    is_own = key_owners == torch.arange(len(work))[:, None]
    own, fetched = (work > 0) & is_own, (work > 0) & ~is_own
    transfers = _transfer_count(fetched, key_owners)
    is_first = own & (((work * own).cumsum(1) - work) * (transfers + 1) < work.sum(1, keepdim=True))
    rotated = lambda blocks: blocks.cumsum(1) % max(transfers, 1) + 1
    later = torch.where(own, rotated(own & ~is_first), rotated(fetched))
    return later.masked_fill(is_first, 0).masked_fill(work == 0, NEVER)


def _transfer_count(fetched: Tensor, key_owners: Tensor) -> int:
    ranks, blocks = fetched.shape
    capacity = max(min(_MOST_SHARDS * blocks // ranks, blocks // _LEAST_PARTS), 1)
    received, sent = fetched.sum(1), key_owners.new_zeros(ranks).index_add_(0, key_owners, fetched.sum(0))
    return ceil_div(int(torch.maximum(received, sent).max()), capacity)
