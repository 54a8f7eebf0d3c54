"""`attn_implementation="pliant"` for Hugging Face's transformers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..attention import flex_attention
from ..create import create_block_mask, create_index_mask
from ..options import AuxRequest
from ..sparsity.combinators import ScoreMod
from ..weights import attention_weights
from .broadcasting import element
from .continuous_batching import admit_pliant, attend_packed
from .lazy_mask import LazyMask, sparse_if_possible
from .model_hooks import NAME, install_hooks, is_recording_weights
from .model_masks import build_mask
from .shared_masks import causal_mask

__all__ = ["register"]

# Masks hide a key with -inf, -1e9 or `finfo.min`. If a whole row of those were added to the scores, rounding would lose
# the logsumexp, and the row's gradients would be many times too large.
_HIDDEN = torch.finfo(torch.float16).min


def register(*, quantize: bool = False) -> None:
    """Makes `attn_implementation="pliant"` known to transformers.

    Its layers pass `quantize` to `flex_attention`, in every model, until this is called again.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError("this needs the transformers package: pip install 'pliant[transformers]'") from error
    AttentionInterface.register(NAME, functools.partial(_attend, quantize=True) if quantize else _attend)
    AttentionMaskInterface.register(NAME, build_mask)
    install_hooks(PreTrainedModel)
    admit_pliant()


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    kernel_options: Any = None,
    output_attentions: bool | None = None,
    quantize: bool = False,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output as `[B, Lq, H, Dv]`, and the weights if `output_attentions` asks for them.

    `s_aux` is a sink for each head, and `sinks`, `[B, H, Lq, 1]`, one for each query.
    """
    options: Any = {"scale": scaling, "kernel_options": kernel_options, "dropout_p": dropout, "sinks": s_aux}
    if "read_index" in extras:  # only continuous batching passes it
        if "cache" in extras and isinstance(attention_mask, LazyMask):  # 5.17 builds one, although it passes the edges
            attention_mask = None
        unsupported = {"attention_mask": attention_mask, "position_bias": position_bias, "sinks": sinks}
        unsupported |= {"indices": indices, "block_indices": block_indices}
        options["score_mod"] = _score_mod(softcap, [])
        # The engine's cache breaks the graph at each layer anyway, and outside one the layers can share a plan.
        attend = torch.compiler.disable(attend_packed) if torch.compiler.is_compiling() else attend_packed
        return attend(module, query, key, value, extras, unsupported, options), None
    options["quantize"] = quantize
    if query.shape[0] < key.shape[0]:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    mask, biases = _mask_and_biases(attention_mask, query, key, _is_causal(module) if is_causal is None else is_causal)
    if indices is not None:
        mask = _index_mask(indices, 1, mask, query, key)
    elif block_indices is not None:
        mask = _index_mask(block_indices, _indexer_block_size(module, attention_mask), mask, query, key)
    mods = _score_mod(softcap, biases if position_bias is None else [position_bias, *biases]), mask
    wants_weights = output_attentions or is_recording_weights()
    if sinks is None and not wants_weights:
        return flex_attention(query, key, value, *mods, enable_gqa=True, **options).transpose(1, 2).contiguous(), None
    out, aux = flex_attention(query, key, value, *mods, enable_gqa=True, return_aux=AuxRequest(lse=True), **options)
    lse, weights = aux.lse, None
    if sinks is not None:
        out, lse = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype), lse.logaddexp(sinks[..., 0])
    if wants_weights:
        weights = attention_weights(query, key, *mods, scaling, True, lse=lse, kernel_options=kernel_options)
        weights = weights.to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _mask_and_biases(mask: Any, query: Tensor, key: Tensor, is_causal: bool) -> tuple[Any, list[Tensor]]:
    """Returns a model's mask as a block mask, or else as a term to add to the scores."""
    (batch, heads, q_len, _width), kv_len = query.shape, key.shape[2]
    if isinstance(mask, Tensor):
        mask = sparse_if_possible(mask, (q_len, kv_len))
    elif mask is None and q_len > 1 and is_causal:
        mask = causal_mask(q_len, kv_len, kv_len - q_len, query.device)
    if not isinstance(mask, Tensor):
        return mask, []
    if mask.dim() != 4:
        raise ValueError(f"a dense attention mask must have 4 dimensions, got shape {tuple(mask.shape)}")
    if mask.is_floating_point():
        return None, [mask]
    return create_block_mask(lambda *at: element(mask, *at) != 0, batch, heads, q_len, kv_len, mask.device), []


def _is_causal(module: torch.nn.Module) -> bool:
    """Returns whether a layer without a mask is causal. BridgeTower's claim to be, although they attend over images."""
    return getattr(module, "is_causal", False) and type(module).__name__ != "BridgeTowerSelfAttention"


def _index_mask(indices: Tensor, block_size: int, mask: Any, query: Tensor, key: Tensor) -> Any:
    """Narrows `mask` to the blocks that `indices`, `[B, Lq, picks]` or `[B, groups of heads, Lq, picks]`, names."""
    indices, (_batch, kv_heads, kv_len, _width) = indices[:, None] if indices.dim() == 3 else indices, key.shape
    if (groups := indices.shape[1]) not in (1, kv_heads):
        indices = indices.repeat_interleave((query.shape[1] if kv_heads % groups else kv_heads) // groups, 1)
    indices = indices.masked_fill(indices * block_size >= kv_len, -1)  # an indexer may pad its keys
    return create_index_mask(indices, kv_len, BLOCK_SIZE=block_size, mask_mod=None if mask is None else mask.mask_mod)


def _indexer_block_size(module: Any, attention_mask: Any) -> int:
    block_size = getattr(getattr(module, "indexer", None), "block_size", None)
    if block_size is None or attention_mask is None:  # nothing would say where the padding is
        raise NotImplementedError(
            f"pliant takes the `block_indices` of {type(module).__name__} only with a mask and `indexer.block_size`"
        )
    return block_size


def _score_mod(softcap: float | None, biases: list[Tensor]) -> ScoreMod | None:
    def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            term = element(bias, b, h, q_idx, kv_idx)
            score = torch.where(term <= _HIDDEN, -math.inf, score + term)
        return score

    return modify if softcap or biases else None
