"""Handles unbacked sizes, whose values a compiler may not branch on. Only code that is being traced imports this."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, has_free_unbacked_symbols

from ..backends import tensor_spec
from ..sparsity.lists import is_indexed


def assume_sizes_agree(q: Size, k: Size, v: Size, mask: Any) -> None:
    """Turns each comparison of a call's sizes that cannot be decided now into an assertion at run time."""
    if not len(q) == len(k) == len(v) == 4:
        return
    equal, broadcast = [(k[0], v[0]), (k[1], v[1]), (k[2], v[2]), (q[3], k[3])], [(k[0], q[0])]
    if hasattr(mask, "seq_lengths"):
        batch, heads, q_len, kv_len = (1, 1, *mask.shape)[-4:]
        broadcast += [(batch, q[0])] if is_indexed(mask) else [(batch, q[0]), (heads, q[1])]
        equal += [] if mask.BLOCK_SIZE == (2**30, 2**30) else [(q_len, q[2]), (kv_len, k[2])]  # that fits any lengths
    for a, b in equal + [(a, b) for a, b in broadcast if not guard_or_false(a == 1)]:
        if guard_or_true(a == b):
            torch._check(a == b)


def empty_in_order_of(like: Tensor, shape: Any) -> Tensor:
    """Like `tensor_spec.empty_in_order_of`, for strides that may be unbacked."""
    strides = like.stride()
    if not has_free_unbacked_symbols(like):
        return tensor_spec.empty_in_order_of(like, shape)
    ranks = [0 if guard_or_false(a == 0) else 1 + sum(_is_greater(a, b) for b in strides) for a in strides]
    order = tensor_spec.dimension_order([1 if guard_or_false(size == 1) else 2 for size in like.shape], ranks)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _is_greater(a: Any, b: Any) -> bool:
    """A multiple counts as greater. If the factor turns out to be 1, the order does not matter."""
    return guard_or_false(a > b) or (guard_or_true(a > b) and guard_or_true(b != 0) and guard_or_false(a % b == 0))
