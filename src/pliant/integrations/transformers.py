"""`attn_implementation="pliant"` for Hugging Face's transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import masks
from ..attention import flex_attention
from ..create import create_block_mask
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod, ScoreMod

__all__ = ["register"]

# A few models pass these for kernels of their own. To ignore them would silently change the result.
_UNSUPPORTED = ("indices", "block_indices", "sinks")


def register() -> None:
    """Makes `attn_implementation="pliant"` known to transformers."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("this needs the transformers package: pip install 'pliant[transformers]'") from error
    AttentionInterface.register("pliant", _attend)
    AttentionMaskInterface.register("pliant", _build_mask)


class _ModelMask(BlockMask):
    """Some models cut their mask as `mask[:, :, queries, keys]`, unless the implementation is "flex_attention"."""

    @classmethod
    def create(cls, mask_mod: MaskMod, batch: int, q_len: int, kv_len: int, device: Any) -> Any:
        height = 1 if q_len == 1 else 128  # a block that overhangs the queries is never full
        mask: Any = create_block_mask(mask_mod, batch, None, q_len, kv_len, device, (height, 128))
        return cls._from_planes(mask._planes, mask.seq_lengths, mask.BLOCK_SIZE, mask_mod, "H", True)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple) or len(index) != 4:
            return super().__getitem__(index)
        if not all(isinstance(part, slice) and part.step in (None, 1) for part in index):
            raise IndexError(f"a model's mask can only be cut by plain slices, and not by {index}")
        rows, _, queries, keys = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
        whole = self.mask_mod

        def cut(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            return whole(b + rows.start, h, q_idx + queries.start, kv_idx + keys.start)

        device = (self.kv_indices if self._planes is None else self._planes).device
        return self.create(cut, len(rows), len(queries), len(keys), device)


def _build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskMod = masks.causal,
    attention_mask: Tensor | None = None,
    device: Any = "cpu",
    **_: Any,
) -> BlockMask:
    """`mask_function` counts from the start of the text, and `attention_mask`, `[B, tokens so far]`, hides padding."""
    # A static cache advances its offset in place, before attention reads the mask.
    q_offset, kv_offset = (x.clone() if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    is_token = None if attention_mask is None else _of_keys(attention_mask, kv_offset, kv_length).expand(batch_size, -1)

    def is_visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        visible = mask_function(b, h, q_idx + q_offset, kv_idx + kv_offset)
        return visible if is_token is None else visible & is_token[b, kv_idx]

    return _ModelMask.create(is_visible, batch_size, q_length, kv_length, device)


def _of_keys(attention_mask: Tensor, kv_offset: Any, kv_length: int) -> Tensor:
    """A static cache has keys past the end of the text."""
    places = torch.arange(kv_length, device=attention_mask.device) + kv_offset
    return torch.nn.functional.pad(attention_mask.bool(), (0, 1))[:, places.clamp(max=attention_mask.shape[1])]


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
    kernel_options: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The output as `[B, Lq, H, Dv]`, and None for the weights, which never exist."""
    _check_supported(module, others)
    if query.shape[0] < key.shape[0]:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    (batch, heads, q_len, _), kv_len = query.shape, key.shape[2]
    biases = [] if position_bias is None else [position_bias]
    if isinstance(attention_mask, Tensor):
        attention_mask, additive = _from_dense(attention_mask, batch, heads, q_len, kv_len)
        biases += additive
    elif attention_mask is None and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        attention_mask = create_block_mask(masks.causal_lower_right(q_len, kv_len), 1, 1, q_len, kv_len, query.device)
    arguments = query, key, value, _score_mod(softcap, biases), attention_mask, scaling
    out = flex_attention(*arguments, enable_gqa=True, kernel_options=kernel_options, dropout_p=dropout, sinks=s_aux)
    return out.transpose(1, 2).contiguous(), None


def _check_supported(module: torch.nn.Module, others: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f"pliant does not take the `{name}` that {type(module).__name__} passes")


def _from_dense(mask: Tensor, batch: int, heads: int, q_len: int, kv_len: int) -> tuple[BlockMask | None, list[Tensor]]:
    """A caller's own mask is either true where visible, or is added to the scores."""
    if mask.dim() != 4:
        raise ValueError(f"a dense attention mask must have 4 dimensions, got shape {tuple(mask.shape)}")
    if mask.is_floating_point():
        return None, [mask]
    return create_block_mask(lambda *at: _element(mask, *at) != 0, batch, heads, q_len, kv_len, mask.device), []


def _score_mod(softcap: float | None, biases: list[Tensor]) -> ScoreMod | None:
    def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + _element(bias, b, h, q_idx, kv_idx)
        return score

    return modify if softcap or biases else None


def _element(table: Tensor, *position: Tensor) -> Tensor:
    """Broadcasts by the index and not by `expand`, which would make a gradient as large as all the scores."""
    pairs = zip(table.shape, position[-table.dim() :], strict=True)
    return table[tuple([0 if size == 1 else index for size, index in pairs])]
