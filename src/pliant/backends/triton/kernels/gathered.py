"""The sweeps of an index mask, whose inner tiles are gathered from a list.

A program that owns a token has a row for each head that shares the token's list and keys, and gathers the keys of its
entries. One that owns the keys of a block gathers the tokens that list it, with those heads side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Int32, Int64, Pointer


class Lists(NamedTuple):
    """An index mask. Its entries are contiguous `[B or 1, heads, Lq, count]`."""

    entries: Pointer
    batch: Int64  # the slices from one batch entry to the next: `heads`, or zero if it broadcasts
    group: Int32  # query heads for each head of the mask
    count: Int32


class Readers(NamedTuple):
    """An index mask turned around: in each slice, the token of every entry, in the order of the entries' blocks."""

    tokens: Pointer  # [slices, Lq * count]
    starts: Pointer  # [slices, blocks + 1], of each block's tokens


class ItemList(NamedTuple):
    """Entries or tokens. Each takes `static.pitch` lanes of a tile, and the sweep runs from one lane to another."""

    items: tl.tensor
    start: tl.tensor
    end: tl.tensor


class Gathered(NamedTuple):
    """An inner tile."""

    positions: tl.tensor  # in range, even where they do not exist
    exists: tl.tensor
    is_broken: tl.tensor  # whether the entry lay past the keys
    within: tl.tensor  # which of its entry's keys a lane is, or which of its token's heads
    start: tl.tensor  # the first lane, counted through the list


@triton.jit
def _slice_of(lists: Lists, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return b * lists.batch + h // lists.group


@triton.jit
def entries_of(call: tl.tuple, b: tl.tensor, h: tl.tensor, q: tl.tensor, static: tl.constexpr) -> ItemList:
    lists = call.blocks
    entries = lists.entries + (_slice_of(lists, b, h) * call.q_len + q) * lists.count
    return ItemList(entries, tl.zeros((), tl.int32), lists.count * static.pitch)


@triton.jit
def readers_of(call: tl.tuple, b: tl.tensor, h: tl.tensor, block: tl.tensor, static: tl.constexpr) -> ItemList:
    lists, readers, own = call.blocks, call.schedule, _slice_of(call.blocks, b, h)
    starts = readers.starts + own * (tl.cdiv(call.kv_len, static.entry_size) + 1) + block
    first, last = tl.load(starts), tl.load(starts + 1)
    tokens = readers.tokens + own * call.q_len * lists.count + first
    return ItemList(tokens, tl.zeros((), tl.int32), (last - first).to(tl.int32) * static.pitch)


@triton.jit
def split_of(whole: ItemList, split: tl.tensor, splits: tl.tensor, static: tl.constexpr) -> ItemList:
    lanes = tl.cdiv(whole.end, splits * static.inner) * static.inner
    return ItemList(whole.items, split * lanes, tl.minimum((split + 1) * lanes, whole.end))


@triton.jit
def _items(listed: ItemList, start: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """Returns the item of each lane, or -1 past the end. If one item fills the tile, it is a scalar."""
    lanes = start if static.pitch >= static.inner else start + tl.arange(0, static.inner)
    return tl.load(listed.items + lanes // static.pitch, lanes < listed.end, other=-1)


@triton.jit
def _within(start: tl.tensor, static: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, static.inner)
    return start % static.pitch + lanes if static.pitch > static.inner else lanes % static.pitch


@triton.jit
def keys_of(entries: tl.tensor, start: tl.tensor, length: tl.tensor, static: tl.constexpr) -> Gathered:
    within, is_broken = _within(start, static), entries >= tl.cdiv(length, static.entry_size)
    shows = (entries >= 0) & ~is_broken
    positions = tl.where(shows, entries, 0) * static.entry_size + within
    exists = shows & (within < static.entry_size) & (positions < length)
    return Gathered(tl.minimum(positions, length - 1), exists, tl.broadcast_to(is_broken, within.shape), within, start)


@triton.jit
def queries_of(tokens: tl.tensor, start: tl.tensor, length: tl.tensor, static: tl.constexpr) -> Gathered:
    within = _within(start, static)
    positions, exists = tl.broadcast_to(tl.maximum(tokens, 0), within.shape), (tokens >= 0) & (within < static.sharers)
    return Gathered(positions, exists, tl.zeros(within.shape, tl.int1), tl.minimum(within, static.sharers - 1), start)


@triton.jit
def sweep_items(
    step: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    listed: ItemList,
    tile_of: tl.constexpr,
    length: tl.tensor,
    kind: tl.constexpr,
    static: tl.constexpr,
) -> tl.tuple:
    """Folds `step` over the tiles of a list. As in `sweep`, the list is read a turn ahead."""
    items = _items(listed, listed.start, static)
    for start in range(listed.start, listed.end, static.inner):
        tile = tile_of(items, start, length, static)
        items = _items(listed, start + static.inner, static)
        state = step(state, held, tile, kind, static)
    return state
