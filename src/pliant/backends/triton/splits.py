"""A decoding step: the live keys are split across the card, and what the splits find is merged.

The card takes little longer over a step than Python takes to launch it. So whatever follows from shapes and strides
is worked out once, as a plan, which the other layers of a model then share.
"""

from typing import Any

import torch

from ...runtime.triton_launcher import ALIGNMENT, Options, gpu_of
from ...sparsity.tile_map import ceil_div
from ..problem import Forward, Outputs, Problem, empty_in_order_of
from .kernels.forward import Inputs
from .kernels.merge import Merging, Shares, merge
from .kernels.rows import View
from .operands import any_is_wide, in_place, new_results, readable
from .step import Built, Step
from .tilings import TALLEST_IN_DECODING, Role

_PROGRAMS_PER_MULTIPROCESSOR = 2


def plan_decoding(problem: Problem) -> Forward:
    out = empty_in_order_of(problem.query, problem.value.shape[3])
    views = [view for tensor in (*problem[:3], out) if (view := in_place(tensor))]
    return _Plan(problem, views).run if len(views) == 4 else _through_copies


def _through_copies(problem: Problem) -> Outputs:
    out = empty_in_order_of(problem.query, problem.value.shape[3])
    query, key, value = (readable(tensor).data for tensor in problem[:3])
    copies = problem._replace(query=query.clone(memory_format=torch.contiguous_format), key=key, value=value)
    outputs = plan_decoding(copies)(copies)
    return outputs._replace(out=out.copy_(outputs.out[..., : out.shape[3]]))


class _Plan:
    """Holds no tensor. The number of splits ignores the cache's length, so a growing cache keeps its kernels."""

    def __init__(self, problem: Problem, views: list[View]) -> None:
        out = views[3].data
        (batch, heads, q_len, width), (_, kv_heads, kv_len, _) = out.shape, problem.key.shape
        self.device, self.dtype, self.gpu = out.device, out.dtype, gpu_of(out.device)
        self.steps, self.out_layout = [view[1:] for view in views], (out.shape, out.stride())
        self.wide = any_is_wide(views, max(q_len, kv_len), out.itemsize)
        self.slices, self.rows = batch * kv_heads, heads // kv_heads * q_len
        unsplit_programs = self.slices * ceil_div(self.rows, TALLEST_IN_DECODING)
        self.splits = max(1, _PROGRAMS_PER_MULTIPROCESSOR * self.gpu.chip.multiprocessors // unsplit_programs)
        self.shape, self.split_shape = (batch, heads, q_len), (self.splits * batch, heads, q_len)
        row = width * torch.float32.itemsize // ALIGNMENT
        self.split_steps = heads * q_len * row, q_len * row, row
        self.merged = self.splits, batch * heads * q_len, heads, q_len, row
        self.merging = Merging(*((8, 128) if self.splits <= 8 else (64, 64)), self.gpu.launches_early)
        self.merging_programs = batch * heads * q_len * ceil_div(width, self.merging.columns)
        self.merger: Any = None
        self.built: Built | None = None

    def run(self, problem: Problem) -> Outputs:
        query, key, value, out = self.steps
        inputs = Inputs(View(problem.query, *query), View(problem.key, *key), View(problem.value, *value))
        written = View(torch.empty_strided(*self.out_layout, dtype=self.dtype, device=self.device), *out)
        results = new_results(written, self.shape, problem.wants_max, problem.sinks)
        if self.splits == 1:
            self._attend(problem, inputs, results)
        else:
            shares = torch.empty((*self.split_shape, written.data.shape[3]), dtype=torch.float32, device=self.device)
            found = new_results(View(shares, *self.split_steps), self.split_shape, problem.wants_max, None, self.splits)
            self._attend(problem, inputs, found)
            self._merge(Shares(shares, found.lse, found.max_scores, *self.merged), results, self.merging)
        return Outputs(written.data, results.lse, results.max_scores if problem.wants_max else None)

    def _attend(self, problem: Problem, *operands: Any) -> None:
        if self.built is None:
            step = Step(Role.DECODE, problem, operands, self.splits * self.slices, self.rows, self.wide)
            self.built = step.select()
        self.built.launch(problem, operands, self.splits * self.slices, self.rows)

    def _merge(self, *arguments: Any) -> None:
        if self.merger is None:
            self.merger = self.gpu.kernel(merge, arguments, Options(launch_pdl=self.merging.starts_early))
        self.gpu.launch(self.merger, self.merging_programs, arguments)
