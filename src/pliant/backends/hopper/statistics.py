"""The per-query numbers that every backward kernel starts from."""

import struct

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from ..problem import Problem, Upstream
from .tensors import pointer_to, rows_argument

_GROUP = 64  # queries
_TALLEST_TILE = 128


class Statistics:
    """`argument` is statistics.cuh's `Queries`."""

    def __init__(self, problem: Problem) -> None:
        batch, heads, q_len, _ = problem.query.shape
        self.groups_per_head = ceil_div(q_len, _TALLEST_TILE) * _TALLEST_TILE // _GROUP
        self.groups = batch * heads * self.groups_per_head
        self.rows = self.groups * _GROUP
        self.buffer = problem.query.new_empty(2 * self.rows, dtype=torch.float32)
        self.argument = struct.pack("q3if", self.buffer.data_ptr(), heads, q_len, self.groups_per_head, problem.scale)

    def prepare(
        self, kernel: cuda.Kernel, problem: Problem, upstream: Upstream, sums: Tensor | None, stream: cuda.Stream
    ) -> Tensor | None:
        """Fills the buffer, and clears `sums`. Returns the gradient of the sinks, if they are trained."""
        lse, grad_lse = upstream.lse.contiguous(), None if upstream.grad_lse is None else upstream.grad_lse.contiguous()
        sinks, sink_terms = (problem.sinks, torch.empty_like(lse)) if upstream.trains_sinks else (None, None)
        fields = [rows_argument(upstream.out), rows_argument(upstream.grad_out)]
        fields += map(pointer_to, (lse, grad_lse, sinks, sink_terms))
        fields.append(struct.pack("f4x", problem.dropout.gain if problem.dropout else 1))
        kernel.launch(stream, self.groups, self.argument, b"".join(fields), pointer_to(sums))
        return None if sink_terms is None else sink_terms.sum((0, 2))
