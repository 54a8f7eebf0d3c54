"""Which tile a program owns, which tiles it meets, and what the mods make of each."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Float32, Int32
from .dropout import Dropout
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
    blocks: Blocks
    schedule: Schedule


class Position(NamedTuple):
    """These broadcast to a tile of scores. Lanes past an end repeat its last position, where the mods are safe."""

    b: tl.tensor
    h: tl.tensor
    q: tl.tensor
    kv: tl.tensor


class Route(NamedTuple):
    """Part of a row of the schedule. The tiles of each kind lie between `bounds[kind]` and `bounds[kind + 1]`."""

    entries: tl.tensor
    bounds: tl.tuple


class Tile(NamedTuple):
    """An inner tile."""

    positions: tl.tensor  # past the end, they repeat the last
    exists: tl.tensor
    is_full: tl.tensor  # as far as the mask goes
    start: tl.tensor  # of its first strip, if it has several


@triton.jit
def own_tile(tiles: tl.tensor) -> tl.tuple:
    """This program's outer tile, and the slice that it belongs to. Tiles start in ascending order."""
    section = tl.program_id(0) // tiles // _SIDE_BY_SIDE * _SIDE_BY_SIDE
    slices = tl.minimum(tl.num_programs(0) // tiles - section, _SIDE_BY_SIDE)
    place = tl.program_id(0) - section * tiles
    return place // slices, section + place % slices


@triton.jit
def route_of(call: Call, b: tl.tensor, h: tl.tensor, outer: tl.tensor, length: tl.tensor, spec: tl.constexpr) -> Route:
    first = tl.zeros((), tl.int32)
    if spec.has_mask:
        row = schedule_row(call.schedule, b, h, outer)
        return Route(row + KINDS, (first, tl.load(row + FULL), tl.load(row + PARTIAL), tl.load(row + RAGGED)))
    else:
        whole = length // spec.inner
        return Route(first, (first, whole, whole, tl.cdiv(length, spec.inner)))


@triton.jit
def _entry(route: Route, index: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(route.entries + index) if spec.has_mask else 2 * index + 1


@triton.jit
def _tile(entry: tl.tensor, length: tl.tensor, kind: tl.constexpr, spec: tl.constexpr) -> Tile:
    start = (entry >> 1) * spec.inner
    positions = start + tl.arange(0, spec.inner)
    if kind == RAGGED:
        return Tile(tl.minimum(positions, length - 1), positions < length, (entry & 1) != 0, start)
    else:
        return Tile(positions, tl.full((spec.inner,), True, tl.int1), tl.full((), kind == FULL, tl.int1), start)


@triton.jit
def sweep(
    step: tl.constexpr, state: tl.tuple, held: tl.tuple, route: Route, length: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """Folds `step` over a route. Each kind of tile has a loop of its own, which does only what that kind needs."""
    for kind in tl.static_range(KINDS):
        if spec.has_mask or kind != PARTIAL:
            entry = _entry(route, route.bounds[kind], spec)
            for index in tl.range(route.bounds[kind], route.bounds[kind + 1], num_stages=1 if kind == RAGGED else None):
                tile = _tile(entry, length, kind, spec)
                # Read a turn ahead. Were a tile's address to hang on a load of the same turn, that load would take
                # half of the pipeline's stages.
                entry = _entry(route, index + 1, spec)
                state = step(state, held, tile, kind, spec)
    return state


@triton.jit
def logits_of(
    products: tl.tensor, call: Call, at: Position, tile: Tile, kind: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """From `q . k` to what gives the weight `exp2(logit * factor)`: `-inf` where hidden, and NaN where poisoned."""
    logits = tl.broadcast_to(spec.mods.logit(call.captures, *at, products, call.scale), products.shape)
    if kind != FULL:
        shown = tile.exists[None, :]
        if spec.has_mask:
            is_full = tile.is_full
            if spec.straddles:
                is_live, is_full = bits_at(call.blocks, *at, spec)
                shown &= is_live
            logits = tl.where(spec.mods.poisoned(call.captures, *at) & ~is_full, float("nan"), logits)
            shown &= is_full | spec.mods.visible(call.captures, *at)
        logits = tl.where(shown, logits, float("-inf"))
    return logits
