"""`flex_attention`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from torch import Tensor

from . import validation
from .backends.problem import Outputs, Problem, score_type
from .backends.reference.uncompiled import attend_uncompiled
from .compiler.dense import warn_untraceable
from .compiler.program import bind
from .compiler.tracer import trace
from .errors import BackendError, UntraceableError
from .options import AuxOutput, AuxRequest, FlexKernelOptions
from .sparsity.combinators import MaskMod, ScoreMod
from .sparsity.lists import tile_map_of
from .sparsity.tile_map import TileMap
from .torch_ops.autograd import attend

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

    Returns:
        The output `[B, Hq, Lq, Dv]`, in the query's dimension order. With `return_aux`, `(output, AuxOutput)`.
    """
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux: use return_aux=AuxRequest(lse=True) alone")
    call = check_call(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options)
    out, lse, max_scores = _run(call, wants_max=return_aux is not None and return_aux.max_scores)
    if query.itemsize == 1:
        out = out.to(query.dtype)
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_aux.max_scores else None)
    return (out, lse) if return_lse else out


class Call(NamedTuple):
    """Valid arguments, whose mods are still Python functions."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    tiles: TileMap | None
    options: Mapping[str, Any]

    def compile(self, wants_max: bool = False) -> Problem:
        query, key, device = self.query, self.key, self.query.device
        traced = trace(self.score_mod, self.mask_mod, score_type(query.dtype), device)
        validation.check_plain(traced.captures)
        batch, heads, q_len, _ = query.shape
        mods = bind(traced, (batch, heads, q_len, key.shape[2]), device)
        return Problem(query, key, self.value, self.scale, mods, traced, self.tiles, wants_max, self.options)


def check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: FlexKernelOptions | None = None,
) -> Call:
    validation.check_plain((query, key, value))
    validation.check_score_mod(score_mod)
    validation.check_shapes(query, key, value, enable_gqa)
    query, key, value = validation.in_one_dtype(query, key, value)
    options = dict(kernel_options or ())
    validation.check_options(options)
    scale = max(query.shape[3], 1) ** -0.5 if scale is None else float(scale)
    if block_mask is None:
        return Call(query, key, value, scale, score_mod, None, None, options)
    validation.check_mask(block_mask, query, key)
    tiles = tile_map_of(block_mask, (query.shape[2], key.shape[2]))
    if tiles.planes.device != query.device:
        raise RuntimeError(f"block_mask must be on the query's device, {query.device}, and is on {tiles.planes.device}")
    return Call(query, key, value, scale, score_mod, block_mask.mask_mod, tiles, options)


def _run(call: Call, wants_max: bool) -> Outputs:
    try:
        problem = call.compile(wants_max)
    except UntraceableError as error:
        forced = call.options.get("BACKEND", "AUTO")
        if forced not in ("AUTO", "REFERENCE"):
            raise BackendError(f"BACKEND={forced!r} cannot run this call: pliant cannot compile {error}") from error
        warn_untraceable(error)
    else:
        return attend(problem)
    return attend_uncompiled(call.query, call.key, call.value, call.scale, call.score_mod, call.mask_mod, call.tiles)
