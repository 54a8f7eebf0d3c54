"""The passes: what each allocates, and which kernels it launches."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.triton_launcher import gpu_of
from ...sparsity.tile_map import ceil_div
from ..problem import Gradients, Outputs, Problem, Upstream, empty_in_order_of
from .kernels.backward import SPAN, KeyGradients, RowTerms, Seeds
from .kernels.forward import Inputs, Results
from .kernels.merge import COLUMNS_AT_ONCE, Shares, merge
from .kernels.rows import View
from .operands import any_is_wide, deliver, readable, writable
from .step import Step
from .tilings import TALLEST_IN_DECODING, Role

_PROGRAMS_PER_MULTIPROCESSOR = 2  # in decoding


def _inputs(problem: Problem) -> Inputs:
    return Inputs(readable(problem.query), readable(problem.key), readable(problem.value))


def _results(out: Tensor, wants_max: bool, splits: int = 1) -> Results:
    """Unwanted maxima are not written. Their place is then taken by the lse, which serves a merge as well."""
    lse = out.new_empty(out.shape[:3], dtype=torch.float32)
    return Results(writable(out), lse, torch.empty_like(lse) if wants_max else lse, int(wants_max), splits)


def _outputs(results: Results, out: Tensor) -> Outputs:
    return Outputs(deliver(results.out, out), results.lse, results.max_scores if results.wants_max else None)


def _is_wide(problem: Problem, *views: View) -> bool:
    return any_is_wide(views, max(problem.query.shape[2], problem.key.shape[2]), problem.query.itemsize)


def forward(problem: Problem) -> Outputs:
    (batch, heads, q_len, _), out = problem.query.shape, empty_in_order_of(problem.query, problem.value.shape[3])
    inputs, results = _inputs(problem), _results(out, problem.wants_max)
    Step(Role.FORWARD, problem, (inputs, results), batch * heads, q_len, _is_wide(problem, *inputs, results.out)).run()
    return _outputs(results, out)


def decode(problem: Problem) -> Outputs:
    """The number of splits ignores the cache's length, so a growing cache keeps its kernels."""
    (batch, heads, q_len, _), out = problem.query.shape, empty_in_order_of(problem.query, problem.value.shape[3])
    inputs, results, gpu = _inputs(problem), _results(out, problem.wants_max), gpu_of(out.device)
    kv_heads, width = problem.key.shape[1], results.out.data.shape[3]
    slices, rows, wide = batch * kv_heads, heads // kv_heads * q_len, _is_wide(problem, *inputs, results.out)
    splits = _PROGRAMS_PER_MULTIPROCESSOR * gpu.chip.multiprocessors // (slices * ceil_div(rows, TALLEST_IN_DECODING))
    if splits <= 1:
        Step(Role.DECODE, problem, (inputs, results), slices, rows, wide).run()
    else:
        found = _results(results.lse.new_empty((splits * batch, heads, q_len, width)), problem.wants_max, splits)
        Step(Role.DECODE, problem, (inputs, found), splits * slices, rows, wide).run()
        shares = Shares(found.out.data, found.lse, found.max_scores, splits, slices * rows, heads, q_len, width)
        gpu.run(merge, shares.rows * ceil_div(width, COLUMNS_AT_ONCE.value), (shares, results), out.dtype)
    return _outputs(results, out)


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
