"""Times decoding from a paged cache against decoding from contiguous tensors, on a GPU, in CUDA graphs."""

import functools

import torch
from timing import median_milliseconds

import pliant
from pliant.serving import PagedCache, Step

HEADS, KV_HEADS, WIDTH = 32, 8, 128
LAYERS = 8  # calls in one graph, which share a mask as a model's layers do
SHAPES = (64, 2048), (16, 8192), (4, 32768)  # sequences, and the tokens of each
PAGE_SIZES = 16, 128

randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def graph_of(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            call()
    return graph.replay


def filled_step(key, value, page_size):
    """The sequences grow in turn, so that their pages interleave. The step is for the last token of each."""
    rows, _, length, _ = key.shape
    shape = {"max_length": length, "kv_heads": KV_HEADS, "head_size": WIDTH}
    cache = PagedCache(rows * length // page_size, page_size, **shape, dtype=key.dtype, device="cuda")
    for reach in range(page_size, length + 1, page_size):
        for row in range(rows):
            cache.reserve(row, reach)
    for span in slice(0, -1), slice(-1, None):
        step = Step(cache, rows, len(range(length)[span]))
        step.plan(dict.fromkeys(range(rows), step.positions.shape[1]))
        step.append(key[:, :, span], value[:, :, span])
    return step


def compare(rows, length):
    query, (key, value) = randn(rows, HEADS, 1, WIDTH), randn(2, rows, KV_HEADS, length, WIDTH)
    calls = {"contiguous": functools.partial(pliant.flex_attention, query, key, value, enable_gqa=True)}
    for size in PAGE_SIZES:
        step = filled_step(key, value, size)
        calls[f"pages of {size}"] = functools.partial(step.attend, query, step.block_mask())
        torch.testing.assert_close(calls[f"pages of {size}"](), calls["contiguous"](), atol=2e-3, rtol=2e-2)
    calls["block_mask"] = step.block_mask
    times = median_milliseconds({name: graph_of(call) for name, call in calls.items()}, rounds=9)
    cells = [f"{name} {1000 * ms / LAYERS:.0f} us ({ms / times['contiguous']:.2f})" for name, ms in times.items()]
    print(f"{rows} x {length}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for rows, length in SHAPES:
        compare(rows, length)
