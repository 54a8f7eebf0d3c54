"""Makes a problem differentiable in its query, key, value and captures."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Outputs, Problem, Upstream
from ..torch_internals import is_transforming


def attend(problem: Problem) -> Outputs:
    tensors = (*problem[:3], *problem.mods.captures)
    if (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)) or is_transforming():
        return Outputs(*_Attention.apply(_Call(problem), *tensors))
    return dispatch.forward(problem)


class _Call:
    """A problem less the tensors that autograd tracks, so that saved-tensor hooks and checkpointing can free those."""

    def __init__(self, problem: Problem) -> None:
        self.rest = _with_tensors(problem, [None] * 3)

    def problem(self, tensors: Any) -> Problem:
        return _with_tensors(self.rest, tensors)


def _with_tensors(problem: Problem, tensors: Any) -> Problem:
    query, key, value, *captures = tensors
    mods, trace = problem.mods._replace(captures=tuple(captures)), problem.trace._replace(captures=tuple(captures))
    return problem._replace(query=query, key=key, value=value, mods=mods, trace=trace)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(dispatch.forward(call.problem(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call, (out, lse, max_scores) = inputs[0], output
        ctx.save_for_backward(out, lse, *inputs[1:])
        ctx.set_materialize_grads(False)
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[4:]
        trained = tuple(slot for slot, is_needed in enumerate(needed) if is_needed)
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        grads = iter(_AttentionBackward.apply(ctx.call, trained, out, lse, grad_out, grad_lse, *tensors))
        return None, *(next(grads) if is_needed else None for is_needed in (True, True, True, *needed))


class _AttentionBackward(torch.autograd.Function):
    """A function of its own, so that a second derivative raises where it would otherwise be a silent zero."""

    @staticmethod
    def forward(call: _Call, trained: tuple[int, ...], *tensors: Any) -> tuple[Tensor, ...]:
        out, lse, grad_out, grad_lse, *inputs = tensors
        gradients = dispatch.backward(call.problem(inputs), Upstream(out, lse, grad_out, grad_lse, trained))
        return (*gradients[:3], *gradients.captures)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("pliant.flex_attention has no second derivative")
