"""Times index masks, weights, tangents, softmax=False, vmap, and latent and float8 decoding.

A row gives TFLOP/s, or its speed over pliant's own plain call. `nsa` gives the speed over the kernels of the fla-core
package, and is run only if asked for.
"""

import argparse
import functools

import torch
from paged import graph_of
from tables import row, table
from timing import median_milliseconds

import pliant
from pliant.masks import causal


def randn(*shape, count=1):
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]


def both_passes(attend, leaves):
    out = attend()
    return [attend, functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), True)]


def picks(heads, q_len, blocks, count):
    return torch.stack([torch.rand(q_len, blocks).topk(count).indices for _ in range(heads)])[None]


def indexed(query, key, value, leaves, indices, block_size):
    build = functools.partial(pliant.create_index_mask, indices, key.shape[2], BLOCK_SIZE=block_size)
    attend = functools.partial(pliant.flex_attention, query, key, value, None, build(), enable_gqa=True)
    flops = 2 * (key.shape[3] + value.shape[3]) * query.shape[:3].numel() * indices.shape[3] * block_size
    forward, backward = both_passes(attend, leaves)
    return {"forward": (forward, flops), "backward": (backward, 2.5 * flops), "building the mask": (build, attend)}


def index_blocks():
    inputs = *randn(1, 32, 16384, 128), *randn(1, 2, 16384, 128, count=2)
    return indexed(*inputs, inputs, picks(2, 16384, 256, 16), 64)


def index_latent():
    query, key = *randn(1, 128, 4096, 576), *randn(1, 1, 16384, 576)
    return indexed(query, key, key[..., :512], (query, key), picks(1, 4096, 16384, 2048), 1)


def nsa():
    """As `index_blocks`, but causal, which those kernels always are."""
    from fla.ops.nsa import parallel_nsa

    inputs = *randn(1, 16384, 32, 128), *randn(1, 16384, 2, 128, count=2)
    is_past = torch.arange(256) <= torch.arange(16384)[:, None, None] // 64
    ratings, blocks = ((1 + torch.rand(1, 16384, 2, 256)) * is_past).topk(16)
    blocks = blocks.where(ratings > 0, -1)
    mask = pliant.create_index_mask(blocks.transpose(1, 2), 16384, BLOCK_SIZE=64, mask_mod=causal)
    theirs = functools.partial(parallel_nsa, *inputs, block_indices=blocks)

    def ours():
        by_heads = [x.transpose(1, 2) for x in inputs]
        return pliant.flex_attention(*by_heads, None, mask, enable_gqa=True).transpose(1, 2)

    torch.testing.assert_close(ours(), theirs(), atol=2e-2, rtol=2e-2)
    forward, backward = zip(both_passes(ours, inputs), both_passes(theirs, inputs), strict=True)
    return {"forward": forward, "backward": backward}


def sigmoid():
    inputs, mask = randn(2, 16, 8192, 128, count=3), pliant.create_block_mask(causal, None, None, 8192, 8192)
    plain = functools.partial(pliant.flex_attention, *inputs, block_mask=mask)
    ours = functools.partial(plain, score_mod=pliant.scores.sigmoid(-9.0), softmax=False)
    forward, backward = zip(both_passes(ours, inputs), both_passes(plain, inputs), strict=True)
    return {"forward": forward, "backward": backward}


def tangent():
    inputs, tangents = (tuple(x.detach() for x in randn(8, 16, 4096, 64, count=3)) for _ in range(2))
    ours = functools.partial(torch.func.jvp, pliant.flex_attention, inputs, tangents)
    return {"output and tangent": (ours, functools.partial(pliant.flex_attention, *inputs))}


def key_weights():
    inputs, mask = randn(2, 16, 8192, 128, count=3), pliant.create_block_mask(causal, None, None, 8192, 8192)
    plain = functools.partial(pliant.flex_attention, *inputs, block_mask=mask, return_lse=True)
    ours = functools.partial(pliant.attention_weights, *inputs[:2], block_mask=mask, per="key", lse=plain()[1])
    return {"given lse": (ours, plain)}


def per_sample():
    inputs = [x.detach() for x in randn(64, 8, 1024, 64, count=3)]
    gradients = torch.func.grad(lambda *x: pliant.flex_attention(*x).square().sum(), (0, 1, 2))
    ours = functools.partial(torch.vmap(gradients), *[x[:, None] for x in inputs])
    return {"gradients of 64 samples": (ours, functools.partial(gradients, *inputs))}


def decoding(query, key, value):
    return functools.partial(pliant.flex_attention, query.detach(), key.detach(), value.detach(), enable_gqa=True)


def latent_decoding():
    query, key = *randn(64, 128, 1, 576), *randn(64, 1, 4096, 576)
    ours, flops = decoding(query, key, key[..., :512]), 2 * (576 + 512) * 64 * 128 * 4096
    return {"eager": (ours, flops), "from a CUDA graph": (graph_of(ours), flops)}


def fp8_cache():
    (query,), cache = randn(32, 32, 1, 128), [x.to(torch.float8_e4m3fn) for x in randn(32, 8, 8192, 128, count=2)]
    ours, plain = decoding(query, *cache), decoding(query, *[x.to(query.dtype) for x in cache])
    torch.testing.assert_close(ours(), plain(), atol=2e-3, rtol=2e-2)
    return {"eager": (ours, plain), "from a CUDA graph": (graph_of(ours), graph_of(plain))}


USUAL = index_blocks, index_latent, sigmoid, tangent, key_weights, per_sample, latent_decoding, fp8_cache
WORKLOADS = {x.__name__: x for x in (*USUAL, nsa)}


def measure(call, yardstick) -> tuple[str, str]:
    """The yardstick is a count of FLOPs, or another call."""
    times = median_milliseconds({"ours": call} | ({"plain": yardstick} if callable(yardstick) else {}), rounds=9)
    ms = times["ours"]
    return f"{ms:.3g}", f"{times['plain'] / ms:.2f}x" if callable(yardstick) else f"{yardstick / ms / 1e9:.0f} TFLOP/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[x.__name__ for x in USUAL])
    names = parser.parse_args().workloads
    print(torch.cuda.get_device_name())
    table("workload", "ms", "speed")
    for name in names:
        with torch.device("cuda"):
            cases = WORKLOADS[name]()
        for what, case in cases.items():
            row(f"{name}: {what}", *measure(*case))


if __name__ == "__main__":
    main()
