"""pliant on a CPU, beside SDPA and compiled FlexAttention. Linux only, for the memory figures.

python benchmarks/cpu.py [section ...] [--rounds N] [--no-flex]
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import workloads
from tables import row, table
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pliant

HEADS, LENGTH, WIDTH = 8, 2048, 64
DOCUMENTS = [311, 4100, 977, 2048, 130, 7900, 1500, 640, 3333, 89, 5120, 1777, 2600, 415, 1828]
RULES = {"dense": None, "causal": lambda b, h, q, k: q >= k, "window": lambda b, h, q, k: (q >= k) & (q - k < 256)}
TARGETS = [  # dtype, rule, the peer and the ratio to it forward, the ratio to SDPA with the backward pass
    (torch.float32, "dense", "SDPA", 1.0, 1.0),
    (torch.float32, "causal", "SDPA", 1.15, 1.15),
    (torch.float32, "window", "flex", 1.5, 5.0),
    (torch.bfloat16, "dense", "SDPA", 1.5, 1.5),
    (torch.bfloat16, "causal", "SDPA", 1.5, 1.5),
]


def race(runners, rounds):
    """The median milliseconds of each, over rounds in shuffled order."""
    times = {name: [] for name in runners}
    for _ in range(rounds + 1):
        for name in random.sample(list(runners), len(runners)):
            start = time.perf_counter()
            runners[name]()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def inputs(dtype=torch.float32, heads=HEADS, length=LENGTH):
    return [torch.randn(1, heads, length, WIDTH).to(dtype) for _ in range(3)]


def mask_for(rule, length=LENGTH):
    return rule and pliant.create_block_mask(rule, None, None, length, length, "cpu")


def document_rule(length):
    lengths = torch.tensor(DOCUMENTS).repeat(-(-length // sum(DOCUMENTS)))
    ids = torch.repeat_interleave(lengths)[:length]
    return lambda b, h, q, k: (q >= k) & (ids[q] == ids[k])


def training(attend, tensors, *trained):
    leaves, seed = [x.detach().requires_grad_() for x in tensors], tensors[0].flip(2)
    return lambda: torch.autograd.grad(attend(*leaves), [*leaves, *trained], seed)


def peers(name, with_flex):
    rule, positions = RULES[name], torch.arange(LENGTH)
    options = {"attn_mask": rule(0, 0, positions[:, None], positions)} if name == "window" else {}
    found = {"SDPA": functools.partial(sdpa, is_causal=name == "causal", **options)}
    if with_flex:
        from torch.nn.attention import flex_attention as flex

        mask = flex.create_block_mask(rule, None, None, LENGTH, LENGTH, "cpu")
        found["flex"] = functools.partial(torch.compile(flex.flex_attention), block_mask=mask)
    return found


def speed(options):
    table("workload", "pass", "pliant, ms", "peer", "peer, ms", "ratio", "target", "share of a matrix product")
    for dtype, name, peer, *targets in TARGETS:
        peer = peer if options.flex else "SDPA"
        tensors, square = inputs(dtype), torch.randn(LENGTH, LENGTH).to(dtype)
        attends = peers(name, peer == "flex")
        attends["pliant"] = functools.partial(pliant.flex_attention, block_mask=mask_for(RULES[name]))
        runners = {(who, "forward"): functools.partial(attends[who], *tensors) for who in ("pliant", peer)}
        runners |= {(who, "with backward"): training(attends[who], tensors) for who in ("pliant", "SDPA")}
        tolerance = 1e-4 if dtype == torch.float32 else 5e-2
        for step, who in ("forward", peer), ("with backward", "SDPA"):
            torch.testing.assert_close(runners["pliant", step](), runners[who, step](), rtol=tolerance, atol=tolerance)
        if name == "dense" and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            runners["product"] = functools.partial(torch.mm, square, square)  # which otherwise takes seconds
        ms = race(runners, options.rounds)
        for step, who, target, work in ("forward", peer, targets[0], 1), ("with backward", "SDPA", targets[1], 3.5):
            ours, theirs, share = ms["pliant", step], ms[who, step], ""
            if "product" in ms:
                rate, peak = work * 4 * WIDTH * HEADS * LENGTH**2 / ours, 2 * LENGTH**3 / ms["product"]
                share = f"{rate / peak:.0%} of {peak / 1e6:.0f} GFLOP/s"
            workload = f"{str(dtype).removeprefix('torch.')}, {name}"
            row(workload, step, f"{ours:.1f}", who, f"{theirs:.1f}", f"{theirs / ours:.2f}", f"{target}", share)


def mods(options):
    slopes = torch.exp2(-1.0 - torch.arange(HEADS))
    near, matrix = torch.randn(HEADS, 257, requires_grad=True), torch.randn(LENGTH, LENGTH, requires_grad=True)
    cases = {
        "none": (None,),
        "ALiBi": (lambda s, b, h, q, k: s + slopes[h] * (k - q),),
        "soft cap": (lambda s, b, h, q, k: 30 * torch.tanh(s / 30),),
        "trained relative bias": (lambda s, b, h, q, k: s + near[h, (q - k).clamp(-128, 128) + 128], near),
        "trained matrix": (lambda s, b, h, q, k: s + matrix[q, k], matrix),
    }
    tensors, mask, runners = inputs(), mask_for(RULES["causal"]), {}
    for name, (score_mod, *trained) in cases.items():
        attend = functools.partial(pliant.flex_attention, score_mod=score_mod, block_mask=mask)
        runners[name, 0], runners[name, 1] = functools.partial(attend, *tensors), training(attend, tensors, *trained)
    ms = race(runners, options.rounds)
    table("score mod (float32, causal)", "forward, ms", "with backward, ms")
    for name in cases:
        row(name, f"{ms[name, 0]:.1f}", f"{ms[name, 1]:.1f}")


def dropout(options):
    tensors, runners = inputs(), {}
    cases = {
        "pliant": pliant.flex_attention,
        "pliant with sinks": functools.partial(pliant.flex_attention, sinks=torch.randn(HEADS)),
        "pliant with dropout": functools.partial(pliant.flex_attention, dropout_p=0.1),
        "SDPA with dropout": functools.partial(sdpa, dropout_p=0.1),
    }
    for name, attend in cases.items():
        runners[name, 0], runners[name, 1] = functools.partial(attend, *tensors), training(attend, tensors)
    ms = race(runners, options.rounds)
    table("float32, dense", "forward, ms", "with backward, ms")
    for name in cases:
        row(name, f"{ms[name, 0]:.1f}", f"{ms[name, 1]:.1f}")


def fine(options):
    length = 4096
    tensors, chosen = inputs(length=length), workloads.chosen_blocks("cpu", HEADS, length)
    cases = {
        "dense": workloads.dense("cpu"),
        "1 in 8 blocks of 64": chosen,
        "the same, with BLOCK_SIZE=128": dataclasses.replace(chosen, block_size=128),
        "window of 128": workloads.window128("cpu"),
        "documents of 20 to 300": workloads.short_documents("cpu"),
        "13 by 13 in rows of 128": workloads.neighbourhood("cpu"),
        "15 by 15 in two frames of 48 by 48": workloads.video("cpu"),
        "dilated by 4": workloads.dilated("cpu"),
    }
    runners = {}
    for name, case in cases.items():
        attend = functools.partial(pliant.flex_attention, block_mask=case.block_mask(length, length, "cpu"))
        runners[name, 0], runners[name, 1] = functools.partial(attend, *tensors), training(attend, tensors)
    ms = race(runners, options.rounds)
    table("4,096 tokens (float32)", "visible", "forward, ms", "with backward, ms", "FLOP rate, as a share of dense")
    for name, case in cases.items():
        share = case.visible_share(length, length, "cpu")
        rates = " / ".join(f"{share * ms['dense', step] / ms[name, step]:.0%}" for step in (0, 1))
        row(name, f"{share:.1%}", f"{ms[name, 0]:.1f}", f"{ms[name, 1]:.1f}", rates)


def indexed(options):
    length, runners = 4096, {}
    cases = {  # key heads, keys in an entry, and the target
        "256 single keys, 8 heads a key head": (1, 1, "3"),
        "4 blocks of 64, 8 heads a key head": (1, 64, ""),
        "256 single keys, 1 head a key head": (HEADS, 1, ""),
    }
    table("of 4,096 keys (float32)", "pass", "index mask, ms", "dense, ms", "ratio", "target", "building it, ms")
    for name, (kv_heads, size, target) in cases.items():
        tensors = [inputs(length=length)[0], *inputs(heads=kv_heads, length=length)[:2]]
        indices = torch.rand(1, kv_heads, length, length // size).topk(256 // size).indices
        build = functools.partial(pliant.create_index_mask, indices, length, BLOCK_SIZE=size)
        for who, mask in ("indexed", build()), ("dense", None):
            attend = functools.partial(pliant.flex_attention, block_mask=mask, enable_gqa=True)
            runners[who, "forward"] = functools.partial(attend, *tensors)
            runners[who, "with backward"] = training(attend, tensors)
        ms = race(runners | {"build": build}, options.rounds)
        for step in "forward", "with backward":
            ours, dense = ms["indexed", step], ms["dense", step]
            row(name, step, f"{ours:.1f}", f"{dense:.1f}", f"{dense / ours:.2f}", target, f"{ms['build']:.1f}")


def variations(options):
    tensors, mask = tuple(inputs()), mask_for(RULES["causal"])
    attend = functools.partial(pliant.flex_attention, block_mask=mask)
    sigmoid = functools.partial(attend, score_mod=lambda s, b, h, q, k: torch.sigmoid(s - 9), softmax=False)
    lse = attend(*tensors, return_lse=True)[1]
    weights = functools.partial(pliant.attention_weights, *tensors[:2], block_mask=mask, lse=lse)
    runners = {
        "softmax, forward": functools.partial(attend, *tensors),
        "softmax, with backward": training(attend, tensors),
        "sigmoid without softmax, forward": functools.partial(sigmoid, *tensors),
        "sigmoid without softmax, with backward": training(sigmoid, tensors),
        "output and its tangent": functools.partial(torch.func.jvp, attend, tensors, tuple(inputs())),
        "weights of each key, given lse": functools.partial(weights, per="key"),
        "weights of each pair, given lse": weights,
    }
    table("float32, causal", "ms")
    for name, ms in race(runners, options.rounds).items():
        row(name, f"{ms:.1f}")


def threads(options):
    one_head, ragged = inputs(heads=1, length=8192), inputs(heads=1, length=16384)
    on_documents = functools.partial(pliant.flex_attention, block_mask=mask_for(document_rule(16384), 16384))
    query, cache = torch.randn(1, 1, 1, WIDTH), inputs(heads=1, length=2**19)[:2]
    cases = {
        "one head of 8k, forward": functools.partial(pliant.flex_attention, *one_head),
        "one head of 8k, with backward": training(pliant.flex_attention, one_head),
        "one head of 16k in ragged documents, forward": functools.partial(on_documents, *ragged),
        "one head of 16k in ragged documents, with backward": training(on_documents, ragged),
        "one query, 512k keys": functools.partial(pliant.flex_attention, query, *cache),
    }
    team = torch.get_num_threads()

    def with_threads(count, runner):
        torch.set_num_threads(count)
        runner()
        torch.set_num_threads(team)

    table("workload (float32)", "1 thread, ms", f"{team} threads, ms", "speed-up")
    for name, runner in cases.items():
        ms = race({count: functools.partial(with_threads, count, runner) for count in (1, team)}, options.rounds)
        row(name, f"{ms[1]:.1f}", f"{ms[team]:.1f}", f"{ms[1] / ms[team]:.2f}")


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cost_of(runner):
    """Seconds, and the MiB by which the process's peak memory exceeds what it held before."""
    resident = lambda field: int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    runner()
    return time.perf_counter() - start, resident("VmHWM") - before


def first_forward(cache):
    os.environ["PLIANT_CACHE_DIR"], tensors = cache, inputs()
    return cost_of(lambda: pliant.flex_attention(*tensors, block_mask=mask_for(RULES["causal"])))[0]


def long_mask(cache):
    os.environ["PLIANT_CACHE_DIR"], rule = cache, document_rule(2**20)
    return cost_of(lambda: mask_for(rule, 2**20))


def startup(options):
    table("in a new process", "measured", "target")
    with tempfile.TemporaryDirectory() as cache:
        row("causal mask and first forward, empty cache", f"{in_new_process(first_forward, cache):.2f} s", "3 s")
        row("the same, warm cache", f"{in_new_process(first_forward, cache):.2f} s", "")
        seconds, mebibytes = in_new_process(long_mask, cache)
        row("document mask, 1M tokens, empty cache", f"{seconds:.2f} s, {mebibytes:.0f} MiB", "2 s, 200 MiB")


def extra_memory(length):
    def step(size):
        tensors = inputs(length=size)
        return training(functools.partial(pliant.flex_attention, block_mask=mask_for(RULES["causal"], size)), tensors)

    step(256)()
    return cost_of(step(length))[1]


def memory(options):
    table("tokens (float32, causal, with backward)", "peak beyond the inputs, MiB", "output and gradients, MiB")
    for length in 2048, 20480:
        row(f"{length}", f"{in_new_process(extra_memory, length):.0f}", f"{4 * HEADS * length * WIDTH * 4 / 2**20:.0f}")


SECTIONS = {
    section.__name__: section for section in (speed, mods, dropout, fine, indexed, variations, threads, startup, memory)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-flex", dest="flex", action="store_false", help="skip FlexAttention and its long compile")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
