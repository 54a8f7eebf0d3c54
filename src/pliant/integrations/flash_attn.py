"""The functions of the `flash_attn` package, version 2, with its arguments and conventions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..serving.ragged import can_read
from ..serving.varlen import varlen_attention
from . import flash_cache
from .flash_options import attend, check_layout, check_training, flash_lse, lower_right_mask, score_mod_of, sides_of
from .shared_masks import band

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_BATCHED, _PACKED = "batch, length, heads, head size", "tokens, heads, head size"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends over a batch. The queries are the last tokens, so the diagonal ends in the lower right corner.

    Args:
        q, k, v: `[B, Lq, Hq, D]` and twice `[B, Lkv, Hkv, D]`, where `Hkv` divides `Hq`.
        window_size: how many keys a query sees before and after its own, with -1 for no limit.
        softcap: if not 0, squeezes the scores into `(-softcap, softcap)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`. The slope times the distance is subtracted, after the cap.
        deterministic: on a GPU, gradients need `torch.use_deterministic_algorithms(True)` with it.
        return_attn_probs: the result is `(output, lse [B, Hq, Lq], an empty tensor)`. It needs `dropout_p=0`.

    Returns:
        The output `[B, Lq, Hq, D]`.
    """
    check_layout(4, _BATCHED, q=q, k=k, v=v)
    check_training((q, k, v), dropout_p, deterministic, return_attn_probs)
    score_mod = score_mod_of(softcap, alibi_slopes, q.shape[0], q, k.shape[1] - q.shape[1])
    block_mask = lower_right_mask(sides_of(causal, window_size), q.shape[1], k.shape[1], q.device)
    out, lse = attend((q, k, v), score_mod, block_mask, softmax_scale, dropout_p, return_attn_probs)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each of several sequences packed end to end. The lse is `[Hq, tokens]`.

    Args:
        q, k, v: `[tokens, heads, D]`. With `block_table`, `k` and `v` are `[pages, page size, Hkv, D]`.
        cu_seqlens_q, cu_seqlens_k: where each sequence starts, and then where the last ends.
        max_seqlen_q, max_seqlen_k: no sequence is longer.
        block_table: `[sequences, pages]`, the pages of each sequence in order.
    """
    check_layout(3, _PACKED, q=q)
    check_layout(1, "sequences + 1", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    _check_longest(cu_seqlens_q, max_seqlen_q, "max_seqlen_q")
    _check_longest(cu_seqlens_k, max_seqlen_k, "max_seqlen_k")
    if block_table is None:
        check_layout(3, _PACKED, k=k, v=v)
        options: dict[str, Any] = {"cu_seqlens_k": cu_seqlens_k}
    else:
        check_layout(4, "pages, page size, heads, head size", k=k, v=v)
        options = flash_cache.pages_of(k, cu_seqlens_k, max_seqlen_k, block_table)
    check_training((q, k, v), dropout_p, deterministic, return_attn_probs)
    options["mask_mod"] = band(*sides_of(causal, window_size))
    options["score_mod"] = score_mod_of(softcap, alibi_slopes, len(cu_seqlens_q) - 1, q)
    result = varlen_attention(
        q, k, v, cu_seqlens_q, scale=softmax_scale, return_lse=return_attn_probs, dropout_p=dropout_p, **options
    )
    if return_attn_probs:
        return result[0].contiguous(), flash_lse(result[1].T).contiguous(), q.new_empty(0)
    return result.contiguous()


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the cache in place, and attends over it as `flash_attn_func` does, without gradients.

    Args:
        k_cache, v_cache: `[rows, capacity, Hkv, D]`, or `[pages, page size, Hkv, D]` with `block_table`. Slots without
            a token may hold anything.
        k, v: the new tokens, `[B, new, Hkv, D]`.
        rotary_cos, rotary_sin: `[positions, columns to rotate / 2]`, for `q` and `k`. Without `causal` or a window,
            every query has the position of the first new token.
        cache_seqlens: where each sequence ends before this call, as a number or `[B]`. By default the cache is full.
        cache_batch_idx, cache_leftpad: `[B]`, each sequence's row of the cache, and its first slot.
        block_table: `[B, pages]`, the pages of each sequence in order.
        rotary_interleaved: pairs neighbouring columns, and not those of the two halves.
        num_splits: must be 0, since pliant chooses how to split the keys.
        return_softmax_lse: the result is `(output, lse [B, Hq, Lq])`.
    """
    if num_splits:
        raise NotImplementedError(f"num_splits must be 0, since pliant chooses how to split the keys; got {num_splits}")
    check_layout(4, _BATCHED, q=q, k_cache=k_cache, v_cache=v_cache)
    cache = flash_cache.Cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    sides = sides_of(causal, window_size)
    if k is not None or v is not None:
        cache.plan(k, v)
    score_mod = score_mod_of(softcap, alibi_slopes, len(q), q, cache.ends - q.shape[1])
    if rotary_cos is not None or rotary_sin is not None:
        q, k = cache.rotated(q, k, rotary_cos, rotary_sin, rotary_interleaved, sides != (None, None))
    if k is not None and v is not None:
        cache.append(k, v)
    keys, values, block_mask = cache.read(sides, q.shape[1])
    out, lse = attend((q, keys, values), score_mod, block_mask, softmax_scale, 0.0, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv`, `[B, L, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `kv`, `[B, Lkv, 2, Hkv, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `qkv`, `[tokens, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `kv`, `[tokens, 2, Hkv, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unpacked(name: str, packed: Tensor, dimensions: int) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    layout = f"{'batch, length' if dimensions == 5 else 'tokens'}, {len(name)}, heads, head size"
    check_layout(dimensions, layout, **{name: packed})
    if packed.shape[-3] != len(name):
        raise ValueError(f"{name} must be [{layout}], got the shape {tuple(packed.shape)}")
    return packed.unbind(-3)


def _check_longest(cu_seqlens: Tensor, longest: int, name: str) -> None:
    if can_read(cu_seqlens.device) and (cu_seqlens.diff() > longest).any():
        raise ValueError(f"{name} is {longest}, but a sequence has {int(cu_seqlens.diff().max())} tokens")
