"""Which weights a call keeps, after the softmax: `lse` and the maxima ignore it.

The pattern is the same on every back end. Each head has two seeds, a key and a salt, and draws Philox2x32 with 7
rounds, all in uint32:

    left, right = (q & ~8) + salt, kv & ~8
    for round in range(7):
        high, low = the halves of the 64-bit product left * 0xD256D193
        left, right = high ^ right ^ (key + round * 0x9E3779B9), low
    word = right if q & 8 else left
    if kv & 8: word = word rotated by 16 bits
    kept = word < keep_below

One evaluation serves the four scores {q, q + 8} x {kv, kv + 8}, which one GPU thread holds both in the forward pass
and, transposed, in the backward pass.
"""

import torch
from torch import Tensor


def draw_seeds(query: Tensor) -> Tensor:
    """Returns int32 `[B, Hq, 2]`, from an operation that checkpointing, compilers, vmap and CUDA graphs all know.

    Seeds taken from the generator on the host would save this launch, but could not be had under those. A forward pass
    and its recomputation might then draw differently, and the gradients would be silently wrong.
    """
    return torch.randint(-(2**31), 2**31, (*query.shape[:2], 2), dtype=torch.int32, device=query.device)


def keep_below(rate: float) -> int:
    return min(round((1 - rate) * 2**32), 2**32 - 1)


def gain(rate: float) -> float:
    """Returns what multiplies the weights that are kept."""
    return 1 / (1 - rate) if rate < 1 else 1.0
