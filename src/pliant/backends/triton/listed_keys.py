"""The backward pass under an index mask of narrow entries: the host's side of kernels/listed_keys.py."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.triton_launcher import Options, pointer_to
from ...sparsity.tile_map import ceil_div
from ..spec import Inputs
from .kernels.backward import Incoming
from .kernels.gathered import Lists
from .kernels.listed_keys import PADDED_LANES, Adding, Factor, Factors, Run, add_to_keys
from .kernels.rows import View
from .kernels.sweep import Call
from .launch import Launch, query_grid, view_steps
from .schedules import index_arguments
from .varied_tilings import adding_shape

_WORKSPACE_BYTES = 2**29


class ListedKeys:
    """Takes as many lists at a time as the workspace has room for: it finds their dQ, and then adds to dK and dV."""

    def __init__(self, for_queries: Launch) -> None:
        spec, self.for_queries = for_queries.spec, for_queries
        assert spec.entries is not None
        self.lists, sharers = query_grid(spec)
        self.padded_tiles = ceil_div(spec.entries[3] * for_queries.static.pitch, PADDED_LANES.value)
        self.list_shape = sharers, self.padded_tiles * PADDED_LANES.value
        list_bytes = 2 * sharers * self.list_shape[1] * spec.dtype.itemsize
        self.longest_run = min(max(_WORKSPACE_BYTES // list_bytes, 1), self.lists)
        self.sums = [x.dense() for x in (spec.key, spec.value)]
        self.adders = [self._adder(x.shape[3]) for x in self.sums]

    def _adder(self, width: int) -> tuple[Any, Adding]:
        launch, static = self.for_queries, self.for_queries.static
        tiling, columns = adding_shape(static.sharers, width, launch.spec.dtype.itemsize, launch.gpu.chip)
        sides = map(tl.constexpr, (tiling.outer, tiling.inner, columns))
        adding = Adding(*sides, width, static.sharers, static.entry_size, static.pitch, static.precision, static.wide)
        source, sums = (View(pointer_to(dtype), 0, 0, 0) for dtype in (launch.spec.dtype, torch.float32))
        call = self._call(Lists(pointer_to(torch.int32), 0, 0, 0))
        arguments = Factor(source.data, Run(0, 0, 0)), source, sums, call, adding
        return launch.gpu.kernel(add_to_keys, arguments, Options(tiling.warps, tiling.stages)), adding

    def _call(self, lists: Lists) -> Call:
        """The kernel reads only the sizes and the lists."""
        return Call._make((*self.for_queries.sizes, 0.0, 0, 0, lists, 0))

    def __call__(
        self, inputs: Inputs, incoming: Incoming, results: tuple[Any, ...], totals: list[Tensor], grads: list[Tensor]
    ) -> None:
        """Fills `grads`, of the key and the value. `results` and `totals` are as the kernel for dQ takes them."""
        assert inputs.mask is not None
        launch, call = self.for_queries, self._call(index_arguments(inputs.mask, inputs.query.shape[1], 0, False)[0])
        factors = inputs.query.new_empty((2, self.longest_run, *self.list_shape)).unbind()
        sources = View(inputs.query, *launch.steps[0]), incoming.grad_out
        sums = [View(x.empty(incoming.lse).zero_(), *view_steps(x, 4)) for x in self.sums]
        for first in range(0, self.lists, self.longest_run):
            run = Run(first, min(self.longest_run, self.lists - first), self.padded_tiles)
            programs = run.count * launch.programs // self.lists
            launch(inputs, incoming, *results, (*totals, Factors(*factors, run)), programs=programs)
            for (kernel, adding), factor, source, total in zip(self.adders, factors, sources, sums, strict=True):
                tiles = ceil_div(adding.sharers, adding.outer.value) * ceil_div(adding.width, adding.columns.value)
                launch.gpu.launch(kernel, run.count * tiles, (Factor(factor, run), source, total, call, adding))
        for grad, total in zip(grads, sums, strict=True):
            grad.copy_(total.data)
