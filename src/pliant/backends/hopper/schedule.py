"""Deals work items to persistent blocks: the host's side of schedule.cuh."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from ..spec import Spec
from .config import Config, heads_of

# The last swizzle holds at least this many items a block, so that its longest ones start well before the end.
_LAST_SWIZZLE_WAVES = 3
_KEYS_L2_SHARE = 0.6  # for the keys and values of a swizzle


class Schedule(NamedTuple):
    """The members of schedule.cuh's `Schedule`, less the ticket."""

    items: int
    groups: int
    groups_per_batch: int
    swizzle: int
    last_swizzle: int
    heads_per_group: int
    splits: int = 1
    split_tiles: int = 1
    sharing_groups: int = 1


def query_schedule(spec: Spec, config: Config) -> Schedule:
    """Returns the schedule of a kernel whose items own queries."""
    (q_len, kv_len), widths, heads = spec.extents[2:], spec.query.shape[3] + spec.value.shape[3], heads_of(config)
    cached_heads = int(_KEYS_L2_SHARE * cuda.card(spec.device.index).l2_bytes) // (2 * kv_len * widths)
    sharing = spec.group // heads
    schedule = schedule_for(spec, heads, ceil_div(q_len, config.tile_queries), max(cached_heads, 1) * sharing)
    return schedule._replace(sharing_groups=sharing)


def schedule_for(spec: Spec, heads_per_group: int, outer_tiles: int, cached_groups: int) -> Schedule:
    batch, heads, *_ = spec.query.shape
    groups = batch * heads // heads_per_group
    swizzle = min(max(cached_groups, 1), groups)
    least_last = ceil_div(_LAST_SWIZZLE_WAVES * cuda.card(spec.device.index).multiprocessors, outer_tiles)
    last_swizzle = max(groups - max(swizzle, least_last), 0) // swizzle
    return Schedule(groups * outer_tiles, groups, heads // heads_per_group, swizzle, last_swizzle, heads_per_group)


def ticket_for(stream: cuda.Stream) -> tuple[int, Tensor | None]:
    """Returns the address of a zero, and any tensor to hold until the launch.

    Replays of a graph may overlap other work of the stream that captured it, so a graph has a ticket of its own.
    """
    if not stream.capture:
        return _ticket_of(stream.index, stream.handle)
    owner = torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", stream.index))
    return owner.data_ptr(), owner


@functools.cache
def _ticket_of(index: int, stream_handle: int) -> tuple[int, None]:
    return cuda.permanent_zero(stream_handle), None
