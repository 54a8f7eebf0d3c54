"""`varlen_attention`."""

from typing import Any

import torch
from torch import Tensor

from ..attention import flex_attention
from ..compiler.tape import raises_on
from ..create import create_block_mask
from ..options import FlexKernelOptions
from ..sparsity.combinators import MaskMod, ScoreMod, noop_mask


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
) -> Any:
    """Attention within each of some sequences that are packed end to end. It is differentiable.

    To the mods, `b` is the sequence's number and positions count from its start. Its queries are its last tokens, so
    `masks.causal` ends in the lower right corner, as FlashAttention's does.

    Args:
        query: `[tokens, Hq, D]`.
        key, value: `[tokens, Hkv, D]` and `[tokens, Hkv, Dv]`, where `Hkv` divides `Hq`.
        cu_seqlens_q, cu_seqlens_k: where each sequence starts, and then where the last ends. Later tokens are padding.

    Returns:
        The output `[tokens, Hq, Dv]`. With `return_lse`, also the lse `[tokens, Hq]`.
    """
    if not query.dim() == key.dim() == value.dim() == 3:
        shapes = [tuple(x.shape) for x in (query, key, value)]
        raise ValueError(f"query, key and value must be [tokens, heads, head size], got {shapes}")
    q_edges, kv_edges = _checked(cu_seqlens_q, query, "cu_seqlens_q"), _checked(cu_seqlens_k, key, "cu_seqlens_k")
    if len(q_edges) != len(kv_edges):
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must have one length, got {len(q_edges)} and {len(kv_edges)}")
    q_sequence, q_position = _locate(len(query), q_edges, q_edges[1:] - kv_edges.diff(), padding=-1)
    kv_sequence, kv_position = _locate(len(key), kv_edges, kv_edges[:-1], padding=-2)

    def local(h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return q_sequence[q_idx].long(), h, q_position[q_idx].long(), kv_position[kv_idx].long()

    def packed_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_sequence[q_idx] == kv_sequence[kv_idx]) & (mask_mod or noop_mask)(*local(h, q_idx, kv_idx))

    packed_score = score_mod and (lambda score, b, *position: score_mod(score, *local(*position)))
    block_mask = create_block_mask(packed_mask, None, query.shape[1], len(query), len(key), query.device)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    out, lse = flex_attention(query, key, value, packed_score, block_mask, scale, True, True, kernel_options)
    return (out[0].transpose(0, 1), lse[0].T) if return_lse else out[0].transpose(0, 1)


def _checked(edges: Tensor, tokens: Tensor, name: str) -> Tensor:
    if edges.dim() != 1 or len(edges) < 2 or edges.is_floating_point():
        raise ValueError(f"{name} must be a vector of two or more integers, got {edges.dtype} {tuple(edges.shape)}")
    edges = edges.int().contiguous()
    can_read = raises_on(edges.device) and not torch.compiler.is_compiling()
    if can_read and (edges[0] != 0 or edges[-1] > len(tokens) or (edges.diff() < 0).any()):
        raise ValueError(f"{name} must rise from 0 to at most the {len(tokens)} tokens, got {edges.tolist()}")
    return edges.to(tokens.device)


def _locate(tokens: int, edges: Tensor, origins: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, or else `padding`, and its distance from that sequence's origin."""
    places = torch.arange(tokens, dtype=torch.int32, device=edges.device)
    sequence = torch.searchsorted(edges[1:], places, right=True, out_int32=True)
    return torch.where(sequence < len(origins), sequence, padding), places - origins[
        sequence.clamp(max=len(origins) - 1)
    ]
