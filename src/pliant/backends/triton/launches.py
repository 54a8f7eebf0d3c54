"""The passes: what each allocates, and which kernels it launches."""

from typing import Any

import torch

from ...sparsity.tile_map import ceil_div
from ..problem import Gradients, Outputs, Problem, Upstream, empty_in_order_of
from .kernels.backward import SPAN, KeyGradients, RowTerms, Seeds
from .kernels.forward import Inputs, Results
from .kernels.rows import View
from .operands import any_is_wide, deliver, readable, writable
from .splits import decode
from .step import Step
from .tilings import Role

__all__ = ["backward", "decode", "forward"]


def _inputs(problem: Problem) -> Inputs:
    return Inputs(readable(problem.query), readable(problem.key), readable(problem.value))


def _is_wide(problem: Problem, *views: View) -> bool:
    return any_is_wide(views, max(problem.query.shape[2], problem.key.shape[2]), problem.query.itemsize)


def forward(problem: Problem) -> Outputs:
    (batch, heads, q_len, _), out = problem.query.shape, empty_in_order_of(problem.query, problem.value.shape[3])
    lse = out.new_empty((batch, heads, q_len), dtype=torch.float32)
    max_scores = torch.empty_like(lse) if problem.wants_max else None
    inputs = _inputs(problem)
    results = Results(writable(out), lse, lse if max_scores is None else max_scores, int(problem.wants_max), 1)
    Step(Role.FORWARD, problem, (inputs, results), batch * heads, q_len, _is_wide(problem, *inputs, results.out)).run()
    return Outputs(deliver(results.out, out), lse, max_scores)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = problem.query.shape, problem.key.shape
    inputs, seeds, grads = _inputs(problem), _seeds(upstream), [torch.empty_like(x) for x in problem[:3]]
    grad_query, grad_key, grad_value = written = [writable(grad) for grad in grads]
    wide = _is_wide(problem, *inputs, seeds.out, seeds.grad_out, *written)
    terms = RowTerms(*[seeds.lse.new_empty((batch, heads, ceil_div(q_len, SPAN.value), SPAN.value)) for _ in range(2)])
    trained = [problem.mods.captures[slot] for slot in upstream.trained]

    def with_new_totals() -> tuple[Any, ...]:
        totals = [capture.new_zeros(capture.shape, dtype=torch.float32) for capture in trained]
        return inputs, seeds, terms, grad_query, (*totals, 0)  # the spare, because a tuple must not be empty

    operands = with_new_totals()
    Step(Role.QUERY_GRADIENTS, problem, operands, batch * heads, q_len, wide, upstream.trained, with_new_totals).run()
    key_operands = inputs, seeds, terms, KeyGradients(grad_key, grad_value, kv_batch)
    Step(Role.KEY_GRADIENTS, problem, key_operands, kv_batch * kv_heads, kv_len, wide).run()
    query, key, value = map(deliver, written, grads)
    captures = [total.to(capture.dtype) for capture, total in zip(trained, operands[-1], strict=False)]
    return Gradients(query, key, value, tuple(captures))


def _seeds(upstream: Upstream) -> Seeds:
    lse = upstream.lse.contiguous()
    grad_lse = lse if upstream.grad_lse is None else upstream.grad_lse.contiguous()
    return Seeds(readable(upstream.out), readable(upstream.grad_out), lse, grad_lse, int(upstream.grad_lse is not None))
