"""Turns the mask that a transformers model describes into a block mask, with little work on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..sparsity.combinators import MaskMod
from .lazy_mask import block_mask_of, lazy_mask
from .shared_masks import band, causal_mask, is_no_offset, traced_once


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskMod | None = None,
    attention_mask: Tensor | None = None,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **_: Any,
) -> Tensor | None:
    """Returns the mask of one forward pass. It is None only where eager attention's would be too.

    `mask_function` counts from the start of the text, and `attention_mask`, `[B, tokens so far]`, hides padding.
    """
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    device, diagonal = torch.device(device), q_offset - kv_offset
    is_causal = mask_function is None or mask_function is causal_mask_function
    is_plain_causal = is_causal and not isinstance(diagonal, Tensor)
    shows_all = mask_function is bidirectional_mask_function or (is_plain_causal and diagonal >= kv_length - 1)
    if attention_mask is None and shows_all:
        if allow_is_bidirectional_skip:
            return None
        block_mask = None
    elif attention_mask is None and is_plain_causal:
        block_mask = causal_mask(q_length, kv_length, diagonal, device)
    else:
        pattern = band(None, diagonal) if is_causal else _shifted(mask_function, q_offset, kv_offset)
        if attention_mask is not None:
            is_token = _of_keys(attention_mask, kv_offset, kv_length).expand(batch_size, -1)
            pattern = _without_padding(None if shows_all else pattern, is_token)
        block_mask = block_mask_of(traced_once(pattern, device), batch_size, q_length, kv_length, device)
    return lazy_mask(block_mask, (batch_size, 1, q_length, kv_length), dtype, device)


def _shifted(mask_function: Any, q_offset: Any, kv_offset: Any) -> MaskMod:
    if is_no_offset(q_offset) and is_no_offset(kv_offset):
        return mask_function
    # A static cache advances its offset in place, before attention reads the mask.
    q_offset, kv_offset = (x.clone() if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    return lambda b, h, q_idx, kv_idx: mask_function(b, h, q_idx + q_offset, kv_idx + kv_offset)


def _of_keys(attention_mask: Tensor, kv_offset: int, kv_length: int) -> Tensor:
    """Returns a column for each key. A sliding cache drops the first tokens, and a static one has empty slots."""
    margins = -kv_offset, kv_offset + kv_length - attention_mask.shape[1]
    return torch.nn.functional.pad(attention_mask.bool(), margins)


def _without_padding(pattern: MaskMod | None, is_token: Tensor) -> MaskMod:
    if pattern is None:
        return lambda b, h, q_idx, kv_idx: is_token[b, kv_idx]
    return lambda b, h, q_idx, kv_idx: pattern(b, h, q_idx, kv_idx) & is_token[b, kv_idx]
