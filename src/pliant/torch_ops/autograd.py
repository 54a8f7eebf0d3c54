"""Makes a call differentiable to any order in its inputs, captures and sinks, and lets `torch.func` transform it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.differentiation import LSE, OUT, Differentiation, Step
from ..backends.sinks import with_sinks
from ..backends.spec import SINKS, TENSORS, Inputs, Outputs, Settings, Trained, Upstream
from ..backends.stored_keys import as_plain
from ..torch_internals import (
    direct_apply,
    has_legacy_batch,
    hidden_from_dynamo,
    is_transforming,
    outer_forward_mode,
    over_legacy_batch,
)
from . import dispatch
from .folding import Folding
from .operators import one_at_a_time


def attend(settings: Settings, inputs: Inputs) -> Outputs:
    if is_transforming():
        # Added afterwards, sinks need no rule of their own for tangents or for samples.
        tensors, rest = as_plain(inputs)._replace(sinks=None).split()
        outputs = Outputs(*_Attention.apply(_Call(settings, rest, Differentiation(len(tensors))), *tensors))
        return outputs if inputs.sinks is None else with_sinks(outputs, inputs.sinks)
    if torch.is_grad_enabled():
        tensors, rest = inputs.split()
        trained = _trained((False, *[x is not None and x.requires_grad for x in tensors]))
        if trained is not None:
            if (plain := as_plain(inputs)) is not inputs:
                return attend(settings, plain)
            return Outputs(*_apply_eagerly((settings, inputs, trained, rest), *tensors))
    return dispatch.forward(settings, inputs)


@functools.lru_cache(maxsize=256)
def _trained(needs_input_grad: tuple[bool, ...]) -> Any:
    """Returns a `Trained`, or None if nothing needs a gradient. The first input is the one that is not a tensor."""
    needs = needs_input_grad[1:]
    slots = tuple([slot for slot, is_needed in enumerate(needs[TENSORS:]) if is_needed])
    return Trained(slots, needs[SINKS]) if any(needs) else None


def _save(ctx: Any, settings: Settings, rest: Any, tensors: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.settings, ctx.rest, (out, lse, max_scores) = settings, rest, outputs
    ctx.save_for_backward(out, lse, *tensors)
    ctx.set_materialize_grads(False)
    if max_scores is not None:
        ctx.mark_non_differentiable(max_scores)


@hidden_from_dynamo
def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() or is_transforming() or has_legacy_batch(grad_lse if grad_out is None else grad_out):
        call = _Call(ctx.settings, ctx.rest, Differentiation(len(saved) - 2))
        return None, *call.gradients(saved, ctx.needs_input_grad[1:], (grad_out, grad_lse))
    trained = _trained(ctx.needs_input_grad)
    upstream = Upstream(saved[0], saved[1], torch.zeros_like(saved[0]) if grad_out is None else grad_out, grad_lse)
    grads = dispatch.backward(ctx.settings, Inputs.joined(saved[2:], ctx.rest), trained, upstream)
    by_slot: list[Tensor | None] = [None] * (len(saved) - 2 - TENSORS)
    for place, slot in enumerate(trained.slots):
        by_slot[slot] = grads.captures[place]
    return None, grads.query, grads.key, grads.value, grads.sinks, None, None, *by_slot


class _EagerAttention(torch.autograd.Function):
    """The rule without `setup_context`, which only `torch.func` needs, and which makes each call slower."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Tensor | None, ...]:
        settings, inputs, trained, rest = call
        outputs = dispatch.forward(settings, inputs, trained)
        _save(ctx, settings, rest, tensors, outputs)
        return outputs

    backward = staticmethod(_backward)


_apply_eagerly = direct_apply(_EagerAttention)


class _Call:
    """A call or a derivative of it, less its tensors. Were it a tuple, a transform would walk all through it.

    What its methods take as `saved` is the output, lse and then the tensors. The first two only spare a fused pass some
    work, so no derivative goes through them.
    """

    def __init__(self, settings: Settings, rest: tuple[Any, ...], how: Differentiation) -> None:
        self.settings, self.rest, self.how = settings, rest, how

    def gradients(self, saved: Sequence[Any], needs: Sequence[bool], grads: Sequence[Any]) -> list[Tensor | None]:
        step = Step(tuple(place for place, is_needed in enumerate(needs) if is_needed), _places(grads))
        found = dict(zip(step.sources, self._after(step, saved, grads), strict=True)) if step.seeded else {}
        return [found.get(place) for place in range(len(needs))]

    def tangents(self, saved: Sequence[Any], tangents: Sequence[Any]) -> tuple[Tensor, ...]:
        with outer_forward_mode(saved) as primals:
            return self._after(Step(_places(tangents)), primals, tangents)

    def _after(self, step: Step, saved: Sequence[Any], seeds: Sequence[Any]) -> tuple[Tensor, ...]:
        call, (out, lse, *tensors) = _Call(self.settings, self.rest, self.how.then(step)), saved
        run = functools.partial(_Derivative.apply, call, out.detach(), lse.detach(), *tensors)
        seeds = [x for x in seeds if x is not None]
        return over_legacy_batch(run, seeds) if any(map(has_legacy_batch, seeds)) else run(*seeds)

    def folded(self, folding: Folding) -> "_Call | None":
        is_possible = folding.is_possible(self.settings, self.rest[-1])
        return _Call(*folding.call(self.settings, self.rest), self.how) if is_possible else None


def _places(tensors: Sequence[Tensor | None]) -> tuple[int, ...]:
    return tuple(place for place, x in enumerate(tensors) if x is not None)


class _Attention(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        return tuple(dispatch.forward(call.settings._replace(wants_lse=True), Inputs.joined(tensors, call.rest)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call = call = inputs[0]
        _save(ctx, call.settings, call.rest, inputs[1:], output)
        ctx.save_for_forward(*output[:2], *inputs[1:])

    backward = staticmethod(_backward)

    @staticmethod
    @hidden_from_dynamo
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Tensor | None, ...]:
        return *ctx.call.tangents(ctx.saved_tensors, tangents), None

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: _Call, *tensors: Any) -> tuple[Any, Any]:
        folding = Folding(info.batch_size, call.how, tensors, in_dims[1:])
        if (folded := call.folded(folding)) is None:
            return one_at_a_time(_Attention.apply, info.batch_size, in_dims, (call, *tensors))
        outputs = [None if x is None else folding.unfold(x, OUT) for x in _Attention.apply(folded, *folding.inputs())]
        return tuple(outputs), tuple(None if x is None else 0 for x in outputs)


class _Derivative(torch.autograd.Function):
    """Any derivative of a call. Its own derivatives are the same function, with one more step."""

    @staticmethod
    @hidden_from_dynamo
    def forward(call: _Call, out: Tensor, lse: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        inputs, seeds = Inputs.joined(tensors[: call.how.inputs], call.rest), tensors[call.how.inputs :]
        return tuple(dispatch.derivative(call.settings, inputs, call.how, out, lse, seeds))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.call.gradients(ctx.saved_tensors, ctx.needs_input_grad[3:], grads)

    @staticmethod
    @hidden_from_dynamo
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        return ctx.call.tangents(ctx.saved_tensors, tangents[3:])

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: _Call, *tensors: Any) -> tuple[Any, Any]:
        folding = Folding(info.batch_size, call.how, tensors[2:], in_dims[3:])
        if (folded := call.folded(folding)) is None:
            return one_at_a_time(_Derivative.apply, info.batch_size, in_dims, (call, *tensors))
        results = _Derivative.apply(folded, *map(folding.fold, tensors, in_dims[1:], (OUT, LSE)), *folding.inputs())
        return tuple(map(folding.unfold, results, folding.results)), (0,) * len(results)
