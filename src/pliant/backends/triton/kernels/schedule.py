"""Turns a mask's planes into a list of the live inner tiles of each outer tile. Tiles need not match blocks."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Int32, Int64, Pointer

# The kinds of live tile. A ragged one reaches past the end, whatever its blocks are.
FULL, PARTIAL, RAGGED, KINDS = map(tl.constexpr, range(4))

_LANES = tl.constexpr(1024)  # inner tiles looked at together


class Blocks(NamedTuple):
    """A `TileMap`. The stride of a dimension that broadcasts is zero."""

    planes: Pointer
    batch: Int64
    head: Int64
    row: Int64
    q_size: Int32
    kv_size: Int32


class Schedule(NamedTuple):
    """A row holds where each kind's entries end, then the entries, kind by kind, and then a spare.

    An entry is twice the tile's index, plus one if all its blocks are full.
    """

    rows: Pointer
    batch: Int64
    head: Int64
    row: Int64


class Cut(NamedTuple):
    """How the score matrix is cut into tiles."""

    q_len: Int32
    kv_len: Int32
    q_tile: Int32
    kv_tile: Int32
    heads_in_tile: Int32
    keys_are_outer: Int32
    head_tiles: Int32
    outer_tiles: Int32
    inner_tiles: Int32


@triton.jit
def schedule_row(schedule: Schedule, b: tl.tensor, h: tl.tensor, outer: tl.tensor) -> tl.tensor:
    return schedule.rows + b * schedule.batch + h * schedule.head + outer * schedule.row


@triton.jit
def _pair_at(blocks: Blocks, b: tl.tensor, h: tl.tensor, row: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Points to a live word, which its full word follows."""
    return blocks.planes + b * blocks.batch + h * blocks.head + row * blocks.row + 2 * word


@triton.jit
def bits_at(blocks: Blocks, b: tl.tensor, h: tl.tensor, q: tl.tensor, kv: tl.tensor, static: tl.constexpr) -> tl.tuple:
    """Whether the block of each position is live, and whether it is full."""
    column = kv // blocks.kv_size
    pair, bit = _pair_at(blocks, b, h, q // blocks.q_size, column >> 5), 1 << (column & 31)
    return (static.mods.gather(pair) & bit) != 0, (static.mods.gather(pair + 1) & bit) != 0


@triton.jit
def _blocks_under(tile: tl.tensor, tile_size: tl.tensor, length: tl.tensor, block_size: tl.tensor) -> tl.tuple:
    return tile * tile_size // block_size, (tl.minimum((tile + 1) * tile_size, length) - 1) // block_size


@triton.jit
def _classify(blocks: Blocks, cut: Cut, b: tl.tensor, head_tile: tl.tensor, q: tl.tensor, kv: tl.tensor) -> tl.tuple:
    """Whether any block under each of the tiles `(q, kv)` is live, and whether all are full."""
    top, bottom = _blocks_under(q, cut.q_tile, cut.q_len, blocks.q_size)
    left, right = _blocks_under(kv, cut.kv_tile, cut.kv_len, blocks.kv_size)
    rows, words = tl.max(bottom - top) + 1, tl.max((right >> 5) - (left >> 5)) + 1
    live, not_full = tl.zeros_like(q), tl.zeros_like(q)
    for h in range(head_tile * cut.heads_in_tile, (head_tile + 1) * cut.heads_in_tile):
        for step in range(rows * words):
            word = tl.minimum((left >> 5) + step % words, right >> 5)
            under = (-1 << tl.maximum(left - 32 * word, 0)) & ~(-2 << tl.minimum(right - 32 * word, 31))
            pair = _pair_at(blocks, b, h, tl.minimum(top + step // words, bottom), word)
            live_word, full_word = tl.load(pair), tl.load(pair + 1)
            live |= live_word & under
            not_full |= ~(live_word & full_word) & under
    return live != 0, not_full == 0


@triton.jit
def list_tiles(schedule: Schedule, blocks: Blocks, cut: Cut) -> None:
    outer, owner = tl.program_id(0) % cut.outer_tiles, tl.program_id(0) // cut.outer_tiles
    b, head_tile = owner // cut.head_tiles, owner % cut.head_tiles
    row = schedule_row(schedule, b, head_tile, outer)
    keys_are_outer = cut.keys_are_outer != 0
    whole_tiles = tl.where(keys_are_outer, cut.q_len // cut.q_tile, cut.kv_len // cut.kv_tile)
    count = 0
    for kind in range(KINDS):
        for first in range(tl.where(kind == RAGGED, whole_tiles, 0), cut.inner_tiles, _LANES):
            lanes = first + tl.arange(0, _LANES)
            inner = tl.minimum(lanes, cut.inner_tiles - 1)
            q, kv = tl.where(keys_are_outer, inner, outer), tl.where(keys_are_outer, outer, inner)
            is_live, is_full = _classify(blocks, cut, b, head_tile, q, kv)
            kinds = tl.where(inner < whole_tiles, tl.where(is_full, FULL, PARTIAL), RAGGED)
            is_listed = is_live & (lanes == inner) & (kinds == kind)
            places = count + tl.cumsum(is_listed.to(tl.int32))
            tl.store(row + KINDS + places - 1, 2 * inner + is_full.to(tl.int32), is_listed)
            count = tl.max(places)
        tl.store(row + kind, count)
