"""Deals work items to persistent blocks, and packs schedule.cuh's `Schedule`."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div

# The last section holds at least this many items a block, so that its longest ones start well before the end.
_LAST_SECTION_WAVES = 3


class Schedule(NamedTuple):
    argument: bytes
    blocks: int
    ticket: Tensor | None  # to be held until the launch


def schedule_for(
    batch: int, heads: int, heads_per_stream: int, lines: int, section_streams: int, stream: cuda.Stream
) -> Schedule:
    sizes, blocks = _sections(batch, heads, heads_per_stream, lines, section_streams, stream.index)
    if not stream.is_capturing:
        return Schedule(_ticket_of(stream.index, stream.handle) + sizes, blocks, None)
    # Replays of a graph may overlap other work of the stream that captured it, so a graph has a ticket of its own.
    ticket = torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", stream.index))
    return Schedule(struct.pack("q", ticket.data_ptr()) + sizes, blocks, ticket)


@functools.lru_cache(maxsize=1024)
def _sections(
    batch: int, heads: int, heads_per_stream: int, lines: int, section_streams: int, index: int
) -> tuple[bytes, int]:
    multiprocessors, streams = cuda.card(index).multiprocessors, batch * heads // heads_per_stream
    section_streams = min(max(section_streams, 1), streams)
    last_streams = max(section_streams, ceil_div(_LAST_SECTION_WAVES * multiprocessors, lines))
    last_section = max(streams - last_streams, 0) // section_streams
    sizes = streams * lines, streams, heads // heads_per_stream, section_streams, last_section, heads_per_stream
    return struct.pack("6I", *sizes), min(streams * lines, multiprocessors)


@functools.cache
def _ticket_of(index: int, stream_handle: int) -> bytes:
    return struct.pack("q", cuda.permanent_zero(stream_handle))
