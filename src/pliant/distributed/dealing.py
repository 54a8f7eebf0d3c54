"""Assigns a sequence's blocks to ranks, so that all have equal numbers of blocks and equal work.

Neighbouring queries mostly see the same keys, so every cut in a rank's shard costs transfers. Ranks therefore start
with one contiguous shard each and swap runs of blocks, the longest first, until the work is balanced.
"""

import torch
from torch import Tensor

_TOLERANCE = 1.02  # the busiest rank's work over the mean, at which swapping stops
_MOST_RUNS = 128  # in one shard. It bounds the time spent on a mask that no swap can balance


def in_order(blocks: int, ranks: int) -> Tensor:
    """Returns each block's rank, in contiguous shards. The last rank has the last block."""
    return (torch.arange(1, blocks + 1) * ranks - 1) // max(blocks, 1)


def by_work(work: Tensor, ranks: int) -> Tensor:
    """Returns each block's rank, given each block's work. The last rank has the last block."""
    owners, shard = in_order(len(work), ranks), len(work) // ranks
    loads = work.new_zeros(ranks).index_add_(0, owners, work)
    everyone = torch.arange(ranks)
    held = torch.searchsorted(owners, everyone)[:, None] + torch.arange(shard)  # an extra block is never swapped
    length = shard // 2
    while length and shard // length <= _MOST_RUNS:
        _trade(held[:, : shard - shard % length].unflatten(1, (-1, length)), work, loads)
        length //= 2
    owners[held] = everyone[:, None]
    return (owners - owners[-1:] - 1) % ranks


def _trade(runs: Tensor, work: Tensor, loads: Tensor) -> None:
    """Swaps runs `[ranks, runs, blocks]` between the busiest rank and others while that helps, and updates `loads`."""
    run_work, enough = work[runs].sum(2), _TOLERANCE * int(loads.sum()) / len(loads)
    while int(loads.max()) > enough:
        busiest = int(loads.argmax())
        relief = run_work[busiest, :, None, None] - run_work  # [the run given, the partner, the run taken]
        peaks = torch.maximum(loads[busiest] - relief, loads[:, None] + relief)
        if peaks.min() >= loads[busiest]:
            return
        given, partner, taken = map(int, torch.unravel_index(peaks.argmin(), peaks.shape))
        loads[busiest] -= relief[given, partner, taken]
        loads[partner] += relief[given, partner, taken]
        for table in runs, run_work:
            table[[busiest, partner], [given, taken]] = table[[partner, busiest], [taken, given]]
