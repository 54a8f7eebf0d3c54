"""Times decoding from a paged cache against decoding from contiguous tensors, on a GPU, in CUDA graphs.

The sequences have unequal lengths and end within a page. So the contiguous call has a mask too, as it would in use.
"""

import argparse
import functools
import random

import torch
from timing import median_milliseconds

import pliant
from pliant.serving import PagedCache, Step

HEADS, KV_HEADS, WIDTH = 32, 8, 128
LAYERS = 32  # calls in one graph, which share a mask as a model's layers do
SHAPES = (64, 2048), (16, 8192), (4, 32768)  # sequences, and the most tokens of one
POOLS = {"pages of 128": (128, False), "pages of 16": (16, False), "scattered pages of 16": (16, True)}

randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def graph_of(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def in_layers(call):
    return lambda: [call() for _ in range(LAYERS)]


def reserve_scattered(cache, lengths, page_size):
    """The worst that long use can do: the pool is full, and each page that a sequence gets has come free at random."""
    others = [("other", number) for number in range(cache.free_pages)]
    for other in others:
        cache.reserve(other, 1)
    random.shuffle(others)
    for row, length in enumerate(lengths):
        for reach in range(1, length + 1, page_size):
            cache.free(others.pop())
            cache.reserve(row, reach)


def reserve_in_turn(cache, lengths, page_size):
    for reach in range(1, max(lengths) + 1, page_size):
        for row, length in enumerate(lengths):
            cache.reserve(row, min(reach, length))


def filled_step(key, value, lengths, page_size, is_scattered):
    """For the last token of each sequence, in a pool that is twice as large as they need."""
    rows, _, longest, _ = key.shape
    shape = {"max_length": longest, "kv_heads": KV_HEADS, "head_size": WIDTH}
    cache = PagedCache(2 * rows * longest // page_size, page_size, **shape, dtype=key.dtype, device="cuda")
    (reserve_scattered if is_scattered else reserve_in_turn)(cache, lengths, page_size)
    prompt, step = Step(cache, rows, longest), Step(cache, rows)
    prompt.plan({row: length - 1 for row, length in enumerate(lengths)})
    prompt.append(key, value)
    step.plan(dict.fromkeys(range(rows), 1))
    step.append(*(x.take_along_dim(step.positions[:, None, :, None], 2) for x in (key, value)))
    return step


def graphs_for(rows, longest):
    """The graphs, and the tensors that they read. A paged one builds its mask, and the contiguous one is given it."""
    query, (key, value) = randn(rows, HEADS, 1, WIDTH), randn(2, rows, KV_HEADS, longest, WIDTH)
    lengths = [random.randrange(longest * 3 // 4, longest) for _ in range(rows)]
    ends = torch.tensor(lengths, device="cuda")
    mask = pliant.create_block_mask(lambda b, h, q, kv: kv < ends[b], rows, None, 1, longest)
    contiguous = functools.partial(pliant.flex_attention, query, key, value, block_mask=mask, enable_gqa=True)
    calls = {"contiguous": in_layers(contiguous)}
    for name, pool in POOLS.items():
        step = filled_step(key, value, lengths, *pool)
        calls[name] = lambda step=step: in_layers(functools.partial(step.attend, query, step.block_mask()))()
        torch.testing.assert_close(calls[name]()[0], contiguous(), atol=2e-3, rtol=2e-2)
    calls["append"] = in_layers(functools.partial(step.append, *randn(2, rows, KV_HEADS, 1, WIDTH)))
    return {name: graph_of(call) for name, call in calls.items()}, calls


def print_kernels(name, replay):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    cells = [f"{x.count} {x.key[:24]} {x.device_time_total / LAYERS:.1f}" for x in kernels[:4]]
    print(f"    {name}: {', '.join(cells)}, all {sum(x.device_time_total for x in kernels) / LAYERS:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the most time")
    arguments = parser.parse_args()
    random.seed(0)
    print(f"{torch.cuda.get_device_name()}, microseconds a layer")
    for rows, longest in SHAPES:
        graphs, _tensors = graphs_for(rows, longest)
        times = median_milliseconds(graphs, rounds=9)
        cells = [f"{name} {1000 * ms / LAYERS:.1f} ({ms / times['contiguous']:.2f})" for name, ms in times.items()]
        print(f"{rows} x {longest}: {', '.join(cells)}", flush=True)
        for name, replay in graphs.items() if arguments.profile else ():
            print_kernels(name, replay)


if __name__ == "__main__":
    main()
