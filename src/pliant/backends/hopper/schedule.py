"""Deals work items to persistent blocks, and packs schedule.cuh's `Schedule`."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from ..problem import Problem

# The last section holds at least this many items a block, so that its longest ones start well before the end.
_LAST_SECTION_WAVES = 3
_KEYS_L2_SHARE = 0.6  # for the keys and values of a section


class Schedule(NamedTuple):
    sizes: bytes  # all but the ticket
    blocks: int


class Ticket(NamedTuple):
    address: int
    owner: Tensor | None  # to be held until the launch


def query_schedule(problem: Problem, tile_queries: int) -> Schedule:
    """For a kernel whose items own queries."""
    (batch, heads, q_len, qk_width), (_, kv_heads, kv_len, v_width) = problem.query.shape, problem.value.shape
    card = cuda.card(problem.query.device.index)
    cached_heads = int(_KEYS_L2_SHARE * card.l2_bytes) // (2 * kv_len * (qk_width + v_width))
    return schedule_for(
        batch, heads, 1, ceil_div(q_len, tile_queries), max(cached_heads, 1) * (heads // kv_heads), card
    )


def schedule_for(
    batch: int, heads: int, heads_per_stream: int, lines: int, section_streams: int, card: cuda.Card
) -> Schedule:
    streams = batch * heads // heads_per_stream
    section_streams = min(max(section_streams, 1), streams)
    last_streams = max(section_streams, ceil_div(_LAST_SECTION_WAVES * card.multiprocessors, lines))
    last_section = max(streams - last_streams, 0) // section_streams
    sizes = streams * lines, streams, heads // heads_per_stream, section_streams, last_section, heads_per_stream
    return Schedule(struct.pack("6I", *sizes), min(streams * lines, card.multiprocessors))


def ticket_for(stream: cuda.Stream) -> Ticket:
    """Replays of a graph may overlap other work of the stream that captured it, so a graph has a ticket of its own."""
    if not stream.is_capturing:
        return _ticket_of(stream.index, stream.handle)
    owner = torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", stream.index))
    return Ticket(owner.data_ptr(), owner)


@functools.cache
def _ticket_of(index: int, stream_handle: int) -> Ticket:
    return Ticket(cuda.permanent_zero(stream_handle), None)
