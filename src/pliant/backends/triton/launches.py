"""The passes: what each allocates, and which kernels it launches."""

import torch
from torch import Tensor

from ...sparsity.tile_map import ceil_div
from .. import capture_sums
from ..problem import Gradients, Outputs, Problem, Upstream, empty_in_order_of
from .kernels.backward import LOG2E, KeyGradients, RowTerms, Seeds
from .kernels.forward import Inputs
from .kernels.rows import SPAN, View
from .mods import listing
from .operands import any_is_wide, deliver, new_results, readable, writable
from .splits import plan_decoding
from .step import Operands, Step
from .tilings import Role

__all__ = ["backward", "forward", "listing", "plan_decoding"]


def _inputs(problem: Problem) -> Inputs:
    return Inputs(readable(problem.query), readable(problem.key), readable(problem.value))


def _is_wide(problem: Problem, *views: View) -> bool:
    return any_is_wide(views, max(problem.query.shape[2], problem.key.shape[2]), problem.query.itemsize)


def forward(problem: Problem) -> Outputs:
    (batch, heads, q_len, _), out = problem.query.shape, empty_in_order_of(problem.query, problem.value.shape[3])
    inputs = _inputs(problem)
    results = new_results(writable(out), (batch, heads, q_len), problem.wants_max, problem.sinks)
    Step(Role.FORWARD, problem, (inputs, results), batch * heads, q_len, _is_wide(problem, *inputs, results.out)).run()
    return Outputs(deliver(results.out, out), results.lse, results.max_scores if problem.wants_max else None)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = problem.query.shape, problem.key.shape
    inputs, seeds, grads = _inputs(problem), _seeds(upstream), [torch.empty_like(x) for x in problem[:3]]
    grad_query, grad_key, grad_value = written = [writable(grad) for grad in grads]
    wide = _is_wide(problem, *inputs, seeds.out, seeds.grad_out, *written)
    terms = RowTerms(*[seeds.lse.new_empty((batch, heads, ceil_div(q_len, SPAN.value), SPAN.value)) for _ in range(2)])
    trained = [problem.mods.captures[slot] for slot in upstream.trained]
    is_repeatable = torch.are_deterministic_algorithms_enabled()

    def operands(totals: list[Tensor]) -> Operands:
        return inputs, seeds, terms, grad_query, (*totals, 0)  # the spare, because a tuple must not be empty

    def harmless() -> Operands:
        return operands(capture_sums.new_buffers(trained, is_repeatable))

    def sweep_keys(totals: list[Tensor]) -> None:
        Step(
            Role.QUERY_GRADIENTS, problem, operands(totals), batch * heads, q_len, wide, upstream.trained, harmless
        ).run()

    _, captures = capture_sums.summed(trained, is_repeatable, sweep_keys)
    key_operands = inputs, seeds, terms, KeyGradients(grad_key, grad_value, kv_batch)
    Step(Role.KEY_GRADIENTS, problem, key_operands, kv_batch * kv_heads, kv_len, wide).run()
    query, key, value = map(deliver, written, grads)
    return Gradients(query, key, value, captures, _sink_gradients(problem, terms) if upstream.trains_sinks else None)


def _sink_gradients(problem: Problem, terms: RowTerms) -> Tensor:
    """A sink is a score whose value is zero, and so is the gradient of its weight."""
    assert problem.sinks is not None
    shift, expected = (x.flatten(2)[..., : problem.query.shape[2]] for x in terms)
    weights = (problem.sinks[:, None] * LOG2E.value - shift).exp2_()
    return -weights.mul_(expected).sum((0, 2))


def _seeds(upstream: Upstream) -> Seeds:
    lse = upstream.lse.contiguous()
    grad_lse = lse if upstream.grad_lse is None else upstream.grad_lse.contiguous()
    return Seeds(readable(upstream.out), readable(upstream.grad_out), lse, grad_lse, int(upstream.grad_lse is not None))
