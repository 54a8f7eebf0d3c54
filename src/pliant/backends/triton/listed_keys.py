"""The backward pass under an index mask of narrow entries: the host's side of kernels/listed_keys.py."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.triton_launcher import Options, pointer_to
from ...sparsity.tile_map import ceil_div
from ..spec import Inputs
from .kernels.backward import Incoming, RowTerms
from .kernels.forward import Operands
from .kernels.gathered import Lists
from .kernels.listed_keys import PADDED_LANES, Factors, Multiplied, Multiplying, Run, multiply_factor
from .kernels.rows import View
from .kernels.sweep import Call
from .launch import Launch, query_grid, view_steps
from .schedules import index_arguments
from .varied_tilings import multiplying_shape

_WORKSPACE_BYTES = 2**29


class ListedKeys:
    """Takes as many lists at a time as the workspace has room for: it finds their factors, and then multiplies each."""

    def __init__(self, for_queries: Launch) -> None:
        spec, self.for_queries = for_queries.spec, for_queries
        assert spec.entries is not None
        self.lists, sharers = query_grid(spec)
        self.padded_tiles = ceil_div(spec.entries[3] * for_queries.static.pitch, PADDED_LANES.value)
        self.list_shape = sharers, self.padded_tiles * PADDED_LANES.value
        list_bytes = 2 * sharers * self.list_shape[1] * spec.dtype.itemsize
        self.longest_run = min(max(_WORKSPACE_BYTES // list_bytes, 1), self.lists)
        self.sums = [x.dense() for x in (spec.key, spec.value)]
        self.kernels = self._kernel(spec.key.shape[3], True), self._kernel(spec.value.shape[3], False)

    def _kernel(self, width: int, finds_queries: bool) -> tuple[Any, Multiplying]:
        launch, usual = self.for_queries, self.for_queries.static
        tiling, columns = multiplying_shape(usual.sharers, width, launch.spec.dtype.itemsize, launch.gpu.chip)
        outer, inner, columns = map(tl.constexpr, (tiling.outer, tiling.inner, columns))
        shared = usual.sharers, usual.entry_size, usual.pitch, usual.precision, usual.wide
        static = Multiplying(outer, inner, columns, width, *shared, finds_queries)
        view, sums = (View(pointer_to(dtype), 0, 0, 0) for dtype in (launch.spec.dtype, torch.float32))
        call = self._call(Lists(pointer_to(torch.int32), 0, 0, 0))
        arguments = Multiplied(view.data, view, sums, view, view), Run(0, 0, 0), call, static
        return launch.gpu.kernel(multiply_factor, arguments, Options(tiling.warps, tiling.stages)), static

    def _call(self, lists: Lists) -> Call:
        """The kernel reads only the sizes and the lists."""
        return Call._make((*self.for_queries.sizes, 0.0, 0, 0, lists, 0))

    def __call__(
        self, inputs: Inputs, incoming: Incoming, terms: RowTerms, grads: Operands, totals: list[Tensor]
    ) -> None:
        assert inputs.mask is not None
        launch, call = self.for_queries, self._call(index_arguments(inputs.mask, inputs.query.shape[1], 0, False)[0])
        query, key = View(inputs.query, *launch.steps[0]), View(inputs.key, *launch.steps[1])
        factors = inputs.query.new_zeros((2, self.longest_run, *self.list_shape)).unbind()
        sums = [View(x.empty(incoming.lse).zero_(), *view_steps(x, 4)) for x in self.sums]
        products = [
            Multiplied(*x, key, grads.query) for x in zip(factors, (query, incoming.grad_out), sums, strict=True)
        ]
        for first in range(0, self.lists, self.longest_run):
            run = Run(first, min(self.longest_run, self.lists - first), self.padded_tiles)
            programs, written = run.count * launch.programs // self.lists, Factors(factors[0], factors[1], run)
            launch(inputs, incoming, terms, grads.query, (*totals, written), programs=programs)
            for (kernel, static), operands in zip(self.kernels, products, strict=True):
                tiles = ceil_div(static.sharers, static.outer.value) * ceil_div(static.width, static.columns.value)
                launch.gpu.launch(kernel, run.count * tiles, (operands, run, call, static))
        for grad, total in zip(grads[1:], sums, strict=True):
            grad.data.copy_(total.data)
