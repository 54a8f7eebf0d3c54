"""Which tile a program owns, which tiles it meets, and what the mods make of each."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Float32, Int32
from .dropout import Dropout
from .gathered import Gathered, keys_of, queries_of, readers_of, sweep_items
from .schedule import FULL, KINDS, PARTIAL, RAGGED, Blocks, Schedule, bits_at, schedule_row

# This many heads run side by side: few enough for their keys to share the L2 cache, and enough that the longest
# tiles of the last ones start well before the end.
_SIDE_BY_SIDE = tl.constexpr(8)


class Call(NamedTuple):
    """What every kernel knows of a call. What the call does not have, dropout or a mask, is a placeholder."""

    batch: Int32
    heads: Int32
    group: Int32  # query heads for each head of keys
    q_len: Int32
    kv_len: Int32
    scale: Float32
    captures: tl.tuple
    dropout: Dropout
    blocks: Blocks  # or an index mask's `Lists`
    schedule: Schedule  # or its `Readers`


class Position(NamedTuple):
    """These broadcast to a tile of scores. Lanes past an end repeat its last position, where the mods are safe."""

    b: tl.tensor
    h: tl.tensor
    q: tl.tensor
    kv: tl.tensor


class TileList(NamedTuple):
    """Part of a row of the schedule. The tiles of each kind lie between `bounds[kind]` and `bounds[kind + 1]`."""

    entries: tl.tensor
    bounds: tl.tuple


class Tile(NamedTuple):
    """An inner tile."""

    positions: tl.tensor  # past the end, they repeat the last
    exists: tl.tensor
    is_full: tl.tensor  # as far as the mask goes
    start: tl.tensor  # of its first subtile, if it has several


@triton.jit
def own_tile(tiles: tl.tensor) -> tl.tuple:
    """This program's outer tile, and the slice that it belongs to. Tiles start in ascending order."""
    swizzle = tl.program_id(0) // tiles // _SIDE_BY_SIDE * _SIDE_BY_SIDE
    slices = tl.minimum(tl.num_programs(0) // tiles - swizzle, _SIDE_BY_SIDE)
    place = tl.program_id(0) - swizzle * tiles
    return place // slices, swizzle + place % slices


@triton.constexpr_function
def tiles_in(length: int, side: int) -> int:
    return -(-length // side)


@triton.jit
def own_keys(call: Call, static: tl.constexpr) -> tl.tuple:
    """This program's tile of keys, and its slice. Under an index mask, each block starts a new tile."""
    if static.entry_size:
        return own_tile(tl.cdiv(call.kv_len, static.entry_size) * tiles_in(static.entry_size, static.outer))
    else:
        return own_tile(tl.cdiv(call.kv_len, static.outer))


@triton.jit
def keys_in(tile: tl.tensor, call: Call, static: tl.constexpr) -> tl.tuple:
    """Returns the positions in a tile of `own_keys` as a column, and which of them exist."""
    if static.entry_size:
        tiles: tl.constexpr = tiles_in(static.entry_size, static.outer)
        within = tile % tiles * static.outer + tl.arange(0, static.outer)[:, None]
        kv = tile // tiles * static.entry_size + within
        return kv, (within < static.entry_size) & (kv < call.kv_len)
    else:
        kv = tile * static.outer + tl.arange(0, static.outer)[:, None]
        return kv, kv < call.kv_len


@triton.jit
def tile_list_of(
    call: Call, b: tl.tensor, h: tl.tensor, outer: tl.tensor, length: tl.tensor, static: tl.constexpr
) -> TileList:
    first = tl.zeros((), tl.int32)
    if static.has_mask:
        row = schedule_row(call.schedule, b, h, outer)
        return TileList(row + KINDS, (first, tl.load(row + FULL), tl.load(row + PARTIAL), tl.load(row + RAGGED)))
    else:
        whole = length // static.inner
        return TileList(first, (first, whole, whole, tl.cdiv(length, static.inner)))


@triton.jit
def _entry(listed: TileList, index: tl.tensor, static: tl.constexpr) -> tl.tensor:
    return tl.load(listed.entries + index) if static.has_mask else 2 * index + 1


@triton.jit
def _tile(entry: tl.tensor, length: tl.tensor, kind: tl.constexpr, static: tl.constexpr) -> Tile:
    start = (entry >> 1) * static.inner
    positions = start + tl.arange(0, static.inner)
    if kind == RAGGED:
        return Tile(tl.minimum(positions, length - 1), positions < length, (entry & 1) != 0, start)
    else:
        return Tile(positions, tl.full((static.inner,), True, tl.int1), tl.full((), kind == FULL, tl.int1), start)


@triton.jit
def sweep(
    step: tl.constexpr, state: tl.tuple, held: tl.tuple, listed: TileList, length: tl.tensor, static: tl.constexpr
) -> tl.tuple:
    """Folds `step` over the keys that `own_queries` has listed."""
    if static.entry_size:
        return sweep_items(step, state, held, listed, keys_of, length, PARTIAL, static)
    else:
        return _sweep_tiles(step, state, held, listed, length, static)


@triton.jit
def sweep_queries(
    step: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    call: Call,
    b: tl.tensor,
    h: tl.tensor,
    tile: tl.tensor,
    static: tl.constexpr,
) -> tl.tuple:
    """Folds `step` over the queries that see a tile of `own_keys`, in the `static.sharers` heads from `h` on."""
    if static.entry_size:
        readers = readers_of(call, b, h, tile // tiles_in(static.entry_size, static.outer), static)
        return sweep_items(step, state, held, readers, queries_of, call.q_len, PARTIAL, static)
    else:
        return _sweep_tiles(step, state, held, tile_list_of(call, b, h, tile, call.q_len, static), call.q_len, static)


@triton.jit
def _sweep_tiles(
    step: tl.constexpr, state: tl.tuple, held: tl.tuple, listed: TileList, length: tl.tensor, static: tl.constexpr
) -> tl.tuple:
    """Folds `step` over a list of tiles. Each kind has a loop of its own, which does only what that kind needs."""
    for kind in tl.static_range(KINDS):
        if static.has_mask or kind != PARTIAL:
            entry = _entry(listed, listed.bounds[kind], static)
            for index in tl.range(
                listed.bounds[kind], listed.bounds[kind + 1], num_stages=1 if kind == RAGGED else None
            ):
                tile = _tile(entry, length, kind, static)
                # Read a turn ahead. Were a tile's address to hang on a load of the same turn, that load would take
                # half of the pipeline's stages.
                entry = _entry(listed, index + 1, static)
                state = step(state, held, tile, kind, static)
    return state


@triton.jit
def _where_listed(logits: tl.tensor, call: Call, at: Position, tile: Gathered, static: tl.constexpr) -> tl.tensor:
    logits = tl.where(static.mods.poisoned(call.captures, *at), float("nan"), logits)
    hidden = tl.where(tile.is_broken, float("nan"), float("-inf"))[None, :]
    return tl.where(tile.exists[None, :] & static.mods.visible(call.captures, *at), logits, hidden)


@triton.jit
def logits_of(
    products: tl.tensor, call: Call, at: Position, tile: Tile, kind: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    """Turns `q . k` into logits: `-inf` where hidden, and NaN where poisoned."""
    logits = tl.broadcast_to(static.mods.logit(call.captures, *at, products, call.scale), products.shape)
    if static.entry_size:
        logits = _where_listed(logits, call, at, tile, static)
    elif kind != FULL:
        shown = tile.exists[None, :]
        if static.has_mask:
            is_full = tile.is_full
            if static.straddles:
                is_live, is_full = bits_at(call.blocks, *at, static)
                shown &= is_live
            logits = tl.where(static.mods.poisoned(call.captures, *at) & ~is_full, float("nan"), logits)
            shown &= is_full | static.mods.visible(call.captures, *at)
        logits = tl.where(shown, logits, float("-inf"))
    return logits
