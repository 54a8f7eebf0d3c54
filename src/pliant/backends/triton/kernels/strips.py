"""Decoding under a mask whose blocks are narrower than a tile, as the pages of a cache are.

The schedule then lists *strips* of keys, and a tile is put together from live strips, wherever they lie.
"""

import triton
import triton.language as tl

from .schedule import FULL, KINDS, PARTIAL
from .sweep import Route, Tile


@triton.jit
def _entries(route: Route, index: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Of the tile that starts at `index`. Past the route's end, they repeat its last."""
    last = tl.maximum(route.bounds[KINDS] - 1, 0)
    entries = ()  # type: tl.tuple
    for place in tl.static_range(spec.inner // spec.strip):
        entries += (tl.load(route.entries + tl.minimum(index + place, last)),)
    return entries


@triton.jit
def _tile(entries: tl.tuple, remaining: tl.tensor, length: tl.tensor, kind: tl.constexpr, spec: tl.constexpr) -> Tile:
    lanes = tl.arange(0, spec.inner)
    entry = tl.full((spec.inner,), entries[0], tl.int32)
    for place in tl.static_range(1, len(entries)):
        entry = tl.where(lanes >= place * spec.strip, entries[place], entry)
    positions = (entry >> 1) * spec.strip + lanes % spec.strip
    start = (entries[0] >> 1) * spec.strip
    if kind == FULL:
        return Tile(positions, tl.full((spec.inner,), True, tl.int1), tl.full((), True, tl.int1), start)
    else:
        exists = (lanes < remaining * spec.strip) & (positions < length)
        return Tile(tl.minimum(positions, length - 1), exists, (entry & 1)[None, :] != 0, start)


@triton.jit
def sweep_strips(
    step: tl.constexpr, state: tl.tuple, held: tl.tuple, route: Route, length: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """As `sweep`. Full strips that do not fill a tile go with the partial and the ragged ones."""
    stride: tl.constexpr = spec.inner // spec.strip
    first, last = route.bounds[FULL], route.bounds[KINDS]
    bounds = first, first + (route.bounds[PARTIAL] - first) // stride * stride, last
    for kind in tl.static_range(PARTIAL + 1):
        entries = _entries(route, bounds[kind], spec)
        for index in range(bounds[kind], bounds[kind + 1], stride):
            tile = _tile(entries, last - index, length, kind, spec)
            entries = _entries(route, index + stride, spec)
            state = step(state, held, tile, kind, spec)
    return state
