"""The `torch.library` operators, through which tracers, dispatch modes and tensor subclasses see pliant.

Everything that a kernel reads is an argument here, so an outer compiler can neither free it early nor keep it stale.
Exported programs name these schemas: one may gain an argument with a default, and change in no other way.

`import pliant` registers them, so that such a program loads. To keep that quick, their bodies come on first use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..sparsity.tile_map import flat_size

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? planes, SymInt[] block_size, "
    "str program, Tensor[] captures, SymInt[] integers, Tensor[] scalars, float? scale, str settings, "
    "Tensor? sinks=None, Tensor? seeds=None, int keep_below=0, float gain=1.0"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, int[] trained"
_CAPTURES, SINKS, TRAINS_SINKS = 6, 11, 15  # places, counted from the query


def _define(name: str, schema: str) -> Any:
    def body(*args: Any) -> Any:
        from . import kernels

        return getattr(kernels, name)(*args)

    tags = [torch.Tag.needs_exact_strides]  # the results' dimension order follows the arguments'
    return torch.library.custom_op(f"pliant::{name}", body, mutates_args=(), schema=schema, tags=tags)


attention = _define("attention", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)")
attention_backward = _define("attention_backward", f"({_UPSTREAM}, {_INPUTS}, bool trains_sinks=False) -> Tensor[]")
build_planes = _define(
    "build_planes",
    "(Tensor like, SymInt[] extents, SymInt[] block_size, "
    "str program, Tensor[] captures, SymInt[] integers, Tensor[] scalars) -> Tensor",
)
pack_lists = _define("pack_lists", "(Tensor[] lists, SymInt[] extents, SymInt[] block_size) -> Tensor")


def dimension_order(x: Tensor) -> list[int]:
    """Outermost first. The strides of an expanded tensor say nothing, so it counts as contiguous."""
    strides, dimensions = x.stride(), list(range(x.dim()))
    if any(stride == 0 and size != 1 for size, stride in zip(x.shape, strides, strict=True)):
        return dimensions
    return sorted(dimensions, key=strides.__getitem__, reverse=True)


def _empty_in_order_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty_permuted(shape, dimension_order(like), dtype=like.dtype, device=like.device)


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The third result is the rows' maxima if the settings ask for them, and otherwise holds nothing of use."""
    lse = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return _empty_in_order_of(query, (*query.shape[:3], value.shape[3])), lse, torch.empty_like(lse)


@attention_backward.register_fake
def _(out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Any, trained: list[int], *inputs: Any) -> list[Tensor]:
    others = [inputs[_CAPTURES][slot] for slot in trained] + ([inputs[SINKS]] if any(inputs[TRAINS_SINKS:]) else [])
    return [_empty_in_order_of(x, x.shape) for x in inputs[:3]] + [x.new_empty(x.shape) for x in others]


@build_planes.register_fake
def _empty_planes(like: Tensor, extents: Any, block_size: Any, *_: Any) -> Tensor:
    return like.new_empty((*extents[:2], flat_size(extents[2:], block_size)), dtype=torch.int32)


@pack_lists.register_fake
def _(lists: list[Tensor], extents: Any, block_size: Any) -> Tensor:
    return _empty_planes(lists[0], extents, block_size)


# ---- Autograd, for programs that were exported. Other callers come through `autograd.py`, which `torch.func` accepts.


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.constants = inputs[3:_CAPTURES], inputs[_CAPTURES + 1 : SINKS], inputs[SINKS + 1 :]
    ctx.save_for_backward(*output[:2], *inputs[:3], inputs[SINKS], *inputs[_CAPTURES])
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    (out, lse, query, key, value, sinks, *captures), (before, after, dropout) = ctx.saved_tensors, ctx.constants
    trained = [slot for slot, is_needed in enumerate(ctx.needs_input_grad[_CAPTURES]) if is_needed]
    trains_sinks = sinks is not None and ctx.needs_input_grad[SINKS]
    inputs = query, key, value, *before, captures, *after, sinks, *dropout
    grads = attention_backward(out, lse, grad_out, grad_lse, trained, *inputs, trains_sinks)
    result = [[None] * len(needed) if isinstance(needed, list) else None for needed in ctx.needs_input_grad]
    if trains_sinks:
        result[SINKS] = grads.pop()
    result[:3], by_slot = grads[:3], dict(zip(trained, grads[3:], strict=True))
    result[_CAPTURES] = [by_slot.get(slot) for slot in range(len(captures))]
    return tuple(result)


attention.register_autograd(_differentiate, setup_context=_save)


# ---- vmap


def one_at_a_time(function: Callable[..., Any], count: int, in_dims: Any, arguments: Any) -> tuple[Any, Any]:
    """A vmap rule that loops. Mods see the batch index, so the mapped dimension cannot simply join the batch."""

    def pick(x: Any, dim: Any, i: int) -> Any:
        if isinstance(dim, list):
            return [pick(*pair, i) for pair in zip(x, dim, strict=True)]
        if not isinstance(dim, int):
            return x
        return x.select(dim, i) if count else x.sum(dim, dtype=x.dtype)  # zeros stand in, to find the shapes

    results = [function(*pick(arguments, list(in_dims), i)) for i in range(count or 1)]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:count], 0
    stacked = [None if column[0] is None else torch.stack(column)[:count] for column in zip(*results, strict=True)]
    return type(results[0])(stacked), type(results[0])(None if x is None else 0 for x in stacked)


for _op in (attention, attention_backward, build_planes, pack_lists):
    _op.register_vmap(lambda info, in_dims, *args, op=_op: one_at_a_time(op, info.batch_size, in_dims, args))
