"""The `torch.library` operators, through which tracers, dispatch modes and tensor subclasses see pliant.

Everything that a kernel reads is an argument here, so an outer compiler can neither free it early nor keep it stale.
Exported programs name these schemas, so one may gain an argument with a default, and change in no other way.

`import pliant` registers them, so that such a program loads. To keep that quick, their bodies come on first use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..sparsity.tile_map import flat_size
from ..torch_internals import flop_registries
from .schema import INPUTS, UPSTREAM, Arguments


def _define(name: str, schema: str) -> Any:
    def body(*args: Any) -> Any:
        from . import bodies

        return getattr(bodies, name)(*args)

    tags = [torch.Tag.needs_exact_strides]  # the results' dimension order follows the arguments'
    return torch.library.custom_op(f"pliant::{name}", body, mutates_args=(), schema=schema, tags=tags)


attention = _define("attention", f"({INPUTS}) -> (Tensor, Tensor, Tensor)")
attention_backward = _define("attention_backward", f"({UPSTREAM}, {INPUTS}, bool trains_sinks=False) -> Tensor[]")
attention_derivative = _define(
    "attention_derivative", f"(Tensor out, Tensor lse, Tensor[] directions, str steps, {INPUTS}) -> Tensor[]"
)
attention_weights = _define("attention_weights", f"(Tensor lse, str per, {INPUTS}) -> Tensor")
build_planes = _define(
    "build_planes",
    "(Tensor like, SymInt[] extents, SymInt[] block_size, "
    "str program, Tensor[] captures, SymInt[] integers, Tensor[] scalars) -> Tensor",
)
pack_lists = _define("pack_lists", "(Tensor[] lists, SymInt[] extents, SymInt[] block_size) -> Tensor")
build_entries = _define("build_entries", "(Tensor indices, SymInt blocks) -> Tensor")


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The third result is the rows' maxima if the settings ask for them, and otherwise holds nothing of use."""
    from ..backends.spec import result_type
    from .unbacked import empty_in_order_of

    query = query.to(result_type(query.dtype))
    lse = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return empty_in_order_of(query, (*query.shape[:3], value.shape[3])), lse, torch.empty_like(lse)


@attention_backward.register_fake
def _(out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Any, trained: list[int], *inputs: Any) -> list[Tensor]:
    from .unbacked import empty_in_order_of

    arguments = Arguments(*inputs)
    others = [arguments.captures[slot] for slot in trained] + ([arguments.sinks] if arguments.trains_sinks else [])
    return [empty_in_order_of(x, x.shape) for x in inputs[:3]] + [x.new_empty(x.shape) for x in others]


@attention_derivative.register_fake
def _(out: Tensor, lse: Tensor, directions: list[Tensor], steps: str, *inputs: Any) -> list[Tensor]:
    from ..backends.differentiation import Differentiation
    from .unbacked import empty_in_order_of

    models = Arguments(*inputs).models_of_results(Differentiation.from_json(steps), out, lse)
    return [empty_in_order_of(x, x.shape) for x in models]


@attention_weights.register_fake
def _(lse: Tensor, per: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
    from ..backends.spec import weights_shape

    shape = weights_shape(per, (*query.shape[:3], key.shape[2]), None if mask is None else mask.shape)
    return lse.new_empty(shape, dtype=torch.float32)


@build_planes.register_fake
def _empty_planes(like: Tensor, extents: Any, block_size: Any, *_: Any) -> Tensor:
    return like.new_empty((*extents[:2], flat_size(extents[2:], block_size)), dtype=torch.int32)


@pack_lists.register_fake
def _(lists: list[Tensor], extents: Any, block_size: Any) -> Tensor:
    return _empty_planes(lists[0], extents, block_size)


@build_entries.register_fake
def _(indices: Tensor, blocks: Any) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int32)


# ---- Autograd, for programs that were exported. Other callers come through `autograd.py`, which `torch.func` accepts.


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x = Arguments(*inputs)
    ctx.save_for_backward(*output[:2], x.query, x.key, x.value, x.sinks, *x.captures)
    ctx.constants = Arguments(*[None] * 3, *inputs[3:])._replace(sinks=None, captures=())  # type: ignore[arg-type]
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    out, lse, query, key, value, sinks, *captures = ctx.saved_tensors
    needs = Arguments(*ctx.needs_input_grad)
    slots = [slot for slot, is_needed in enumerate(needs.captures) if is_needed]
    tensors = {"query": query, "key": key, "value": value, "sinks": sinks, "captures": captures}
    arguments = ctx.constants._replace(**tensors, trains_sinks=bool(needs.sinks))
    found = attention_backward(out, lse, grad_out, grad_lse, slots, *arguments)
    by_slot = dict(zip(slots, found[3:], strict=False))
    grads = Arguments(*found[:3], *[[None] * len(x) if isinstance(x, list) else None for x in needs[3:]])
    grads = grads._replace(
        captures=list(map(by_slot.get, range(len(captures)))), sinks=found[-1] if needs.sinks else None
    )
    return grads[: len(ctx.needs_input_grad)]


attention.register_autograd(_differentiate, setup_context=_save)


# ---- FlopCounterMode. As for PyTorch's attention, the counts are dense: they ignore the mask and the mods.


def _flops(inputs: tuple[Tensor, ...], qk_products: int, v_products: int) -> int:
    (batch, heads, q_len, width), _, (_, _, kv_len, v_width) = (x.shape for x in inputs)
    return 2 * batch * heads * q_len * kv_len * (qk_products * width + v_products * v_width)


def register_flop_formulas() -> None:
    """Tells the FLOP counter of the operators.

    Importing the counter takes a third of a second, so formulas are registered only once something else has.
    """
    for registry in flop_registries():
        registry.setdefault(torch.ops.pliant.attention, lambda *args, **_: _flops(args[:3], 1, 1))
        registry.setdefault(torch.ops.pliant.attention_backward, lambda *args, **_: _flops(args[5:8], 3, 2))


register_flop_formulas()


# ---- vmap


def one_at_a_time(function: Callable[..., Any], count: int, in_dims: Any, arguments: Any) -> tuple[Any, Any]:
    """Applies a function to each sample, as a vmap rule. Calls of attention mostly do better, by `folding.py`."""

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


for _op in (attention, attention_backward, attention_weights, build_planes, pack_lists):
    _op.register_vmap(lambda info, in_dims, *args, op=_op: one_at_a_time(op, info.batch_size, in_dims, args))
build_entries.register_vmap(lambda _, in_dims, x, blocks: (build_entries(x.movedim(in_dims[0], 0), blocks), 0))
