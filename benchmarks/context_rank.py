"""What the stages cost a rank: its attention, timed on one GPU, beside an even part of the same call on one device.

No process group runs. A copy on the device stands in for each transfer.
"""

import statistics
import time
from unittest import mock

import torch
from context_plan import BLOCK, LENGTH, MASKS
from tables import row, table

import pliant
from pliant.attention import check_call
from pliant.backends.spec import Settings
from pliant.distributed import exchange
from pliant.distributed.assignment import assign
from pliant.distributed.passes import Attention
from pliant.distributed.shard import shard_of
from pliant.torch_ops.masks import read_mask

HEADS, KV_HEADS, WIDTH = 8, 2, 128


def milliseconds(attend, length):
    """The median of three forward and backward passes, after one that compiles."""
    sizes = [(1, heads, length, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    inputs = [torch.randn(size, device="cuda", dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    grad_out, times = torch.randn_like(inputs[0]), []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.autograd.grad(attend(*inputs), inputs, grad_out)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def of_one_device(mask):
    return milliseconds(lambda q, k, v: pliant.flex_attention(q, k, v, block_mask=mask, enable_gqa=True), LENGTH)


def of_busiest_rank(mask, ranks):
    tiles, unbuilt = read_mask(mask)
    assignment = assign(tiles, ranks)
    shard = shard_of(assignment, int(assignment.work.sum(1).argmax()), tiles, unbuilt)
    noise = torch.randn(LENGTH, 1, KV_HEADS, 2 * WIDTH, device="cuda", dtype=torch.bfloat16)
    finished = mock.Mock()

    def copy(received, *_, **__):
        received.copy_(noise[: len(received)])
        return finished

    def attend(query, key, value):
        call = check_call(query, key, value, enable_gqa=True)
        call = call._replace(mask_mod=mask.mask_mod, settings=Settings(block_size=tiles.block_size))
        return Attention(call, (LENGTH, LENGTH), shard, None).run().out

    with mock.patch.object(exchange.dist, "all_to_all_single", copy):
        return milliseconds(attend, len(shard.query_positions))


def main():
    print(torch.cuda.get_device_name(), torch.__version__)
    table("mask", "ranks", "one device / ranks, ms", "busiest rank, ms", "ratio")
    for name in "short documents", "long documents":
        mask = pliant.create_block_mask(MASKS[name]("cuda"), None, None, LENGTH, LENGTH, "cuda", BLOCK)
        whole = of_one_device(mask)
        for ranks in 8, 64:
            even, busiest = whole / ranks, of_busiest_rank(mask, ranks)
            row(name, ranks, f"{even:.1f}", f"{busiest:.1f}", f"{busiest / even:.2f}")


if __name__ == "__main__":
    main()
