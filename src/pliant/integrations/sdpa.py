"""`scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import validation
from ..attention import flex_attention
from ..sparsity.block_mask import BlockMask
from .broadcasting import element
from .lazy_mask import block_mask_of
from .shared_masks import causal_mask

Shape = tuple[int, ...]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on pliant's kernels.

    Args:
        query, key, value: `[..., Lq, D]`, `[..., Lkv, D]` and `[..., Lkv, Dv]`, whose leading dimensions broadcast.
        attn_mask: broadcasts to `[..., Lq, Lkv]`. A bool one is true where a key is visible, and its hidden blocks are
            skipped. A float one is added to the scores, and may be trained.
        dropout_p: applies whenever it is not 0, so pass 0 for evaluation.
        is_causal: query `i` sees the keys up to `i`. It combines with `attn_mask`.
        scale: `D ** -0.5` by default.
        enable_gqa: lets the query's heads, in dimension -3, be a multiple of the key's and of the value's.

    Returns:
        The output `[..., Lq, Dv]`, which is 0 for a query that sees no key.
    """
    validation.check_types(query, key, value, None)
    leading = _leading_shape(query.shape, key.shape, value.shape, enable_gqa)
    query, key, value = _in_four_dimensions(query, key, value, leading)
    q_len, kv_len = query.shape[2], key.shape[2]
    score_mod, block_mask = None, None
    if attn_mask is not None:
        read = _reader(_checked_mask(attn_mask, (*leading, q_len, kv_len), query.device), leading)
        if attn_mask.dtype == torch.bool:
            block_mask = _block_mask(read, is_causal, query, kv_len)
        else:
            score_mod = lambda score, b, h, q_idx, kv_idx: score + read(b, h, q_idx, kv_idx)
    if is_causal and block_mask is None:
        block_mask = causal_mask(q_len, kv_len, 0, query.device)
    out = flex_attention(query, key, value, score_mod, block_mask, scale, True, dropout_p=dropout_p)
    return out if len(leading) == 2 else out.reshape(*leading, q_len, out.shape[3])


def _leading_shape(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape:
    """Returns the output's shape, less its last two dimensions."""
    if min(len(q), len(k), len(v)) < (3 if enable_gqa else 2):
        cause = "query, key and value must have at least 2 dimensions, and 3 with enable_gqa"
    elif q[:-2] == k[:-2] == v[:-2]:
        return tuple(q[:-2])
    elif enable_gqa and (not k[-3] or not v[-3] or q[-3] % k[-3] or q[-3] % v[-3]):
        cause = "the number of query heads must be a multiple of the key's and of the value's"
    elif enable_gqa and q[:-3] == k[:-3] == v[:-3]:
        return tuple(q[:-2])
    else:
        try:
            return tuple(torch.broadcast_shapes(q[:-2], *[(*x[:-3], 1) if enable_gqa else x[:-2] for x in (k, v)]))
        except RuntimeError:
            cause = "the leading dimensions of query, key and value must broadcast (grouped heads need enable_gqa=True)"
    raise ValueError(f"{cause}; got query {tuple(q)}, key {tuple(k)} and value {tuple(v)}")


def _in_four_dimensions(query: Tensor, key: Tensor, value: Tensor, leading: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """The last leading dimension becomes the heads, and the others the batch. Shared keys and values stay shared."""
    batch, heads = leading[:-1], leading[-1] if leading else 1
    k_heads, v_heads = [x.shape[-3] if x.dim() > 2 else 1 for x in (key, value)]
    kv_heads = k_heads if k_heads == v_heads else heads
    kv_batch = (1,) * len(batch) if all(size == 1 for size in (*key.shape[:-3], *value.shape[:-3])) else batch
    return _folded(query, batch, heads), _folded(key, kv_batch, kv_heads), _folded(value, kv_batch, kv_heads)


def _folded(x: Tensor, batch: Shape, heads: int) -> Tensor:
    shape = math.prod(batch), heads, *x.shape[-2:]
    if x.shape == shape:
        return x
    if x.dim() > 2 and x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*batch, *shape[1:]).reshape(shape)


def _checked_mask(mask: Any, scores: Shape, device: torch.device) -> Tensor:
    """Returns it without the dimensions' expansion, so that a mask which all heads share is built once."""
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attn_mask must be a bool or floating-point tensor, got {found}")
    if type(mask).__name__ == "CausalBias":  # a tensor without values
        raise TypeError("attn_mask cannot be a CausalBias: use is_causal, or masks.causal_lower_right in a block mask")
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(f"attn_mask must broadcast to the scores' shape, {scores}; got {tuple(mask.shape)}")
    if mask.device != device:
        raise ValueError(f"attn_mask must be on the query's device, {device}, and is on {mask.device}")
    if mask.dtype == torch.bool and 0 in mask.stride():
        return mask[tuple([slice(None if stride else 1) for stride in mask.stride()])]
    return mask


def _reader(mask: Tensor, leading: Shape) -> Callable[..., Tensor]:
    """Returns the mod that reads the mask, where `b` counts through all of the batch's dimensions."""

    def read(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        inner: list[Tensor] = []
        for size in leading[1:-1][::-1]:
            b, inner = b // size, [b % size, *inner]
        return element(mask, b, *inner, h, q_idx, kv_idx)

    return read


def _block_mask(read: Callable[..., Tensor], is_causal: bool, query: Tensor, kv_len: int) -> BlockMask:
    causal = lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & read(b, h, q_idx, kv_idx)
    batch, heads, q_len, _ = query.shape
    return block_mask_of(causal if is_causal else read, batch, q_len, kv_len, query.device, heads)
