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
from .operands import any_is_wide, deliver, readable, view_of, writable
from .step import Step
from .tilings import Role

_PROGRAMS_PER_MULTIPROCESSOR = 2  # in decoding


class _Forward:
    """The tensors of a forward pass."""

    def __init__(self, problem: Problem) -> None:
        query = problem.query
        tensors = [readable(x) for x in problem[:3]]
        self.out = empty_in_order_of(query, problem.value.shape[3])
        self.written = writable(self.out)
        self.lse = query.new_empty(query.shape[:3], dtype=torch.float32)
        self.max_scores = torch.empty_like(self.lse) if problem.wants_max else None
        self.wide = any_is_wide(*tensors, self.written)
        self.inputs = Inputs(*map(view_of, tensors))
        peaks = self.lse if self.max_scores is None else self.max_scores
        self.results = Results(view_of(self.written), self.lse, peaks, int(problem.wants_max), 1)

    def outputs(self) -> Outputs:
        return Outputs(deliver(self.written, self.out), self.lse, self.max_scores)


def forward(problem: Problem) -> Outputs:
    (batch, heads, q_len, _), tensors = problem.query.shape, _Forward(problem)
    Step(Role.FORWARD, problem, (tensors.inputs, tensors.results), batch * heads, q_len, tensors.wide).run()
    return tensors.outputs()


def decode(problem: Problem) -> Outputs:
    """The number of splits ignores the cache's length, so a growing cache keeps its kernels."""
    (batch, heads, q_len, _), kv_heads, tensors = problem.query.shape, problem.key.shape[1], _Forward(problem)
    gpu, rows, width = gpu_of(problem.query.device), heads // kv_heads * q_len, tensors.written.shape[3]
    unsplit_programs = batch * kv_heads * ceil_div(rows, 64)
    splits = max(1, _PROGRAMS_PER_MULTIPROCESSOR * gpu.chip.multiprocessors // unsplit_programs)
    if splits == 1:
        Step(Role.DECODE, problem, (tensors.inputs, tensors.results), batch * kv_heads, rows, tensors.wide).run()
        return tensors.outputs()

    out = tensors.lse.new_empty((splits * batch, heads, q_len, width))
    lse, peaks = out.new_empty(out.shape[:3]), out.new_empty(out.shape[:3])
    operands = tensors.inputs, Results(view_of(out), lse, peaks, 1, splits)
    Step(Role.DECODE, problem, operands, splits * batch * kv_heads, rows, tensors.wide).run()
    shares = Shares(out, lse, peaks, splits, batch * heads * q_len, heads, q_len, width)
    gpu.run(merge, shares.rows * ceil_div(width, COLUMNS_AT_ONCE.value), (shares, tensors.results), problem.query.dtype)
    return tensors.outputs()


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = problem.query.shape, problem.key.shape
    read = [readable(x) for x in (*problem[:3], upstream.out, upstream.grad_out)]
    grads = [torch.empty_like(x) for x in problem[:3]]
    written = [writable(grad) for grad in grads]
    wide = any_is_wide(*read, *written)
    inputs, seeds = Inputs(*map(view_of, read[:3])), _seeds(upstream, *read[3:])
    terms = RowTerms(*[seeds.lse.new_empty((batch, heads, ceil_div(q_len, SPAN.value), SPAN.value)) for _ in range(2)])
    grad_query, grad_key, grad_value = map(view_of, written)
    trained = [problem.mods.captures[slot] for slot in upstream.trained]

    def with_new_totals() -> tuple[Any, ...]:
        totals = [capture.new_zeros(capture.shape, dtype=torch.float32) for capture in trained]
        return inputs, seeds, terms, grad_query, (*totals, 0)

    operands = with_new_totals()
    Step(Role.QUERY_GRADIENTS, problem, operands, batch * heads, q_len, wide, upstream.trained, with_new_totals).run()
    key_operands = inputs, seeds, terms, KeyGradients(grad_key, grad_value, kv_batch)
    Step(Role.KEY_GRADIENTS, problem, key_operands, kv_batch * kv_heads, kv_len, wide).run()
    query, key, value = map(deliver, written, grads)
    return Gradients(
        query, key, value, tuple([x.to(like.dtype) for like, x in zip(trained, operands[-1], strict=False)])
    )


def _seeds(upstream: Upstream, out: Tensor, grad_out: Tensor) -> Seeds:
    lse = upstream.lse.contiguous()
    grad_lse = lse if upstream.grad_lse is None else upstream.grad_lse.contiguous()
    return Seeds(view_of(out), view_of(grad_out), lse, grad_lse, int(upstream.grad_lse is not None))
