"""Decoding under a mask whose blocks are narrower than a tile, as the pages of a cache are.

The schedule then lists subtiles of keys, and a tile is put together from live subtiles, wherever they lie.
"""

import triton
import triton.language as tl

from .schedule import FULL, KINDS, PARTIAL
from .sweep import Tile, TileList


@triton.jit
def _entries(listed: TileList, index: tl.tensor, static: tl.constexpr) -> tl.tuple:
    """Returns the entries of the tile that starts at `index`. Past the list's end, they repeat its last."""
    last = tl.maximum(listed.bounds[KINDS] - 1, 0)
    entries = ()  # type: tl.tuple
    for place in tl.static_range(static.inner // static.subtile):
        entries += (tl.load(listed.entries + tl.minimum(index + place, last)),)
    return entries


@triton.jit
def _tile(entries: tl.tuple, remaining: tl.tensor, length: tl.tensor, kind: tl.constexpr, static: tl.constexpr) -> Tile:
    lanes = tl.arange(0, static.inner)
    entry = tl.full((static.inner,), entries[0], tl.int32)
    for place in tl.static_range(1, len(entries)):
        entry = tl.where(lanes >= place * static.subtile, entries[place], entry)
    positions = (entry >> 1) * static.subtile + lanes % static.subtile
    start = (entries[0] >> 1) * static.subtile
    if kind == FULL:
        return Tile(positions, tl.full((static.inner,), True, tl.int1), tl.full((), True, tl.int1), start)
    else:
        exists = (lanes < remaining * static.subtile) & (positions < length)
        return Tile(tl.minimum(positions, length - 1), exists, (entry & 1)[None, :] != 0, start)


@triton.jit
def sweep_subtiles(
    step: tl.constexpr, state: tl.tuple, held: tl.tuple, listed: TileList, length: tl.tensor, static: tl.constexpr
) -> tl.tuple:
    """Folds `step` over tiles that are put together from subtiles.

    Full subtiles that do not fill a tile go with the partial and the ragged ones.
    """
    stride: tl.constexpr = static.inner // static.subtile
    first, last = listed.bounds[FULL], listed.bounds[KINDS]
    bounds = first, first + (listed.bounds[PARTIAL] - first) // stride * stride, last
    for kind in tl.static_range(PARTIAL + 1):
        entries = _entries(listed, bounds[kind], static)
        for index in range(bounds[kind], bounds[kind + 1], stride):
            tile = _tile(entries, last - index, length, kind, static)
            entries = _entries(listed, index + stride, static)
            state = step(state, held, tile, kind, static)
    return state
