"""Cuts a problem into enough tasks for the threads. `problem.hpp` says what query tiles, panels and parts are.

A partition depends on shapes and the number of threads alone, never on timing, so a call's sums have a fixed order.
"""

import math
from typing import NamedTuple

from ...sparsity.tile_map import ceil_div
from ..spec import Spec

QUERIES, KEYS = 64, 128  # in a tile
MAX_PANEL = 8  # in a panel
PADDING = 32  # a head size is rounded up to this in working memory
PITCH = QUERIES + PADDING // 2  # from one key's scores to the next's

_TASKS_PER_THREAD = 4  # so that uneven tasks even out
_WORTH_A_THREAD = 2**12  # scores


class Lists(NamedTuple):
    """The sizes of an index mask."""

    heads_per_list: int
    entries: int
    block_size: int


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    width: int
    value_width: int
    lists: Lists | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Shape":
        (batch, heads, q_len, width), (_, kv_heads, kv_len, value_width) = spec.query.shape, spec.value.shape
        lists = Lists(heads // spec.entries[1], spec.entries[3], spec.block_size[1]) if spec.entries else None
        return cls(batch, kv_heads, spec.group, q_len, kv_len, width, value_width, lists)

    @property
    def row_len(self) -> int:
        """The most keys that a query can see."""
        return min(self.kv_len, self.lists.entries * self.lists.block_size) if self.lists else self.kv_len


class Partition(NamedTuple):
    """Query tiles and panels are counted for one key head of one batch entry."""

    sharing: int  # the heads in a row that can share a tile of keys
    heads_per_tile: int
    q_tiles: int
    panel_size: int
    panels: int
    parts: int


class Hands(NamedTuple):
    """How the weights pass deals out panels: `run` at a time, and those of `head_span` key heads together."""

    hands: int
    run: int
    head_span: int


def padded(width: int) -> int:
    return ceil_div(width, PADDING) * PADDING


def useful_threads(shape: Shape, available: int) -> int:
    """Returns how many threads the work can keep busy. A lone query costs about as much as a vector of them."""
    scores = shape.batch * shape.kv_heads * max(shape.group * shape.q_len, 8) * shape.row_len
    return available if scores > _WORTH_A_THREAD else 1


def forward_partition(shape: Shape, threads: int) -> Partition:
    """Panels narrow first. Only when single query tiles are still too few are their keys split, which costs a merge."""
    wanted = _wanted_of_each(shape.batch * shape.kv_heads, threads, _TASKS_PER_THREAD)
    whole = _in_one_part(shape, _panel_size(_query_tiles(shape)[2], wanted))
    most = min(ceil_div(shape.row_len, 2 * KEYS), shape.lists.entries if shape.lists else shape.kv_len)
    return whole._replace(parts=min(ceil_div(wanted, whole.panels), most))


def backward_partition(shape: Shape, units: int, threads: int) -> tuple[Partition, int]:
    """Returns the partition and its number of hands, where `units` sets of heads can run side by side.

    Each round reads the queries anew, so it asks for fewer tasks than the forward pass does.
    """
    wanted, q_tiles = _wanted_of_each(units, threads, _TASKS_PER_THREAD // 2), _query_tiles(shape)[2]
    if shape.lists:  # a hand must have more keys to visit than its copy of their gradients has to clear
        return _in_one_part(shape, 1), max(1, min(wanted, shape.q_len, q_tiles * shape.row_len // shape.kv_len))
    panel_size = _panel_size(q_tiles if wanted == 1 else ceil_div(min(shape.q_len, shape.kv_len), KEYS), wanted)
    q_chunks, kv_chunks = (ceil_div(length, panel_size * KEYS) for length in (shape.q_len, shape.kv_len))
    rounds = min(wanted, q_chunks, kv_chunks)
    splits = min(wanted, kv_chunks) // rounds
    return _in_one_part(shape, panel_size)._replace(parts=rounds * splits), rounds


def weights_partition(shape: Shape, threads: int, joins_heads: bool) -> tuple[Partition, Hands]:
    """The forward pass's partition, in hands. With several parts a hand is one run, so that their keys are apart."""
    partition = forward_partition(shape, threads)
    run, head_span = (partition.panels // shape.q_len, shape.kv_heads) if joins_heads else (1, 1)
    wanted = _wanted_of_each(shape.batch * shape.kv_heads // head_span, threads, _TASKS_PER_THREAD)
    return partition, Hands(min(wanted, partition.panels // run), run, head_span)


def _wanted_of_each(units: int, threads: int, tasks_per_thread: int) -> int:
    return 1 if threads == 1 else ceil_div(threads * tasks_per_thread, units)


def _query_tiles(shape: Shape) -> tuple[int, int, int]:
    """Returns the first three fields of a `Partition`."""
    sharing, queries = (math.gcd(shape.group, shape.lists.heads_per_list), 1) if shape.lists else (shape.group, QUERIES)
    heads_per_tile = min(sharing, QUERIES // min(queries, shape.q_len))
    abreast = shape.group // sharing * ceil_div(sharing, heads_per_tile)
    return sharing, heads_per_tile, abreast * ceil_div(shape.q_len, queries)


def _in_one_part(shape: Shape, panel_size: int) -> Partition:
    """Under an index mask, the tiles of a panel must have one list, and that decides its size."""
    sharing, heads_per_tile, q_tiles = _query_tiles(shape)
    if shape.lists:
        panel_size = math.gcd(ceil_div(sharing, heads_per_tile), MAX_PANEL)
    return Partition(sharing, heads_per_tile, q_tiles, panel_size, ceil_div(q_tiles, panel_size), 1)


def _panel_size(tiles: int, wanted: int) -> int:
    return max(1, min(MAX_PANEL, tiles // wanted))
