"""Deals a sequence's blocks to ranks, so that each has as many blocks as the others, and as much work.

Neighbouring queries mostly see the same keys, so every cut in a rank's share costs transfers. Ranks therefore start
with one contiguous share each and trade runs of blocks, the longest first, only until the work is even.
"""

import torch
from torch import Tensor

_TOLERANCE = 1.02  # the busiest rank's work over the mean, at which trading stops
_MOST_RUNS = 128  # in one share. It bounds the time spent on a mask that no trade can balance


def in_order(blocks: int, ranks: int) -> Tensor:
    """The owner of each block, in contiguous shares. The last block goes to the last rank."""
    return (torch.arange(1, blocks + 1) * ranks - 1) // max(blocks, 1)


def by_work(work: Tensor, ranks: int) -> Tensor:
    """The owner of each block, given each block's work. The last block goes to the last rank."""
    owners, share = in_order(len(work), ranks), len(work) // ranks
    loads = work.new_zeros(ranks).index_add_(0, owners, work)
    everyone = torch.arange(ranks)
    held = torch.searchsorted(owners, everyone)[:, None] + torch.arange(share)  # a rank's odd block is never traded
    length = share // 2
    while length and share // length <= _MOST_RUNS:
        _trade(held[:, : share - share % length].unflatten(1, (-1, length)), work, loads)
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
