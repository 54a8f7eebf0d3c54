"""What the context-parallel planner decides for a million tokens. It needs no process group, and runs no attention."""

import time

import torch
from tables import row, table

import pliant
from pliant.distributed import dealing
from pliant.distributed.assignment import assign
from pliant.torch_ops.masks import read_mask

LENGTH, BLOCK = 2**20, 128
BLOCK_BYTES = BLOCK * 8 * 2 * 128 * 2  # keys and values of 8 heads of size 128, in 16 bits


def documents(median, longest, device):
    """Causal within documents, whose lengths are log-normal with a sigma of 1.5."""
    draws = torch.randn(LENGTH // 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ends = (median * (1.5 * draws).exp()).clamp(16, longest).long().cumsum(0)
    ids = torch.searchsorted(ends, torch.arange(LENGTH), right=True).to(device, torch.int32)
    return lambda b, h, q, k: (q >= k) & (ids[q] == ids[k])


MASKS = {  # from a device
    "short documents": lambda device: documents(1024, 2**15, device),
    "long documents": lambda device: documents(8192, 2**18, device),
    "window of 4096": lambda device: lambda b, h, q, k: (q >= k) & (q - k < 4096),
    "causal": lambda device: lambda b, h, q, k: q >= k,
}


def figures(mask, ranks):
    start = time.perf_counter()
    assignment = assign(read_mask(mask)[0], ranks)
    seconds = time.perf_counter() - start
    blocks, mean = len(assignment.key_owners), assignment.work.sum() / ranks
    contiguous = torch.zeros(ranks).index_add_(0, dealing.in_order(blocks, ranks), mask.to_dense()[0, 0].sum(1).float())
    in_lockstep = sum(
        (assignment.work * (assignment.stages == stage)).sum(1).max() for stage in range(assignment.stage_count)
    )
    fetched = ((assignment.work > 0) & (assignment.key_owners != torch.arange(ranks)[:, None])).sum(1)
    gathered = blocks * (ranks - 1)
    return [
        *(f"{work / mean:.3f}" for work in (assignment.work.sum(1).max(), contiguous.max(), in_lockstep)),
        f"{fetched.sum() * BLOCK_BYTES / 2**30:.2f}",
        f"{gathered * BLOCK_BYTES / 2**30:.0f}",
        f"{fetched.sum() / gathered:.1%}",
        f"{fetched.max() * BLOCK_BYTES / 2**30:.2f}",
        assignment.stage_count,
        f"{seconds:.2f}",
    ]


def main():
    columns = ["mask", "ranks", "busiest", "if contiguous", "in lockstep", "moved, GiB", "all-gather, GiB", "share"]
    table(*columns, "most to one rank, GiB", "stages", "planning, s")
    for name, mask_mod in MASKS.items():
        mask = pliant.create_block_mask(mask_mod("cpu"), None, None, LENGTH, LENGTH, "cpu", BLOCK)
        for ranks in 8, 64:
            row(name, ranks, *figures(mask, ranks))


if __name__ == "__main__":
    main()
