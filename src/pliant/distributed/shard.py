"""One rank's part of an assignment, on the device: what it holds, what it sends, and its mask in each stage."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..sparsity.lists import Blocks
from ..sparsity.tile_map import WORD, Pair, TileMap, clipped, pack_planes
from .assignment import Assignment
from .exchange import Transfer


class Stage(NamedTuple):
    """One attention call, between all of a rank's queries and the keys that one transfer brings."""

    transfer: Transfer
    key_positions: Tensor
    blocks: Blocks


class Shard(NamedTuple):
    """A rank's stages, and its global positions as ascending int32."""

    query_positions: Tensor
    key_positions: Tensor
    stages: list[Stage]

    @property
    def transfers(self) -> list[Transfer]:
        return [stage.transfer for stage in self.stages]


def shard_of(assignment: Assignment, rank: int, tiles: TileMap, unbuilt: str) -> Shard:
    device = tiles.planes.device
    rows, held = _where(assignment.query_owners == rank), _where(assignment.key_owners == rank)
    queries, keys = _positions(rows, tiles, 0), _positions(held, tiles, 1)
    planes = tiles.planes[:, :, rows.to(device)]
    by_owner = assignment.key_owners.argsort(stable=True)  # the order in which blocks arrive

    def stage(number: int) -> Stage:
        columns = by_owner[assignment.stages[rank, by_owner] == number]
        received = _positions(columns, tiles, 1)
        received_counts = assignment.key_owners[received // tiles.block_size[1]].bincount(
            minlength=len(assignment.stages)
        )
        is_sent = (assignment.stages[:, held] == number)[:, torch.arange(len(keys)) // tiles.block_size[1]]
        transfer = Transfer(is_sent.nonzero()[:, 1].to(device), is_sent.sum(1).tolist(), received_counts.tolist())
        cut = _cut(planes, columns.to(device), (len(queries), len(received)), tiles.block_size)
        blocks = Blocks((cut.planes.flatten(2),), tiles.block_size, unbuilt, cut)
        return Stage(transfer, received.to(device, torch.int32), blocks)

    stages = [stage(number) for number in range(assignment.stage_count)]
    return Shard(queries.to(device, torch.int32), keys.to(device, torch.int32), stages)


def _where(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]


def _positions(blocks: Tensor, tiles: TileMap, side: int) -> Tensor:
    positions = (blocks[:, None] * tiles.block_size[side] + torch.arange(tiles.block_size[side])).flatten()
    return positions[positions < tiles.lengths[side]]


def _cut(planes: Tensor, columns: Tensor, lengths: Pair, block_size: Pair) -> TileMap:
    bits = planes[:, :, :, columns // WORD] >> (columns % WORD).int()[:, None] & 1
    return TileMap(pack_planes(*bits.bool().unbind(-1)), lengths, clipped(block_size, lengths))
