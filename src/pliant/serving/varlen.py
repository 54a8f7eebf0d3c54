"""`varlen_attention`, and `VarlenPlan`, which lets layers share its mask."""

from typing import Any

import torch
from torch import Tensor

from ..options import FlexKernelOptions
from ..sparsity.combinators import MaskMod, ScoreMod, noop_mask
from .packed_call import PackedCall
from .sequences import Sequences


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """Attends within each of several sequences, whose queries are packed end to end. It is differentiable.

    To the mods, `b` is the sequence's number and positions count from its start. Its queries are its last tokens, so
    `masks.causal` ends in the lower right corner, as FlashAttention's does.

    Args:
        query: `[tokens, Hq, D]`.
        key, value: `[tokens, Hkv, D]` and `[tokens, Hkv, Dv]`, where `Hkv` divides `Hq`. With `block_table` they are
            `[pages, page size, Hkv, D or Dv]`, with any strides.
        cu_seqlens_q, cu_seqlens_k: where each sequence starts, and then where the last ends. Later tokens are padding.
        block_table: `[sequences, pages]`, each sequence's pages in order, in place of `cu_seqlens_k`.
        seqused_k: `[sequences]`, how many keys each has. Later slots and entries of the table may hold anything.
        sinks, dropout_p: as in `flex_attention`.

    Returns:
        The output `[tokens, Hq, Dv]`. With `return_lse`, also the lse `[tokens, Hq]`.
    """
    plan = VarlenPlan(cu_seqlens_q, cu_seqlens_k, block_table=block_table, seqused_k=seqused_k, mask_mod=mask_mod)
    options: Any = {"scale": scale, "kernel_options": kernel_options, "sinks": sinks, "dropout_p": dropout_p}
    return plan.attend(query, key, value, score_mod=score_mod, return_lse=return_lse, **options)


class VarlenPlan:
    """The sequences and the mask of `varlen_attention`, for all the layers of one pass. The arguments are the same.

    The first `attend` builds the mask, and later ones with the same shapes use it again. So make a new plan whenever
    the tensors' values change. In a CUDA graph, make it inside the capture.
    """

    def __init__(
        self,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor | None = None,
        *,
        block_table: Tensor | None = None,
        seqused_k: Tensor | None = None,
        mask_mod: MaskMod | None = None,
    ) -> None:
        sequences = Sequences(cu_seqlens_q, cu_seqlens_k, block_table, seqused_k)
        sequences.check_types()
        self._sequences, self._mask_mod = sequences.at_least_one(), mask_mod or noop_mask
        self._calls: dict[Any, PackedCall] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        score_mod: ScoreMod | None = None,
        scale: float | None = None,
        return_lse: bool = False,
        kernel_options: FlexKernelOptions | None = None,
        sinks: Tensor | None = None,
        dropout_p: float = 0.0,
    ) -> Any:
        """Returns what `varlen_attention` does."""
        self._sequences.check_tensors(query, key, value)
        options = {"scale": scale, "kernel_options": kernel_options, "sinks": sinks, "dropout_p": dropout_p}
        return self._call_for(query, key).attend(
            query, key, value, score_mod=score_mod, return_lse=return_lse, **options
        )

    def _call_for(self, query: Tensor, key: Tensor) -> PackedCall:
        if torch.compiler.is_compiling():  # hashing a symbolic size would fix it
            return PackedCall(self._sequences, self._mask_mod, query, key)
        shapes = query.shape[:2], key.shape[:-2], query.device
        if shapes not in self._calls:
            self._calls[shapes] = PackedCall(self._sequences, self._mask_mod, query, key)
        return self._calls[shapes]
