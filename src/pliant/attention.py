"""`flex_attention`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from . import validation
from .backends.problem import Outputs
from .options import AuxRequest, FlexKernelOptions, as_requested
from .sparsity.combinators import ScoreMod
from .sparsity.lists import blocks_of
from .torch_ops import precedents
from .torch_ops.call import Call

if TYPE_CHECKING:  # it takes half a second to import, which a call without a mask need not pay
    from torch.nn.attention.flex_attention import BlockMask


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = ...,
    block_mask: BlockMask | None = ...,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    return_lse: Literal[False] = ...,
    kernel_options: FlexKernelOptions | None = ...,
    *,
    return_aux: None = ...,
    dropout_p: float = ...,
    sinks: Tensor | None = ...,
) -> Tensor: ...


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = ...,
    block_mask: BlockMask | None = ...,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    return_lse: bool = ...,
    kernel_options: FlexKernelOptions | None = ...,
    *,
    return_aux: AuxRequest | None = ...,
    dropout_p: float = ...,
    sinks: Tensor | None = ...,
) -> Any: ...


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
) -> Any:
    """`softmax(mask(score_mod(query @ key.mT * scale))) @ value`, fused, and differentiable in the mods' tensors too.

    Args:
        query: `[B, Hq, Lq, D]`, with any strides.
        key: `[B or 1, Hkv, Lkv, D]`.
        value: `[B or 1, Hkv, Lkv, Dv]`.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`.
        block_mask: from `create_block_mask`, or PyTorch's own.
        scale: `D ** -0.5` by default.
        enable_gqa: lets `Hq` be a multiple of `Hkv`.
        return_lse: the older spelling of `return_aux`, which returns `(output, lse)`.
        dropout_p: the share of the weights to drop after the softmax, as in `scaled_dot_product_attention`. It applies
            whenever it is not 0, so pass 0 for evaluation.
        sinks: `[Hq]`, a logit for each head that joins the softmax's denominator and lse, and carries no value.

    Returns:
        The output `[B, Hq, Lq, Dv]`, in the query's dimension order. With `return_aux`, `(output, AuxOutput)`.
    """
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux: use return_aux=AuxRequest(lse=True) alone")
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    is_compiling, signature, outputs = torch.compiler.is_dynamo_compiling(), None, None
    if not is_compiling and not wants_max and sinks is None and type(dropout_p) in (float, int) and not dropout_p:
        signature = precedents.signature_of(query, key, value, block_mask, scale, enable_gqa, kernel_options)
    if signature:
        wants_lse = return_lse or return_aux is not None
        outputs = precedents.follow(signature, query, key, value, score_mod, block_mask, wants_lse)
    if outputs is None:
        call = check_call(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options, dropout_p, sinks)
        if signature:
            precedents.note(signature, (query, key, value), call)
        outputs = _traced(call, wants_max) if is_compiling else call.run(wants_max)
    return as_requested(outputs, query.dtype, return_lse, return_aux)


def _traced(call: Call, wants_max: bool) -> Outputs:
    from .torch_ops import dynamo

    return dynamo.attend(call, wants_max)


def check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
) -> Call:
    validation.check_types(query, key, value, score_mod)
    q_shape, k_shape = query.shape, key.shape
    validation.check_shapes(q_shape, k_shape, value.shape, enable_gqa)
    query, key, value = validation.in_one_dtype(query, key, value)
    options = validation.checked_options(kernel_options) if kernel_options else {}
    if scale is not None and not isinstance(scale, (float, torch.SymFloat)):
        scale = validation.checked_scale(scale)
    dropout_p = 0.0 if dropout_p == 0.0 else validation.checked_rate(dropout_p)
    sinks = None if sinks is None else validation.checked_sinks(sinks, query)
    if block_mask is None:
        return Call(query, key, value, scale, score_mod, None, None, options, dropout_p, sinks)
    validation.check_mask(block_mask, q_shape, k_shape)
    blocks = blocks_of(block_mask, (q_shape[2], k_shape[2]))
    if blocks.tensors[0].device != query.device:
        found = blocks.tensors[0].device
        raise RuntimeError(f"block_mask must be on the query's device, {query.device}, and is on {found}")
    return Call(query, key, value, scale, score_mod, block_mask.mask_mod, blocks, options, dropout_p, sinks)
