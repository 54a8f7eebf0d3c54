"""Makes a request differentiable in its inputs, captures and sinks, and lets `torch.func` transform it."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends import reference
from ..backends.problem import Outputs, Upstream
from ..torch_internals import hidden_from_dynamo, in_forward_mode, is_transforming, values_are_unknown
from .operators import one_at_a_time
from .request import Request

_NEEDS_REFERENCE = 'needs an eager call with kernel_options={"BACKEND": "REFERENCE"}'


def attend(request: Request) -> Outputs:
    tensors = request.tensors
    if is_transforming():
        if in_forward_mode() and request.options.get("BACKEND") == "REFERENCE" and not values_are_unknown():
            return reference.forward(request.problem())  # PyTorch differentiates each of its operations
        return Outputs(*_Attention.apply(_Shell(request), request.planes, *tensors))
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return Outputs(*_PlainAttention.apply(_Shell(request), request.planes, *tensors))
    return request.forward()


def refuse_forward_mode() -> NoReturn:
    raise NotImplementedError(f"a forward-mode derivative of pliant.flex_attention {_NEEDS_REFERENCE}")


class _Shell:
    """A request less the tensors that autograd tracks, so that saved-tensor hooks and checkpointing can free those."""

    def __init__(self, request: Request) -> None:
        self.scale, self.trace, self.blocks = request.scale, request.trace._replace(captures=()), request.blocks
        self.wants_max, self.options = request.wants_max, request.options
        self.dropout, self.has_sinks = request.dropout, request.sinks is not None

    def filled(self, planes: Any, query: Tensor, key: Tensor, value: Tensor, *captures: Tensor) -> Request:
        """From the planes and `Request.tensors`."""
        blocks, dropout, sinks = self.blocks, self.dropout, None
        if dropout is not None:
            captures, dropout = captures[:-1], dropout._replace(seeds=captures[-1])
        if self.has_sinks:
            captures, sinks = captures[:-1], captures[-1]
        if blocks is not None and planes is not blocks.tensors[0]:  # a transform has unwrapped them
            blocks = blocks._replace(tensors=(planes,), tiles=None)
        trace = self.trace._replace(captures=captures)
        return Request(query, key, value, self.scale, trace, blocks, self.wants_max, self.options, dropout, sinks)


class _Attention(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(shell: _Shell, *tensors: Any) -> tuple[Tensor | None, ...]:
        return tuple(shell.filled(*tensors).forward())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        (ctx.shell, ctx.planes, *tensors), (out, lse, max_scores) = inputs, output
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[5:]
        trained = tuple(slot for slot, is_needed in enumerate(needed) if is_needed)
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        step = _AttentionBackward.apply if torch.is_grad_enabled() or is_transforming() else _AttentionBackward.forward
        grads = iter(step(ctx.shell, trained, out, lse, grad_out, grad_lse, ctx.planes, *tensors))
        return None, None, *(next(grads) if is_needed else None for is_needed in (True, True, True, *needed))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_forward_mode()

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        return one_at_a_time(_Attention.apply, info.batch_size, in_dims, arguments)


class _PlainAttention(torch.autograd.Function):
    """The same without `setup_context`, for which each call would inspect a signature. Only `torch.func` needs it."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        output = _Attention.forward(*inputs)
        _Attention.setup_context(ctx, inputs, output)
        return output

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and ctx.shell.options.get("BACKEND") == "REFERENCE" and not values_are_unknown():
            return None, None, *_differentiable_gradients(ctx, grads[:2])
        return _Attention.backward(ctx, *grads)


def _differentiable_gradients(ctx: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """For `create_graph=True`: runs the reference's forward pass again, with autograd following each operation."""
    tensors = [x.view_as(x) for x in ctx.saved_tensors[2:]]  # so that inputs which alias each get their own gradient
    outputs = reference.forward(ctx.shell.filled(ctx.planes, *tensors).problem())
    pairs = [(x, grad) for x, grad in zip(outputs[:2], grads, strict=True) if grad is not None and x.requires_grad]
    if not pairs:
        return [None] * len(tensors)
    trained = [x for x in tensors if x.requires_grad]
    ends, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ends, trained, seeds, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in tensors]


class _AttentionBackward(torch.autograd.Function):
    """A function of its own, so that a second derivative raises where it would otherwise be a silent zero."""

    @staticmethod
    def forward(shell: _Shell, trained: tuple[int, ...], *tensors: Any) -> tuple[Tensor, ...]:
        out, lse, grad_out, grad_lse, *inputs = tensors
        request = shell.filled(*inputs)
        trains_sinks = shell.has_sinks and len(request.trace.captures) in trained  # they follow the captures
        slots = trained[:-1] if trains_sinks else trained
        return request.backward(Upstream(out, lse.contiguous(), grad_out, grad_lse, slots, trains_sinks))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(f"a second derivative of pliant.flex_attention {_NEEDS_REFERENCE}, by torch.autograd")

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        return one_at_a_time(_AttentionBackward.apply, info.batch_size, in_dims, arguments)
