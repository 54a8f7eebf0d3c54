"""Makes a request differentiable in its query, key, value and captures, and lets `torch.func` transform it."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends.problem import Outputs, Upstream
from ..torch_internals import hidden_from_dynamo, is_transforming
from .operators import one_at_a_time
from .request import Request


def attend(request: Request) -> Outputs:
    tensors = request[:3] + request.trace.captures
    if is_transforming():
        return Outputs(*_Attention.apply(_Shell(request), request.planes, *tensors))
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return Outputs(*_PlainAttention.apply(_Shell(request), request.planes, *tensors))
    return request.forward()


def refuse_forward_mode() -> NoReturn:
    raise NotImplementedError("pliant.flex_attention has no forward-mode derivative")


class _Shell:
    """A request less the tensors that autograd tracks, so that saved-tensor hooks and checkpointing can free those."""

    def __init__(self, request: Request) -> None:
        self.scale, self.trace, self.blocks = request.scale, request.trace._replace(captures=()), request.blocks
        self.rest = request.wants_max, request.options

    def filled(self, planes: Any, query: Tensor, key: Tensor, value: Tensor, *captures: Tensor) -> Request:
        blocks = self.blocks
        if blocks is not None and planes is not blocks.tensors[0]:  # a transform has unwrapped them
            blocks = blocks._replace(tensors=(planes,), tiles=None)
        return Request(query, key, value, self.scale, self.trace._replace(captures=captures), blocks, *self.rest)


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

    backward = staticmethod(_Attention.backward)


class _AttentionBackward(torch.autograd.Function):
    """A function of its own, so that a second derivative raises where it would otherwise be a silent zero."""

    @staticmethod
    def forward(shell: _Shell, trained: tuple[int, ...], *tensors: Any) -> tuple[Tensor, ...]:
        out, lse, grad_out, grad_lse, *inputs = tensors
        return shell.filled(*inputs).backward(Upstream(out, lse.contiguous(), grad_out, grad_lse, trained))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("pliant.flex_attention has no second derivative")

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        return one_at_a_time(_AttentionBackward.apply, info.batch_size, in_dims, arguments)
