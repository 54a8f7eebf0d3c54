"""FlashAttention's options as mods. To them, a query's position is that of its own key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import flex_attention
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import ScoreMod
from .broadcasting import element
from .shared_masks import band_mask

Sides = tuple[int | None, int | None]


def sides_of(causal: bool, window_size: Sequence[int]) -> Sides:
    """Returns the offsets of the first and the last key that a query sees, with None for no limit."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size}")
    left, right = window_size
    return None if left < 0 else -left, 0 if causal else None if right < 0 else right


def lower_right_mask(sides: Sides, q_len: int, kv_len: int, device: torch.device) -> BlockMask | None:
    """Returns the mask in which the queries are the last tokens, or None if it would hide nothing."""
    first = None if sides[0] is None or sides[0] <= 1 - kv_len else sides[0] + kv_len - q_len
    last = None if sides[1] is None or sides[1] >= q_len - 1 else sides[1] + kv_len - q_len
    return None if first is None and last is None else band_mask(q_len, kv_len, first, last, device)


def score_mod_of(softcap: float, slopes: Tensor | None, batch: int, q: Tensor, start: Any = 0) -> ScoreMod | None:
    """`start` is the position of the first query: a number, or a tensor with one for each sequence."""
    if softcap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none; got {softcap}")
    heads = q.shape[-2]
    if slopes is not None and slopes.shape != (heads,) and slopes.shape != (batch, heads):
        raise ValueError(
            f"alibi_slopes must have the shape ({heads},) or ({batch}, {heads}), got {tuple(slopes.shape)}"
        )

    def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            position = q_idx + (start[b] if isinstance(start, Tensor) else start)
            score = score - element(slopes, b, h).to(score.dtype) * (position - kv_idx).abs()
        return score

    return modify if softcap or slopes is not None else None


def attend(
    tensors: Sequence[Tensor],
    score_mod: ScoreMod | None,
    block_mask: BlockMask | None,
    scale: float | None,
    dropout_p: float,
    wants_lse: bool,
) -> tuple[Tensor, Any]:
    """Takes and returns `[B, L, H, D]`. The lse, if wanted, is `[B, H, L]`."""
    q, k, v = [x.transpose(1, 2) for x in tensors]
    result = flex_attention(q, k, v, score_mod, block_mask, scale, True, wants_lse, dropout_p=dropout_p)
    out, lse = result if wants_lse else (result, None)
    return out.transpose(1, 2).contiguous(), None if lse is None else flash_lse(lse)


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention gives `+inf` for a query that sees no key."""
    return lse.masked_fill(lse.isneginf(), math.inf)


def check_layout(dimensions: int, layout: str, **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dim() != dimensions:
            raise ValueError(f"{name} must be [{layout}], got the shape {tuple(x.shape)}")


def check_training(tensors: Sequence[Tensor], dropout_p: float, deterministic: bool, return_attn_probs: bool) -> None:
    """Refuses the options that pliant cannot honour."""
    if return_attn_probs and dropout_p:
        raise NotImplementedError("return_attn_probs needs dropout_p=0: pliant never stores dropout's pattern")
    if not deterministic or tensors[0].is_cpu or torch.are_deterministic_algorithms_enabled():
        return
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise NotImplementedError("on a GPU, deterministic=True needs torch.use_deterministic_algorithms(True)")
