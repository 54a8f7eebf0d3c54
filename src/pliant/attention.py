"""`flex_attention`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from . import validation
from .backends.spec import Outputs, PageTable, Settings
from .options import AuxRequest, FlexKernelOptions, as_requested
from .sparsity.combinators import ScoreMod
from .sparsity.lists import is_indexed
from .torch_ops import tracing
from .torch_ops.tracing import Call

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
    softmax: bool = ...,
    quantize: bool = ...,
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
    softmax: bool = ...,
    quantize: bool = ...,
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
    softmax: bool = True,
    quantize: bool = False,
) -> Any:
    """`softmax(mask(score_mod(query @ key.mT * scale))) @ value`, fused, and differentiable in the mods' tensors too.

    Args:
        query: `[B, Hq, Lq, D]`, with any strides.
        key: `[B or 1, Hkv, Lkv, D]`.
        value: `[B or 1, Hkv, Lkv, Dv]`.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`.
        block_mask: from `create_block_mask` or `create_index_mask`, or PyTorch's own.
        scale: `D ** -0.5` by default.
        enable_gqa: lets `Hq` be a multiple of `Hkv`.
        return_lse: the older spelling of `return_aux`, which returns `(output, lse)`.
        dropout_p: the share of the weights to drop after the softmax, as in `scaled_dot_product_attention`. It applies
            whenever it is not 0, so pass 0 for evaluation.
        sinks: `[Hq]`, a logit for each head that joins the softmax's denominator and lse, and carries no value.
        softmax: if false, the weights are what `score_mod` returns. A hidden position, or a score of `-inf`, weighs 0.
        quantize: lets the forward pass multiply in 8 bits, which is faster and less accurate. Inputs that are all
            `float8_e4m3fn` are then read where they lie. `explain` says whether a call would take that kernel.

    Returns:
        The output `[B, Hq, Lq, Dv]`, in the query's dimension order. With `return_aux`, `(output, AuxOutput)`.
    """
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    call = check_call(*arguments, return_aux, dropout_p, sinks, softmax, quantize)
    return as_requested(attend(call), query.dtype, return_lse, return_aux)


def attend(call: Call) -> Outputs:
    if torch.compiler.is_dynamo_compiling():
        from .torch_ops import dynamo

        return dynamo.attend(call)
    return tracing.attend(call)


def check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
    softmax: bool = True,
    quantize: bool = False,
    table: PageTable | None = None,
) -> Call:
    """Checks the arguments of `flex_attention`. Shapes come first, so that an oversized call allocates nothing.

    With a `table`, the key and the value are pools of pages, and there must be a block mask.
    """
    validation.check_types(query, key, value, score_mod)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if table is not None:
        k_shape, v_shape = table.shape_of(key), table.shape_of(value)
    validation.check_shapes(q_shape, k_shape, v_shape, enable_gqa, block_mask)
    query, key, value = validation.in_one_dtype(query, key, value, quantize)
    backend, autotune = validation.checked_options(kernel_options) if kernel_options else ("AUTO", None)
    wants_lse, wants_max = (
        (bool(return_lse), False) if return_aux is None else validation.checked_aux(return_aux, return_lse)
    )
    if scale is not None and not isinstance(scale, (float, torch.SymFloat)):
        scale = validation.checked_scale(scale)
    dropout_p = 0.0 if dropout_p == 0.0 else validation.checked_rate(dropout_p)
    sinks = None if sinks is None else validation.checked_sinks(sinks, query)
    if not softmax:
        validation.check_needs_no_softmax(wants_lse, wants_max, sinks)
    if block_mask is None:
        settings = Settings(backend, autotune, wants_lse, wants_max, softmax=bool(softmax), quantize=bool(quantize))
        return Call(query, key, value, scale, score_mod, None, None, settings, dropout_p, sinks)
    blocks = validation.checked_mask(block_mask, q_shape, k_shape, query.device)
    of_mask = blocks.block_size, blocks.unbuilt, True, is_indexed(block_mask)
    settings = Settings(backend, autotune, wants_lse, wants_max, *of_mask, bool(softmax), bool(quantize))
    mods = score_mod, block_mask.mask_mod
    return Call(query, key, value, scale, *mods, blocks, settings, dropout_p, sinks, None, table)
