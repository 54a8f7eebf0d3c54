"""The first stage of building a mask: the least and greatest value of each of its terms in each block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.binding import Mods
from ..compiler.ir.graph import Axis
from ..compiler.ir.program import Extents, Layout, Program
from ..compiler.passes.block_bounds import BlockBounds, block_bounds
from .tile_map import WORD, Pair, ceil_div, grid_of


class Geometry(NamedTuple):
    """What a mask is built over."""

    slices: Pair  # batch entries and heads
    lengths: Pair
    block_size: Pair  # at most one more than the length, which keeps a single ragged block ragged
    device: torch.device

    @property
    def extents(self) -> Extents:
        return (*self.slices, *self.lengths)

    @property
    def grid(self) -> Pair:
        return grid_of(self.lengths, self.block_size)

    def members(self) -> dict[str, Any]:
        """Returns the sizes under the names that the builders' kernels give them."""
        rows, columns = self.grid
        names = "heads", "rows", "columns", "words", "q_len", "kv_len", "q_size", "kv_size"
        sizes = self.slices[1], rows, columns, ceil_div(columns, WORD), *self.lengths, *self.block_size
        return dict(zip(names, sizes, strict=True))

    def slice_indices(self, reads: Axis = Axis.BATCH | Axis.HEAD) -> dict[str, Tensor]:
        """Returns `b` and `h`, in the first two of four dimensions."""
        axes = (Axis.BATCH, "b", self.slices[0], (-1, 1, 1, 1)), (Axis.HEAD, "h", self.slices[1], (1, -1, 1, 1))
        return {name: torch.arange(n, device=self.device).view(shape) for axis, name, n, shape in axes if axis & reads}


def layouts_with_summaries(program: Program) -> list[Layout]:
    """Returns the program's layouts, and then those of each term's minima and maxima."""
    terms = block_bounds(program).terms
    return [*program.layouts, *(Layout(term.dtype, 3, unit_stride=True, wide=True) for term in terms for _ in range(2))]


def summarise(bounds: BlockBounds, mods: Mods, geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the captures that `bounds` reads after the program's own.

    NVIDIA GPUs have a kernel for this, in `build.cu`.
    """
    reads = Axis.NONE
    for term in bounds.terms:
        reads |= term.reads
    inputs = geometry.slice_indices(reads)
    for side, (axis, name) in enumerate(((Axis.QUERY, "q"), (Axis.KEY, "kv"))):
        if axis & reads:
            inputs[name] = _positions(geometry.lengths[side], geometry.block_size[side], geometry.device)
    evaluate = mods.evaluator(geometry.device, inputs)
    return tuple(end.expand(*geometry.slices, -1) for term in bounds.terms for end in evaluate(term).aminmax(dim=-1))


def _positions(length: int, block_size: int, device: torch.device) -> Tensor:
    """Returns the positions as `[1, 1, blocks, block_size]`. A ragged block repeats its last position."""
    positions = torch.arange(length + -length % block_size, device=device).view(1, 1, -1, block_size)
    return positions.clamp_(max=length - 1) if length % block_size else positions
