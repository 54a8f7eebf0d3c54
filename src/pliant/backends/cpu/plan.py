"""Cuts a problem into enough tasks for the threads. `problem.hpp` says what strips, bands and parts are.

A plan depends on shapes and the number of threads alone, never on timing, so a call's sums have a fixed order.
"""

from typing import NamedTuple

from ...sparsity.tile_map import ceil_div

QUERIES, KEYS = 64, 128  # in a tile
MAX_STRIPS = 8  # in a band
PADDING = 32  # a head size is rounded up to this in working memory
PITCH = QUERIES + PADDING // 2  # from one key's scores to the next's

_TASKS_PER_THREAD = 4  # so that uneven tasks even out
_WORTH_A_THREAD = 2**12  # scores


class Shape(NamedTuple):
    """In the order of `struct Problem`."""

    batch: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    width: int
    value_width: int


class Plan(NamedTuple):
    """In the order of `struct Problem`. Strips and bands are counted for one key head of one batch entry."""

    heads_per_strip: int
    strips: int
    strips_per_band: int
    bands: int
    parts: int


def padded(width: int) -> int:
    return ceil_div(width, PADDING) * PADDING


def useful_threads(shape: Shape, available: int) -> int:
    """A lone query costs about as much as a vector of them."""
    scores = shape.batch * shape.kv_heads * max(shape.group * shape.q_len, 8) * shape.kv_len
    return available if scores > _WORTH_A_THREAD else 1


def forward_plan(shape: Shape, threads: int) -> Plan:
    """Bands narrow first. Only when single strips are still too few are their keys split, which costs a merge."""
    wanted = _wanted_of_each(shape.batch * shape.kv_heads, threads, _TASKS_PER_THREAD)
    heads_per_strip, strips = _strips(shape)
    per_band = _band_size(strips, wanted)
    bands = ceil_div(strips, per_band)
    parts = min(ceil_div(wanted, bands), ceil_div(shape.kv_len, 2 * KEYS))
    return Plan(heads_per_strip, strips, per_band, bands, parts)


def backward_plan(shape: Shape, units: int, threads: int) -> tuple[Plan, int]:
    """The plan and its number of rounds, where `units` sets of heads can run side by side.

    Each round reads the queries anew, so it asks for fewer tasks than the forward pass does.
    """
    wanted = _wanted_of_each(units, threads, _TASKS_PER_THREAD // 2)
    heads_per_strip, strips = _strips(shape)
    per_band = _band_size(strips if wanted == 1 else ceil_div(min(shape.q_len, shape.kv_len), KEYS), wanted)
    q_chunks, kv_chunks = (ceil_div(length, per_band * KEYS) for length in (shape.q_len, shape.kv_len))
    rounds = min(wanted, q_chunks, kv_chunks)
    splits = min(wanted, kv_chunks) // rounds
    return Plan(heads_per_strip, strips, per_band, ceil_div(strips, per_band), rounds * splits), rounds


def _wanted_of_each(units: int, threads: int, tasks_per_thread: int) -> int:
    return 1 if threads == 1 else ceil_div(threads * tasks_per_thread, units)


def _strips(shape: Shape) -> tuple[int, int]:
    heads_per_strip = max(1, min(shape.group, QUERIES // shape.q_len))
    return heads_per_strip, ceil_div(shape.group, heads_per_strip) * ceil_div(shape.q_len, QUERIES)


def _band_size(tiles: int, wanted: int) -> int:
    return max(1, min(MAX_STRIPS, tiles // wanted))
