"""The bodies of the operators. They run on plain tensors, by the same code as an eager call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Upstream
from ..compiler import serial
from ..compiler.dense import DenseMod
from ..sparsity.lists import pack
from ..torch_internals import in_forward_mode
from .autograd import refuse_forward_mode
from .masks import planes_of
from .operators import TRAINS_SINKS, dimension_order
from .request import Request


def attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    if in_forward_mode():  # an operator would drop the tangents without a word
        refuse_forward_mode()
    request = Request.from_arguments(*arguments)
    out, lse, max_scores = dispatch.forward(request.problem())
    max_scores = torch.empty_like(lse) if max_scores is None else max_scores
    return _as_promised(out, request.query), _as_promised(lse), _as_promised(max_scores)


def attention_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, trained: Sequence[int], *arguments: Any
) -> list[Tensor]:
    request = Request.from_arguments(*arguments[:TRAINS_SINKS])
    upstream = Upstream(out, lse, grad_out, grad_lse, tuple(trained), *arguments[TRAINS_SINKS:])
    *gradients, captures, sinks = dispatch.backward(request.problem(), upstream)
    others = captures if sinks is None else (*captures, sinks)
    return [*map(_as_promised, gradients, request[:3]), *map(_as_promised, others)]


def build_planes(like: Tensor, extents: Sequence[int], block_size: Any, *program: Any) -> Tensor:
    batch, heads, q_len, kv_len = extents
    mask = DenseMod(serial.load(serial.Serial(*program)), (batch, heads, q_len, kv_len), like.device)
    return _with_slices(planes_of(mask, (batch, heads, q_len, kv_len), block_size), extents)


def pack_lists(lists: list[Tensor], extents: Any, block_size: Any) -> Tensor:
    return _with_slices(pack(lists, extents[2:], block_size).flatten(2), extents)


def _with_slices(planes: Tensor, extents: Sequence[int]) -> Tensor:
    return _as_promised(planes.expand(*extents[:2], -1))


def _as_promised(result: Any, like: Any = None) -> Tensor:
    """Laid out as the operator's fake says, whatever the back end chose: compiled code relies on it."""
    order = list(range(result.dim())) if like is None else dimension_order(like)
    if result.permute(order).is_contiguous() and not result.storage_offset():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
