"""Times attention over pages against attention over contiguous tensors, on a GPU, in CUDA graphs.

In decoding, the sequences have unequal lengths and end within a page. So the contiguous call has a mask too, as it
would in use. `mixed_step` is one packed call for single tokens and chunks of prompts, against a contiguous call for
each kind, and against FlashAttention-4's paged call if that is installed.
"""

import argparse
import functools
import random
from importlib.util import find_spec

import torch
from timing import median_milliseconds

import pliant
from pliant.serving import PagedCache, Step, VarlenPlan

HEADS, KV_HEADS, WIDTH = 32, 8, 128
LAYERS = 32  # calls in one graph, which share a mask as a model's layers do
SHAPES = (64, 2048), (16, 8192), (4, 32768)  # sequences, and the most tokens of one
POOLS = {"pages of 128": (128, False), "pages of 16": (16, False), "scattered pages of 16": (16, True)}
MIX = (60, 1, 4096), (2, 1024, 8192)  # sequences, the new tokens of each, and all its tokens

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


def decoding_calls(rows, longest):
    """A paged call builds its mask, and the contiguous one is given it."""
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
    return calls


def packed(parts):
    """Turns several `[sequences, heads, tokens, D]` into one `[tokens, heads, D]`."""
    return torch.cat([x.transpose(1, 2).flatten(0, 1) for x in parts])


def contiguous_call(query, key, value):
    lengths = query.shape[2], key.shape[2]
    mask_mod = pliant.masks.causal_lower_right(*lengths)
    mask = pliant.create_block_mask(mask_mod, None, None, *lengths, query.device) if lengths[0] > 1 else None
    return functools.partial(pliant.flex_attention, query, key, value, block_mask=mask, enable_gqa=True)


def over_a_cache(query, key, value, counts, lengths):
    shape = {"max_length": max(lengths), "kv_heads": KV_HEADS, "head_size": WIDTH}
    cache = PagedCache(2 * len(key) // 16, 16, **shape, dtype=key.dtype, device=key.device)
    reserve_scattered(cache, lengths, 16)
    whole, step = Step(cache, len(counts), len(key), packed=True), Step(cache, len(counts), len(query), packed=True)
    whole.plan(dict(enumerate(lengths)))
    whole.append(key, value)
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        cache.truncate(row, length - count)
    step.plan(dict(enumerate(counts)))
    step.append(*(torch.cat([y[-n:] for y, n in zip(x.split(lengths), counts, strict=True)]) for x in (key, value)))
    return lambda: in_layers(functools.partial(step.attend, query, step.block_mask()))()


def engines_pools(key, value, counts, lengths):
    """Returns the pools, the table, the queries' edges and the lengths, which are whole pages."""
    order = torch.randperm(len(key) // 16, device=key.device)
    pools = [x.unflatten(0, (-1, 16))[order.argsort()] for x in (key, value)]
    table = torch.nn.utils.rnn.pad_sequence(order.split([length // 16 for length in lengths]), batch_first=True)
    edges, used = torch.tensor([0, *counts], device=key.device).cumsum(0), torch.tensor(lengths, device=key.device)
    return pools, table.int(), edges.int(), used.int()


def over_a_table(query, key, value, counts, lengths):
    pools, table, edges, used = engines_pools(key, value, counts, lengths)
    plan = functools.partial(VarlenPlan, edges, block_table=table, seqused_k=used, mask_mod=pliant.masks.causal)
    return lambda: in_layers(functools.partial(plan().attend, query, *pools))()


def flash_attention_4(query, key, value, counts, lengths):
    from flash_attn.cute import flash_attn_varlen_func

    pools, table, edges, used = engines_pools(key, value, counts, lengths)
    options = {"cu_seqlens_q": edges, "max_seqlen_q": max(counts), "seqused_k": used, "page_table": table}
    return in_layers(lambda: flash_attn_varlen_func(query, *pools, causal=True, **options)[0])


def mixed_calls(mix=MIX, randn=randn):
    """The pages hold 16 tokens, and lie at random."""
    parts = [(randn(n, HEADS, count, WIDTH), *randn(2, n, KV_HEADS, length, WIDTH)) for n, count, length in mix]
    counts, lengths = zip(*[sizes for n, *sizes in mix for _ in range(n)], strict=True)
    separate, tensors = [contiguous_call(*x) for x in parts], [packed(x) for x in zip(*parts, strict=True)]
    calls = {"contiguous": in_layers(lambda: [call() for call in separate])}
    peers = {"FA4": flash_attention_4} if tensors[0].is_cuda and find_spec("flash_attn") else {}
    for name, make in ({"Step": over_a_cache, "VarlenPlan": over_a_table} | peers).items():
        calls[name] = make(*tensors, counts, lengths)
        torch.testing.assert_close(calls[name]()[0], packed(call() for call in separate), atol=2e-3, rtol=2e-2)
    return calls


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
    workloads = {f"{rows} x {longest}": functools.partial(decoding_calls, rows, longest) for rows, longest in SHAPES}
    for title, make_calls in (workloads | {"mixed_step": mixed_calls}).items():
        calls = make_calls()  # they keep the tensors alive that the graphs read
        graphs = {name: graph_of(call) for name, call in calls.items()}
        times = median_milliseconds(graphs, rounds=9)
        cells = [f"{name} {1000 * ms / LAYERS:.1f} ({ms / times['contiguous']:.2f})" for name, ms in times.items()]
        print(f"{title}: {', '.join(cells)}", flush=True)
        for name, replay in graphs.items() if arguments.profile else ():
            print_kernels(name, replay)


if __name__ == "__main__":
    main()
