"""Common mask mods. Each is the plain function that you would write, and compiles as yours would.

Join them with `pliant.and_masks` and `pliant.or_masks`. A tensor that you pass belongs on the call's device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .sparsity.combinators import MaskMod

__all__ = ["block_diffusion", "causal", "causal_lower_right", "documents", "neighborhood", "prefix", "tree", "window"]


def causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """A query sees no later key. The diagonal starts in the upper left corner."""
    return kv_idx <= q_idx


def causal_lower_right(q_len: int, kv_len: int) -> MaskMod:
    """Causal, where the queries are the last `q_len` of `kv_len` tokens, as they are with a cache."""
    return lambda b, h, q_idx, kv_idx: kv_idx <= q_idx + (kv_len - q_len)


def window(before: int, after: int = 0) -> MaskMod:
    """A query sees its own position, the `before` keys before it and the `after` keys after it."""
    if before < 0 or after < 0:
        raise ValueError(f"a window's sides must not be negative, got before={before} and after={after}")
    return lambda b, h, q_idx, kv_idx: (q_idx - kv_idx <= before) & (kv_idx - q_idx <= after)


def prefix(length: int | Tensor) -> MaskMod:
    """Causal, except that every query sees the first `length` keys. A tensor `[B]` gives each row its own length."""
    if isinstance(length, Tensor) and length.dim():
        return lambda b, h, q_idx, kv_idx: (kv_idx < length[b]) | (kv_idx <= q_idx)
    return lambda b, h, q_idx, kv_idx: (kv_idx < length) | (kv_idx <= q_idx)


def documents(ids: Tensor) -> MaskMod:
    """A query sees the keys of its own document, in both directions. `ids`, `[L]` or `[B, L]`, names each token's."""
    if ids.dim() == 1:
        return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]
    if ids.dim() == 2:
        return lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b, kv_idx]
    raise ValueError(f"ids must have the shape [L] or [B, L], got {tuple(ids.shape)}")


def neighborhood(shape: Sequence[int], kernel: Sequence[int]) -> MaskMod:
    """Tokens fill a grid of `shape` in row-major order, and a query sees the box of size `kernel` around it.

    At an edge the box moves inwards and keeps its size. An even side has its extra key before the query.
    """
    if not len(shape) == len(kernel) > 0 or not all(1 <= k <= size for k, size in zip(kernel, shape, strict=True)):
        raise ValueError(f"kernel needs a side, from 1 up to the grid's, for each dimension of {shape}; got {kernel}")
    axes = [(size, kernel[axis], math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]

    def is_near(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        near = q_idx.new_ones((), dtype=torch.bool)
        for size, side, stride in axes:
            first = (q_idx // stride % size - side // 2).clamp(0, size - side)
            key = kv_idx // stride % size
            near = near & (first <= key) & (key < first + side)
        return near

    return is_near


def block_diffusion(length: int, block_size: int) -> MaskMod:
    """For `length` noised tokens followed by their `length` clean ones, each half cut into blocks of `block_size`.

    A query sees its own block, and the clean blocks that come earlier in the text.
    """
    if length < 1 or block_size < 1:
        raise ValueError(f"length and block_size must be positive, got {length} and {block_size}")

    def is_visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        q_block, kv_block = q_idx % length // block_size, kv_idx % length // block_size
        q_is_clean, kv_is_clean = q_idx >= length, kv_idx >= length
        return ((kv_block == q_block) & (kv_is_clean == q_is_clean)) | ((kv_block < q_block) & kv_is_clean)

    return is_visible


def tree(parents: Tensor, context: int = 0) -> MaskMod:
    """The queries are a tree's nodes, and the keys are `context` tokens and then the nodes, as in speculative decoding.

    A node sees the context, its ancestors and itself. `parents[i]` is less than `i`, and is -1 for a root.
    """
    first, end = torch.tensor(_subtrees(parents.tolist(), context), dtype=torch.int32, device=parents.device)
    return lambda b, h, q_idx, kv_idx: (
        (first[kv_idx] <= first[q_idx + context]) & (first[q_idx + context] < end[kv_idx])
    )


def _subtrees(parents: list[int], context: int) -> tuple[list[int], list[int]]:
    """Returns where each key's subtree begins and ends in depth-first order.

    A token of the context spans the whole tree.
    """
    if not all(isinstance(parent, int) and -1 <= parent < node for node, parent in enumerate(parents)):
        raise ValueError(f"parents must be a vector of integers, each -1 or an earlier node; got {parents}")
    sizes = [1] * (len(parents) + 1)  # the last entry, which -1 indexes, is for the parent of the roots
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    first, next_child = [], [0] * len(sizes)
    for node, parent in enumerate(parents):
        first.append(next_child[parent])
        next_child[node] = first[node] + 1
        next_child[parent] += sizes[node]
    end = [start + size for start, size in zip(first, sizes, strict=False)]
    return [0] * context + first, [len(parents)] * context + end
