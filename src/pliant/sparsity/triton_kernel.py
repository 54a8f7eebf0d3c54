"""Classifies the blocks of a mask from its mod."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime.triton_launcher import Int32

_CHUNK_ROWS, _CHUNK_COLUMNS = tl.constexpr(8), tl.constexpr(128)


class Grid(NamedTuple):
    heads: Int32
    rows: Int32
    columns: Int32
    words: Int32
    q_len: Int32
    kv_len: Int32
    q_size: Int32
    kv_size: Int32


@triton.jit
def _span(block: tl.tensor, size: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Returns the block's first and last position."""
    return block * size, block * size + tl.minimum(size, length - block * size) - 1


@triton.jit
def _evaluate(
    captures: tl.tuple, b: tl.tensor, h: tl.tensor, queries: tl.tuple, keys: tl.tuple, mods: tl.constexpr
) -> tl.tuple:
    """Returns 1 if some position is visible, and 1 if all are visible and sound.

    A partial block mostly shows itself early.
    """
    some, every, row = 0, 1, queries[0]
    while (row <= queries[1]) & ((some == 0) | (every == 1)):
        q = tl.minimum(row + tl.arange(0, _CHUNK_ROWS), queries[1])[:, None]
        for column in range(keys[0], keys[1] + 1, _CHUNK_COLUMNS):
            kv = tl.minimum(column + tl.arange(0, _CHUNK_COLUMNS), keys[1])[None, :]
            visible = tl.broadcast_to(mods.visible(captures, b, h, q, kv), (_CHUNK_ROWS, _CHUNK_COLUMNS))
            some |= tl.max(visible.to(tl.int32))
            every &= tl.min((visible & ~mods.poisoned(captures, b, h, q, kv)).to(tl.int32))
        row += _CHUNK_ROWS
    return some, every


@triton.jit
def _word(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32) << tl.arange(0, 32))


@triton.jit
def build(planes: tl.tensor, grid: Grid, captures: tl.tuple, mods: tl.constexpr) -> None:
    """Makes one word: bounds 32 blocks, and then evaluates each that is left undecided."""
    word = tl.program_id(0)
    first_column, row, owner = word % grid.words * 32, word // grid.words % grid.rows, word // grid.words // grid.rows
    b, h = owner // grid.heads, owner % grid.heads
    lanes = first_column + tl.arange(0, 32)
    columns = tl.minimum(lanes, grid.columns - 1)
    queries, keys = _span(row, grid.q_size, grid.q_len), _span(columns, grid.kv_size, grid.kv_len)

    live = _word((lanes == columns) & mods.ever(captures, b, h, row, columns, *queries, *keys))
    full = live & _word(mods.always(captures, b, h, row, columns, *queries, *keys))
    undecided = live & ~full
    for lane in range(tl.where(undecided != 0, 32, 0)):
        if (undecided >> lane) & 1 != 0:
            some, every = _evaluate(
                captures, b, h, queries, _span(first_column + lane, grid.kv_size, grid.kv_len), mods
            )
            live, full = live ^ ((1 - some) << lane), full | (every << lane)
    whole = _word((queries[1] - queries[0] == grid.q_size - 1) & (keys[1] - keys[0] == grid.kv_size - 1))
    tl.store(planes + 2 * word.to(tl.int64), live)
    tl.store(planes + 2 * word.to(tl.int64) + 1, full & whole)
